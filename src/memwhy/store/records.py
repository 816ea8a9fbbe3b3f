"""The records of format 1. Their tags and field names are on disk for good.

A later release may add record types, fields with defaults, gauges and columns: readers skip
what they do not know. Times are milliseconds since the `StartRecord`, on a clock that never
steps. Process keys, frame ids and site ids are private to one recorder's folder.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

PROFILE = "profile"  # the gauge of what a runtime's own profile says is live, by stack
JOB = 0  # the subject of readings that concern the whole job on this host
UNSEEN_PID = 0  # stands for all on a GPU that its driver does not list
ON_GPU = "on-gpu-"
# The kernel counts its clocks in 64 bits of nanoseconds.
Clock = Annotated[float, Meta(ge=-(2**63) / 1e9, le=2**63 / 1e9)]


class Record(Struct, tag_field="type", omit_defaults=True, kw_only=True):
    pass


class StartRecord(Record, tag="start"):
    """Opens every file, so that each still makes sense when another is lost."""

    host: str
    boot_id: str
    wall_s: Clock
    command: list[str]
    folder: str = ""
    job_id: str | None = None
    mode: str = "run"  # or watch, or ps
    trace: bool = True
    memwhy: str = ""
    system: dict[str, str] = {}
    monotonic_s: Clock | None = None  # time zero, by this boot's CLOCK_MONOTONIC


class ProcessRecord(Record, tag="process"):
    """Written again when any of it changes, as after exec. The last one counts."""

    key: int
    pid: int
    start_ticks: int
    start_ms: int
    parent: int | None = None
    name: str = ""
    command: list[str] = []
    titles: list[str] = []
    executable: str = ""
    is_root: bool = False
    is_fork: bool = False
    traced: bool = False
    python: str | None = None
    interpreter: str | None = None
    launcher: dict[str, str] = {}
    settings: dict[str, str] = {}
    libraries: int | None = None
    gaps: list[str] = []


class LibrariesRecord(Record, tag="libraries"):
    id: int
    paths: list[str]


class PeakRecord(Record, tag="peak"):
    """A process's true peak, where it is well above every reading, and the tracer's view of it."""

    key: int
    time_ms: int
    rss_bytes: int
    sites: dict[int, int] = {}


class EndedRecord(Record, tag="ended"):
    key: int
    time_ms: int
    status: int | None = None  # as wait() gives it
    peak_rss_bytes: int = 0
    shared_bytes: int = 0  # mapped, whether or not it was touched
    # Site: (bytes, blocks) that were still allocated after Python had shut down in full.
    survivors: dict[int, tuple[int, int]] | None = None
    shutdown_ms: int | None = None  # from the first sign of Python's shutdown to the end


class RefusalRecord(Record, tag="refusal"):
    """The last allocation that failed before a process ended badly."""

    key: int
    time_ms: int
    size_bytes: int
    mappings: int
    address_limit_bytes: int | None = None
    site: int | None = None


class WindowRecord(Record, tag="window"):
    """An MPI shared window over several ranks, as one of them got it."""

    key: int
    time_ms: int
    size_bytes: int
    is_private: bool
    library: str
    site: int | None = None


class BriefRecord(Record, tag="brief"):
    """Processes of one name that lived under a second, since the last such record."""

    name: str
    count: int
    peak_rss_bytes: int


class LimitRecord(Record, tag="limit"):
    source: str
    value: int
    key: int | None = None
    unit: str = "bytes"


class ColumnsRecord(Record, tag="columns"):
    gauge: str
    names: list[str]


class Row(Struct, array_like=True, gc=False):
    """The least and greatest value of each column over a span. One reading has no `high`."""

    subject: int
    start_ms: int
    end_ms: int
    low: list[int]
    high: list[int] | None = None


class ReadingsRecord(Record, tag="readings"):
    gauge: str
    rows: list[Row]


class ShareRow(Struct, array_like=True, gc=False):
    """Like a Row, with a site for each column. Arrays of little-endian uint32 and float32."""

    subject: int
    start_ms: int
    end_ms: int
    sites: bytes
    low: bytes
    high: bytes | None = None
    reserved: bytes | None = None


class SharesRecord(Record, tag="shares"):
    gauge: str
    rows: list[ShareRow]


class FrameRecord(Record, tag="frame"):
    id: int
    file: str
    address: int | None = None  # set for a native frame
    build_id: str | None = None
    function: str | None = None
    line: int | None = None
    is_entry: bool = False  # C called this Python frame
    origin: str | None = None
    source: str | None = None
    is_outdated: bool = False  # the file changed after the process started, so it has no `source`
    is_looped: bool | None = None  # whether the line is inside a loop of its file
    class_name: str | None = None  # of a package's method


class SiteRecord(Record, tag="site"):
    id: int
    kind: str
    native: list[int] = []
    python: list[int] = []
    is_folded: bool = False  # stands for several small stacks that share these frames
    name: str | None = None  # an object's type, or a region's name
    block_bytes: int | None = None
    has_several_sizes: bool = False  # `block_bytes` is only one of them


class SymbolRecord(Record, tag="symbol"):
    """A native frame's function, file and line; inlined calls come first."""

    frame: int
    calls: list[tuple[str, str | None, int | None]]


