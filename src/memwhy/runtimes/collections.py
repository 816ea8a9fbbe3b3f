"""A collected heap's size just after each collection, from its counters or from its size alone."""

from collections.abc import Callable

import numpy as np

from memwhy.model.series import Series
from memwhy.runtimes.curves import values_at
from memwhy.runtimes.interface import SLACK_BYTES

# A collection has freed next to nothing if this share of what was added since the last survives it.
SURVIVING_SHARE = 2 / 3
# A heap that shrinks by less than this share may only have given back spare pages.
FALL_SHARE = 0.05
# This many collections in the later half of a life show its troughs by themselves.
MANY_COLLECTIONS = 8
# Of the most garbage that one has freed, this share may still be in use at a full collection.
IN_USE_SHARE = 0.25
# A program has loaded its data by this age.
LOADING_S = 10
# It shuts down within this last share of its life.
SHUTDOWN_SHARE = 0.05


def at_changes(sizes: Series, count: Series, is_first_one: bool = False) -> Series:
    """The sizes as first read after each change in a count of collections."""
    if not (len(sizes) and len(count)):
        return Series()
    # A span has the least size in it, and a count that rose in it or just before.
    counts = values_at(Series.of_points(count.start_s, count.high), sizes.end_s)
    has_changed = np.diff(counts, prepend=counts[0] - is_first_one) != 0
    return Series.of_points(sizes.start_s[has_changed], sizes.low[has_changed])


def troughs(sizes: Series) -> Series:
    """The bottom of each fall, but for one that the readings end in, as they do at shutdown."""
    found, top, bottom = [], 0.0, None
    for index, (low, high) in enumerate(zip(sizes.low, sizes.high, strict=True)):
        if bottom is not None and low > sizes.low[bottom]:
            found.append(bottom)
            top, bottom = 0.0, None
        if (bottom is None and top - low > max(SLACK_BYTES, FALL_SHARE * top)) or (
            bottom is not None and low < sizes.low[bottom]
        ):
            bottom = index
        top = max(top, high)
    return Series.of_points(sizes.start_s[found], sizes.low[found])


def left_by_size(sizes: Series, least_left: Callable[[float], float]) -> Series:
    """What collections left, where all that can be seen is the heap's size.

    A fall is a collection. So is enough growth: a collector starts before the heap passes some
    multiple of what it last left, so a heap of this size had one that left at least `least_left`.
    """
    left = troughs(sizes)
    since = sizes.between(float(left.start_s[-1]) if len(left) else -np.inf, np.inf)
    reached = np.flatnonzero(since.low >= least_left(float(since.low.max(initial=0))))
    if not (len(reached) and reached[0]):
        return left
    last_s = since.start_s[reached[0]]
    times_s = np.linspace((since.start_s[0] + last_s) / 2, last_s, 3)
    return Series.of_points(
        np.append(left.start_s, times_s),
        np.append(left.low, np.interp(times_s, since.start_s, since.low)),
    )


def before_shutdown(left: Series, start_s: float, end_s: float) -> Series:
    """A program that ends may let go of all that it has leaked, and then collect."""
    is_late = left.start_s > end_s - SHUTDOWN_SHARE * (end_s - start_s)
    has_fallen = is_late & (left.low < np.maximum.accumulate(left.low))
    return (
        left.between(-np.inf, left.start_s[has_fallen.argmax() - 1]) if has_fallen.any() else left
    )


def _middle_s(series: Series) -> float:
    return float(series.start_s[0] + series.end_s[-1]) / 2


def late_gain(used: Series) -> float:
    """Over the later half of its readings."""
    if not len(used):
        return 0
    late = used.between(_middle_s(used), np.inf)
    return float(late.low.max(initial=0)) - used.at(_middle_s(used))


def recent(left: Series, used: Series) -> Series:
    return left.between(_middle_s(used), np.inf)
