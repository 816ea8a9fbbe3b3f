"""What only pasted text has: deaths that other tools reported, and how the text was read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Killer = Literal["kernel", "container", "slurm", "ray", "cuda"]


@dataclass(frozen=True)
class Hints:
    """What the user said of the text, where the text itself does not."""

    columns: tuple[str, ...] = ()
    unit_bytes: int | None = None
    meaning: str | None = None  # used, available or gpu
    dates: str | None = None  # day-first or month-first
    decimal: str | None = None  # point or comma


NO_HINTS = Hints()


@dataclass(frozen=True, kw_only=True)
class Death:
    """One kill or refusal at a limit. Processes are given by their ids."""

    killer: Killer
    source: str  # the limit's, as in `Limit`
    victims: tuple[str, ...]
    limit_bytes: int | None = None
    used_bytes: int | None = None  # as the limit counted it
    held: Mapping[str, int] = field(default_factory=dict)  # by process
    parts: Mapping[str, int] = field(default_factory=dict)  # by kind, where the tool tells them
    asker: str | None = None  # the name of the process whose request could not be met
    asked_bytes: int | None = None
    place: str = ""  # the cgroup, the pod, the job or the GPU
    life_s: float | None = None
    restarts: int = 0
    times: int = 1  # deaths of this kind in the text, of which this is the last


@dataclass(frozen=True, kw_only=True)
class Pasted:
    deaths: tuple[Death, ...] = ()
    measure: str = "RSS"  # what a process's size is: RSS, PSS, working set, heap, peak or size
    assumptions: tuple[tuple[str, str], ...] = ()  # how a figure was read, and how to change that
    skipped_lines: int = 0
    first_skipped: str = ""  # such as "line 12"