class OwnerRecord(Record, tag="owner"):
    file: str
    origin: str
    package: str | None = None
    version: str | None = None


class SourceLineRecord(Record, tag="source"):
    file: str
    line: int
    text: str


class EnvironmentRecord(Record, tag="environment"):
    interpreter: str
    version: str | None
    pip: dict[str, str]
    conda: dict[str, str] = {}


class SegmentRecord(Record, tag="segment"):
    """Shared memory at its largest. The last record for an id counts."""

    id: str
    name: str
    size_bytes: int
    resident_bytes: int
    keys: list[int]


class GpuRecord(Record, tag="gpu"):
    """A device or a MIG instance. In its gauges, a figure that the driver withheld is -1."""

    id: int
    uuid: str
    name: str
    label: str
    total_bytes: int | None = None
    shows_opening: bool = False
    hides_neighbours: bool = False

    @property
    def gauge(self) -> str:
        return f"gpu-{self.id}"

    @property
    def process_gauge(self) -> str:
        return f"{ON_GPU}{self.id}"


class GpuOpenedRecord(Record, tag="gpu-opened"):
    key: int
    gpu: int
    time_ms: int


class GpuOutsiderRecord(Record, tag="gpu-outsider"):
    """A process that is not the job's. Written again as it grows."""

    gpu: int
    pid: int
    name: str
    size_bytes: int
    time_ms: int


class MarkRecord(Record, tag="mark"):
    time_ms: int
    name: str


class FactRecord(Record, tag="fact"):
    """What a process's runtime says of itself. The last one of a name counts."""

    key: int
    name: str
    text: str


class NoteRecord(Record, tag="note"):
    """A fact about a process, or about JOB. The topic says what shape its body has: a struct that
    is declared beside its collector, and kept for good like those here."""

    topic: str
    key: int
    time_ms: int
    body: Any
    sites: list[int] = []  # the body refers to them by their place in this list


class FailureRecord(Record, tag="failure"):
    """An exception that the recorder survived. The last record of a step and an error counts."""

    step: str
    error: str
    count: int


class FinishRecord(Record, tag="finish"):
    time_ms: int
    status: int | None = None
    stopped_ms: int | None = None  # when --for ended the job
    left_running: list[int] = []
    gaps: list[str] = []


AnyRecord = (
    StartRecord
    | ProcessRecord
    | LibrariesRecord
    | PeakRecord
    | EndedRecord
    | RefusalRecord
    | WindowRecord
    | BriefRecord
    | LimitRecord
    | ColumnsRecord
    | ReadingsRecord
    | SharesRecord
    | FrameRecord
    | SiteRecord
    | SymbolRecord
    | OwnerRecord
    | SourceLineRecord
    | EnvironmentRecord
    | SegmentRecord
    | GpuRecord
    | GpuOpenedRecord
    | GpuOutsiderRecord
    | MarkRecord
    | FactRecord
    | NoteRecord
    | FailureRecord
    | FinishRecord
)
