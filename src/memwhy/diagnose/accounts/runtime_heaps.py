"""What survives the collections of a runtime's own heap. Its RSS may hardly move meanwhile.

A collected heap grows for a while whether or not anything leaks, so only its size just after a
collection says anything. Where collections are too few, the heap cannot be judged yet.
"""

from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.job import ENOUGH_S
from memwhy.diagnose.accounting.ledger import Kind, ledger_of
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import LEAST_STEPS, MINOR_SHARE
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.runtimes import Heap
from memwhy.runtimes.collections import MANY_COLLECTIONS, SURVIVING_SHARE, late_gain, recent
from memwhy.runtimes.curves import values_at
from memwhy.units import MIB

# What a runtime keeps for itself settles by a few MiB, and G1 counts in regions of about as much.
NOISE_BYTES = 8 * MIB
# Collections speak for a life of up to this many times their own span.
REACH_FACTOR = 5


def _later_half(heap: Heap) -> int:
    """Where the collections of the later half of their span start. There are at least two."""
    middle_s = (heap.used.start_s[0] + heap.left.start_s[-1]) / 2
    return min(heap.left.index_at(middle_s), len(heap.left) - 2)


def live_of(heap: Heap) -> Series:
    """What collections left. If they are few, growth goes on at its pace between them and
    after the last, as far as the heap did."""
    left, times_s = heap.left, heap.used.start_s
    if len(left) <= 1:
        return Series.of_points(times_s, np.full(len(times_s), left.peak))
    if len(recent(left, heap.used)) >= MANY_COLLECTIONS:
        return Series.of_points(times_s, values_at(left, times_s))
    first = _later_half(heap)
    gain_bytes, span_s = left.low[-1] - left.low[first], left.start_s[-1] - left.start_s[first]
    pace = gain_bytes / span_s if gain_bytes > NOISE_BYTES else 0
    sizes = np.interp(times_s, left.start_s, left.low) + pace * (times_s - left.start_s[-1]).clip(0)
    return Series.of_points(times_s, np.minimum(sizes, np.maximum.accumulate(heap.used.high)))


def _is_shown(heap: Heap, rate: Rate) -> bool:
    """Whether collections after start-up show this growth: three that each left more, or two
    that nearly everything survived."""
    left, used = heap.left, heap.used
    rises = np.diff(left.low[left.index_at(rate.onset_s) :])
    if len(recent(left, used)) >= MANY_COLLECTIONS:
        return True
    if not len(rises) or np.diff(left.low[_later_half(heap) :]).min() < 0:
        return False
    freed = -np.diff(used.between(rate.onset_s, left.start_s[-1]).low).clip(max=0).sum()
    is_kept = rises.sum() > SURVIVING_SHARE * (rises.sum() + freed)
    span_s = left.start_s[-1] - used.start_s[0]
    is_late = span_s >= max(ENOUGH_S, np.ptp(used.start_s) / REACH_FACTOR)
    return bool(
        is_late and np.count_nonzero(rises > MINOR_SHARE * rises.mean()) >= LEAST_STEPS - is_kept
    )


def _reading(heap: Heap, work: Work) -> tuple[Rate | None, bool]:
    """Its growth, and whether enough collections were seen to say that."""
    rate, is_filling = (
        estimate(live_of(heap), work, NOISE_BYTES),
        late_gain(heap.used) > heap.slack_bytes,
    )
    has_recent = len(heap.left) > 1 and bool(recent(heap.left, heap.used))
    if rate and not _is_shown(heap, rate):
        # Where collections are regular, one that leaves more came during a large request.
        is_regular = len(recent(heap.left, heap.used)) > LEAST_STEPS
        return None, is_regular or not (has_recent or is_filling)
    return rate, bool(rate) or has_recent or not is_filling


def judged_heaps(process: Process) -> list[Heap]:
    return [heap for heap in ledger_of(process).heaps if heap.used and not heap.hidden]


def seldom_collected(process: Process, work: Work) -> list[Heap]:
    """The heaps that are filling, with too few collections to tell garbage from a leak."""
    return [heap for heap in judged_heaps(process) if not _reading(heap, work)[1]]


def accounts(process: Process, work: Work) -> Iterator[Account]:
    for heap in judged_heaps(process):
        if rate := _reading(heap, work)[0]:
            yield Account(
                process=process,
                kind=Kind.RUNTIME,
                size=live_of(heap),
                rate=rate,
                owner=heap.name,
                sites={site: share * rate.growth for site, share in heap.sites.items()},
            )
