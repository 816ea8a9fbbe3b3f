"""Classifies how a curve ends: level, growing steadily, slowing, or too uneven to say.

Every rule is in fractions of the curve's own length and growth, so neither the unit of time nor a
constant offset changes the answer. The rules look at the curve's floor: see `floor`.
"""

from dataclasses import replace

import numpy as np

from memwhy.diagnose.series.floor import (
    MIN_STEPS,
    MINOR_SHARE,
    Floor,
    bin_minima,
    lasting,
    rising_floors,
    runs_of,
)
from memwhy.diagnose.series.phases import MIN_POINTS, working_life
from memwhy.diagnose.series.rate import Rate, Shape
from memwhy.model.series import Series

# Growth is looked for in these last parts of a curve, the longest first.
WINDOWS = (0.75, 0.5, 1 / 3, 0.2, 0.12, 0.07, 0.04)
# The pace is slowing if, over the longest window, its second half is below this share of its first.
SLOWING_RATIO = 0.75
# Growth with no bound, even a logarithm's, keeps more than this share from one third to the next.
FILLING_RATIO = 0.5
# Longer curves are thinned to this many minima, which keeps the floor and bounds the work.
MAX_POINTS = 4000
# A bin counts as rising from this share of the mean rise on. Below it, the floor is pausing.
RISING_SHARE = 0.25
# More than half, by a margin that noise does not give.
CLEAR_MAJORITY = 0.6
# Two paces that differ by this factor have different causes.
OTHER_PACE_FACTOR = 2
# A change of pace is a knee, and not noise, once it amounts to this share of the growth.
KNEE_SHARE = 0.25
# An earlier rise is a precedent if this share of the growth was held for this share of its time.
PRECEDENT_SIZE_SHARE, PRECEDENT_LENGTH_SHARE = 1 / 3, 0.25
# This keeps the logarithm finite when the growth has stopped altogether.
MIN_PACE_RATIO = 1e-3


def _to_the_end(floor: Floor, end_s: float) -> Floor | None:
    """Return the floor if it rises throughout and up to `end_s`, and otherwise None.

    A floor that rises in separate steps is reduced to their corners.
    """
    rises = np.diff(floor.values)
    is_rising = rises > RISING_SHARE * rises.mean()
    feet, tops = runs_of(is_rising)
    starts, ends = floor.times[feet], floor.times[tops]
    # Growth has stopped once it is overdue by twice its longest pause. Each end is known only to
    # within a bin.
    longest_pause_s = float((starts[1:] - ends[:-1]).max(initial=0))
    allowed_s = 2 * longest_pause_s + max(2 * floor.length / len(rises), MINOR_SHARE * floor.length)
    if end_s - ends[-1] > allowed_s or starts[0] - floor.times[0] > allowed_s:
        return None
    if is_rising.mean() > CLEAR_MAJORITY:
        return floor
    sizes = floor.values[tops] - floor.values[feet]
    if len(sizes) < MIN_STEPS or sizes.max() > CLEAR_MAJORITY * floor.growth:
        return None
    return Floor(ends, floor.values[tops], steps=len(sizes))


def _onset_s(life: Series, start_s: float, rate: float) -> float:
    """Return when the growth began.

    Going back in time, that is the knee before which the floor rose at under half or over twice
    `rate`.
    """
    end_s = life.start_s[-1]
    is_early = life.start_s <= (start_s + end_s) / 2
    times, floor = life.start_s[is_early][::-1], lasting(life.low)[is_early][::-1]
    slack = KNEE_SHARE * rate * (end_s - start_s)
    for sign, pace in ((-1, rate * OTHER_PACE_FACTOR), (1, rate / OTHER_PACE_FACTOR)):
        behind = sign * (floor - pace * times)
        has_left = behind - np.minimum.accumulate(behind) > slack
        knee = int(np.argmin(behind[: np.argmax(has_left) or len(times)]))
        times, floor = times[: knee + 1], floor[: knee + 1]
    return float(times[-1])


