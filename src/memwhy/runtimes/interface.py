"""What a runtime can say about itself. Each answer has a default that says nothing."""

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
# A runtime's caches of code and types settle by about this much.
SLACK_BYTES = 2 * MIB
# What a runtime keeps for itself settles by a few MiB, and G1 counts in regions of about as much.
NOISE_BYTES = 8 * MIB
# The same, for sizes that a profiler has counted after a full collection.
COUNTED_NOISE_BYTES = MIB
# In advice, this stands for the job's command.
COMMAND = "COMMAND"


@dataclass(frozen=True)
class Unseen:
    """What could not be seen, and how to see it. Each is a sentence."""

    summary: str
    advice: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Tasks:
    """A runtime's light threads that one statement has started."""

    noun: str  # such as "goroutines"
    count: Series
    size: Series  # of their stacks
    site: Site
    words: str  # such as "were started at ..., and wait in ..."
    cure: str


@dataclass(frozen=True, kw_only=True, eq=False)
class ManagedHeap:
    """Memory that a runtime hands out and collects by itself. It is a column of the ledger.

    Its size says nothing of a leak, as garbage waits for the collector. Only what each
    collection `left` does. A heap with no `used` needs no judging, unless it is `hidden`.
    """

    name: str  # such as "java-heap"
    words: str  # such as "Java heap"
    resident: Series
    pages: Literal["anonymous", "shared"] = "anonymous"
    used: Series = field(default_factory=Series)  # with its garbage
    left: Series = field(default_factory=Series)  # just after each collection
    is_counted: bool = False  # a profiler has made `left` the true live sizes
    is_read_late: bool = False  # `left` may have been read at any point of the next cycle
    noise_bytes: float = NOISE_BYTES  # by which `left` may rise with no leak
    promoted: Series = field(default_factory=Series)  # after young collections: an upper bound
    profiler: str = ""  # a command that gives true live sizes, if the job ran without one
    is_located: bool = True  # False if `resident` is only a guess at its part of the process
    capacity_bytes: float = 0  # that it has mapped for use, and may touch unseen
    due_bytes: float = math.inf  # the size at which the next collection comes
    most_wait_s: float = math.inf  # or the time after which it does
    slack_bytes: float = SLACK_BYTES  # by which `used` may rise without filling
    hidden: Unseen | None = None  # why its collections cannot be seen
    limit: str | None = None  # the source of its own limit
    cure: str = ""
    is_malloced: bool = False  # a finding's `memory` is then "heap", as for any native blocks
    sites: Mapping[Site, float] = field(default_factory=dict)  # shares of its growth, if known
    holders: tuple[Holder, ...] = ()
    tasks: tuple[Tasks, ...] = ()

    @property
    def memory(self) -> str:
        return "heap" if self.is_malloced else self.name


@dataclass(frozen=True, kw_only=True, eq=False)
class Bound:
    """A limit that a runtime sets."""

    limit: Limit
    title: str  # what runs out, such as "the Java heap"
    setting: str  # what sets it, such as "-Xmx"
    counted: Series
    held: Series  # what of that cannot make way
    heap: str | None = None  # the only heap that counts against it; None if all memory does
    counted_share: float = 1.0  # of that heap's growth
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
    def role(self, launch: Launch) -> str | None:
        """The name of the process's group, where the runtime knows better than its command."""
        return None

    def part(self, launch: Launch, children: Sequence[Launch]) -> str | None:
        """What the process does for the job, to be shown beside its name."""
        return None

    def with_names(self, process: Process) -> Process:
        """With the names that its frames lack and that the runtime can infer."""
        return process

    def heaps(self, process: Process) -> Iterable[ManagedHeap]:
        return ()

    def heap_of(self, site: Site) -> str | None:
        """The name of the heap whose memory this traced site is."""
        return None

    def is_start_up(self, site: Site) -> bool:
        """Whether the site loads or compiles code, or fills a history of a fixed length."""
        return False

    def kind_of(self, site: Site) -> str | None:
        """A name for this site's part of the process's `memory`, apart from the heaps."""
        return None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        """The cause and cure of a leak at these sites, largest first. There is at least one."""
        return None

    def with_callers(self, process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
        """These native sites, with the frames of the runtime's own code that called them."""
        return sizes

    def remarks(self, process: Process) -> Iterable[Unseen]:
        """What could not be named, and what a profiler did to the job. Neither is a doubt."""
        return ()

    def settings(self, memory: str, is_leak: bool) -> Mapping[str, str]:
        """Variables that may make a heap of this name smaller, for `memwhy try`."""
        return {}

    def warning(self, process: Process) -> str | None:
        """A sentence to add to any problem with this process's native memory."""
        return None

    def crash_hint(self, process: Process) -> str | None:
        """A sentence on a possible cause of the signal that ended the process."""
        return None

    def packages(self, process: Process) -> Mapping[str, str]:
        """The versions of the runtime's own kind of package, by name."""
        return {}

    def segment(self, name: str) -> KnownSegment | None:
        return None

    def bounds(self, host: Host) -> Iterable[Bound]:
        return ()

    def fatal_bound(self, process: Process, bounds: Mapping[str, Bound]) -> Bound | None:
        """Which of the bounds over it, by source, ended a process. A status is no evidence."""
        return None

    def blind_spot(self, host: Host) -> Unseen | None:
        """Evidence that is missing, and without which the job is not known to be healthy."""
        return None

    def unseen(self, command: Sequence[str]) -> Unseen | None:
        """Work that the job's command leaves to processes that are not recorded."""
        return None
