"""A leak whose process is restarted again and again looks like a cycle, and is none."""

import itertools
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.series.floor import BINS, LEAST_STEPS, MINOR_SHARE, bin_minima
from memwhy.model.series import Series


@dataclass(frozen=True)
class Restarts:
    count: int
    low: float
    high: float
    rate: float
    first_s: float


def _climbs(part: Series, height: float) -> bool:
    """Whether it rises all along, with no rest at the bottom or the top."""
    floor = bin_minima(part.start_s, part.low, BINS[0])
    return floor.growth > MINOR_SHARE * height and floor.gains(3).min() > MINOR_SHARE * floor.growth


def find_restarts(series: Series) -> Restarts | None:
    """Steady climbs that each add half to the level or more, and that a sudden drop cuts short."""
    times, values = series.start_s, series.low
    if len(series) <= LEAST_STEPS**2:
        return None
    bottom, height = float(np.percentile(values, 2)), float(np.ptp(values))
    # A dashboard that averages may spread one drop over two points.
    is_drop = values[:-2] - values[2:] > height / 2
    drops = np.flatnonzero(np.diff(is_drop, prepend=False) & is_drop)
    if not len(drops) or height < bottom / 2:
        return None
    edges = itertools.pairwise([-3, *drops, len(series) - 1])
    *teeth, last = (series.between(times[min(a + 3, b)], times[b]) for a, b in edges)
    climbs = [each for each in teeth if len(each) > LEAST_STEPS and _climbs(each, height)]
    if len(climbs) <= len(teeth) / 2:
        return None
    is_too_short = len(last) <= max(LEAST_STEPS, max(map(len, climbs)) / 4)
    if not (is_too_short or _climbs(last, height)):
        return None
    rate = float(np.median([np.ptp(each.low) / np.ptp(each.start_s) for each in climbs]))
    return Restarts(len(drops), bottom, float(values.max()), rate, float(climbs[0].start_s[0]))
