"""Who keeps the memory."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from memwhy.model.series import MAX_SIZE_BYTES, Column, Readings

State = Literal["kept", "lost", "cycle", "unsure"]
# The trait of a container with a capacity whose entries have other references too.
SHARED = "shared"
# A note with a rate outside these bounds is damaged, and is skipped.
ByteRate = Annotated[float, Meta(ge=-MAX_SIZE_BYTES, le=MAX_SIZE_BYTES)]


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
    """One holder in one process, as store/held.py records it."""

    state: State
    bytes_per_second: ByteRate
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


@dataclass(frozen=True, kw_only=True)
class Walked:
    """What keeps the blocks of a span that began and ended so long before its note."""

    began_ago_s: float
    ended_ago_s: float
    holders: tuple[Held, ...]


class Malloc(Readings):
    """Resident bytes in the heaps of glibc's malloc, from a sample of their chunk headers."""

    free = Column()
    live = Column()
