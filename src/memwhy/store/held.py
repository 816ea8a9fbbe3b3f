"""One holder, as a `walk` record stores it. Its field names are on disk for good."""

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
