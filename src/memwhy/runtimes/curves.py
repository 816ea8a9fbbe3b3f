"""The little arithmetic on series that runtimes share."""

from collections.abc import Callable

import numpy as np

from memwhy.model.recording import Process
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site
from memwhy.runtimes.interface import NEAR_S


def around(series: Series, time_s: float) -> Series:
    """The readings near a moment, and the last one before those."""
    first_s = float(series.start_s[series.index_at(time_s - NEAR_S)]) if len(series) else 0
    return series.between(first_s, time_s + NEAR_S)


def rise_around(series: Series, time_s: float) -> float:
    near = around(series, time_s)
    return float(near.high.max() - near.low.min()) if len(near) else 0


def taken(left: Series, total_bytes: int) -> Series:
    return Series(left.start_s, left.end_s, total_bytes - left.high, total_bytes - left.low)


def values_at(series: Series, times_s: Array) -> Array:
    """The last value read by each of these times."""
    return np.take(series.low, series.start_s.searchsorted(times_s, "right") - 1, mode="clip")


def at_most(series: Series, most: Series) -> Series:
    if not (len(series) and len(most)):
        return series
    top = values_at(most, series.end_s)
    return Series(series.start_s, series.end_s, *np.minimum([series.low, series.high], top))


def traced(process: Process, is_wanted: Callable[[Site], bool]) -> Series:
    """What the wanted sites held. It is empty if there are none."""
    columns = [column for column, site in enumerate(process.sites.sites) if is_wanted(site)]
    return process.sites.series(columns) if columns else Series()
