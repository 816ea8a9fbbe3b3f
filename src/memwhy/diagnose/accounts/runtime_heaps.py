"""Builds the accounts for garbage-collected heaps, which a runtime manages by itself.

Such a heap grows between GCs whether or not anything leaks, and its RSS may hardly move. So only
its size just after a GC, `heap.left`, is evidence. With too few GCs, the heap cannot be judged yet.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memwhy.diagnose.accounting.job import ENOUGH_S
from memwhy.diagnose.accounting.ledger import Kind, cached_weakly, ledger_of
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.accounts.tasks import piling_tasks, with_tasks
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import (
    MIN_STEPS,
    MINOR_SHARE,
    Floor,
    deepest_fall,
    lasting,
)
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import Array, Series
from memwhy.runtimes import ManagedHeap
from memwhy.runtimes.collections import (
    LOADING_S,
    MANY_COLLECTIONS,
    START_UP_SHARE,
    SURVIVING_SHARE,
    recent,
)
from memwhy.runtimes.curves import values_at
from memwhy.runtimes.interface import NOISE_BYTES
from memwhy.units import DAY_S

# GCs are evidence for a life of up to this many times the span that they cover.
EVIDENCE_SPAN_FACTOR = 5
# Growth must exceed this multiple of the upper quartile of what GCs left above the floor.
SCATTER_FACTOR = 2
# A rise is steady if each of so many parts of its time is within this factor of the mean pace.
PARTS, PACE_FACTOR = 6, 3
# From the end of a warm-up on, a rise must have been steady at each of these ages. An age counts
# only if there had been a GC after the first third of the warm-up.
WARM_UP_S = 120
CHECKED_AGES_S = np.geomspace(WARM_UP_S, 30 * DAY_S, 200)


def _late_pace(sizes: Series) -> float:
    """Return the bytes a second that at least two sizes gained in the later half of their time."""
    first = min(sizes.index_at(float(sizes.start_s[[0, -1]].mean())), len(sizes) - 2)
    return float((sizes.low[-1] - sizes.low[first]) / (sizes.start_s[-1] - sizes.start_s[first]))


@cached_weakly
def _floor_of(heap: ManagedHeap) -> Series:
    """Return the sizes that GCs left and no later GC went below, as a leak survives them all.

    A GC during a large request leaves far more, and is left out. The last few have too few after
    them to tell. They are left out if they jump, by no more than the heap has been seen to free.
    """
    sizes = lasting(heap.left.low)
    is_kept = heap.left.low - sizes < heap.noise_bytes
    is_kept &= np.diff(heap.left.start_s, append=np.inf) > 0  # a log may give two GCs one time
    floor = Series.of_points(heap.left.start_s[is_kept], sizes[is_kept])
    for index in range(max(1, len(floor) - MANY_COLLECTIONS // 2 - 1), len(floor) - 1):
        before = floor.between(-np.inf, floor.start_s[index])
        usual_bytes = PACE_FACTOR * _late_pace(before) * np.diff(floor.start_s)[index]
        has_jumped = np.diff(floor.low)[index] > usual_bytes + heap.noise_bytes
        if has_jumped and floor.low[-1] - floor.low[index] < deepest_fall(heap.used.low):
            return before
    return floor


def noise_of(heap: ManagedHeap) -> float:
    """Return the size that growth must exceed to stand out from the scatter between GCs."""
    excess = np.zeros(0) if heap.is_read_late else heap.left.low - lasting(heap.left.low)
    scatter_bytes = SCATTER_FACTOR * float(np.quantile(excess, 0.75)) if len(excess) else 0
    return max(heap.noise_bytes, scatter_bytes)


def _is_dense(heap: ManagedHeap) -> bool:
    """Whether the GCs are so many that they show the heap's floor by themselves."""
    return len(heap.left) >= MANY_COLLECTIONS and len(recent(heap.left, heap.used)) > MIN_STEPS


