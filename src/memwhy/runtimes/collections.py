"""Estimates a managed heap's size just after each GC, from its counters or from its size alone."""

from collections.abc import Callable

import numpy as np

from memwhy.model.series import Series
from memwhy.runtimes.curves import values_at
from memwhy.runtimes.interface import SLACK_BYTES

# A GC has freed next to nothing if this share of what was added since the last one survives it.
SURVIVING_SHARE = 2 / 3
# A heap that shrinks by less than this share may only have given back spare pages.
FALL_SHARE = 0.05
# This many GCs in the later half of a process's life are enough to sample the heap's troughs.
MANY_COLLECTIONS = 8
# At a full GC, work in progress may keep alive this share of the most garbage that a GC has freed.
IN_USE_SHARE = 0.25
# A program is assumed to have loaded its data by this age.
LOADING_S = 10
# Where start-up was not seen, it is taken to be over within this first share of a life.
START_UP_SHARE = 0.25
# A program is assumed to shut down within this last share of its life.
SHUTDOWN_SHARE = 0.05


def at_changes(sizes: Series, count: Series, is_first_one: bool = False) -> Series:
    """Return the first of `sizes` after each change in `count`, a count of GCs. With
    `is_first_one`, the first reading counts as following a GC too."""
    if not (len(sizes) and len(count)):
        return Series()
    # A reading may span several polls. It has their least size, and a GC in or just before them.
    counts = values_at(Series.of_points(count.start_s, count.high), sizes.end_s)
    has_changed = np.diff(counts, prepend=counts[0] - is_first_one) != 0
    return Series.of_points(sizes.start_s[has_changed], sizes.low[has_changed])


def _shutdown_s(start_s: float, end_s: float) -> float:
    return end_s - SHUTDOWN_SHARE * (end_s - start_s)


def troughs(sizes: Series) -> Series:
    """Return the bottom of each fall, except one at the very end, as at shutdown."""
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
    if bottom is not None:
        before_bytes = sizes.at(_shutdown_s(sizes.start_s[0], sizes.end_s[-1]))
        if abs(before_bytes - sizes.low[bottom]) < SLACK_BYTES:
            found.append(bottom)
    return Series.of_points(sizes.start_s[found], sizes.low[found])


def left_by_size(sizes: Series, least_left: Callable[[float], float]) -> Series:
    """Estimate the sizes after GCs, where only the heap's total size can be seen.

    A fall is a GC. Enough growth implies one too: a collector runs before the heap passes some
    multiple of its last live size. `least_left` gives the least live size that a heap size implies.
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
    """Drop the post-GC sizes from a fall at the very end: an exiting program may release all that
    it leaked, and then collect."""
    is_late = left.start_s > _shutdown_s(start_s, end_s)
    has_fallen = is_late & (left.low < np.maximum.accumulate(left.low))
    return (
        left.between(-np.inf, left.start_s[has_fallen.argmax() - 1]) if has_fallen.any() else left
    )


def _middle_s(series: Series) -> float:
    return float(series.start_s[0] + series.end_s[-1]) / 2


def late_gain(used: Series) -> float:
    """Return the most that `used` rose above its value halfway through, in its later half."""
    if not len(used):
        return 0
    late = used.between(_middle_s(used), np.inf)
    return float(late.low.max(initial=0)) - used.at(_middle_s(used))


def recent(left: Series, used: Series) -> Series:
    """Return the part of `left` that lies in the later half of the time span of `used`."""
    return left.between(_middle_s(used), np.inf)
