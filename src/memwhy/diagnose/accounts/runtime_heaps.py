"""Builds the accounts for garbage-collected heaps, such as the JVM's, V8's and Go's.

Such a heap grows between GCs whether or not anything leaks, and its RSS may hardly move. So only
its size just after a GC, `heap.left`, is evidence. With too few GCs, the heap cannot be judged yet.
"""

from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.job import ENOUGH_S
from memwhy.diagnose.accounting.ledger import Kind, cached_weakly, ledger_of
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.accounts.tasks import piling_tasks, with_tasks
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import (
    MIN_STEPS,
    MINOR_SHARE,
    deepest_fall,
    lasting,
)
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.runtimes import ManagedHeap
from memwhy.runtimes.collections import (
    LOADING_S,
    MANY_COLLECTIONS,
    SURVIVING_SHARE,
    late_gain,
    recent,
)
from memwhy.runtimes.curves import values_at

# GCs are evidence for a life of up to this many times the span that they cover.
EVIDENCE_SPAN_FACTOR = 5
# Growth must exceed this multiple of the upper quartile of what GCs left above the floor.
SCATTER_FACTOR = 2
# However short a life is, no more than this share of it is set aside as loading.
MAX_LOADING_SHARE = 0.25


def noise_of(heap: ManagedHeap) -> float:
    """Return the size that growth must exceed to stand out from the scatter between GCs.

    A GC during a large request leaves more than a later one does.
    """
    excess = np.zeros(0) if heap.is_read_late else heap.left.low - lasting(heap.left.low)
    scatter_bytes = SCATTER_FACTOR * float(np.quantile(excess, 0.75)) if len(excess) else 0
    return max(heap.noise_bytes, scatter_bytes)


def _is_dense(heap: ManagedHeap) -> bool:
    """Whether the GCs are so many that they show the heap's floor by themselves."""
    return len(heap.left) >= MANY_COLLECTIONS and len(recent(heap.left, heap.used)) > MIN_STEPS


