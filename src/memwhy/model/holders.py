"""Who keeps the memory."""

from dataclasses import dataclass
from typing import Literal

State = Literal["kept", "lost", "cycle", "unsure"]


@dataclass(frozen=True, kw_only=True)
class Holder:
    """What points to the blocks that pile up. The path is names from the code, root first.

    If they are `kept`, the path's first string names the container, or else the variable.
    """

    state: State
    path: tuple[str, ...]
    container_type: str | None
    entries: int | None
    entries_per_second: float | None = None
    capacity: int | None
    object_type: str | None
    block_bytes: int | None = None
    package: str | None
    share: float
    processes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Held:
    """One holder in one process, as it was recorded. docs/format.md describes the fields."""

    state: State
    bytes_per_second: float
    path: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    container_type: str | None = None
    entries: int | None = None
    entries_per_second: float | None = None
    capacity: int | None = None
    object_type: str | None = None
    block_bytes: int | None = None
    package: str | None = None
    traits: tuple[str, ...] = ()


@dataclass(frozen=True)
class Walk:
    """What two walks of a process agreed on, about the blocks that it gained in this span."""

    start_s: float
    end_s: float
    holders: tuple[Held, ...]
