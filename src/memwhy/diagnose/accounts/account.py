"""An account: one owner's part of a process's memory, and the evidence on its growth."""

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

# A line leads an account from this share on. Below it, which line is the largest is mere chance.
LEADING_SHARE = 0.2
# A service's containers may still be warming up for this long, so counts carry no further yet.
COUNTED_S = 30
_MEMORY = {
    Kind.STACKS: "stack",
    Kind.SHARED: "shared",
    Kind.SEGMENTS: "shared",
    Kind.PROCESSES: "processes",
    Kind.GPU: "gpu",
}


class Evidence(StrEnum):
    SIZE = "size"
    COUNTS = "counts"  # a container's length, or what walks found that a holder retains
    LOST = "reachability"  # nothing points to the blocks


class Cap(StrEnum):
    """What sets a bound."""

    BUFFER = "buffer"
    SEGMENT = "segment"
    CAPACITY = "capacity"
    SETTING = "setting"
    ALLOWED = "allowed"
    CACHE = "cache"


class Bound(NamedTuple):
    cap: Cap
    name: str  # of the container, the setting or the segment
    value: float  # in entries for a capacity, and else in bytes
    room_bytes: float  # what the account can still take when its evidence ends


class Doubt(NamedTuple):
    """A gap in the evidence. `advice` may say `{longer}`, for the way to get more of it."""

    reason: str
    advice: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Account:
    process: Process
    kind: Kind
    size: Series  # the series that was estimated, of whose growth this account has `share`
    rate: Rate
    share: float = 1
    owner: str | None = None  # a runtime's heap, a region or a holder, where one has a name
    sites: Mapping[Site, float] = field(default_factory=dict)  # what each gained
    holders: tuple[Holder, ...] = ()
    evidence: Evidence = Evidence.SIZE
    bound: Bound | None = None
    doubt: Doubt | None = None
    carried_s: float = 0  # how long its holder grew in the processes that its role had before
    is_repeated: bool = True  # False if the work that takes this memory is seen to run only once
    is_slack: bool = False  # an allocator's or a compiler's own, which settles
    is_inferred: bool = False  # its kind was not measured, but is what the others leave
    pinned_share: float = 0  # of it, that is free space between its blocks
    members: tuple[Process, ...] = ()  # other processes that it is about
    gpu: Gpu | None = None
    cuda: CudaShare | None = None  # if more is known of it than the driver says

    @property
    def device(self) -> int | None:
        return self.cuda.device.index if self.cuda else None

    @property
    def memory(self) -> str:
        """What it takes up, which says which limits it can reach."""
        if self.kind is Kind.RUNTIME and self.owner:
            return self.owner
        return "gpu" if self.cuda else _MEMORY.get(self.kind, "heap")

    @property
    def cause(self) -> Hashable:
        """Processes share a cause if the same owner or line leads in each, or else the role."""
        lines = by_line(self.sites)
        line = max(lines, key=lines.__getitem__, default=None)
        is_leading = line and lines[line] > LEADING_SHARE * sum(lines.values())
        place = self.owner, line if is_leading else self.process.group
        return self.kind, self.memory, self.bound and self.bound.cap, place

    @property
    def largest_sites(self) -> list[Site]:
        """The first is of the largest line, however many stacks its bytes are spread over."""
        lines, sizes = by_line(self.sites), self.sites
        first = max(sizes, key=lambda site: (lines[line_of(site)], sizes[site]), default=None)
        return sorted(sizes, key=lambda site: (site is first, sizes[site]), reverse=True)

    def portion(self, share: float, sites: Mapping[Site, float]) -> "Account":
        kept = {site: size for site, size in sites.items() if size > 0}
        return replace(self, rate=self.rate.scaled(share), share=self.share * share, sites=kept)
