"""Sets upper bounds on a leak in a garbage-collected heap, from sizes that include garbage.

Until an old collection has run, promoted objects may be a leak or mere garbage. So promotion is an
upper bound on a leak, and never proves one.
"""

import numpy as np

from memwhy.diagnose.accounts.runtime_heaps import (
    growth_of,
    loaded_s_of,
    noise_of,
    steady_rise,
)
from memwhy.diagnose.estimate import Work
from memwhy.runtimes import ManagedHeap
from memwhy.runtimes.interface import SLACK_BYTES
from memwhy.units import KIB

# Promotion of this many bytes a second is worth a doubt from the start, however little it has
# added up to. Otherwise a slow leak would be called healthy for its first minutes.
MIN_RATE = 8 * KIB


def unseen_bytes(heap: ManagedHeap) -> float:
    """Return how much a steady leak could have taken in the heap's whole life without showing.

    Every reading is an upper bound on the live size. A leak is no faster than the rise from the
    lowest of them to any later one. Readings before the lowest have garbage that could hide it.
    """
    bounds = heap.left, heap.promoted or heap.used
    old, young = (each.between(loaded_s_of(heap, Work()), np.inf) for each in bounds)
    times_s = np.concatenate([old.start_s, young.start_s], dtype=float)
    sizes = np.concatenate([old.low, young.low], dtype=float)
    rises, noise_bytes = sizes - sizes.min(initial=np.inf), noise_of(heap)
    spans_s = times_s - times_s[rises < heap.noise_bytes].min(initial=np.inf)
    is_late = spans_s > spans_s.max(initial=0) / 2
    rates = (rises[is_late] + noise_bytes) / spans_s[is_late]
    return float((rates * np.ptp(heap.used.start_s)).min(initial=heap.used.peak + noise_bytes))


def promotion_rate(heap: ManagedHeap, work: Work) -> float:
    """Return the bytes a second that are steadily promoted, and not known to be garbage.

    Returns 0 if the heap's growth is already known, or if promotion comes in bursts: a leak would
    add to every interval between two collections.
    """
    floor = steady_rise(heap, work, heap.promoted, 0)
    if (
        not floor
        or floor.growth < min(SLACK_BYTES, MIN_RATE * floor.length)
        or growth_of(heap, work)
    ):
        return 0
    return floor.growth / floor.length
