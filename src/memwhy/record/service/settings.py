"""What a recorder is told when it starts."""

import msgspec


class Settings(msgspec.Struct, kw_only=True):
    """What to record and where. A supervisor sends these fields as JSON."""

    folder: str
    command: list[str]
    limit_bytes: int | None
    started: float  # on the clock of time.monotonic()
    started_wall: float
    allowed: dict[str, int] = {}  # by `--allow`
    home: str | None = None  # where the recording goes at the end, if it is staged until then
    has_companion: bool = False  # whether an alerts process gives verdicts while the job runs
    notifies: bool = False  # whether the job's service manager waits for `READY=1`
    mode: str = "run"
    job_id: str | None = None
    trace: bool = False
    holders: bool = True
    profilers: list[str] = []
    max_size_bytes: int | None = None
    workspace: str | None = None  # the run's private folder on this host
    tables: str | None = None  # the same folder, if the job is traced
    events_fd: int | None = None  # the FIFO that the tracers write to
