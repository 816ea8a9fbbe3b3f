"""What two walks of a process agreed on. The names of these fields are on disk for good."""

from typing import Literal

from msgspec import Struct


class Held(Struct, omit_defaults=True, kw_only=True):
    state: Literal["kept", "lost", "cycle", "unsure"]
    bytes_per_second: float
    path: tuple[str, ...] = ()
    types: tuple[str, ...] = ()  # of every object from the root on, each with its module
    container_type: str | None = None
    entries: int | None = None
    entries_per_second: float | None = None
    capacity: int | None = None
    object_type: str | None = None
    block_bytes: int | None = None
    package: str | None = None
    traits: tuple[str, ...] = ()  # what else the walk saw that bears on the cure


class Walked(Struct, kw_only=True):
    """The body of a `holders` note: what keeps the blocks that a process gained in one span, which
    began and ended so long before the note was written. Largest first."""

    began_ago_s: float
    ended_ago_s: float
    holders: list[Held]
