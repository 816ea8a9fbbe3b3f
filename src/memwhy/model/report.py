"""The result of a diagnosis. Its fields are those of the JSON: see docs/json.md."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from memwhy.holder import Holder, TypeGrowth
from memwhy.model.ending import Ending
from memwhy.model.thread import Thread

FORMAT = 1

Verdict = Literal["problem", "healthy", "inconclusive"]
Severity = Literal["problem", "note"]


@dataclass(frozen=True)
class Caller:
    """The innermost frame of the user's own code, with the text of its line."""

    file: str
    line: int | None
    function: str | None
    source: str | None


@dataclass(frozen=True)
class StackFrame:
    """One frame. A Python frame has no `library`. `folded` marks the interpreter, libc and such."""

    function: str | None
    file: str | None
    line: int | None
    library: str | None
    offset: int | None
    folded: bool


@dataclass(frozen=True)
class ReportedSite:
    """Where memory was allocated. `stack` is innermost first, Python and native merged."""

    bytes: int
    error_bytes: int | None
    block_bytes: int | None
    count: int | None
    caller: Caller | None
    package: str | None
    version: str | None
    object_type: str | None
    processes: tuple[str, ...]
    stack: tuple[StackFrame, ...]
    _: KW_ONLY
    call: str | None = None  # the library's public Python call beneath `caller`
    call_package: str | None = None
    has_several_sizes: bool = False  # its blocks differ in size, and `block_bytes` is one of them
    is_tensor: bool = False  # on a GPU
    is_inferred: bool = False  # the line made no traced call, but ran while a pool's pages filled


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A cure that needs no change to the code: variables to set, or a package to upgrade."""

    cure: str
    settings: dict[str, str] = field(default_factory=dict)
    package: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause, with the ids of the processes that it concerns. Rates are summed over them."""

    severity: Severity
    kind: str
    memory: str
    processes: tuple[str, ...]
    victims: tuple[str, ...] = ()
    began_seconds: float | None = None
    # How long the same holder grew in earlier processes with this role.
    carried_seconds: float | None = None
    growth_bytes: int | None = None
    bytes_per_second: float | None = None
    rate_interval: tuple[float, float] | None = None
    bytes_per_step: float | None = None
    limit: str | None = None
    seconds_to_limit: float | None = None
    ceiling_bytes: int | None = None
    unexplained_bytes: int | None = None
    summary: str
    advice: str
    sites: tuple[ReportedSite, ...] = ()
    holders: tuple[Holder, ...] = ()
    types: tuple[TypeGrowth, ...] = ()  # types that pile up with no known container
    libraries: tuple[str, ...] = ()  # the packages that are involved, the likeliest first
    suspect_package: str | None = None  # the package that leaked, so is worth bisecting
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class PeakPart:
    """The bytes of one kind of memory at the peak. A `runtime` or a `pool` has a name."""

    kind: str
    bytes: int
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class PeakHolder:
    """A variable that was alive at the peak. `last_used_line` is None if it may still be needed."""

    path: tuple[str, ...]
    bytes: int
    process: str
    last_used_line: int | None
    made_at: Caller | None
    object_type: str | None


@dataclass(frozen=True, kw_only=True)
class Deletion:
    """A `del` that is safe to add, and the process's peak with it and those listed before it."""

    process: str
    name: str
    file: str
    after_line: int
    is_after_block: bool  # it goes after the block that ends there, at that block's indentation
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A statement of the main thread, named for the function that it calls.

    `spans` has the times of the first and the last reading for each time that it was seen running.
    """

    process: str
    name: str | None
    caller: Caller
    spans: tuple[tuple[float, float], ...]
    times: int
    seconds: float
    peak_bytes: int
    left_bytes: int


@dataclass(frozen=True)
class ReportedHost:
    """The job's peak on one host, and the host's memory at that moment."""

    name: str
    peak_bytes: int | None
    total_bytes: int | None
    available_bytes: int | None
    free_bytes: int | None
    cached_bytes: int | None
    shared_bytes: int | None


@dataclass(frozen=True)
class ReportedLimit:
    """A limit in force, and the job's `peak` as that limit counts it."""

    id: str
    host: str
    process: str | None
    source: str
    unit: str
    value: int
    peak: int | None
    explanation: str | None
    title: str | None = None  # what runs out, for a runtime's own limit
    setting: str | None = None  # the option that sets that limit


@dataclass(frozen=True)
class Library:
    """A library or other mapped file."""

    path: str
    shared_bytes: int
    private_bytes: int


