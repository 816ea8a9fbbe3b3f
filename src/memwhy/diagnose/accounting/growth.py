"""Splits the growth of one process's private memory by cause. Several kinds of finding read it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from memwhy.diagnose.accounting.attribution import Gains, Stretch, lines_of, site_gains
from memwhy.diagnose.series.trend import (
    LEAST_STEPS,
    WINDOWS,
    Shape,
    Trend,
    find_trend,
    working_life,
)
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import MIB

# An allocator takes memory from the kernel in pieces of up to this size, so less proves nothing.
LEAST_GROWTH_BYTES = MIB
# A cause names the growth if it accounts for this share of it.
MAIN_SHARE = 0.5
# Stacks need less: each thread brings some heap with it too.
STACK_SHARE = 0.25
# Below this many samples, which part of the time they fell in says little.
TELLING_SAMPLES = 30
# A line's growth that RSS does not show must stand this many standard errors above chance.
SIGNIFICANT_ERRORS = 3
EXACT_INTERVALS = 4
MOST_LINES_TRIED = 4
# An allocator that is settling takes this much more than its live blocks need, and then stops.
SETTLING_SHARE = 0.25
# A buffer is a reserve if it had nearly all its size while under this share of it was touched.
# One that grows by doubling is half touched as soon as it is made.
RESERVE_TOUCHED_SHARE = 0.4
ALLOCATED_KINDS = ("block", "object", "mapping", "reservation")


class Cause(Enum):
    SITES = "sites"
    UNEXPLAINED = "unexplained"
    RESERVE = "reserve"
    STACKS = "stacks"
    FREE_HEAP = "free heap"
    FREE_PYMALLOC = "free pymalloc"
    JAVA_HEAP = "java heap"


@dataclass(frozen=True)
class Growth:
    process: Process
    trend: Trend
    sites: Mapping[Site, float]
    cause: Cause = Cause.SITES
    unexplained_bytes: float | None = None
    ceiling_bytes: float | None = None
    gpu: Gpu | None = None


def is_java_heap(site: Site) -> bool:
    """The JVM reserves its heap, metaspace and code cache, and then fills them."""
    library = site.stack[0].library if site.stack else None
    return site.kind == "reservation" and (library or "").endswith("/libjvm.so")


def _is_programs_buffer(site: Site) -> bool:
    """A library that maps memory itself is most likely an allocator, whose reserve has no end."""
    if site.kind != "mapping":
        return site.kind == "block"
    first = site.stack[0] if site.stack else None
    name = (first.library or "").rpartition("/")[2] if first else ""
    return bool(first) and (".so" not in name or name.startswith(("mmap.", "libpython")))


def reserve_columns(process: Process) -> list[int]:
    """The sites whose buffers were allocated at once, and are being touched little by little."""
    shares = process.sites
    found = []
    for column in np.flatnonzero((shares.reserved - shares.low).max(axis=0, initial=0) > MIB):
        resident, reserved = shares.low[:, column], shares.reserved[:, column]
        when_made = resident[np.argmax(reserved >= 0.9 * reserved.max())]
        if when_made < RESERVE_TOUCHED_SHARE * resident.max() and _is_programs_buffer(
            shares.sites[column]
        ):
            found.append(int(column))
    return found


def sample_interval_bytes(process: Process) -> float:
    intervals = process.heap.interval.high
    return float(np.median(intervals)) if len(intervals) else 0


class _Analysis:
    def __init__(self, process: Process) -> None:
        shares = process.sites
        self.process = process
        self.reserves = reserve_columns(process)
        self.java = [column for column, site in enumerate(shares.sites) if is_java_heap(site)]
        apart = {*self.reserves, *self.java}
        self.columns = [c for c in shares.columns(*ALLOCATED_KINDS) if c not in apart]
        self.interval_bytes = sample_interval_bytes(process)

    def gains(self, trend: Trend, columns: list[int] | None = None) -> Gains:
        chosen = self.columns if columns is None else columns
        return site_gains(self.process.sites, chosen, Stretch.of(trend))

    def is_one_phase(self, trend: Trend) -> bool:
        """Growth that passes from one line to another is a job going through its stages."""
        gains = self.gains(trend, self.columns + self.reserves)
        passing = sum(gains.passing.values())
        is_telling = passing > TELLING_SAMPLES * self.interval_bytes or trend.steps == LEAST_STEPS
        return not (is_telling and passing > max(gains.total, MAIN_SHARE * trend.growth))

    def _free_heap(self, trend: Trend, unexplained: float) -> Cause | None:
        process, stretch = self.process, Stretch.of(trend)
        enough = MAIN_SHARE * max(unexplained, trend.growth)
        heap_gain = stretch.gain(process.detail.main_heap + process.detail.thread_heaps)
        free_bytes = process.heap.free.between(trend.start_s, trend.end_s).peak
        if min(unexplained, heap_gain, free_bytes) >= enough:
            return Cause.FREE_HEAP
        arena_gain, object_gain = (
            stretch.gain(each) for each in (process.heap.pymalloc, process.heap.objects)
        )
        return Cause.FREE_PYMALLOC if min(unexplained, arena_gain - object_gain) >= enough else None

    def _is_java(self, trend: Trend) -> bool:
        if self.java:
            gain = Stretch.of(trend).gain(self.process.sites.series(self.java))
            return gain >= MAIN_SHARE * trend.growth
        if not len(self.process.jvm):
            return False
        heap = self.process.detail.low_anonymous
        if heap.peak:
            return Stretch.of(trend).gain(heap) >= MAIN_SHARE * trend.growth
        # All that can be said now is that the JVM's heap has room for this growth.
        return trend.level < self.process.jvm.committed.peak

    def _beyond_chance(self, sites: Mapping[Site, float], trend: Trend) -> dict[Site, float]:
        """The samples of a full cache come and go, so its total wanders by chance."""
        shares, kept = self.process.sites, dict[Site, float]()
        for columns in lines_of(shares, self.columns).values():
            own = {s: sites[s] for s in (shares.sites[c] for c in columns) if s in sites}
            if not own:
                continue
            sizes = shares.series(columns).between(trend.start_s, trend.end_s).low
            wandering = np.sqrt(2 * np.sum(np.diff(sizes).clip(max=0) ** 2))
            error = min(
                wandering, np.sqrt(2 * (sizes.min() if len(sizes) else 0) * self.interval_bytes)
            )
            is_exact = min(s.block_bytes or 0 for s in own) > EXACT_INTERVALS * self.interval_bytes
            if is_exact or sum(own.values()) > SIGNIFICANT_ERRORS * error:
                kept |= own
        return kept

    def explain(self, trend: Trend) -> Growth:
        process, stretch, shares = self.process, Stretch.of(trend), self.process.sites
        gains = self.gains(trend)
        enough = MAIN_SHARE * trend.growth
        telling = (each for each in (gains.firm, gains.sites) if sum(each.values()) >= enough)
        sites = next(telling, gains.all_sites)
        is_slight = trend.total_growth < SETTLING_SHARE * trend.level
        if is_slight:
            sites = self._beyond_chance(sites, trend)
        unexplained = max(0.0, trend.growth - sum(sites.values()))
        growth = Growth(process, trend, sites, Cause.SITES, unexplained)
        reserve = self.gains(trend, self.reserves)
        if sum(reserve.all_sites.values()) >= MAIN_SHARE * trend.growth:
            row = shares.series(self.reserves).index_at(trend.end_s)
            untouched = float((shares.reserved - shares.low)[row, self.reserves].sum())
            ceiling = process.rss.at(float(shares.start_s[row])) + untouched
            return Growth(process, trend, reserve.all_sites, Cause.RESERVE, None, ceiling)
        if self._is_java(trend):
            return Growth(process, trend, {}, Cause.JAVA_HEAP)
        stack_gain = stretch.gain(process.detail.stacks)
        has_more_threads = stretch.gain(process.memory.threads) >= LEAST_STEPS
        if stack_gain >= (STACK_SHARE if has_more_threads else MAIN_SHARE) * trend.growth:
            return Growth(process, trend, {}, Cause.STACKS)
        if unexplained < MAIN_SHARE * trend.growth:
            return growth
        if cause := self._free_heap(trend, unexplained):
            return replace(growth, cause=cause, unexplained_bytes=None)
        # Under a replacement malloc, what bypassed the hooks shows as that allocator's mappings.
        pools = self.gains(trend, shares.columns("pool")).all_sites
        if sum(sites.values()) < 0.1 * trend.growth < sum(pools.values()):
            sites = pools
        unexplained = max(0.0, trend.growth - sum(sites.values()))
        # Beside a large heap, a minor share of a slight growth can be the samples' own wandering.
        least_share = MAIN_SHARE if is_slight else STACK_SHARE
        cause = Cause.SITES if unexplained < (1 - least_share) * trend.growth else Cause.UNEXPLAINED
        return Growth(process, trend, sites, cause, unexplained)

    def _line_trend(self, columns: list[int], end_s: float) -> Trend | None:
        series = self.process.sites.series(columns).between(self.process.start_s, end_s)
        level = float(np.median(series.low[-3:])) if len(series) else 0
        error = np.sqrt(2 * level * self.interval_bytes)
        blocks = [self.process.sites.sites[column].block_bytes or 0 for column in columns]
        # Blocks far above the interval are all sampled, so their total has no error.
        is_exact = min(blocks) > EXACT_INTERVALS * self.interval_bytes
        least = max(2 * LEAST_GROWTH_BYTES, 0 if is_exact else SIGNIFICANT_ERRORS * error)
        trend = find_trend(series, least, WINDOWS[:1])
        is_clear = trend and (trend.steps or trend.rate_error < trend.rate)
        return trend if trend and is_clear and trend.shape is Shape.GROWING else None

    def hidden_leak(self) -> Growth | None:
        """Lines that keep gaining, though something larger hides that in the process's size."""
        process, shares = self.process, self.process.sites
        if len(shares) < 2 or not self.columns:
            return None
        end_s = float(shares.start_s[-1])
        late = Stretch(end_s - WINDOWS[0] * float(np.ptp(shares.start_s)), end_s)
        lines = lines_of(shares, self.columns)
        reach = {
            line: shares.series(columns).peak - shares.series(columns).at(late.start_s)
            for line, columns in lines.items()
            if line
        }
        candidates = sorted(reach, key=reach.__getitem__, reverse=True)[:MOST_LINES_TRIED]
        columns = [
            column
            for line in candidates
            if reach[line] >= 2 * LEAST_GROWTH_BYTES and self._line_trend(lines[line], end_s)
            for column in lines[line]
        ]
        trend = self._line_trend(columns, end_s) if columns else None
        if trend is None or self.gains(trend).drained > MAIN_SHARE * trend.growth:
            return None  # the memory only moved from one line to another
        if process.is_fork and _is_still(process.private, trend):
            return None  # it replaced blocks that it inherited, which no sample stands for
        return Growth(process, trend, self.gains(trend, columns).all_sites, Cause.SITES, 0)


