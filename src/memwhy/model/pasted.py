"""What only pasted text has: deaths that other tools reported, and how the text was read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the command line takes `Hints` before it loads numpy
    from memwhy.model.gauges import Jvm

SHARE_WHOLE_BYTES = 1 << 30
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
    victims: tuple[str, ...] = ()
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


@dataclass(frozen=True)
class Tasks:
    """The tasks of a scheduler's job, which gives the peak of only the largest."""

    count: int | None  # that share one limit. None if the text does not say
    largest_bytes: int


@dataclass(frozen=True, kw_only=True)
class Pasted:
    deaths: tuple[Death, ...] = ()
    # What a process's size is: RSS, PSS, USS, working set, size, a scheduler's peak, a host's use,
    # the rise of that use where the total is unknown, a Java heap, or the share of one.
    measure: str = "RSS"
    states: Mapping[str, str] = field(default_factory=dict)  # by process, in the tool's words
    # By process. Its size is what all its tasks may have taken or, with no count, the largest's.
    tasks: Mapping[str, Tasks] = field(default_factory=dict)
    # Heaps that are known only as percentages, by process, as if each held SHARE_WHOLE_BYTES.
    shares: Mapping[str, "Jvm"] = field(default_factory=dict)
    assumptions: tuple[tuple[str, str], ...] = ()  # how a figure was read, and how to change that
    skipped_lines: int = 0
    first_skipped: str = ""  # how the first of them starts
