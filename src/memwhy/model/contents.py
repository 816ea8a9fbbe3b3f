"""The result of `ps --holders`: what is in a process's heap, and what keeps it.

The fields are those of the JSON: see docs/json.md.
"""

from dataclasses import dataclass, field

from memwhy.holder import Holder, TypeGrowth
from memwhy.model.report import BlindSpot

FORMAT = 1


@dataclass(frozen=True)
class TypeTotal:
    """The objects of one type, without what they refer to. Native types are estimated."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class GpuContents:
    """A framework's memory on one CUDA device. `roles` is None if its tensors were not found."""

    device: int
    framework: str
    tensor_bytes: int
    reserved_bytes: int
    roles: dict[str, int] | None = None
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProcessContents:
    """One heap at one moment.

    The holders, `other_bytes` and `unplaced_bytes` add up to `live_bytes`.
    """

    pid: int
    name: str
    managed_heap: str | None  # the runtime, if its objects are in a heap that cannot be read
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
    """The holders and types of a live process that grew in both halves of `seconds`."""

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
    """The difference between two core files. `types` has what each type gained."""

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