def _is_still(series: Series, trend: Trend) -> bool:
    part = series.between(trend.start_s, trend.end_s)
    return not len(part) or float(np.ptp(part.low)) < MAIN_SHARE * trend.growth


def _steady_per_step(process: Process, steps: Series) -> bool:
    """A job whose steps take ever longer leaks more slowly by the clock, but no less."""
    life = working_life(process.private)
    counts = np.interp(life.start_s, steps.start_s, steps.low)
    counts, first = np.unique(counts, return_index=True)
    trend = find_trend(Series.of_points(counts, life.low[first]), LEAST_GROWTH_BYTES)
    return trend is not None and trend.shape is Shape.GROWING


def private_growths(process: Process, steps: Series | None) -> list[Growth]:
    analysis = _Analysis(process)
    trend = find_trend(process.private, LEAST_GROWTH_BYTES, accept=analysis.is_one_phase)
    if trend and trend.shape is Shape.SLOWING and steps:
        is_steady = _steady_per_step(process, steps)
        trend = replace(trend, shape=Shape.GROWING) if is_steady else trend
    growths = [analysis.explain(trend)] if trend else []
    if growths and growths[0].cause is Cause.SITES and trend and trend.shape is Shape.GROWING:
        return growths
    hidden = analysis.hidden_leak()
    if hidden and growths and growths[0].cause is Cause.STACKS:
        is_threads_own = hidden.trend.rate < growths[0].trend.rate * MAIN_SHARE
        return growths if is_threads_own else [*growths, hidden]
    return [*growths, hidden] if hidden else growths
