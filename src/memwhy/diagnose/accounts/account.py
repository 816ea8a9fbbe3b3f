"""`Account`: one owner's part of a process's memory, with the evidence on its growth.

The owner may be a container, an allocating line, a runtime's heap, free heap, stacks, shared pages
or a GPU. The builders beside this module make accounts, and `decide` rules on them.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.series.rate import Rate
from memwhy.holder import Holder
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site

# A line identifies an account's cause from this share of its growth on. Below that, which line is
# the largest is mere chance.
LEADING_SHARE = 0.2
# A service's containers may still be warming up for this long, so counts prove no leak sooner.
COUNTED_S = 30
# A pool of threads, tasks or connections that follows its load moves by fewer members than this.
POOL_SWING = 64
# The report's name for the memory that each kind takes up. The others take "heap".
_MEMORY = {
    Kind.STACKS: "stack",
    Kind.SHARED: "shared",
    Kind.SEGMENTS: "shared",
    Kind.PROCESSES: "processes",
    Kind.GPU: "gpu",
}


class Evidence(StrEnum):
    """The strongest evidence for an account's growth."""

    SIZE = "size"
    COUNTS = "counts"  # a container's length, or what walks found that a holder retains
    LOST = "reachability"  # nothing points to the blocks


class Cap(StrEnum):
    """The kind of thing that sets a bound."""

    BUFFER = "buffer"  # already allocated, and being touched
    SEGMENT = "segment"  # shared memory of a fixed size
    CAPACITY = "capacity"  # a container's maximum length
    SETTING = "setting"  # a server's configured size
    ALLOWED = "allowed"  # the user's `--allow`
    CACHE = "cache"  # a GPU allocator's, which is released on demand


class AccountBound(NamedTuple):
    """A known size at which an account's growth stops."""

    cap: Cap
    name: str  # of the container, the setting or the segment
    value: float  # in entries for a capacity, and else in bytes
    room_bytes: float  # what the account can still take when its evidence ends


class Doubt(NamedTuple):
    """A gap in the evidence, in words for the report.

    `reason` continues a sentence about the growth. In `advice`, `{longer}` is replaced by the way
    to record for longer.
    """

    reason: str
    advice: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Account:
    """One owner's growing part of one process's memory."""

    process: Process
    kind: Kind
    size: Series  # the series that `rate` came from; this account has `share` of its growth
    rate: Rate
    share: float = 1
    owner: str | None = None  # a runtime's heap, a region or a holder, where one has a name
    sites: Mapping[Site, float] = field(default_factory=dict)  # the bytes that each gained
    holders: tuple[Holder, ...] = ()
    evidence: Evidence = Evidence.SIZE
    bound: AccountBound | None = None
    doubt: Doubt | None = None
    carried_s: float = 0  # how long its holder grew in earlier processes with this role
    is_repeated: bool = True  # False if the work that takes this memory is seen to run only once
    is_slack: bool = False  # an allocator's or a compiler's overhead, which tends to level off
    is_inferred: bool = False  # its kind was not measured, but is what the others leave
    pinned_share: float = 0  # the share that is free space trapped between its blocks
    members: tuple[Process, ...] = ()  # other processes that it is about
    gpu: Gpu | None = None
    cuda: CudaShare | None = None  # set if the process's own allocator gave figures for the GPU

    @property
    def device(self) -> int | None:
        return self.cuda.device.index if self.cuda else None

    @property
    def memory(self) -> str:
        """The kind of memory that the account takes up, which sets the limits that it can reach."""
        if self.kind is Kind.RUNTIME and self.owner:
            return self.owner
        return "gpu" if self.cuda else _MEMORY.get(self.kind, "heap")

    @property
    def has_firm_evidence(self) -> bool:
        """False for growth that only walks saw, in blocks that are neither lost nor counted."""
        is_counted = any(each.entries is not None or each.state == "lost" for each in self.holders)
        return is_counted or self.kind is not Kind.HOLDER

    @property
    def cause(self) -> Hashable:
        """A key that is equal for the accounts of processes that grow for the same reason.

        They have the same kind and owner, and the same leading line or, if none leads, the same
        role.
        """
        lines = by_line(self.sites)
        line = max(lines, key=lines.__getitem__, default=None)
        is_leading = line and lines[line] > LEADING_SHARE * sum(lines.values())
        place = self.owner, line if is_leading else self.process.group
        return self.kind, self.memory, self.bound and self.bound.cap, place

    @property
    def largest_sites(self) -> list[Site]:
        """The sites by size, but led by one of the largest line, however many stacks that has."""
        lines, sizes = by_line(self.sites), self.sites
        first = max(sizes, key=lambda site: (lines[line_of(site)], sizes[site]), default=None)
        return sorted(sizes, key=lambda site: (site is first, sizes[site]), reverse=True)

    def portion(self, share: float, sites: Mapping[Site, float]) -> "Account":
        """Return an account for `share` of this one's growth, with the given sites."""
        kept = {site: size for site, size in sites.items() if size > 0}
        return replace(self, rate=self.rate.scaled(share), share=self.share * share, sites=kept)
