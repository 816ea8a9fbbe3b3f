"""Handles the parts of a curve that say nothing about growth: a shutdown, or idle time."""

import numpy as np

from memwhy.diagnose.series.floor import MINOR_SHARE, lasting
from memwhy.model.series import Series

# The fewest points that a trend is looked for in, and the fewest that `evenly` gives.
MIN_POINTS, EVEN_POINTS = 6, 32
# Giving everything back at the end may take this share of a life.
TEARDOWN_SHARE = 0.2


def _level_until(series: Series, top: int) -> int:
    """Return the index of the last reading that is about as high as the one at `top`.

    Which reading of a plateau is the highest is chance.
    """
    times, values = series.start_s, series.low
    earlier = np.interp(times[top] - TEARDOWN_SHARE * (times[-1] - times[0]), times, values)
    margin = MINOR_SHARE * max(0, values[top] - max(earlier, values[-1]))
    return top + int(np.argmax(values[top:] < values[top] - margin)) - 1


def working_life(series: Series) -> Series:
    """Return the series without its final fall, in which a process frees everything and exits."""
    if len(series) < MIN_POINTS:
        return series
    times, values = series.start_s, series.low
    life_s = times[-1] - times[0]
    # Readings can be so far apart that the top comes before the last stretch.
    first = max(0, int(np.searchsorted(times, times[-1] - TEARDOWN_SHARE * life_s)) - 1)
    while (drops := values[first:] - values[-1]).max() > 0:
        top = first + int(np.flatnonzero(drops >= drops.max())[-1])
        tail = values[top:]
        low_level = tail.min() + MINOR_SHARE * drops.max()
        bottom = top + int(np.argmax(tail <= low_level))
        # A spike is over once the lower level has lasted longer than the spike itself did.
        was_low = values[:top] <= low_level
        raised_s = times[bottom] - times[:top][was_low].max(initial=times[0])
        if times[-1] - times[bottom] > min(raised_s, MINOR_SHARE * life_s):
            break  # it went on at the lower level
        if (tail - np.minimum.accumulate(tail)).max() <= MINOR_SHARE * drops.max():
            return series.between(times[0], times[_level_until(series, top)])
        first = top + 1  # it rose again, so that top was only a passing one
    return series


def evenly(series: Series) -> Series:
    """Resample a series at even times, for a quantity that is seldom read and changes smoothly."""
    times_s = np.linspace(series.start_s[0], series.start_s[-1], max(EVEN_POINTS, len(series)))
    return Series.of_points(times_s, np.interp(times_s, series.start_s, series.low))


def last_rise_s(series: Series, least: float) -> float:
    """Return when the floor came within `least` of its final level."""
    floor = lasting(series.low)
    return float(series.start_s[np.argmax(floor >= floor[-1] - least)])


def usual_pace(count: Series, first_s: float, last_s: float) -> float:
    """Return the median rate of a running count between two times, which ignores a burst or two."""
    cuts_s = np.linspace(first_s, last_s, MIN_POINTS)
    return float(np.median(np.diff(np.interp(cuts_s, count.start_s, count.low)) / np.diff(cuts_s)))
