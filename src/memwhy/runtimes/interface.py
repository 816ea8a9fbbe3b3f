"""The `Runtime` base class, whose methods the diagnosis calls, and the types that they return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from memwhy.holder import Holder
from memwhy.model.recording import Host, Limit, Process
from memwhy.model.roles import Launch
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import MIB

# Evidence of a death must come this close to it: the host is read once a second.
NEAR_S = 2.5
# A program may take a while to print its error and shut down after a refusal.
AFTER_REFUSAL_S = 10
# A limit counts as reached at this share of it: the last reading comes a little before the end.
FULL_SHARE = 0.95
# A runtime's caches of code and types vary by about this much as they warm up.
SLACK_BYTES = 2 * MIB
# The noise in post-GC sizes: a runtime's own data varies by a few MiB, and G1 counts in regions of
# about as much.
NOISE_BYTES = 8 * MIB
# The noise in live sizes that a profiler has counted after a full GC.
COUNTED_NOISE_BYTES = MIB
# In advice, this stands for the job's command.
COMMAND = "COMMAND"


@dataclass(frozen=True)
class Caveat:
    """A note for the report on what could not be measured, and how to measure it. Both fields are
    whole sentences."""

    summary: str
    advice: str


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskGroup:
    """The lightweight threads, such as goroutines, that one statement has started."""

    noun: str  # such as "goroutines"
    count: Series
    size: Series  # of their stacks
    site: Site
    words: str  # such as "were started at ..., and wait in ..."
    cure: str


@dataclass(frozen=True, kw_only=True, eq=False)
class ManagedHeap:
    """Memory that a runtime allocates and garbage-collects by itself, as a column of the ledger.

    Its size says nothing of a leak, since it includes garbage. Only `left`, the size after each GC,
    does. A heap with no `used` is not checked for leaks, unless it is `hidden`.
    """

    name: str  # such as "java-heap"
    words: str  # such as "Java heap"
    resident: Series
    pages: Literal["anonymous", "shared"] = "anonymous"
    used: Series = field(default_factory=Series)  # including garbage
    left: Series = field(default_factory=Series)  # just after each GC
    is_counted: bool = False  # `left` has true live sizes, from a profiler
    is_read_late: bool = False  # `left` may have been read at any point of the next cycle
    noise_bytes: float = NOISE_BYTES  # by which `left` may rise with no leak
    promoted: Series = field(
        default_factory=Series
    )  # after young GCs: an upper bound on the live size
    profiler: str = ""  # a command that gives true live sizes, if the job ran without one
    is_located: bool = True  # False if `resident` is only a guess at its part of the process
    capacity_bytes: float = 0  # mapped for the heap, and so may become resident with no allocation
    due_bytes: float = math.inf  # the size at which the next GC is due
    most_wait_s: float = math.inf  # or the time after which a GC is forced
    slack_bytes: float = SLACK_BYTES  # by which `used` may rise without counting as growth
    hidden: Caveat | None = None  # why its collections cannot be seen
    limit: str | None = None  # the source of its own limit
    cure: str = ""
    is_malloced: bool = False  # a finding's `memory` is then "heap", as for any native blocks
    sites: Mapping[Site, float] = field(default_factory=dict)  # shares of its growth, if known
    holders: tuple[Holder, ...] = ()
    tasks: tuple[TaskGroup, ...] = ()

    @property
    def memory(self) -> str:
        return "heap" if self.is_malloced else self.name


@dataclass(frozen=True, kw_only=True, eq=False)
class RuntimeLimit:
    """A limit that a runtime enforces, such as `-Xmx`, and the usage that counts against it."""

    limit: Limit
    title: str  # what runs out, such as "the Java heap"
    setting: str  # what sets it, such as "-Xmx"
    counted: Series
    held: Series  # the part of `counted` that cannot be reclaimed
    heap: str | None = None  # the only heap that counts against it; None if all memory does
    counted_share: float = 1.0  # the share of that heap's growth that counts
    fatal_share: float = 1.0  # of the limit, at which the runtime acts
    death: str = ""  # such as "ran out of Java heap", or "{was} killed by Ray's memory monitor"
    cure: str = ""


@dataclass(frozen=True)
class KnownSegment:
    """Shared memory of a fixed size that a runtime fills."""

    words: str
    cure: str
    full_share: float = 1.0  # from here on the runtime makes room in other ways


class Runtime:
    """What memwhy knows of one runtime. Every method has a default that means "nothing to say", so
    a subclass overrides only those that apply."""

    def role(self, launch: Launch) -> str | None:
        """Return the name of the process's group, where its command would be misleading."""
        return None

    def part(self, launch: Launch, children: Sequence[Launch]) -> str | None:
        """Return the process's function in the job, such as "Ray driver", to show by its name."""
        return None

    def with_names(self, process: Process) -> Process:
        """Return the process with any missing frame names that the runtime can infer."""
        return process

    def heaps(self, process: Process) -> Iterable[ManagedHeap]:
        """Return the heaps that this runtime manages in the process."""
        return ()

    def heap_of(self, site: Site) -> str | None:
        """Return the name of the managed heap that this traced site's memory belongs to."""
        return None

    def is_start_up(self, site: Site) -> bool:
        """Whether the site loads or compiles code, or fills a history of a fixed length."""
        return False

    def kind_of(self, site: Site) -> str | None:
        """Return a name for this site's part of the process's `memory`, outside the heaps."""
        return None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        """Return the cause and cure of a leak at these sites (at least one, largest first)."""
        return None

    def with_callers(self, process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
        """Return bytes by site, with the managed code that called each added to its stack."""
        return sizes

    def remarks(self, process: Process) -> Iterable[Caveat]:
        """Return notes on what could not be read, and on a profiler's cost. They do not affect the
        verdict."""
        return ()

    def settings(self, memory: str, is_leak: bool) -> Mapping[str, str]:
        """Return variables that may shrink the heap named `memory`, for `memwhy try`."""
        return {}

    def warning(self, process: Process) -> str | None:
        """Return a sentence to add to any problem with this process's native memory."""
        return None

    def crash_hint(self, process: Process) -> str | None:
        """Return a sentence on a possible cause of the signal that ended the process."""
        return None

    def packages(self, process: Process) -> Mapping[str, str]:
        """Return the versions of the runtime's own packages, such as jars, by name."""
        return {}

    def segment(self, name: str) -> KnownSegment | None:
        """Describe the shared memory segment of this name, if it is this runtime's."""
        return None

    def bounds(self, host: Host) -> Iterable[RuntimeLimit]:
        """Return the limits that this runtime sets on the host's processes."""
        return ()

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        """Return which of the process's limits, given by source, ended it. An exit status alone is
        not enough evidence."""
        return None

    def blind_spot(self, host: Host) -> Caveat | None:
        """Describe missing evidence, without which the job cannot be called healthy."""
        return None

    def unseen(self, command: Sequence[str]) -> Caveat | None:
        """Describe work that the job's command leaves to processes that are not recorded."""
        return None