@dataclass(frozen=True)
class ReportedProcess:
    """One process. `memory` is its PSS by kind, after start-up and before shutdown."""

    id: str
    host: str
    pid: int
    label: str
    group: str
    command: tuple[str, ...]
    peak_rss_bytes: int | None
    traced: bool
    exit_code: int | None
    signal: int | None
    left_running: bool
    rss_bytes: int | None
    pss_bytes: int | None
    memory: dict[str, int]
    libraries: tuple[Library, ...]


@dataclass(frozen=True)
class Group:
    """The processes with one role, what one more would cost, and how many more would fit."""

    name: str
    size: int
    marginal_bytes: int | None
    marginal_gpu_bytes: int | None
    more_that_fit: int | None
    pss_bytes: int | None
    memory: dict[str, int]
    libraries: tuple[Library, ...]


@dataclass(frozen=True)
class ReportedSegment:
    """Shared memory at its largest, and the ids of the processes that map it."""

    host: str
    name: str
    size_bytes: int
    resident_bytes: int
    processes: tuple[str, ...]


@dataclass(frozen=True)
class GpuOutsider:
    """A process on the GPU that is not the job's. With no pid, it is what the driver's list of
    processes does not explain."""

    pid: int | None
    name: str
    peak_bytes: int


@dataclass(frozen=True)
class ReportedGpu:
    """A device or a MIG instance. `processes` maps ids to peak bytes, None if withheld."""

    host: str
    uuid: str
    name: str
    label: str
    total_bytes: int | None
    peak_bytes: int | None
    processes: dict[str, int | None]
    opened: dict[str, float]
    outsiders: tuple[GpuOutsider, ...]


@dataclass(frozen=True, kw_only=True)
class GpuShare:
    """One process's use of one CUDA device at its largest.

    `roles` and `holders` come from a snapshot of its tensors at `looked_seconds`.
    """

    process: str
    device: int  # as the process numbers it
    gpu: str | None  # the `uuid` of one of the report's `gpus`
    label: str
    framework: str | None
    tensor_bytes: int | None
    cache_bytes: int | None
    other_bytes: int | None  # the context, libraries and direct allocations
    sites: tuple[ReportedSite, ...]
    looked_seconds: float | None
    roles: dict[str, int]
    holders: tuple[Holder, ...]

    @property
    def needed_bytes(self) -> int:
        """The size without the framework's cache, which is released when the device is full."""
        return (self.tensor_bytes or 0) + (self.other_bytes or 0)

    @property
    def known_bytes(self) -> int:
        return self.needed_bytes + (self.cache_bytes or 0)


@dataclass(frozen=True, kw_only=True)
class ReportedAccount:
    """One owner's part of a process, and the rule that decided its `state`."""

    process: str
    kind: str
    owner: str | None
    bytes: int
    bytes_per_second: float | None  # None if it does not grow
    evidence: str
    state: str
    rule: str


@dataclass(frozen=True)
class BlindSpot:
    """Something that could not be seen, and how to see it."""

    summary: str
    advice: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """The diagnosis of one run. Sizes are bytes, times are seconds, and None is unknown."""

    format: int = FORMAT
    verdict: Verdict
    summary: str
    # The slowest steady leak that would have shown, if the job is healthy.
    detection_floor_bytes_per_second: float | None = None
    detection_floor_bytes_per_step: float | None = None  # for a series that has steps and no times
    command: tuple[str, ...]
    duration_seconds: float | None
    ending: Ending
    peak_bytes: int | None
    peak_seconds: float | None = None
    peak_parts: tuple[PeakPart, ...] = ()
    peak_caller: Caller | None = None  # the line on which the largest process came to its peak
    peak_holders: tuple[PeakHolder, ...] = ()
    is_peak_seen: bool | None = None  # False if the snapshots of holders missed the peak itself
    deletions: tuple[Deletion, ...] = ()
    stages: tuple[Stage, ...] = ()
    request_bytes: int | None
    request_explanation: str | None = None  # why it is far above the peak
    request_per_rank_bytes: int | None = None
    findings: tuple[Finding, ...]
    blind_spots: tuple[BlindSpot, ...]
    peak_sites: tuple[ReportedSite, ...]
    hosts: tuple[ReportedHost, ...]
    limits: tuple[ReportedLimit, ...]
    processes: tuple[ReportedProcess, ...]
    groups: tuple[Group, ...]
    segments: tuple[ReportedSegment, ...]
    gpus: tuple[ReportedGpu, ...]
    gpu_shares: tuple[GpuShare, ...] = ()
    accounts: tuple[ReportedAccount, ...] = ()  # only with `--explain`
    thread: Thread | None = None  # only for a pasted text of several blocks
