"""The records of format 1. Their tags and field names are on disk, and must never change.

A later release may add record types, fields with defaults, gauges and columns: readers skip what
they do not know. Times are milliseconds since the `StartRecord`, on a monotonic clock. Process
keys, frame ids and site ids are private to one recorder's folder.

A gauge is a named series of readings. Its subject is a process's key, or `JOB`. A site is a stack
that allocates, or a named region of the address space.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

PROFILE = "profile"  # the gauge of live bytes by stack, from a runtime's own profiler
JOB = 0  # the subject of readings that concern the whole job on this host
UNSEEN_PID = 0  # stands for all of a GPU's users that its driver does not list
ON_GPU = "on-gpu-"  # with a GPU's id, the gauge of what a process has on it
# The kernel counts its clocks in 64 bits of nanoseconds.
Clock = Annotated[float, Meta(ge=-(2**63) / 1e9, le=2**63 / 1e9)]


class Record(Struct, tag_field="type", omit_defaults=True, kw_only=True):
    """The base of all records. Each is stored as a map, with its tag under "type"."""


class StartRecord(Record, tag="start"):
    """The first record of every file, so that each file can be read if another is lost."""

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
    """A process's description. It is written again when it changes, and the last applies."""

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
    """A list of loaded libraries, which a `ProcessRecord` refers to by id."""

    id: int
    paths: list[str]


class PeakRecord(Record, tag="peak"):
    """A process's true peak, if well above every reading, with the traced bytes by site id."""

    key: int
    time_ms: int
    rss_bytes: int
    sites: dict[int, int] = {}


class EndedRecord(Record, tag="ended"):
    """The end of a process."""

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
    """A count of processes of one name that lived under a second, since the last such record."""

    name: str
    count: int
    peak_rss_bytes: int


class LimitRecord(Record, tag="limit"):
    """A limit on one process or, with no `key`, on the whole job on this host."""

    source: str
    value: int
    key: int | None = None
    unit: str = "bytes"


class ColumnsRecord(Record, tag="columns"):
    """The names of the columns in a gauge's rows."""

    gauge: str
    names: list[str]


class Row(Struct, array_like=True, gc=False):
    """The least and greatest value of each column over a span. A single reading has no `high`."""

    subject: int
    start_ms: int
    end_ms: int
    low: list[int]
    high: list[int] | None = None


class ReadingsRecord(Record, tag="readings"):
    gauge: str
    rows: list[Row]


class ShareRow(Struct, array_like=True, gc=False):
    """Like a Row, with a column for each site.

    `sites` is an array of ids as little-endian uint32, and the others are sizes as float32. `low`
    and `high` are resident bytes, and `reserved` includes untouched pages. None means the same as
    `low`.
    """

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
    """A Python or native stack frame, which a `SiteRecord` refers to by id."""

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
    """An allocation site. `native` and `python` are frame ids, innermost first."""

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
    """The origin of a source file or a library, and the package that installed it."""

    file: str
    origin: str
    package: str | None = None
    version: str | None = None


class SourceLineRecord(Record, tag="source"):
    file: str
    line: int
    text: str


class EnvironmentRecord(Record, tag="environment"):
    """The packages installed for one Python interpreter, as versions by name."""

    interpreter: str
    version: str | None
    pip: dict[str, str]
    conda: dict[str, str] = {}


class SegmentRecord(Record, tag="segment"):
    """A shared memory segment at its largest. The last record for an id applies."""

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
    """The time at which a process was first seen to have a GPU open."""

    key: int
    gpu: int
    time_ms: int


class GpuOutsiderRecord(Record, tag="gpu-outsider"):
    """A process on a GPU that is not the job's. It is written again as it grows."""

    gpu: int
    pid: int
    name: str
    size_bytes: int
    time_ms: int


class MarkRecord(Record, tag="mark"):
    """A step that the job marked, as with `memwhy.mark`."""

    time_ms: int
    name: str


class FactRecord(Record, tag="fact"):
    """A named fact that a process's runtime reported. The last one of a name applies."""

    key: int
    name: str
    text: str


class NoteRecord(Record, tag="note"):
    """A one-off record about a process, or about JOB.

    The topic says which struct the body is. That struct is declared beside its collector and, like
    those here, must stay readable for good.
    """

    topic: str
    key: int
    time_ms: int
    body: Any
    sites: list[int] = []  # site ids, which the body refers to by index


class FailureRecord(Record, tag="failure"):
    """An exception that the recorder survived. The last one for a step and an error applies."""

    step: str
    error: str
    count: int


class FinishRecord(Record, tag="finish"):
    """The last record of a recorder that ended in good order."""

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