@cached_weakly
def live_of(heap: ManagedHeap) -> Series:
    """Estimate the live size at each reading of the heap, from what its GCs left.

    Growth is interpolated between GCs and extrapolated after the last, but never past the heap's
    own size.
    """
    left, times_s = _floor_of(heap), heap.used.start_s
    if len(left) <= 1:
        return Series.of_points(times_s, np.full(len(times_s), left.peak))
    if _is_dense(heap) and heap.is_read_late:  # `estimate` finds the floor of a sawtooth
        return Series.of_points(times_s, values_at(heap.left, times_s))
    pace = _late_pace(left)
    sizes = np.interp(times_s, left.start_s, left.low) + pace * (times_s - left.start_s[-1]).clip(0)
    most = np.inf if heap.is_counted else np.maximum.accumulate(heap.used.high)
    return Series.of_points(times_s, np.minimum(sizes, most))


def loaded_s_of(heap: ManagedHeap, work: Work, end_s: float = np.inf) -> float:
    """Return when the program had loaded its data and begun to serve, as judged at `end_s`."""
    first_s, last_s = map(float, heap.used.start_s[[0, -1]])
    life_s = min(end_s, last_s) - first_s
    loading_s = max(min(LOADING_S, START_UP_SHARE * life_s), MINOR_SHARE * life_s)
    return max(first_s + loading_s, work.ready_s)


def _stale_age_s(heap: ManagedHeap) -> float:
    """Return the age before which GCs are no evidence for the heap's whole life."""
    return float(np.ptp(heap.used.start_s)) / EVIDENCE_SPAN_FACTOR


def _keeps_pace(paces: Array, mean_pace: float) -> NDArray[np.bool_]:
    return (PACE_FACTOR * paces > mean_pace) & (paces < PACE_FACTOR * mean_pace)


def _steady_floor(bound: Series, since_s: float) -> Floor | None:
    """Return the floor of an upper bound on the live size, if it rises steadily from `since_s` on.

    A leak adds about as much to every part of the time, and large requests add to only a few. The
    last reading may be left out, as nothing shows yet whether it came during such a request.
    """
    first = min(int(bound.start_s.searchsorted(since_s)), max(0, len(bound) - 2))
    times_s, sizes = bound.start_s[first:], lasting(bound.low[first:])
    floors = (Floor(times_s[:end], sizes[:end]) for end in (None, -1) if len(sizes[:end]) > 1)
    return next((x for x in floors if _keeps_pace(x.gains(PARTS), x.growth / PARTS).all()), None)


def steady_rise(heap: ManagedHeap, work: Work, bound: Series, least_bytes: float) -> Floor | None:
    """Return the floor of `bound`, the sizes after GCs, if it has risen steadily since loading.

    A cache that has filled and a large request both end such a rise. Later GCs may line up again by
    chance, so a rise that has once ended counts only if it goes on to double the heap.
    """

    def floor_at(end_s: float) -> Floor | None:
        floor = _steady_floor(bound.between(-np.inf, end_s), loaded_s_of(heap, work, end_s))
        return floor if floor and floor.growth > least_bytes else None

    if not (floor := floor_at(bound.start_s.max(initial=0))):
        return None
    first_s = heap.used.start_s[0]
    checked_s = np.unique(bound.start_s[bound.indexes_at(first_s + CHECKED_AGES_S)])
    is_unbroken = all(map(floor_at, checked_s[checked_s > first_s + WARM_UP_S / MIN_STEPS]))
    return floor if is_unbroken or floor.growth > floor.values[0] else None


def _is_shown(heap: ManagedHeap, rate: Rate) -> bool:
    """Whether GCs after start-up confirm a growth.

    Three rises from GC to GC do, each at about the pace of all. Two are enough if the live objects
    were counted, or if nearly everything survived.
    """
    left, used = _floor_of(heap), heap.used
    first = left.index_at(rate.onset_s)
    rises, spans_s = np.diff(left.low[first:]), np.diff(left.start_s[first:])
    paces, mean_pace = rises / spans_s, rises.sum() / (spans_s.sum() or 1)
    if _is_dense(heap):  # a leak that comes in steps is faster than its mean in each
        return bool(np.count_nonzero(PACE_FACTOR * paces > mean_pace) >= MIN_STEPS)
    freed = -np.diff(used.between(rate.onset_s, left.start_s[-1]).low).clip(max=0).sum()
    is_kept = heap.is_counted or rises.sum() > SURVIVING_SHARE * (rises.sum() + freed)
    even_rises = np.count_nonzero(_keeps_pace(paces, mean_pace))
    is_late = left.start_s[-1] - used.start_s[0] >= max(ENOUGH_S, _stale_age_s(heap))
    return bool(is_late and even_rises >= MIN_STEPS - is_kept)


