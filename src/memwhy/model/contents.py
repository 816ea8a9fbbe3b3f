"""What one look finds in a process's heap. Its fields are the JSON's: see docs/holders.md."""

from dataclasses import dataclass
from typing import Literal

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Keeper:
    """A container or a root, or else all that is lost, or in cycles. Its bytes are estimated."""

    state: Literal["kept", "lost", "cycle"]
    path: tuple[str, ...]
    container_type: str | None
    entries: int | None
    capacity: int | None
    object_type: str | None
    package: str | None
    retained_bytes: int


@dataclass(frozen=True)
class TypeTotal:
    """The objects themselves, without what they keep. Native types are estimated."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ProcessContents:
    """The holders, `other_bytes` and `unplaced_bytes` add up to `live_bytes`."""

    pid: int
    name: str
    rss_bytes: int
    live_bytes: int
    free_bytes: int
    holders: tuple[Keeper, ...]
    other_bytes: int
    unplaced_bytes: int
    types: tuple[TypeTotal, ...]


@dataclass(frozen=True, kw_only=True)
class Contents:
    format: int = FORMAT
    processes: tuple[ProcessContents, ...]
