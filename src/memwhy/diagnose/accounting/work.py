"""Growth against work: marks if there are any, else CPU time, and else the clock."""

from dataclasses import dataclass, field, replace

import numpy as np

from memwhy.diagnose.accounting.working_time import WorkingTime
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.diagnose.series.phases import LEAST_POINTS, last_rise_s, usual_pace, working_life
from memwhy.diagnose.series.trend import WINDOWS, Shape, Trend, find_trend
from memwhy.model.series import Series

# Timers and heartbeats keep an idle process under this many milliseconds of CPU a second.
IDLE_CPU_MS = 10


def _is_growing(trend: Trend | None) -> bool:
    return trend is not None and trend.shape is Shape.GROWING


@dataclass(frozen=True)
class Work:
    """Running counts of what a process has done. One that was not recorded is empty."""

    steps: Series = field(default_factory=Series)
    cpu_ms: Series = field(default_factory=Series)
    time: WorkingTime = field(default_factory=WorkingTime)

    def was_idle(self, idle: tuple[float, float], busy: tuple[float, float]) -> bool:
        """Whether it did next to nothing in the first span, by the measure of the second."""
        if idle[1] <= idle[0] or busy[1] <= busy[0]:
            return False
        if len(self.steps):
            return self.steps.at(idle[1]) - self.steps.at(idle[0]) <= 1
        if not len(self.cpu_ms):
            return False
        busy_pace = np.diff(np.interp(busy, self.cpu_ms.start_s, self.cpu_ms.low)) / np.diff(busy)
        return usual_pace(self.cpu_ms, *idle) < min(IDLE_CPU_MS, MINOR_SHARE * float(busy_pace[0]))

    def _by_step(self, life: Series, least: float) -> Trend | None:
        """Steps that take ever longer, or come in fits, hide a leak from the clock."""
        counts = self.steps.low[np.searchsorted(self.steps.start_s, life.end_s + 0.02, "right") - 1]
        counts, first = np.unique(np.maximum.accumulate(counts), return_index=True)
        trend = find_trend(Series.of_points(counts, life.low[first]), least)
        if trend is None or trend.shape is not Shape.GROWING:
            return None
        places = trend.onset_s, trend.start_s, trend.end_s
        onset_s, start_s, end_s = map(float, np.interp(places, counts, life.start_s[first]))
        steps_a_second = (trend.end_s - trend.start_s) / (end_s - start_s)
        return replace(
            trend.scaled(steps_a_second),
            onset_s=onset_s,
            start_s=start_s,
            end_s=end_s,
            spacing_s=trend.spacing_s / steps_a_second,
        )

    def _until_idle(self, life: Series, least: float) -> Trend | None:
        first_s, end_s = float(life.start_s[0]), float(life.start_s[-1])
        top_s = last_rise_s(life, max(least, 0.02 * float(np.ptp(life.low))))
        trend = find_trend(life.between(first_s, top_s), least)
        if trend is None or trend.shape is not Shape.GROWING:
            return None
        is_idle = self.was_idle((top_s, end_s), ((trend.start_s + top_s) / 2, top_s))
        return replace(trend, idle_s=end_s - top_s) if is_idle else None

    def _trend(self, series: Series, least: float) -> Trend | None:
        if len(series) < LEAST_POINTS or np.ptp(series.low) < least:
            return None
        life = working_life(series)
        by_step = self._by_step(life, least) if len(self.steps) else None
        trend = by_step or find_trend(series, least)
        if _is_growing(trend) or not len(self.cpu_ms):
            return trend
        return self._until_idle(life, least) or trend

    def until_shutdown(self, series: Series) -> Series:
        return series.between(-np.inf, self.time.end_s)

    def trend(self, series: Series, least: float) -> Trend | None:
        life = self.until_shutdown(series)
        trend = self._trend(life, least)
        if not len(life) or life.start_s[-1] - self.time.start_s >= WINDOWS[0] * np.ptp(
            life.start_s
        ):
            return trend
        # A start-up that reaches into the longest window makes what follows it look like its tail.
        later = self._trend(life.between(self.time.start_s, np.inf), least)
        is_clearer = later and (_is_growing(later) or not _is_growing(trend))
        return later if is_clearer else trend
