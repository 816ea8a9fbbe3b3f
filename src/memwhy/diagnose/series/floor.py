"""The floor of a curve: what it does not give back, however high it climbs meanwhile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from memwhy.model.series import Array

# Two rises may be two stages. A third is a pattern.
LEAST_STEPS = 3
# The floor is the least value in each of this many bins; longer ones ride out longer cycles.
BINS = (24, 12, 8, 6, 4)
# A part of the growth that is smaller than this share of it is no more than noise or a tail.
MINOR_SHARE = 0.1
# Rises are alike beyond chance at this confidence. Neighbouring ones are not independent, so
# however many there are, they count as no more than this many.
STEADY_CONFIDENCE, INDEPENDENT_RISES = 0.99, 5
# The interval of a rate has this confidence, and comes from the spread between this many batches.
RATE_CONFIDENCE, BATCHES = 0.95, 8
# A rise of this many times the usual is a one-off, such as a new stage, if there are few.
JUMP_FACTOR = 4


def is_majority(part: float, whole: float) -> bool:
    return part > whole - part


def student_t(confidence: float, samples: int) -> float:
    """The two-sided quantile, by Wallace's approximation, which errs high for three samples."""
    if samples == 2:
        return math.tan(confidence * math.pi / 2)
    freedom, z = samples - 1, NormalDist().inv_cdf((1 + confidence) / 2)
    return math.sqrt(freedom * math.expm1(z * z / (freedom - 0.5)))


@dataclass(frozen=True)
class Floor:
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
        return bool(-np.diff(self.values).clip(max=0).sum() <= MINOR_SHARE * self.growth)

    @property
    def is_steady(self) -> bool:
        slopes = self.slopes
        needed = student_t(STEADY_CONFIDENCE, min(len(slopes), INDEPENDENT_RISES))
        return bool(slopes.mean() * np.sqrt(len(slopes)) > needed * slopes.std(ddof=1))

    def gains(self, parts: int) -> Array:
        """What it gained in each of so many equal parts of its time."""
        cuts = np.linspace(self.times[0], self.times[-1], parts + 1)
        return np.diff(np.interp(cuts, self.times, self.values))

    @property
    def rate_error(self) -> float:
        """Half the 95% interval. The spread between batches holds even where noise adds up."""
        count = min(BATCHES, len(self.times) - 1)
        edges = np.linspace(0, len(self.times) - 1, count + 1).round().astype(int)
        slopes = np.diff(self.values[edges]) / np.diff(self.times[edges])
        return student_t(RATE_CONFIDENCE, count) * float(slopes.std(ddof=1)) / math.sqrt(count)

    @property
    def slope_noise(self) -> float:
        """The standard error of the mean slope, from what is left beside the slopes' own drift."""
        slopes = self.slopes
        if len(slopes) <= LEAST_STEPS:
            return float(slopes.std(ddof=1) / np.sqrt(len(slopes)))
        places = np.arange(len(slopes)) - (len(slopes) - 1) / 2
        residuals = slopes - places * (places @ slopes) / (places @ places)
        return float(residuals.std(ddof=2) / np.sqrt(len(slopes)))

    def without_jumps(self) -> "Floor":
        rises, spans = np.diff(self.values), np.diff(self.times)
        is_jump = rises > JUMP_FACTOR * max(0.0, float(np.sort(rises)[len(rises) * 3 // 4]))
        # One jump may straddle two bins.
        if not 0 < np.count_nonzero(np.diff(is_jump, prepend=False) & is_jump) < LEAST_STEPS:
            return self
        rises[is_jump] = spans[is_jump] * rises[~is_jump].sum() / spans[~is_jump].sum()
        return Floor(self.times, self.values[0] + np.concatenate([[0], rises.cumsum()]))


def lasting(values: Array) -> Array:
    """At each point, the level that it never went below again."""
    return np.minimum.accumulate(values[::-1])[::-1]


def deepest_fall(values: Array) -> float:
    return float((np.maximum.accumulate(values) - values).max(initial=0))


def bin_minima(times: Array, values: Array, bins: int) -> Floor:
    """The work follows the points and not the bins, of which a long gap makes very many."""
    numbers = np.minimum((times - times[0]) * (bins / (np.ptp(times) or 1)) // 1, bins - 1)
    cuts = np.flatnonzero(np.diff(numbers, prepend=-1))
    lows = np.repeat(np.minimum.reduceat(values, cuts), np.diff(cuts, append=len(values)))
    at_low = np.flatnonzero(values == lows)
    least = at_low[np.searchsorted(at_low, cuts)]
    return Floor(times[least], values[least])


def _troughs(values: Array) -> list[int]:
    """The lowest point after each deep fall, once the curve has climbed out of it again."""
    depth = deepest_fall(values) / 2
    found: list[int] = []
    points = values.tolist() if depth > 0 else []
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
    """Views of the floor, from fine to coarse, in which it rises by more than chance."""
    if np.ptp(values) < least:
        return
    for bins in BINS:
        raw = bin_minima(times, values, bins)
        if len(raw.times) <= LEAST_STEPS or raw.growth < least:
            continue
        floor = raw.without_jumps()
        if floor.growth < least:
            continue
        # A few minima of a curve that swings can line up by chance.
        is_telling = len(raw.times) > BINS[2] or deepest_fall(values) <= MINOR_SHARE * raw.growth
        if floor.is_steady or (floor.is_monotonic and is_telling and bins > BINS[2]):
            yield floor
    # On a slope, a cycle need not fall at all: it shows once the slope is taken off.
    slope = np.polyfit(times - times[0], values, 1)[0]
    if slope > 0 and len(corners := _troughs(values - slope * times)) >= LEAST_STEPS:
        floor = Floor(times[corners], values[corners])
        if floor.growth >= least and floor.is_steady:
            yield floor
