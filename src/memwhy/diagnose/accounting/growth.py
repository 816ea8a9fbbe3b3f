"""Divides the growth of one process's private memory among the columns of its ledger."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch, line_of, site_gains
from memwhy.diagnose.accounting.ledger import (
    FREE_HEAP,
    TRACED,
    Kind,
    ledger_of,
    settle,
)
from memwhy.diagnose.accounting.lines import (
    LEAST_GROWTH_BYTES,
    MAIN_SHARE,
    Lines,
)
from memwhy.diagnose.accounting.pools import without_first_users
from memwhy.diagnose.accounting.work import Work
from memwhy.diagnose.series.floor import LEAST_STEPS, MINOR_SHARE
from memwhy.diagnose.series.trend import Shape, Trend
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site

# A second cause has a finding of its own from this share on. Below it, it is the first's overhead.
SECOND_SHARE = 0.25
_MAINS = ("main", "<module>")


class Cause(Enum):
    SITES = "sites"
    STACKS = "stacks"
    FREE_HEAP = "free heap"
    FREE_PYMALLOC = "free pymalloc"
    UNEXPLAINED = "unexplained"
    # These end by themselves, or are judged apart, so they never count toward another's rate.
    RESERVE = "reserve"
    START_UP = "start-up"
    RUNTIME = "runtime"
    RECLAIMABLE = "reclaimable"


_APART = (Cause.RESERVE, Cause.START_UP, Cause.RUNTIME, Cause.RECLAIMABLE)
_SETTLING = (Cause.FREE_HEAP, Cause.FREE_PYMALLOC, Cause.START_UP)
_CAUSES = {
    Kind.RECLAIMABLE: Cause.RECLAIMABLE,
    Kind.STACKS: Cause.STACKS,
    Kind.RUNTIME: Cause.RUNTIME,
    Kind.POOL: Cause.SITES,
    Kind.FREE_HEAP: Cause.FREE_HEAP,
    Kind.UNEXPLAINED: Cause.UNEXPLAINED,
}


@dataclass(frozen=True)
class Growth:
    process: Process
    trend: Trend
    sites: Mapping[Site, float]
    cause: Cause = Cause.SITES
    unexplained_bytes: float | None = None
    ceiling_bytes: float | None = None
    gpu: Gpu | None = None
    share: float = 1  # of its process's growth
    is_inferred: bool = False  # its cause was not measured, but is what the others leave
    pinned_share: float = 0  # of it, that is free space between its blocks
    is_slack: bool = False  # allocators and compilers settle, so its pace says little of the future


def _of_new_threads(process: Process, sites: Mapping[Site, float]) -> set[Site]:
    """The heap that threads bring with them: all but what the main thread's other lines take."""
    makers = {line_of(process.makers.sites[c]) for c in process.makers.columns("thread")}
    on_main = {s for s in sites if s.caller and any(f.function in _MAINS for f in s.stack)}
    return {site for site in sites if line_of(site) in makers or site not in on_main}


def _sum_of(sites: Mapping[Site, float], chosen: Container[Site]) -> float:
    return sum(size for site, size in sites.items() if site in chosen)


def _without(sites: Mapping[Site, float], unwanted: Container[Site]) -> dict[Site, float]:
    return {site: size for site, size in sites.items() if site not in unwanted}


def _scaled(sites: Mapping[Site, float], total_bytes: float) -> dict[Site, float]:
    factor = min(1.0, total_bytes / (sum(sites.values()) or 1))
    return {site: size * factor for site, size in sites.items()}


def has_sites_during(process: Process, trend: Trend) -> bool:
    return len(process.sites.series([]).between(trend.start_s, trend.end_s)) > 1


