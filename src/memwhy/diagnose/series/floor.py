"""The floor of a curve: the level that it does not fall back below, however high it climbs.

Temporaries and garbage raise a curve only for a while. A leak raises its floor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from memwhy.model.series import Array

# Two rises may be two stages. A third is a pattern.
MIN_STEPS = 3
# The floor is the least value in each of this many bins. Fewer, longer bins ride out longer cycles.
BINS = (24, 12, 8, 6, 4)
# A few minima of a curve that swings can line up by chance: as many as this, or fewer.
FEW_MINIMA = 8
# A part of the growth that is smaller than this share of it is no more than noise or a tail.
MINOR_SHARE = 0.1
# A floor is steady if its mean slope is above zero at this confidence, by a t-test. Neighbouring
# slopes are not independent, so however many there are, they count as no more than this many.
STEADY_CONFIDENCE, INDEPENDENT_RISES = 0.99, 5
# The interval of a rate has this confidence, and comes from the spread between this many batches.
RATE_CONFIDENCE, BATCHES = 0.95, 8
# A rise of this many times the upper quartile is a one-off, such as a new stage, if there are few.
JUMP_FACTOR = 4


def is_majority(part: float, whole: float) -> bool:
    """Whether `part` is more than half of `whole`."""
    return part > whole - part


def student_t(confidence: float, samples: int) -> float:
    """Return the two-sided t quantile, by Wallace's approximation. It errs high for 3 samples."""
    if samples == 2:
        return math.tan(confidence * math.pi / 2)
    freedom, z = samples - 1, NormalDist().inv_cdf((1 + confidence) / 2)
    return math.sqrt(freedom * math.expm1(z * z / (freedom - 0.5)))


@dataclass(frozen=True)
class Floor:
    """A few points on a curve's floor, in order of time."""

    times: Array
    values: Array
    steps: int | None = None  # set if these are the corners of separate steps

    @cached_property
    def slopes(self) -> Array:
        return np.diff(self.values) / np.diff(self.times)

    @property
    def growth(self) -> float:
        return float(self.values[-1] - self.values[0])

    @property
    def length(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def is_monotonic(self) -> bool:
        """Whether its falls add up to only a minor share of its growth."""
        return bool(-np.diff(self.values).clip(max=0).sum() <= MINOR_SHARE * self.growth)

    @property
    def is_steady(self) -> bool:
        """Whether its mean slope is above zero beyond chance."""
        slopes = self.slopes
        needed = student_t(STEADY_CONFIDENCE, min(len(slopes), INDEPENDENT_RISES))
        return bool(slopes.mean() * np.sqrt(len(slopes)) > needed * slopes.std(ddof=1))

    def gains(self, parts: int) -> Array:
        """Return the gain in each of so many equal parts of its time."""
        cuts = np.linspace(self.times[0], self.times[-1], parts + 1)
        return np.diff(np.interp(cuts, self.times, self.values))

    @property
    def paces(self) -> Array:
        """Its slope in the first and in the second half of its time."""
        return self.gains(2) / (self.length / 2)

    @property
    def rate_error(self) -> float:
        """Half the width of the slope's 95% interval.

        It comes from the spread between batches, which stays valid where the noise is a random
        walk.
        """
        count = min(BATCHES, len(self.times) - 1)
        edges = np.linspace(0, len(self.times) - 1, count + 1).round().astype(int)
        slopes = np.diff(self.values[edges]) / np.diff(self.times[edges])
        return student_t(RATE_CONFIDENCE, count) * float(slopes.std(ddof=1)) / math.sqrt(count)

    @property
    def slope_margin(self) -> float:
        """Two standard errors of the mean slope, once a linear drift in the slopes is taken out."""
        slopes, fitted = self.slopes, 1
        if len(slopes) > MIN_STEPS:
            places = np.arange(len(slopes)) - (len(slopes) - 1) / 2
            slopes, fitted = slopes - places * (places @ slopes) / (places @ places), 2
        return float(2 * slopes.std(ddof=fitted) / np.sqrt(len(slopes)))

    def without_jumps(self) -> "Floor":
        """Return the floor with one or two outsized jumps replaced by the usual slope."""
        rises, spans = np.diff(self.values), np.diff(self.times)
        is_jump = rises > JUMP_FACTOR * max(0.0, float(np.sort(rises)[len(rises) * 3 // 4]))
        # One jump may straddle two bins.
        if not 0 < len(runs_of(is_jump)[0]) < MIN_STEPS:
            return self
        rises[is_jump] = spans[is_jump] * rises[~is_jump].sum() / spans[~is_jump].sum()
        return Floor(self.times, self.values[0] + np.concatenate([[0], rises.cumsum()]))


def runs_of(is_true: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the index at which each run of true values starts, and the index just past it."""
    starts, ends = np.flatnonzero(np.diff(is_true, prepend=False, append=False)).reshape(-1, 2).T
    return starts, ends


def lasting(values: Array) -> Array:
    """Return, at each point, the level that the curve never went below again."""
    return np.minimum.accumulate(values[::-1])[::-1]


def deepest_fall(values: Array) -> float:
    """Return the largest drop from any point to a later one."""
    return float((np.maximum.accumulate(values) - values).max(initial=0))


def bin_minima(times: Array, values: Array, bins: int) -> Floor:
    """Return the lowest point in each of so many equal bins of time. Empty bins are skipped.

    The cost follows the number of points and not of bins, of which a long gap makes very many.
    """
    numbers = np.minimum((times - times[0]) * (bins / (np.ptp(times) or 1)) // 1, bins - 1)
    cuts = np.flatnonzero(np.diff(numbers, prepend=-1))
    lows = np.repeat(np.minimum.reduceat(values, cuts), np.diff(cuts, append=len(values)))
    at_low = np.flatnonzero(values == lows)
    least = at_low[np.searchsorted(at_low, cuts)]
    return Floor(times[least], values[least])


def _cycle_bottoms(values: Array) -> list[int]:
    """Return the index of the bottom of each deep fall that the curve climbs out of again."""
    depth = deepest_fall(values) / 2
    found: list[int] = []
    points = values.tolist()
    top, bottom = -np.inf, None
    for index, value in enumerate(points):
        if bottom is None:
            top = max(top, value)
            bottom = index if value < top - depth else None
        elif value < points[bottom]:
            bottom = index
        elif value > points[bottom] + depth:
            found.append(bottom)
            top, bottom = value, None
    return found


def rising_floors(times: Array, values: Array, least: float) -> Iterator[Floor]:
    """Yield views of the floor, from fine to coarse, that rise by `least` and beyond chance."""
    if np.ptp(values) < least:
        return
    for bins in BINS:
        raw = bin_minima(times, values, bins)
        if len(raw.times) <= MIN_STEPS or raw.growth < least:
            continue
        floor = raw.without_jumps()
        if floor.growth < least:
            continue
        is_telling = len(raw.times) > FEW_MINIMA or deepest_fall(values) <= MINOR_SHARE * raw.growth
        if floor.is_steady or (floor.is_monotonic and is_telling and bins > FEW_MINIMA):
            yield floor
    # On a slope, a cycle need not fall at all: it shows once the slope is taken off.
    slope = np.polyfit(times - times[0], values, 1)[0]
    if slope > 0 and len(corners := _cycle_bottoms(values - slope * times)) >= MIN_STEPS:
        floor = Floor(times[corners], values[corners])
        if floor.growth >= least and floor.is_steady:
            yield floor
