"""The parts of the model that only pasted text has.

These are the out-of-memory deaths that other tools reported, and how the text was interpreted.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal

from memwhy.model.thread import Span, Thread, Unread

if TYPE_CHECKING:  # the command line takes `Hints` before it loads numpy
    from memwhy.model.recording import Recording
    from memwhy.model.series import Readings

# A heap that is known only in percent is modelled as if 100% were this size.
SHARE_WHOLE_BYTES = 1 << 30
# Tools round their figures, so a total is above its host's memory only beyond this factor.
HOST_SLACK = 1.1
Killer = Literal[
    "kernel",
    "container",
    "slurm",
    "ray",
    "cuda",
    "java",
    "node",
    "go",
    "numpy",
    "tensorflow",
    "xla",
]
# These raise an error in the program, which gives its own words and figures.
RUNTIMES = ("java", "node", "go", "numpy", "tensorflow", "xla")


@dataclass(frozen=True)
class Hints:
    """The user's flags on how to read a text that is ambiguous."""

    columns: tuple[str, ...] = ()
    unit_bytes: int | None = None
    meaning: str | None = None  # used, available or gpu
    dates: str | None = None  # day-first or month-first
    decimal: str | None = None  # point or comma


NO_HINTS = Hints()


@dataclass(frozen=True)
class Death:
    """One OOM kill, or one failed allocation at a limit. Processes are given by their ids."""

    killer: Killer
    source: str  # which limit it was, as in `Limit.source`
    limit_bytes: int | None = None
    used_bytes: int | None = None  # as the limit counted it
    asked_bytes: int | None = None
    _: KW_ONLY
    victims: tuple[str, ...] = ()
    held: Mapping[str, int] = field(default_factory=dict)  # by process
    parts: Mapping[str, int] = field(default_factory=dict)  # by kind, where the tool tells them
    asker: str | None = None  # the name of the process whose request could not be met
    place: str = ""  # the cgroup, the pod, the job or the GPU
    caller: str = ""  # the innermost frame of the program's own code, with its file and line
    subject: str = ""  # the array or the tensor that was asked for
    life_s: float | None = None
    restarts: int = 0
    times: int = 1  # deaths of this kind in the text, of which this is the last


@dataclass(frozen=True)
class SchedulerTasks:
    """The tasks of a scheduler's job. The scheduler reports the peak of only the largest."""

    count: int | None  # how many share one limit; None if the text does not say
    largest_bytes: int


@dataclass(frozen=True, kw_only=True)
class Pasted:
    """All that was read from a pasted text besides its series. It is empty for a real recording."""

    deaths: tuple[Death, ...] = ()
    # What a process's size is: RSS, PSS, USS, working set, size, a scheduler's peak, a host's use,
    # the rise of that use where the total is unknown, a Java heap, the share of one, or what a JVM
    # has committed.
    measure: str = "RSS"
    states: Mapping[str, str] = field(default_factory=dict)  # by process, in the tool's words
    # By process. The process's size is then the most that all its tasks may have taken or, with no
    # count, the largest task's.
    tasks: Mapping[str, SchedulerTasks] = field(default_factory=dict)
    # Heaps that are known only as percentages, by process, as if each held SHARE_WHOLE_BYTES.
    shares: Mapping[str, "Readings"] = field(default_factory=dict)
    assumptions: tuple[tuple[str, str], ...] = ()  # how a figure was read, and how to change that
    skipped_lines: int = 0
    first_skipped: str = ""  # how the first of them starts
    containers: tuple[str, ...] = ()  # the processes that stand for whole containers
    categories: Mapping[str, int] = field(default_factory=dict)  # sizes with labels, and no order
    host_bytes: int | None = None  # as the %MEM of `ps` implies
    has_old_collections: bool | None = None  # whether a GC log has any old-generation collection
    preallocated_bytes: int | None = None  # what TensorFlow set aside on a GPU
    # If the text is a thread of several runs: the heading or sentence above this run, and its
    # lines.
    label: str = ""
    lines: tuple[Span, ...] = ()
    unread: tuple[Unread, ...] = ()
    others: tuple["Recording", ...] = ()  # the text's later runs, until they have been compared
    thread: Thread | None = None  # the result of that comparison