def _slack_cause(process: Process, trend: Trend, rest_bytes: float) -> Cause | None:
    """An allocator's own regions grow, and the blocks that are alive in them do not."""
    stretch, enough = Stretch.of(trend), MAIN_SHARE * rest_bytes
    if not has_sites_during(process, trend):
        return None
    if stretch.gain(process.heap.pymalloc) - stretch.gain(process.heap.objects) >= enough:
        return Cause.FREE_PYMALLOC
    free = ledger_of(process).claims.get(FREE_HEAP, Series())
    if len(free.between(trend.start_s, trend.end_s)) > 1:
        return None  # its free heap was measured, and is not the cause
    is_in_malloc = stretch.gain(process.detail.main_heap + process.detail.thread_heaps) >= enough
    return Cause.FREE_HEAP if is_in_malloc or "foreign-malloc" in process.gaps else None


class _Division:
    """What each cause brought over one trend. They add up to its growth."""

    def __init__(self, process: Process, lines: Lines, trend: Trend) -> None:
        self._process, self._lines, self._trend = process, lines, trend
        ledger, stretch = ledger_of(process), Stretch.of(trend)
        gained = without_first_users(process.sites, lines.gained(trend), trend.start_s)
        self.sites: dict[Cause, Mapping[Site, float]] = {
            Cause.RESERVE: site_gains(process.sites, lines.reserves, stretch).all_sites,
            Cause.START_UP: {site: size for site, size in gained.items() if site in lines.start_up},
            Cause.SITES: _without(gained, lines.start_up),
        }
        traced = {cause: sum(sites.values()) for cause, sites in self.sites.items()}
        claims = {part: stretch.gain(series) for part, series in ledger.claims.items()}
        if "foreign-malloc" in process.gaps:  # its pools hold the traced blocks, and its slack
            claims = {part: size for part, size in claims.items() if part.kind is not Kind.POOL}
        table = settle(np.array([trend.growth]), claims | {TRACED: sum(traced.values())})
        self.sizes = dict.fromkeys(Cause, 0.0)
        for cause, size in traced.items():
            self.sizes[cause] = float(table[TRACED][0]) * size / (sum(traced.values()) or 1)
        for part, (size,) in table.items():
            if part.kind in _CAUSES:
                self.sizes[_CAUSES[part.kind]] += float(size)
            if part.kind is Kind.POOL and size:
                pools = site_gains(process.sites, ledger.site_columns[part], stretch).all_sites
                self.sites[Cause.SITES] = {**self.sites[Cause.SITES], **pools}

    def _causes(self) -> tuple[dict[Cause, float], bool]:
        """The causes that get a finding, with what is too small for one added to the largest."""
        process, trend, sizes = self._process, self._trend, dict(self.sizes)
        rest = sizes.pop(Cause.UNEXPLAINED)
        own = {cause: size for cause, size in sizes.items() if cause not in _APART}
        whole = sum(own.values()) + rest
        found = {cause: size for cause, size in own.items() if size >= SECOND_SHARE * whole > 0}
        has_more_threads = Stretch.of(trend).gain(process.memory.threads) >= LEAST_STEPS
        if has_more_threads and Cause.STACKS in found and Cause.SITES in found:
            sites = self.sites[Cause.SITES]
            theirs = _of_new_threads(process, sites)
            self.sites[Cause.SITES] = _without(sites, theirs)
            brought = min(found[Cause.SITES], _sum_of(sites, theirs))
            found[Cause.STACKS] += brought
            found[Cause.SITES] -= brought
            found = {cause: size for cause, size in found.items() if size >= SECOND_SHARE * whole}
        apart = {c: sizes[c] for c in _APART if sizes[c] >= SECOND_SHARE * trend.growth}
        # Loading code and running a heap take pages of their own, which no site shows.
        is_theirs = Cause.RESERVE not in apart and sum(apart.values()) > MAIN_SHARE * rest
        is_slight = whole < MAIN_SHARE * max(LEAST_GROWTH_BYTES, SECOND_SHARE * trend.growth)
        if is_slight or (is_theirs and not found):
            return apart, False
        is_inferred = not found
        if is_inferred:
            found = {_slack_cause(process, trend, whole) or Cause.UNEXPLAINED: whole}
        largest = max(found, key=found.__getitem__)
        found[largest] += whole - sum(found.values())
        return apart | found, is_inferred

    def _ceiling_bytes(self) -> float:
        shares = self._process.sites
        row = shares.index_at(self._trend.end_s)
        untouched = float((shares.reserved - shares.low)[row, self._lines.reserves].sum())
        return self._process.rss.at(float(shares.start_s[row])) + untouched

    def growths(self) -> list[Growth]:
        causes, is_inferred = self._causes()
        growths = []
        for cause, size in causes.items():
            own = self.sites.get(Cause.SITES if cause is Cause.UNEXPLAINED else cause, {})
            sites, share = _scaled(own, size), size / self._trend.growth
            is_traced = cause in (Cause.SITES, Cause.UNEXPLAINED)
            is_mostly_slack = cause is Cause.SITES and sum(sites.values()) < MAIN_SHARE * size
            growth = Growth(
                self._process,
                self._trend.scaled(share),
                sites,
                cause,
                unexplained_bytes=max(0.0, size - sum(sites.values())) if is_traced else None,
                ceiling_bytes=self._ceiling_bytes() if cause is Cause.RESERVE else None,
                share=share,
                is_inferred=is_inferred and cause not in _APART,
                is_slack=cause in _SETTLING or is_mostly_slack,
            )
            growths.append(growth)
        return growths