def growth_of(heap: ManagedHeap, work: Work) -> Rate | None:
    """Return the growth of the live size, if its GCs confirm any.

    The noise is compared with the whole gain since loading, which only rises during a leak.
    Compared with the last window alone, a slow leak would appear and vanish from one report to the
    next. So it would if the last of many GCs counted, which the next may undercut.
    """
    floor, noise_bytes = _floor_of(heap), noise_of(heap)
    loaded = floor.low[min(floor.start_s.searchsorted(loaded_s_of(heap, work)), len(floor) - 2) :]
    if len(loaded) < 2 or loaded[-1 - _is_dense(heap)] - loaded[0] < noise_bytes:
        return None
    rate = estimate(live_of(heap), work, noise_bytes / 2)
    return rate if rate and _is_shown(heap, rate) else None


def _is_filling(heap: ManagedHeap) -> bool:
    """Whether the heap's used size has risen since the first part of its life."""
    life_s = float(np.ptp(heap.used.start_s))
    loading_s = np.clip(LOADING_S, START_UP_SHARE * life_s, life_s / 2)
    start = heap.used.index_at(heap.used.start_s[0] + loading_s)
    return deepest_fall(-heap.used.low[start:]) > heap.slack_bytes


def _has_stayed_level(heap: ManagedHeap, loaded_s: float) -> bool:
    """Whether the heap long kept the size that a GC left, which says as much as a second GC."""
    left = heap.left.between(loaded_s, np.inf)
    ends_s = left.start_s + max(WARM_UP_S, _stale_age_s(heap))
    is_level = values_at(heap.used, ends_s) - left.low < NOISE_BYTES
    return bool((is_level & (ends_s <= heap.used.start_s[-1])).any())


def needs_more_collections(heap: ManagedHeap, work: Work) -> bool:
    """Whether the heap fills, and its GCs so far leave it open whether with garbage or a leak.

    Once GCs have shown it level, only a steady rise opens the question again. A burst, or a GC
    during a large request, raises the detection floor instead.
    """
    loaded_s, results = loaded_s_of(heap, work), heap.promoted or heap.left
    if not _is_filling(heap) or growth_of(heap, work):
        return False
    has_freed = heap.promoted or heap.is_counted or deepest_fall(heap.used.low)
    if len(results) < 2 or results.start_s[-1] < loaded_s or not has_freed:
        return not _has_stayed_level(heap, loaded_s)
    last_s, first_s = results.start_s[-1], heap.used.start_s[0]
    if last_s - first_s < _stale_age_s(heap):
        floor = _steady_floor(heap.used, last_s)
        return bool(floor and floor.growth > heap.noise_bytes)
    return bool(steady_rise(heap, work, heap.left, heap.noise_bytes))


def judged_heaps(process: Process) -> list[ManagedHeap]:
    """Return the process's runtime heaps whose sizes could be read."""
    return [heap for heap in ledger_of(process).heaps if heap.used and not heap.hidden]


def accounts(process: Process, work: Work) -> Iterator[Account]:
    """Yield an account for each heap whose live size grows, or whose tasks pile up."""
    for heap in judged_heaps(process):
        sized, piling = growth_of(heap, work), piling_tasks(heap, work)
        if rate := sized or next(iter(piling.values()), None):
            is_counted = heap.is_counted and bool(heap.sites)
            account = Account(
                process=process,
                kind=Kind.RUNTIME,
                size=live_of(heap),
                rate=rate,
                owner=heap.name,
                sites={site: share * rate.growth for site, share in heap.sites.items() if sized},
                evidence=Evidence.COUNTS if is_counted else Evidence.SIZE,
            )
            yield with_tasks(account, sized, piling) if piling else account
