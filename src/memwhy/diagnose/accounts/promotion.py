"""Measures what a generational GC promotes to its old generation.

Until an old collection has run, promoted objects may be a leak or mere garbage. So promotion is an
upper bound on a leak, and never proves one.
"""

import numpy as np

from memwhy.diagnose.accounts.runtime_heaps import assess_heap, is_tested, noise_of
from memwhy.diagnose.estimate import Work
from memwhy.diagnose.series.floor import (
    MIN_STEPS,
    MINOR_SHARE,
    is_majority,
    lasting,
)
from memwhy.runtimes import ManagedHeap
from memwhy.runtimes.collections import (
    LOADING_S,
)
from memwhy.runtimes.interface import NOISE_BYTES, SLACK_BYTES

# Smooth promotion is steady if each part of the time has this share of the mean gain.
MIN_PART_GAIN_SHARE = 0.25


def _promoted_bytes(heap: ManagedHeap) -> float:
    """Return how far that upper bound has risen since the program finished loading."""
    if not heap.promoted:
        return 0
    loaded_s = heap.used.start_s[0] + LOADING_S
    bound = lasting(heap.promoted.low)[heap.promoted.index_at(loaded_s) :]
    return float((heap.left.low[-1] if is_tested(heap) else bound[-1]) - bound[0])


def unseen_bytes(heap: ManagedHeap) -> float:
    """Return how much a leak could have taken in the heap's whole life without showing."""
    return noise_of(heap) + max(0, _promoted_bytes(heap))


def _is_kept(heap: ManagedHeap) -> bool:
    """Whether old collections have left about all that was promoted."""
    before = heap.promoted.between(-np.inf, heap.left.start_s[-1])
    return bool(heap.left.low[-1] >= before.peak - NOISE_BYTES)


def promotion_rate(heap: ManagedHeap, work: Work) -> float:
    """Return the bytes a second that are steadily promoted, and not known to be garbage.

    Returns 0 if the heap's growth is already known, or if promotion comes in bursts: a leak would
    add to every interval between two collections.
    """
    if not heap.promoted or assess_heap(heap, work)[0]:
        return 0
    # If old collections freed the earlier promotions, the later ones are presumably garbage too.
    if is_tested(heap) and not _is_kept(heap):
        return 0
    first_s = heap.used.start_s[0] + max(LOADING_S, MINOR_SHARE * np.ptp(heap.used.start_s))
    start = min(heap.promoted.index_at(first_s), max(0, len(heap.promoted) - MIN_STEPS))
    sizes, times_s = heap.promoted.low[start:], heap.promoted.start_s[start:]
    if len(sizes) < 2 or (gain_bytes := sizes[-1] - sizes[0]) < SLACK_BYTES:
        return 0
    cuts_s = np.linspace(times_s[0], times_s[-1], MIN_STEPS + 2)
    gains = np.diff(np.interp(cuts_s, times_s, sizes))
    steps = np.diff(sizes)
    is_smooth = -MINOR_SHARE * gain_bytes <= steps.min() and steps.max() < NOISE_BYTES
    has_no_burst = is_smooth and gains.min() > MIN_PART_GAIN_SHARE * gains.mean()
    is_steady = has_no_burst or is_majority(gains.min(), gains.mean())
    return float(gain_bytes / np.ptp(times_s)) if is_steady else 0
