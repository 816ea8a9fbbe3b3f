"""Does a series keep growing?

Only its floor counts: memory that is given back is no leak, however high it climbs meanwhile.
Every rule is in fractions of the series' own length and growth, so neither the unit of time nor
a constant offset changes the answer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from memwhy.model.series import Array, Series

LEAST_POINTS = 6
# Growth is looked for in these last parts of the series, the longest first. The first quarter
# is always left to warm-up.
WINDOWS = (0.75, 0.5, 0.25)
# A job that is shutting down may idle for this share of its life, and free memory for that one.
IDLE_END_SHARE, TEARDOWN_SHARE = 0.08, 0.2
# The floor is the least value in each of this many bins; longer ones ride out longer sawteeth.
FINE_BINS, COARSE_BINS = (24, 12), (8, 6)
# A floor counts as rising if its falls add up to no more than this share of its growth...
FALL_SHARE = 0.1
# ...or if its rises are so alike that chance would not give them: Student's t at 1% and less.
STEADY_T = 4.5
# A rise of this many times the usual is a one-off, such as a new phase, if there are few.
JUMP_FACTOR, MOST_JUMPS = 4, 2
# Two rises may be two phases. A third, on time and of like size, is a pattern.
LEAST_STEPS, LARGEST_STEP_SHARE = 3, 0.6
# Growth has stopped when it is overdue by this many times its longest earlier pause.
OVERDUE_FACTOR = 2
# The pace is slowing if, over the longest window, its second half is below this share of its
# first. That is a cache which would be nearly full in four times the length of the run.
SLOWING_RATIO = 0.75
# One veto may be for a warm-up. After a second, the last window is just one more stage.
MOST_VETOES = 2
BATCHES = 8
# Two-sided 95% quantiles of Student's t, by degrees of freedom.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)


class Shape(Enum):
    GROWING = "growing"
    SLOWING = "slowing"


@dataclass(frozen=True)
class Trend:
    """Growth that goes on to the end of the evidence. Units are those of the series."""

    shape: Shape
    start_s: float
    end_s: float
    rate: float
    rate_error: float  # half the width of the 95% interval
    late_rate: float  # over the second half
    level: float
    spacing_s: float  # how long one must watch to see the floor
    onset_s: float  # since when it has gone on at about this pace
    steps: int | None = None  # set if it came in separate steps

    @property
    def growth(self) -> float:
        return self.rate * (self.end_s - self.start_s)

    @property
    def total_growth(self) -> float:
        return self.rate * (self.end_s - self.onset_s)


@dataclass(frozen=True)
class _Floor:
    times: Array
    values: Array
    steps: int | None = None

    @property
    def slopes(self) -> Array:
        return np.diff(self.values) / np.diff(self.times)

    @property
    def growth(self) -> float:
        return float(self.values[-1] - self.values[0])

    @property
    def is_monotonic(self) -> bool:
        return bool(-np.diff(self.values).clip(max=0).sum() <= FALL_SHARE * self.growth)

    @property
    def is_steady(self) -> bool:
        slopes = self.slopes
        needed = STEADY_T * max(1, _T_95[min(len(slopes) - 2, 4)] / _T_95[4]) ** 2
        return bool(slopes.mean() * np.sqrt(len(slopes)) > needed * slopes.std(ddof=1))


def working_life(series: Series) -> Series:
    """The series without the shutdown at its end."""
    if len(series) < LEAST_POINTS:
        return series
    times, values = series.start_s, series.low
    life_s, noise = times[-1] - times[0], 0.002 * np.ptp(values)
    is_falling = np.diff(values) < -noise
    for share in (TEARDOWN_SHARE, IDLE_END_SHARE):
        first = int(np.searchsorted(times, times[-1] - share * life_s))
        if share == IDLE_END_SHARE and is_falling[first - 1 :].all():
            first -= 1  # readings can be too far apart to catch the top
        top = first + int(np.argmax(values[first:] >= values[first:].max() - noise))
        if np.diff(times)[top:][~is_falling[top:]].sum() <= IDLE_END_SHARE * life_s:
            break
    return series.between(times[0], times[top])


def _bin_minima(times: Array, values: Array, bins: int) -> _Floor:
    numbers = ((times - times[0]) / (times[-1] - times[0]) * bins).astype(int).clip(max=bins - 1)
    order = np.lexsort((values, numbers))
    least = order[np.flatnonzero(np.diff(numbers[order], prepend=-1))]
    return _Floor(times[least], values[least])


def _troughs(times: Array, values: Array) -> _Floor | None:
    """The lowest point after each deep fall, for a sawtooth with only a few teeth."""
    depth = 0.5 * float((np.maximum.accumulate(values) - values).max())
    found: list[int] = []
    top, bottom = values[0], None
    for index, value in enumerate(values if depth > 0 else ()):
        if bottom is None:
            top = max(top, value)
            bottom = index if value < top - depth else None
        elif value < values[bottom]:
            bottom = index
        elif value > values[bottom] + depth:
            found.append(bottom)
            top, bottom = value, None
    return _Floor(times[found], values[found]) if len(found) > LEAST_STEPS else None


def _without_jumps(floor: _Floor) -> _Floor:
    rises, spans = np.diff(floor.values), np.diff(floor.times)
    usual = max(0.0, float(np.percentile(rises, 75)))
    is_jump = rises > JUMP_FACTOR * usual
    # One jump may straddle two bins.
    if not 0 < np.count_nonzero(np.diff(is_jump, prepend=False) & is_jump) <= MOST_JUMPS:
        return floor
    rises[is_jump] = spans[is_jump] * rises[~is_jump].sum() / spans[~is_jump].sum()
    return _Floor(floor.times, floor.values[0] + np.concatenate([[0], rises.cumsum()]))


def _to_the_end(floor: _Floor, end_s: float) -> _Floor | None:
    """The floor, if its rises go on to the end. Separate steps are reduced to their corners."""
    rises = np.diff(floor.values)
    is_rising = rises > 0.25 * rises.mean()
    edges = np.flatnonzero(np.diff(is_rising, prepend=False, append=False))
    starts, ends = floor.times[edges[::2]], floor.times[edges[1::2]]
    longest_pause_s = float((starts[1:] - ends[:-1]).max(initial=0))
    allowed_s = OVERDUE_FACTOR * longest_pause_s + 2 * float(np.diff(floor.times).mean())
    if end_s - ends[-1] > allowed_s or starts[0] - floor.times[0] > allowed_s:
        return None
    if is_rising.mean() >= 0.6:
        return floor
    sizes = floor.values[edges[1::2]] - floor.values[edges[::2]]
    if len(sizes) < LEAST_STEPS or sizes.max() > LARGEST_STEP_SHARE * floor.growth:
        return None
    return _Floor(ends, floor.values[edges[1::2]], steps=len(sizes))


def _rising_floors(times: Array, values: Array, least: float) -> Iterator[_Floor]:
    """Views of the floor, from fine to coarse, in which it rises by more than chance."""
    for bins in FINE_BINS + COARSE_BINS:
        raw = _bin_minima(times, values, bins)
        if len(raw.times) < LEAST_POINTS - 1 or raw.growth < least:
            continue
        floor = _without_jumps(raw)
        if floor.growth < least or not (floor.is_monotonic or floor.is_steady):
            continue
        has_falls = np.ptp(values) > 1.5 * raw.growth or not raw.is_monotonic
        if floor.is_steady or (bins in FINE_BINS and (len(raw.times) >= 10 or not has_falls)):
            yield floor
    troughs = _troughs(times, values)
    if troughs and troughs.growth >= least and troughs.is_steady:
        yield troughs


def _halves(floor: _Floor) -> tuple[float, float, float]:
    """The pace in the first half and in the second, and the standard error of the difference."""
    slopes, middle = floor.slopes, len(floor.times) // 2
    first, second = (
        float(np.ptp(floor.values[part][[0, -1]]) / np.ptp(floor.times[part]))
        * float(np.sign(floor.values[part][-1] - floor.values[part][0]))
        for part in (slice(None, middle + 1), slice(middle, None))
    )
    if len(slopes) < 4:
        return first, second, 0.25 * abs(first)
    # The noise is what is left of the slopes beside their own drift.
    positions = np.arange(len(slopes))
    residuals = slopes - np.polyval(np.polyfit(positions, slopes, 1), positions)
    return first, second, 2 * float(residuals.std(ddof=2)) / float(np.sqrt(len(slopes)))


def _rate_error(floor: _Floor) -> float:
    """From the spread between batches, which holds whether noise adds up or cancels out."""
    count = min(BATCHES, len(floor.times) - 1)
    edges = np.linspace(0, len(floor.times) - 1, count + 1).round().astype(int)
    slopes = np.diff(floor.values[edges]) / np.diff(floor.times[edges])
    return _T_95[count - 2] * float(slopes.std(ddof=1)) / float(np.sqrt(count))


def _onset(life: Series, start_s: float, level: float, rate: float) -> float:
    """Follow the growth back for as long as the floor stays near its line."""
    earlier = life.start_s <= start_s
    before_s = start_s - life.start_s[earlier]
    floor = np.minimum.accumulate(life.low[::-1])[::-1][earlier]
    slack = 0.05 * rate * (life.start_s[-1] - start_s)
    is_near = np.abs(level - floor - rate * before_s) <= 0.3 * rate * before_s + slack
    return float(start_s - before_s[is_near].max(initial=0))


def _trend(life: Series, floor: _Floor, shape: Shape, start_s: float) -> Trend:
    rate = floor.growth / float(np.ptp(floor.times))
    end_s = float(life.start_s[-1])
    start_level = float(life.low[life.start_s >= start_s].min())
    return Trend(
        shape=shape,
        start_s=start_s,
        end_s=end_s,
        rate=rate,
        rate_error=_rate_error(floor),
        late_rate=_halves(floor)[1],
        level=start_level + rate * (end_s - start_s),
        spacing_s=0 if floor.steps else float(np.diff(floor.times).mean()),
        onset_s=_onset(life, start_s, start_level, rate),
        steps=floor.steps,
    )


def find_trend(
    series: Series,
    least: float,
    windows: tuple[float, ...] = WINDOWS,
    accept: Callable[[Trend], bool] = lambda _: True,
) -> Trend | None:
    """Growth of at least `least` that has not stopped. `accept` may veto a window."""
    life = working_life(series)
    if len(life) < LEAST_POINTS or np.ptp(life.low) < least or not np.ptp(life.start_s):
        return None
    end_s, life_s = float(life.start_s[-1]), float(np.ptp(life.start_s))
    slowing: Trend | None = None
    vetoes = 0
    decay = 0.0  # of the pace, per whole life, as the longer windows showed it
    for window in windows:
        start_s = end_s - window * life_s
        part = life.between(start_s, end_s)
        if len(part) < LEAST_POINTS - 1:
            break
        floors = (_to_the_end(f, end_s) for f in _rising_floors(part.start_s, part.low, least))
        floor = next(floors, None)
        earlier = life.between(end_s - WINDOWS[0] * life_s, start_s)
        # Below an earlier peak that was given back, this may be just one more tooth.
        if not floor or (
            window < WINDOWS[0] and earlier.peak > floor.values[-1] - floor.growth / 4
        ):
            continue
        first, second, error = _halves(floor)
        allowed = first * SLOWING_RATIO ** (window / WINDOWS[0])
        if slowing:
            is_slowing = second < allowed or second - 2 * error < first * np.exp(-decay * window)
        else:
            is_slowing = second < allowed and first - second > 2 * error
        trend = _trend(life, floor, Shape.SLOWING if is_slowing else Shape.GROWING, start_s)
        if not is_slowing and accept(trend):
            return replace(trend, onset_s=start_s) if vetoes else trend
        vetoes += not is_slowing
        if vetoes == MOST_VETOES:
            break
        if is_slowing and not slowing:
            slowing, decay = trend, -float(np.log(max(second / first, 1e-3))) / window
    return slowing
