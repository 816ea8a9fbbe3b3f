"""What a collector leaves, over time.

A collected heap grows for a while whether or not anything leaks, so only its size just after a
collection says anything. Where collections are many, those sizes are a series like any other.
Where they are few, this decides what the few can prove, and gives nothing if they prove nothing.
"""

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from memwhy.model.series import Array, Series
from memwhy.runtimes.curves import values_at
from memwhy.runtimes.interface import Unseen
from memwhy.units import MIB, format_size, format_time

# Caches of code and types settle by about this much.
LEAST_BYTES = 2 * MIB
# This many collections in the later half of a life show the floor by themselves.
MANY_COLLECTIONS = 8
# A few prove growth if this many in a row each left more, or if nearly everything survived them...
LEAST_RISES, SURVIVING_SHARE = 3, 2 / 3
# ...and they came later than a program takes to load...
LOADING_S = 10
# ...and the process has not lived on for more than this many times as long.
REACH_FACTOR = 5
# A pace that is this many times another was a start or a new stage, and not the same cause.
UNEVEN_FACTOR = 3
# A heap that shrinks by less than this share may only have given back spare pages.
FALL_SHARE = 0.05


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
        if (bottom is None and top - low > max(LEAST_BYTES, FALL_SHARE * top)) or (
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
    times_s = np.array([(since.start_s[0] + last_s) / 2, last_s])
    return Series.of_points(
        np.append(left.start_s, times_s),
        np.append(left.low, np.interp(times_s, since.start_s, since.low)),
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


def _level(used: Series, size_bytes: float) -> Series:
    return Series.of_points(used.start_s, np.full(len(used), size_bytes))


def _is_proven_growth(left: Series, late: Series, used: Series) -> bool:
    rises = np.diff(late.low)
    freed = -np.diff(used.between(late.start_s[0], late.start_s[-1]).low).clip(max=0).sum()
    proven_s = left.start_s[-1] - used.start_s[0]
    last = (np.diff(left.low) / np.diff(left.start_s).clip(1e-3))[-LEAST_RISES:]
    is_regular = len(last) == LEAST_RISES and last.min() > last.max() / UNEVEN_FACTOR
    return bool(
        rises.min() >= 0
        and (
            is_regular
            or np.count_nonzero(rises) >= LEAST_RISES
            or rises.sum() >= SURVIVING_SHARE * (rises.sum() + freed)
        )
        and proven_s >= max(LOADING_S, np.ptp(used.start_s) / REACH_FACTOR)
    )


def _carried_on(left: Series, late: Series, used: Series) -> Series:
    """Growth goes on at the same pace after the last collection, as far as the heap has room."""
    times_s, last_s = used.start_s, left.start_s[-1]
    pace = (late.low[-1] - late.low[0]) / np.ptp(late.start_s)
    sizes: Array = np.interp(times_s, left.start_s, left.low) + pace * (times_s - last_s).clip(0)
    return Series.of_points(times_s, np.minimum(sizes, np.maximum.accumulate(used.high)))


def live_of(left: Series, used: Series, least_bytes: float = LEAST_BYTES) -> Series | None:
    """`left` is the heap just after each collection, and `used` is all of it, with its garbage."""
    if not len(used):
        return None
    lately = recent(left, used)
    if len(lately) >= MANY_COLLECTIONS:
        if np.ptp(left.low[len(left) // 4 :]) < least_bytes:
            return _level(used, float(np.median(lately.low)))
        times_s = np.union1d(left.start_s, used.start_s[used.start_s > left.start_s[-1]])
        return Series.of_points(times_s, np.minimum(values_at(left, times_s), used.peak))
    is_filling = late_gain(used) >= least_bytes
    if len(left) < 2:
        return None if is_filling else _level(used, min([used.at(_middle_s(used)), *left.low]))
    first = min(left.index_at((used.start_s[0] + left.start_s[-1]) / 2), len(left) - 2)
    late = left.between(left.start_s[first], np.inf)
    # Collections differ by chance, by about as much as one ever left less than the one before.
    scatter_bytes = max(least_bytes, -np.diff(late.low).min())
    if late.low[-1] - late.low[0] <= scatter_bytes:
        return _level(used, late.low[-1]) if len(lately) or not is_filling else None
    if _is_proven_growth(left, late, used):
        return _carried_on(left, late, used)
    return None if len(lately) or is_filling else _level(used, late.low[-1])


def unproven(words: str, used: Series, due_bytes: float, most_wait_s: float = np.inf) -> Unseen:
    """For a heap whose collections prove nothing yet. The next is due at about this size."""
    life_s = float(np.ptp(used.start_s)) if len(used) else 0
    gain_bytes = late_gain(used)
    wait_s = (due_bytes - used.at(np.inf)) * life_s / 2 / gain_bytes if gain_bytes > 0 else 0
    # It takes two more collections to compare.
    run_s = max(life_s + 2 * min(wait_s, most_wait_s), 3 * life_s, 3 * LOADING_S)
    return Unseen(
        f"Too few collections of the {words} ({format_size(used.at(np.inf))}) were seen to tell "
        "garbage from a leak.",
        f"Record for {format_time(run_s)} or more under the same load.",
    )


class Judged(TypedDict):
    live: Series | None
    hidden: Unseen | None


def judged(
    words: str,
    left: Series,
    used: Series,
    due_bytes: float,
    most_wait_s: float = np.inf,
    least_bytes: float = LEAST_BYTES,
) -> Judged:
    """A heap's fields of these names."""
    live = live_of(left, used, least_bytes)
    return Judged(live=live, hidden=None if live else unproven(words, used, due_bytes, most_wait_s))