def _still_to_come(floor: Floor) -> float | None:
    """Return the growth that remains if the gains shrink like a geometric series, or else None."""
    _, middle, last = map(float, floor.gains(3))
    if not floor.steps and 0 < last <= FILLING_RATIO * middle:
        return last**2 / (middle - last)
    # A creep that goes on after a warm-up has a shorter window of its own.
    return 0 if last <= MINOR_SHARE * floor.growth else None


def _rate(life: Series, floor: Floor, start_s: float, onset_s: float) -> Rate:
    """Return the mean slope of a rising floor as a steady `Rate`, from `start_s` to the end."""
    return Rate(
        shape=Shape.STEADY,
        start_s=start_s,
        end_s=float(life.start_s[-1]),
        mid=floor.growth / floor.length,
        error=floor.rate_error,
        spacing_s=0 if floor.steps else floor.length / (len(floor.times) - 1),
        onset_s=min(onset_s, start_s),
        steps=floor.steps,
    )


def _steady(life: Series, floor: Floor, start_s: float) -> Rate:
    """Return the rate of a floor that rises steadily. It is measured from its onset if later."""
    onset_s = _onset_s(life, start_s, floor.growth / floor.length)
    is_later = floor.times >= onset_s
    later = Floor(floor.times[is_later], floor.values[is_later], floor.steps)
    if onset_s > start_s and len(later.times) > MIN_STEPS and later.growth > 0:
        return _rate(life, later, onset_s, onset_s)
    return _rate(life, floor, start_s, onset_s)


def _slowing(life: Series, floor: Floor, start_s: float) -> Rate:
    """Return the rate of a floor that rises ever more slowly."""
    rate = _rate(life, floor, start_s, _onset_s(life, start_s, floor.growth / floor.length))
    return replace(
        rate,
        shape=Shape.SLOWING,
        error=floor.slope_margin,
        late_share=float(floor.paces[1]) / rate.mid,
        still_to_come=_still_to_come(floor),
    )


def _has_precedent(life: Series, start_s: float, growth: float) -> bool:
    """Whether about as much was held for about as long before, and then given back."""
    end_s = float(life.start_s[-1])
    earlier = life.between(life.start_s[0], (start_s + end_s) / 2)
    if len(earlier) < MIN_POINTS or not np.ptp(earlier.start_s):
        return False
    bins = int(np.ptp(earlier.start_s) / (PRECEDENT_LENGTH_SHARE * (end_s - start_s))) + 1
    held = bin_minima(earlier.start_s, earlier.low, bins).values
    risen = held - np.minimum.accumulate(held)
    is_as_high = earlier.peak > life.low[-1] - growth / 2
    return bool(
        is_as_high and np.minimum(risen, held - lasting(held)).max() > PRECEDENT_SIZE_SHARE * growth
    )


def _last(life: Series, share: float) -> Series:
    """Return the last `share` of a series' time."""
    end_s = life.start_s[-1]
    return life.between(end_s - share * (end_s - life.start_s[0]), end_s)


