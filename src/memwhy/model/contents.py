"""What `ps --holders` finds in a process's heap. Its fields are the JSON's: see docs/holders.md."""

from dataclasses import dataclass, field

from memwhy.holder import Holder, TypeGrowth
from memwhy.model.report import BlindSpot

FORMAT = 1


@dataclass(frozen=True)
class TypeTotal:
    """The objects themselves, without what they keep. Native types are estimated."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuContents:
    """What a framework has on one CUDA device. `roles` is None if its tensors were not found."""

    device: int
    framework: str
    tensor_bytes: int
    reserved_bytes: int
    roles: dict[str, int] | None = None
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProcessContents:
    """The holders, `other_bytes` and `unplaced_bytes` add up to `live_bytes`."""

    pid: int
    name: str
    managed_heap: str | None  # the runtime whose own heap, which cannot be read, has its objects
    core: str | None = None  # the file that it was read from
    rss_bytes: int | None  # a core file does not say
    live_bytes: int
    free_bytes: int
    holders: tuple[Holder, ...]
    other_bytes: int
    unplaced_bytes: int
    types: tuple[TypeTotal, ...]
    gpus: tuple[GpuContents, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProcessGains:
    """What gained in both halves of some time."""

    pid: int
    name: str
    managed_heap: str | None
    rss_bytes: int
    seconds: float
    gained_bytes: int  # of heap in use, whoever has it
    holders: tuple[Holder, ...]
    types: tuple[TypeGrowth, ...]
    gpu_holders: dict[int, tuple[Holder, ...]] = field(default_factory=dict)  # by CUDA device


@dataclass(frozen=True, kw_only=True)
class GrownHolder(Holder):
    gained_bytes: int


@dataclass(frozen=True, kw_only=True)
class ProcessChange:
    """From one core file to another. `types` has what each type gained."""

    pid: int
    name: str
    managed_heap: str | None
    before_bytes: int  # of heap in use
    after_bytes: int
    holders: tuple[GrownHolder, ...]
    types: tuple[TypeTotal, ...]
    blind_spots: tuple[BlindSpot, ...]


@dataclass(frozen=True, kw_only=True)
class Contents:
    format: int = FORMAT
    processes: tuple[ProcessContents | ProcessGains | ProcessChange, ...]
