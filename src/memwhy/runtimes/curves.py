"""Arithmetic on series, and selection of traced sites, shared by the runtimes."""

import re
from collections.abc import Callable

import numpy as np

from memwhy.model.recording import Process
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site
from memwhy.runtimes.interface import NEAR_S


def around(series: Series, time_s: float) -> Series:
    """Return the readings within NEAR_S of a moment, and the last one before those."""
    first_s = float(series.start_s[series.index_at(time_s - NEAR_S)]) if len(series) else 0
    return series.between(first_s, time_s + NEAR_S)


def rise_around(series: Series, time_s: float) -> float:
    near = around(series, time_s)
    return float(near.high.max() - near.low.min()) if len(near) else 0


def taken(left: Series, total_bytes: int) -> Series:
    """Return the bytes in use, given the series of bytes `left` out of a total."""
    return Series(left.start_s, left.end_s, total_bytes - left.high, total_bytes - left.low)


def values_at(series: Series, times_s: Array) -> Array:
    """Return the last value read at or before each of these times."""
    return series.low[series.indexes_at(times_s)]


def at_most(series: Series, most: Series) -> Series:
    """Return `series`, capped by `most` at each time. An empty `most` caps nothing."""
    if not (len(series) and len(most)):
        return series
    top = values_at(most, series.end_s)
    return Series(series.start_s, series.end_s, *np.minimum([series.low, series.high], top))


def traced(process: Process, is_wanted: Callable[[Site], bool]) -> Series:
    """Return the bytes held by the wanted sites over time, or an empty series if there are none."""
    columns = [column for column, site in enumerate(process.sites.sites) if is_wanted(site)]
    return process.sites.series(columns) if columns else Series()


def without(series: Series, part: Series) -> Series:
    """Return `series` minus `part`, never below zero."""
    if not (len(series) and len(part)):
        return series
    less = values_at(part, series.end_s)
    return Series(series.start_s, series.end_s, *np.maximum([series.low, series.high] - less, 0))


def traced_at_end(process: Process, is_wanted: Callable[[Site], bool]) -> float:
    """Return the most that the wanted sites held near the process's end. The tracer's last peak
    counts too, since it may have come between two readings."""
    last = process.peaks[-1].sites if process.peaks else {}
    at_peak = sum(size_bytes for site, size_bytes in last.items() if is_wanted(site))
    return max(at_peak, around(traced(process, is_wanted), process.end_s).peak)


def shares_of_gain(process: Process, is_wanted: Callable[[Site], bool]) -> dict[Site, float]:
    """Return each wanted site's share of their growth in the later half of the readings."""
    sites = process.sites
    if not len(sites):
        return {}
    later = sites.low[sites.index_at((sites.start_s[0] + sites.start_s[-1]) / 2) :]
    gains = {
        site: float(gain)
        for site, gain in zip(sites.sites, later.max(axis=0) - later[0], strict=True)
        if gain > 0 and is_wanted(site)
    }
    return {site: gain / sum(gains.values()) for site, gain in gains.items()}


def calls(site: Site, pattern: re.Pattern[str]) -> bool:
    """True if any function on the site's stack matches the pattern."""
    return any(pattern.search(frame.function or "") for frame in site.stack)