def _lower_envelope(left: Series) -> Series:
    """Return the floor of the sizes after GC, since leaked objects survive every later GC.

    The last few GCs have too few after them to be checked, so they may rise only at the earlier
    pace.
    """
    floor, times_s = lasting(left.low), left.start_s
    last = len(left) - 1 - min(MANY_COLLECTIONS // 2, len(left) // MANY_COLLECTIONS + 1)
    # The earlier pace is taken over a quarter of the GCs.
    first = last - max(MIN_STEPS, len(left) // 4)
    pace = (floor[last] - floor[first]) / (times_s[last] - times_s[first])
    return Series.of_points(
        times_s, np.minimum(floor, floor[last] + pace * (times_s - times_s[last]).clip(0))
    )


def _later_half(heap: ManagedHeap) -> int:
    """Return the index of the first GC in the later half of their span, leaving at least two."""
    middle_s = (heap.used.start_s[0] + heap.left.start_s[-1]) / 2
    return min(heap.left.index_at(middle_s), len(heap.left) - 2)


@cached_weakly
def live_of(heap: ManagedHeap) -> Series:
    """Estimate the live size at each reading of the heap, from what its GCs left.

    Growth is interpolated between GCs and extrapolated after the last, but never past the heap's
    own size.
    """
    left, times_s = heap.left, heap.used.start_s
    if len(left) <= 1:
        return Series.of_points(times_s, np.full(len(times_s), left.peak))
    if _is_dense(heap) and heap.is_read_late:  # `estimate` finds the floor of a sawtooth
        return Series.of_points(times_s, values_at(left, times_s))
    if _is_dense(heap):
        left = _lower_envelope(left)
        first = 0
    else:
        first = _later_half(heap)
    gain_bytes, span_s = left.low[-1] - left.low[first], left.start_s[-1] - left.start_s[first]
    pace = gain_bytes / span_s if gain_bytes > heap.noise_bytes else 0
    sizes = np.interp(times_s, left.start_s, left.low) + pace * (times_s - left.start_s[-1]).clip(0)
    most = np.inf if heap.is_counted else np.maximum.accumulate(heap.used.high)
    return Series.of_points(times_s, np.minimum(sizes, most))


def _is_shown(heap: ManagedHeap, rate: Rate) -> bool:
    """Whether GCs after start-up confirm a growth.

    Three rises from GC to GC do. Two are enough if the live objects were counted, or if nearly
    everything survived.
    """
    left, used = heap.left, heap.used
    rises = np.diff(left.low[left.index_at(rate.onset_s) :])
    if _is_dense(heap):
        return True
    if not len(rises) or deepest_fall(left.low[_later_half(heap) :]) > MINOR_SHARE * rises.sum():
        return False
    freed = -np.diff(used.between(rate.onset_s, left.start_s[-1]).low).clip(max=0).sum()
    is_kept = heap.is_counted or rises.sum() > SURVIVING_SHARE * (rises.sum() + freed)
    span_s = left.start_s[-1] - used.start_s[0]
    is_late = span_s >= max(ENOUGH_S, np.ptp(used.start_s) / EVIDENCE_SPAN_FACTOR)
    return bool(
        is_late and np.count_nonzero(rises > MINOR_SHARE * rises.mean()) >= MIN_STEPS - is_kept
    )


def is_tested(heap: ManagedHeap) -> bool:
    """Whether a full GC came late enough to be evidence for the heap's whole life."""
    first_s = heap.used.start_s[0]
    span_s = heap.left.start_s[-1] - first_s if heap.left else 0
    return bool(span_s >= max(ENOUGH_S, (heap.used.start_s[-1] - first_s) / EVIDENCE_SPAN_FACTOR))


def _has_recent(heap: ManagedHeap) -> bool:
    """Whether a GC came in the later half of the life or, after loading, the later two thirds."""
    seen, first_s = heap.promoted or heap.left, heap.used.start_s[0]
    if len(seen) <= 1:
        return False
    span_s, life_s = seen.start_s[-1] - first_s, heap.used.start_s[-1] - first_s
    return bool(span_s >= life_s / (3 if span_s > 2 * LOADING_S else 2))


def _is_filling(heap: ManagedHeap) -> bool:
    """Whether the heap's used size is rising towards its next GC."""
    used, middle_s = heap.used, float(np.mean(heap.used.start_s[[0, -1]]))
    if len(heap.promoted or heap.left) > 1:  # a collection may have ended a passing rise
        last = used.between(used.start_s[-1] - MINOR_SHARE * np.ptp(used.start_s), np.inf)
        return bool(last.low.max() - used.at(middle_s) > heap.slack_bytes)
    # A single GC says nothing about the rise that led to it.
    rise = used.between((used.start_s[0] + middle_s) / 2, middle_s)
    has_risen = rise and recent(heap.left, used) and np.ptp(rise.low) > heap.slack_bytes
    return bool(has_risen or late_gain(used) > heap.slack_bytes)


def _growth(heap: ManagedHeap, work: Work) -> Rate | None:
    """Estimate the growth of the live size.

    The noise is compared with the whole gain since loading, which only rises during a leak.
    Compared with the last window alone, a slow leak would appear and vanish from one report to the
    next.
    """
    live, noise_bytes = live_of(heap), noise_of(heap)
    life_s = float(np.ptp(live.start_s))
    loading_s = max(min(LOADING_S, MAX_LOADING_SHARE * life_s), MINOR_SHARE * life_s)
    loaded = heap.left.between(live.start_s[0] + loading_s, np.inf)
    if live.peak - min(loaded.low, default=0) < noise_bytes:
        return None
    return estimate(live, work, noise_bytes / 2)


def assess_heap(heap: ManagedHeap, work: Work) -> tuple[Rate | None, bool]:
    """Return the heap's growth, if any, and whether enough GCs were seen to be sure of that."""
    rate, is_filling, has_recent = _growth(heap, work), _is_filling(heap), _has_recent(heap)
    if rate and not _is_shown(heap, rate):
        # Where collections are regular, one that leaves more came during a large request.
        is_regular = len(recent(heap.left, heap.used)) > MIN_STEPS
        return None, is_regular or not (has_recent or is_filling)
    return rate, bool(rate) or has_recent or not is_filling


def judged_heaps(process: Process) -> list[ManagedHeap]:
    """Return the process's runtime heaps whose sizes could be read."""
    return [heap for heap in ledger_of(process).heaps if heap.used and not heap.hidden]


def seldom_collected(process: Process, work: Work) -> list[ManagedHeap]:
    """Return the heaps that are filling, with too few GCs to tell garbage from a leak."""
    return [heap for heap in judged_heaps(process) if not assess_heap(heap, work)[1]]


def accounts(process: Process, work: Work) -> Iterator[Account]:
    """Yield an account for each heap whose live size grows, or whose tasks pile up."""
    for heap in judged_heaps(process):
        sized, piling = assess_heap(heap, work)[0], piling_tasks(heap, work)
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