def _with_pinned_space(growths: list[Growth]) -> list[Growth]:
    """Blocks that pile up leave holes between them. Those are part of the leak."""
    by_cause = {growth.cause: growth for growth in growths}
    leak, free = by_cause.get(Cause.SITES), by_cause.get(Cause.FREE_HEAP)
    if not (leak and free and any(site.kind == "block" for site in leak.sites)):
        return growths
    factor = 1 + free.trend.rate / leak.trend.rate
    if factor * MINOR_SHARE > 1 or leak.trend.shape is not Shape.GROWING:
        return growths
    whole = replace(
        leak,
        trend=leak.trend.scaled(factor),
        share=min(1.0, leak.share + free.share),
        unexplained_bytes=(leak.unexplained_bytes or 0) + (factor - 1) * leak.trend.growth,
        pinned_share=1 - 1 / factor,
    )
    return [whole if growth is leak else growth for growth in growths if growth is not free]


def _is_accounted_for(hidden: Growth, growths: list[Growth], lines: Lines) -> bool:
    """Whether these lines' gain is start-up, or is what another cause has explained already."""
    rates = {growth.cause: growth.trend.rate for growth in growths}
    theirs = _of_new_threads(hidden.process, hidden.sites) if Cause.STACKS in rates else set()
    is_others = _sum_of(hidden.sites, lines.start_up | theirs) > MAIN_SHARE * hidden.trend.growth
    return is_others or rates.get(Cause.RECLAIMABLE, 0) > MAIN_SHARE * hidden.trend.rate


def _divided(process: Process, work: Work) -> list[Growth]:
    lines = Lines(process, work.time.end_s)
    trend = work.trend(process.private, LEAST_GROWTH_BYTES)
    growths = _Division(process, lines, trend).growths() if trend else []
    traced = [growth for growth in growths if growth.cause is Cause.SITES]
    is_plain = any(growth.trend.shape is Shape.GROWING for growth in traced)
    if is_plain or not (found := lines.hidden()):
        return growths
    hidden = Growth(process, *found, unexplained_bytes=0)
    if _is_accounted_for(hidden, growths, lines):
        return growths
    # What the process's size showed less clearly is the same growth, unless it is far larger.
    others = [g for g in growths if g.cause not in (Cause.SITES, Cause.UNEXPLAINED)]
    larger = (g for g in traced if MAIN_SHARE * g.trend.growth > hidden.trend.growth)
    rest = [replace(growth, sites=_without(growth.sites, hidden.sites)) for growth in larger]
    return [*others, *(growth for growth in rest if growth.sites), hidden]


def private_growths(process: Process, work: Work) -> list[Growth]:
    return _with_pinned_space(_divided(process, work))
