"""The only test for growth: `estimate` takes a series, and returns its `Rate` or None.

Growth is measured against work: the job's marked steps if there are any, else CPU time, and else
the clock. So a process that is idle or starved does not pass for level. This module may import
`series`.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from memwhy.diagnose.series.floor import MIN_STEPS, MINOR_SHARE
from memwhy.diagnose.series.phases import MIN_POINTS, last_rise_s, usual_pace, working_life
from memwhy.diagnose.series.rate import Rate, Shape
from memwhy.diagnose.series.trend import WINDOWS, find_trend
from memwhy.model.series import POLL_SKEW_S, Series

# Timers and heartbeats keep an idle process under this many milliseconds of CPU a second.
IDLE_CPU_MS = 10
# A curve has reached its top when it is within this share of its range.
TOP_SHARE = 0.02
# A server may hold memory for this long to answer one request.
REQUEST_S = 10


@dataclass(frozen=True)
class Work:
    """The work that a process did, as running counts, and the times that bound it.

    A count that was not recorded is empty.
    """

    steps: Series = field(default_factory=Series)
    cpu_ms: Series = field(default_factory=Series)
    start_s: float = -np.inf  # the end of its start-up
    end_s: float = np.inf  # the start of its shutdown, if one was seen
    ready_s: float = -np.inf  # when a service began to serve. Nothing before that is evidence

    @property
    def is_serving(self) -> bool:
        """Whether the process is a service that has started up, and has not died."""
        return self.ready_s > -np.inf

    def was_idle(self, idle: tuple[float, float], busy: tuple[float, float]) -> bool:
        """Whether the process did next to no work in the interval `idle`, compared with `busy`."""
        if idle[1] <= idle[0] or busy[1] <= busy[0]:
            return False
        if len(self.steps):
            return self.steps.at(idle[1]) - self.steps.at(idle[0]) <= 1
        busy_pace = np.diff(np.interp(busy, self.cpu_ms.start_s, self.cpu_ms.low)) / np.diff(busy)
        return usual_pace(self.cpu_ms, *idle) < min(IDLE_CPU_MS, MINOR_SHARE * float(busy_pace[0]))

    def in_service(self, series: Series) -> Series:
        """Cut a series to the time from readiness to shutdown."""
        return series.between(self.ready_s, self.end_s)


def _steady(series: Series, noise: float) -> Rate | None:
    rate = find_trend(series, noise)
    return rate if rate and rate.is_steady else None


def _by_step(life: Series, steps: Series, noise: float) -> Rate | None:
    """Find steady growth per step, and convert it to a rate per second.

    Steps that take ever longer, or come in bursts, would hide a leak from a test against the clock.
    """
    counts = steps.low[steps.indexes_at(life.end_s + POLL_SKEW_S)]
    counts, first = np.unique(np.maximum.accumulate(counts), return_index=True)
    if not (rate := _steady(Series.of_points(counts, life.low[first]), noise)):
        return None
    places = rate.onset_s, rate.start_s, rate.end_s
    onset_s, start_s, end_s = map(float, np.interp(places, counts, life.start_s[first]))
    steps_a_second = (rate.end_s - rate.start_s) / (end_s - start_s)
    return replace(
        rate.scaled(steps_a_second),
        onset_s=onset_s,
        start_s=start_s,
        end_s=end_s,
        spacing_s=rate.spacing_s / steps_a_second,
    )


def _until_idle(life: Series, work: Work, noise: float) -> Rate | None:
    """Find steady growth that stopped only because the process ran out of work."""
    first_s, end_s = float(life.start_s[0]), float(life.start_s[-1])
    top_s = last_rise_s(life, max(noise, TOP_SHARE * float(np.ptp(life.low))))
    rate = _steady(life.between(first_s, top_s), noise)
    if rate and work.was_idle((top_s, end_s), ((rate.start_s + top_s) / 2, top_s)):
        return replace(rate, idle_s=end_s - top_s)
    return None


def _without_requests(series: Series) -> Series:
    """Return a series' trailing minimum, in which only memory that outlasts a request shows."""
    span_s = min(REQUEST_S, MINOR_SHARE * float(np.ptp(series.start_s)))
    firsts = np.searchsorted(series.start_s, series.start_s - span_s)
    edges = np.column_stack([firsts, np.arange(len(series)) + 1]).ravel()[:-1]
    return Series.of_points(series.start_s, np.minimum.reduceat(series.low, edges)[::2])


def _against_work(series: Series, work: Work, noise: float) -> Rate | None:
    """Look for growth per step, then by the clock, then up to when the process fell idle."""
    if len(series) < MIN_POINTS or np.ptp(series.low) < noise:
        return None
    life = working_life(series)
    rate = (work.steps and _by_step(life, work.steps, noise)) or find_trend(series, noise)
    if (rate and rate.is_steady) or not work.cpu_ms:
        return rate
    return _until_idle(life, work, noise) or rate


def under_changing_load(series: Series, lull_share: float) -> Rate | None:
    """Return the usual pace of a count that follows a server's requests, if it still rises.

    Requests come in waves, which no recorded measure of work follows closely. So a count has not
    slowed while its last third keeps `lull_share` of its mean pace.
    """
    start_s, end_s = float(series.start_s[0]), float(series.start_s[-1])
    cuts_s = np.linspace(start_s, end_s, MIN_STEPS + 1)
    paces = np.diff(np.interp(cuts_s, series.start_s, series.low)) / np.diff(cuts_s)
    pace = min(usual_pace(series, start_s, end_s), float(paces.mean()))
    if pace <= 0 or paces[-1] < lull_share * paces.mean():
        return None
    return Rate(
        shape=Shape.STEADY,
        mid=pace,
        error=float(paces.std()),
        start_s=start_s,
        end_s=end_s,
        onset_s=start_s,
    )


def estimate(series: Series, work: Work, noise: float) -> Rate | None:
    """Return the growth of a series, in its own units, if that is at least `noise` and goes on.

    Returns None if the series ends level, or in a cycle that it has been through before.
    """
    life = work.in_service(series)
    rate = _against_work(life, work, noise)
    if rate and work.is_serving and not _against_work(_without_requests(life), work, noise):
        rate = None
    if not life or life.start_s[-1] - work.start_s >= WINDOWS[0] * np.ptp(life.start_s):
        return rate
    # If start-up reaches into the longest window, a leak after it looks like start-up slowing down.
    # So the part after start-up is also tested alone.
    later = _against_work(life.between(work.start_s, np.inf), work, noise)
    return max(filter(None, (later, rate)), key=lambda each: each.is_steady, default=None)
