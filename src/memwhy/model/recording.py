"""The model of one recorded run: its hosts, their processes, and all their readings.

`store` and `pasted` build it, and `diagnose` reads it. Times are seconds since the run's first
recorder started.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, TypeVar

from memwhy.model.gauges import Detail, HostUsage, JobTotals, ProcessMemory, TracedHeap
from memwhy.model.gpu import Gpu
from memwhy.model.notes import ALLOWED, Note
from memwhy.model.pasted import Pasted
from memwhy.model.series import Readings, Series, Shares
from memwhy.model.sites import Site
from memwhy.statuses import signal_of

UNKNOWN_VERSION = "unknown"

G = TypeVar("G", bound=Readings)


@dataclass(frozen=True)
class Peak:
    """A process's true peak RSS so far, which was noticed at `time_s`.

    `sites` has the bytes by allocation site at the moment when the tracer's own total peaked.
    """

    time_s: float
    rss_bytes: int
    sites: Mapping[Site, int]


@dataclass(frozen=True)
class Refusal:
    """The last allocation that failed before the process ended badly."""

    time_s: float
    size_bytes: int
    mappings: int
    address_limit_bytes: int | None
    site: Site | None = None


@dataclass(frozen=True)
class Window:
    """An MPI shared window over several ranks, as one of them got it."""

    size_bytes: int
    is_private: bool
    library: str
    site: Site | None


@dataclass(frozen=True, eq=False)
class Process:
    """One process over its life.

    `label` names it alone ("rank 3"), and `group` names all with its role. `gaps` lists the ways in
    which it could not be observed.
    """

    id: str
    host: str
    pid: int
    label: str
    group: str
    start_s: float
    end_s: float
    parent: str | None = None
    command: tuple[str, ...] = ()
    is_root: bool = False
    is_fork: bool = False
    traced: bool = False
    in_steps: bool = False
    has_ended: bool = False
    status: int | None = None  # as wait() gives it
    is_left_running: bool = False
    peak_rss_bytes: int = 0
    refusal: Refusal | None = None
    last_shared_bytes: int = 0  # mapped when it ended, touched or not
    windows: tuple[Window, ...] = ()
    gaps: tuple[str, ...] = ()
    python: str | None = None
    interpreter: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    launcher: Mapping[str, str] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    memory: ProcessMemory = field(default_factory=ProcessMemory)
    detail: Detail = field(default_factory=Detail)
    heap: TracedHeap = field(default_factory=TracedHeap)
    sites: Shares = field(default_factory=Shares)  # live bytes by allocation site
    device_sites: Shares = field(default_factory=Shares)  # of all its CUDA devices
    # The main thread's stacks, each with the RSS then.
    positions: Shares = field(default_factory=Shares)
    # Those of the nearest ancestor that has any.
    parents_positions: Shares = field(default_factory=Shares)
    # Live bytes by stack, from its runtime's own profiler.
    profile: Shares = field(default_factory=Shares)
    makers: Shares = field(default_factory=Shares)  # threads and the like, by creating stack
    regions: Shares = field(default_factory=Shares)  # bytes by region of the address space
    peaks: tuple[Peak, ...] = ()
    # Bytes and blocks that outlived Python's shutdown; None if it did not shut down in full.
    survivors: Mapping[Site, tuple[int, int]] | None = None
    shutdown_s: float | None = None  # when that shutdown was first seen
    gauges: Mapping[str, Readings] = field(default_factory=dict)  # those with no field above
    notes: tuple[Note[object], ...] = ()
    facts: Mapping[str, str] = field(default_factory=dict)  # from its runtime
    executable: str = ""

    def gauge(self, name: str, kind: type[G]) -> G:
        """Return one of `gauges` as the type that names its columns. Empty if not recorded."""
        return kind(**vars(self.gauges[name])) if name in self.gauges else kind()

    @cached_property
    def rss(self) -> Series:
        return self.memory.anonymous + self.memory.file + self.memory.shared

    @cached_property
    def private(self) -> Series:
        """Anonymous memory, resident or swapped: swapping a page out does not free it."""
        return self.memory.anonymous + self.memory.swapped

    @property
    def signal(self) -> int | None:
        """The signal that killed the process, if one did."""
        return None if self.status is None else signal_of(self.status)


@dataclass(frozen=True)
class Limit:
    """A limit on one process or, with none, on the job. `source` is such as "host" or "cgroup"."""

    source: str
    value: int
    unit: str = "bytes"
    process: str | None = None


@dataclass(frozen=True)
class SharedSegment:
    name: str
    size_bytes: int
    resident_bytes: int
    processes: tuple[str, ...]


@dataclass(frozen=True)
class Environment:
    """The packages installed for one Python interpreter, as versions by name."""

    interpreter: str
    version: str | None
    pip: Mapping[str, str]
    conda: Mapping[str, str]


@dataclass(frozen=True)
class Brief:
    """Processes of one name that each lived under a second."""

    name: str
    count: int
    peak_rss_bytes: int


@dataclass(frozen=True)
class Failure:
    """An exception that a step of the recorder survived."""

    step: str
    error: str
    count: int


@dataclass(frozen=True, eq=False)
class Host:
    """The job's part on one machine. `gaps` lists what is missing from its recording."""

    name: str
    boot_id: str = ""
    end_s: float = 0
    processes: tuple[Process, ...] = ()
    job: JobTotals = field(default_factory=JobTotals)
    usage: HostUsage = field(default_factory=HostUsage)
    limits: tuple[Limit, ...] = ()
    segments: tuple[SharedSegment, ...] = ()
    environments: tuple[Environment, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    brief: tuple[Brief, ...] = ()
    marks: tuple[tuple[float, str], ...] = ()
    system: Mapping[str, str] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    stopped_s: float | None = None  # when --for ended the job
    is_live: bool = False  # the recording has no end because its recorder is still running
    # Stretches with no readings, from and to: the disk was full, or the recorder stalled.
    unread_s: tuple[tuple[float, float], ...] = ()
    notes: tuple[Note[object], ...] = ()
    failures: tuple[Failure, ...] = ()

    @property
    def is_covered(self) -> bool:
        """Whether the readings go on to the job's end, or up to now if it still runs."""
        return "readings-stop" not in self.gaps and (self.is_live or "unfinished" not in self.gaps)


@dataclass(frozen=True)
class Period:
    """The interval that --since and --until cut from a run, in seconds from that run's start."""

    since_s: float
    until_s: float
    run_s: float

    @property
    def has_end(self) -> bool:
        return self.until_s >= self.run_s


class EarlierRun(Protocol):
    """A run before a restart. It is read only if needed, and is hashable to allow caching."""

    @property
    def path(self) -> str: ...

    def read(self) -> "Recording": ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Recording:
    """One run of a job, on all its hosts."""

    hosts: tuple[Host, ...]
    command: tuple[str, ...] = ()
    path: str = ""
    started_wall_s: float = 0
    status: int | None = None
    mode: str = "run"  # or watch, ps or pasted
    in_steps: bool = False  # its "times" are step numbers, as in a pasted series
    trace: bool = True
    other_runs: tuple[str, ...] = ()
    # The runs that this one is a restart of, latest first.
    earlier_runs: tuple[EarlierRun, ...] = ()
    pasted: Pasted = field(default_factory=Pasted)
    period: Period | None = None  # if this is only part of the run

    @cached_property
    def processes(self) -> Mapping[str, Process]:
        return {process.id: process for host in self.hosts for process in host.processes}

    def allowing(self, sizes: Mapping[str, int]) -> "Recording":
        """Return a copy with these `--allow` sizes, which override those given at run time."""
        *others, last = self.hosts
        last = replace(last, notes=(*last.notes, Note(ALLOWED, last.end_s, dict(sizes))))
        return replace(self, hosts=(*others, last)) if sizes else self

    @property
    def duration_s(self) -> float:
        return max(host.end_s for host in self.hosts)
