"""Who keeps the memory."""

from dataclasses import dataclass
from typing import Literal

State = Literal["kept", "lost", "cycle", "unsure"]


@dataclass(frozen=True, kw_only=True)
class Holder:
    """What points to the blocks that pile up. The path is names from the code, root first."""

    state: State
    path: tuple[str, ...]
    container_type: str | None
    entries: int | None
    capacity: int | None
    object_type: str | None
    package: str | None
    share: float
    processes: tuple[str, ...]