def _paced_growth(life: Series, least: float, windows: tuple[float, ...] = WINDOWS) -> Rate | None:
    """Return steady growth from the longest window that shows any, or else slowing growth.

    Once a long window has shown the pace to decay, a shorter one counts as steady only if it beats
    that decay.
    """
    slowing: Rate | None = None
    decay = 0.0  # the pace's exponential decay over the whole life, from a longer window
    for window in windows:
        part = _last(life, window)
        if len(part) < MIN_POINTS - 1:
            break
        start_s, end_s = float(part.start_s[0]), float(part.start_s[-1])
        rising = next(rising_floors(part.start_s, part.low, least), None)
        if rising is None:
            continue
        floor = _to_the_end(rising, end_s)
        judged = floor or rising
        first, second = judged.paces
        noise = 2 * judged.slope_margin  # of a difference between two halves
        is_slowing = second < first * SLOWING_RATIO ** (window / WINDOWS[0])
        if decay:
            is_slowing |= second - noise < first * np.exp(-decay * window)
        else:
            is_slowing &= first - second > noise
        if floor:
            trend = (_slowing if is_slowing else _steady)(life, floor, start_s)
            if window < WINDOWS[0] and _has_precedent(life, trend.onset_s, trend.total_growth):
                # One earlier peak is too little to make so long a climb a cycle.
                if trend.is_steady and trend.lasted_s > np.ptp(life.start_s) / MIN_STEPS:
                    slowing = slowing or Rate.uneven(trend.total_growth, trend.onset_s, end_s)
                continue
            if not is_slowing:
                return trend
            slowing = slowing or trend
        if is_slowing and not decay:
            slowing = slowing or _slowing(life, rising, start_s)
            decay = -float(np.log(max(second / first, MIN_PACE_RATIO))) / window
    return slowing


def _uneven_growth(life: Series, least: float, known: Rate | None) -> Rate | None:
    """Return uneven growth if the curve keeps reaching new heights, or has only just reached one.

    Growth throughout a window counts only if it ends at over twice the pace that is `known`
    already.
    """
    times, values, floor = life.start_s, life.low, lasting(life.low)
    for window in WINDOWS:
        cuts_s = times[-1] - window * (times[-1] - times[0]) * np.linspace(1, 0, MIN_STEPS + 1)
        cuts = np.searchsorted(times, cuts_s, "right") - 1
        # The last quarter of the last part has had no time to be given back, so it is left out.
        if window != WINDOWS[-1]:
            cuts[-1] -= (cuts[-1] - cuts[-2]) // 4
        gains = np.diff(floor[cuts])
        new = float(values[-1] - values[: cuts[0] + 1].max())
        is_throughout = gains.min() > MINOR_SHARE * gains.sum()
        known_pace = known.pace if known and known.start_s <= cuts_s[1] else 0
        is_faster = gains[-1] >= OTHER_PACE_FACTOR * known_pace * (cuts_s[1] - cuts_s[0])
        is_new = new >= max(least, gains.sum() / 2) and (is_faster or not is_throughout)
        if is_new and (is_throughout or window == WINDOWS[-1]):
            start_s = float(times[cuts[0]])
            if not is_throughout:
                start_s = float(times[np.argmax(floor > floor[cuts[0]] + MINOR_SHARE * new) - 1])
            if not _has_precedent(life, start_s, float(gains.sum())):
                return Rate.uneven(new, start_s, float(times[-1]))
    return None


def _thinned(life: Series) -> Series:
    """Reduce a long series to the minima of even bins, and its last point."""
    if len(life) <= 2 * MAX_POINTS:
        return life
    floor = bin_minima(life.start_s[:-1], life.low[:-1], MAX_POINTS)
    return Series.of_points(
        np.append(floor.times, life.start_s[-1]), np.append(floor.values, life.low[-1])
    )


def find_trend(series: Series, least: float) -> Rate | None:
    """Return growth of at least `least` that has not stopped.

    Returns None if the curve ends level, or in a cycle that it has been through before.
    """
    life = _thinned(working_life(series))
    if len(life) < MIN_POINTS or np.ptp(life.low) < least or not np.ptp(life.start_s):
        return None
    paced = _paced_growth(life, least)
    uneven = _uneven_growth(life, least, paced)
    # A slow cycle or a few steps may take the whole curve to show that they repeat.
    if uneven and not paced and (whole := _paced_growth(life, least, (1,))) and whole.is_steady:
        return whole
    if not (paced and uneven):
        return paced or uneven
    # Uneven growth overrides a steady pace only if it dwarfs it, but always overrides a ceiling.
    weight = MINOR_SHARE if paced.is_steady else 1
    is_outdone = paced.total_growth < weight * uneven.total_growth
    return uneven if is_outdone or paced.still_to_come is not None else paced
