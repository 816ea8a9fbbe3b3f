"""Who keeps the memory."""

from dataclasses import dataclass
from typing import Literal

from memwhy.model.series import Column, Readings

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


class Malloc(Readings):
    """Resident bytes in the heaps of glibc's malloc, from a sample of their chunk headers."""

    free = Column()
    live = Column()
