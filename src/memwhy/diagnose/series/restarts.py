"""Recognises a leak whose process keeps being restarted, which looks like a harmless cycle."""

import itertools
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.series.floor import (
    BINS,
    MIN_STEPS,
    MINOR_SHARE,
    bin_minima,
    is_majority,
    runs_of,
)
from memwhy.model.series import Series

# The next climb starts this many points after the top, since a drop may be spread over two.
DROP_POINTS = 3
# The last, unfinished tooth must climb too, once it has this share of the longest one's points.
MIN_LAST_SHARE = 0.25


@dataclass(frozen=True)
class Restarts:
    """A sawtooth of `count` drops. It climbs from `low` to `high` at `rate`, from `first_s` on."""

    count: int
    low: float
    high: float
    rate: float
    first_s: float


def _climbs(part: Series, height: float) -> bool:
    """Whether one tooth rises all along, with no plateau at the bottom or the top."""
    floor = bin_minima(part.start_s, part.low, BINS[0])
    return floor.growth > MINOR_SHARE * height and floor.gains(3).min() > MINOR_SHARE * floor.growth


def find_restarts(series: Series) -> Restarts | None:
    """Find steady climbs that each add half to the level or more, and end in a sudden drop."""
    times, values = series.start_s, series.low
    if len(series) <= MIN_STEPS**2:
        return None
    bottom, height = float(np.percentile(values, 2)), float(np.ptp(values))
    # A dashboard that averages may spread one drop over two points.
    is_drop = values[:-2] - values[2:] > height / 2
    drops = runs_of(is_drop)[0]
    if not len(drops) or height < bottom / 2:
        return None
    edges = itertools.pairwise([-DROP_POINTS, *drops, len(series) - 1])
    *teeth, last = (series.between(times[min(a + DROP_POINTS, b)], times[b]) for a, b in edges)
    climbs = [each for each in teeth if len(each) > MIN_STEPS and _climbs(each, height)]
    if not is_majority(len(climbs), len(teeth)):
        return None
    is_too_short = len(last) <= max(MIN_STEPS, MIN_LAST_SHARE * max(map(len, climbs)))
    if not (is_too_short or _climbs(last, height)):
        return None
    rate = float(np.median([np.ptp(each.low) / np.ptp(each.start_s) for each in climbs]))
    return Restarts(len(drops), bottom, float(values.max()), rate, float(climbs[0].start_s[0]))
