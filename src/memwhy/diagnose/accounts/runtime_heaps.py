"""What survives the collections of a runtime's own heap. Its RSS may hardly move meanwhile.

A collected heap grows for a while whether or not anything leaks, so only its size just after a
collection says anything. Where collections are too few, the heap cannot be judged yet.
"""

from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.job import ENOUGH_S
from memwhy.diagnose.accounting.ledger import Kind, cached_weakly, ledger_of
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.accounts.tasks import piling_tasks, with_tasks
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import (
    LEAST_STEPS,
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

# Collections speak for a life of up to this many times their own span.
REACH_FACTOR = 5


def noise_of(heap: ManagedHeap) -> float:
    """A collection that comes during a large request leaves more than a later one does. Growth
    must stand out from that."""
    excess = np.zeros(0) if heap.is_read_late else heap.left.low - lasting(heap.left.low)
    return max(heap.noise_bytes, 2 * float(np.percentile(excess, 75)) if len(excess) else 0)


def _is_dense(heap: ManagedHeap) -> bool:
    """Whether its collections are so many that they show its floor by themselves."""
    return len(heap.left) >= MANY_COLLECTIONS and len(recent(heap.left, heap.used)) > LEAST_STEPS


def _lower_envelope(left: Series) -> Series:
    """What leaks is still there at every later collection. The last few have too few after them,
    so they may go on only at the pace of those before."""
    floor, times_s = lasting(left.low), left.start_s
    last = len(left) - 1 - min(MANY_COLLECTIONS // 2, len(left) // MANY_COLLECTIONS + 1)
    first = last - max(LEAST_STEPS, len(left) // 4)
    pace = (floor[last] - floor[first]) / (times_s[last] - times_s[first])
    return Series.of_points(
        times_s, np.minimum(floor, floor[last] + pace * (times_s - times_s[last]).clip(0))
    )


def _later_half(heap: ManagedHeap) -> int:
    """Where the collections of the later half of their span start. There are at least two."""
    middle_s = (heap.used.start_s[0] + heap.left.start_s[-1]) / 2
    return min(heap.left.index_at(middle_s), len(heap.left) - 2)


@cached_weakly
def live_of(heap: ManagedHeap) -> Series:
    """What collections left. If they are few, growth goes on at its pace between them and
    after the last, as far as the heap did."""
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
    """Whether collections after start-up show this growth: three that each left more, or two
    that were counted, or that nearly everything survived."""
    left, used = heap.left, heap.used
    rises = np.diff(left.low[left.index_at(rate.onset_s) :])
    if _is_dense(heap):
        return True
    if not len(rises) or deepest_fall(left.low[_later_half(heap) :]) > MINOR_SHARE * rises.sum():
        return False
    freed = -np.diff(used.between(rate.onset_s, left.start_s[-1]).low).clip(max=0).sum()
    is_kept = heap.is_counted or rises.sum() > SURVIVING_SHARE * (rises.sum() + freed)
    span_s = left.start_s[-1] - used.start_s[0]
    is_late = span_s >= max(ENOUGH_S, np.ptp(used.start_s) / REACH_FACTOR)
    return bool(
        is_late and np.count_nonzero(rises > MINOR_SHARE * rises.mean()) >= LEAST_STEPS - is_kept
    )


def is_tested(heap: ManagedHeap) -> bool:
    """Whether a collection of the whole heap came late enough to speak for its life."""
    first_s = heap.used.start_s[0]
    span_s = heap.left.start_s[-1] - first_s if heap.left else 0
    return bool(span_s >= max(ENOUGH_S, (heap.used.start_s[-1] - first_s) / REACH_FACTOR))


def _has_recent(heap: ManagedHeap) -> bool:
    """A collection in the later half of its life, or once it is loaded, in the later two thirds."""
    seen, first_s = heap.promoted or heap.left, heap.used.start_s[0]
    if len(seen) <= 1:
        return False
    span_s, life_s = seen.start_s[-1] - first_s, heap.used.start_s[-1] - first_s
    return bool(span_s >= life_s / (3 if span_s > 2 * LOADING_S else 2))


def _is_filling(heap: ManagedHeap) -> bool:
    used, middle_s = heap.used, float(np.mean(heap.used.start_s[[0, -1]]))
    if len(heap.promoted or heap.left) > 1:  # a collection may have ended a passing rise
        last = used.between(used.start_s[-1] - MINOR_SHARE * np.ptp(used.start_s), np.inf)
        return bool(last.low.max() - used.at(middle_s) > heap.slack_bytes)
    # Its only collection says nothing of the rise that led to it.
    rise = used.between((used.start_s[0] + middle_s) / 2, middle_s)
    has_risen = rise and recent(heap.left, used) and np.ptp(rise.low) > heap.slack_bytes
    return bool(has_risen or late_gain(used) > heap.slack_bytes)


def _growth(heap: ManagedHeap, work: Work) -> Rate | None:
    """The noise is held against all that it has gained since it was loaded, which only rises while
    it leaks. Against the last stretch alone, a slow leak would come and go."""
    live, noise_bytes = live_of(heap), noise_of(heap)
    life_s = float(np.ptp(live.start_s))
    loading_s = max(min(LOADING_S, life_s / 4), MINOR_SHARE * life_s)
    loaded = heap.left.between(live.start_s[0] + loading_s, np.inf)
    if live.peak - min(loaded.low, default=0) < noise_bytes:
        return None
    return estimate(live, work, noise_bytes / 2)


def reading_of(heap: ManagedHeap, work: Work) -> tuple[Rate | None, bool]:
    """Its growth, and whether enough collections were seen to say that."""
    rate, is_filling, has_recent = _growth(heap, work), _is_filling(heap), _has_recent(heap)
    if rate and not _is_shown(heap, rate):
        # Where collections are regular, one that leaves more came during a large request.
        is_regular = len(recent(heap.left, heap.used)) > LEAST_STEPS
        return None, is_regular or not (has_recent or is_filling)
    return rate, bool(rate) or has_recent or not is_filling


def judged_heaps(process: Process) -> list[ManagedHeap]:
    return [heap for heap in ledger_of(process).heaps if heap.used and not heap.hidden]


def seldom_collected(process: Process, work: Work) -> list[ManagedHeap]:
    """The heaps that are filling, with too few collections to tell garbage from a leak."""
    return [heap for heap in judged_heaps(process) if not reading_of(heap, work)[1]]


def accounts(process: Process, work: Work) -> Iterator[Account]:
    for heap in judged_heaps(process):
        sized, piling = reading_of(heap, work)[0], piling_tasks(heap, work)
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
