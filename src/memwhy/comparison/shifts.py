"""Tests whether the sizes of a group's instances differ between two runs by more than chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from memwhy.model.comparison import Statistic
from memwhy.model.series import median
from memwhy.units import MIB

# A size has changed only if it moved by more than this share.
CHANGED_SHARE = 0.1
# Two runs of the smallest program differ by up to this much, from ASLR and arena layout.
LEAST_BYTES = 2 * MIB
# A peak depends on when a collector happened to run, and the largest instance on how the work
# happened to be divided, so both must move further to count.
PEAK_SHARE, LEAST_PEAK_BYTES = 0.25, 16 * MIB
# For a normal distribution, in units of the median absolute deviation: the standard deviation, and
# the standard error of the median times the square root of the count.
SPREAD_PER_DEVIATION, ERROR_PER_DEVIATION = 1.48, 1.86
# A change counts beyond this many standard errors, which is about 95% confidence.
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Shift:
    """One statistic of a group's sizes, in bytes, before and after.

    The change counts if it exceeds both `noise` and `share` of the smaller size.
    """

    statistic: Statistic
    before: float
    after: float
    noise: float
    share: float
    is_void: bool = False  # other evidence shows that it is no change

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def sign(self) -> int:
        """1 for a rise that counts, -1 for such a fall, and otherwise 0."""
        least = max(self.noise, self.share * min(self.before, self.after))
        if self.is_void or abs(self.change) <= least:
            return 0
        return 1 if self.change > 0 else -1


def _deviation(values: Sequence[float]) -> float:
    """Return the median absolute deviation, which a few instances that leak do not raise."""
    middle = median(values)
    return median(abs(value - middle) for value in values) if len(values) > 2 else 0


def median_shift(
    old: Sequence[float],
    new: Sequence[float],
    least_bytes: float = LEAST_BYTES,
    share: float = CHANGED_SHARE,
) -> Shift:
    """Return the shift of the median instance."""
    error = math.hypot(*(_deviation(each) / math.sqrt(len(each)) for each in (old, new)))
    noise = max(least_bytes, STANDARD_ERRORS * ERROR_PER_DEVIATION * error)
    return Shift("median", median(old), median(new), noise, share)


def shift_of(
    old: Sequence[float],
    new: Sequence[float],
    least_bytes: float = LEAST_BYTES,
    share: float = CHANGED_SHARE,
) -> Shift:
    """Return the shift of the median or, if that has not moved, of the largest or the mean.

    The median hides a change in a few instances. No shift counts unless the mean, and so the
    group's total, went the same way.
    """
    typical = median_shift(old, new, least_bytes, share)
    spread = SPREAD_PER_DEVIATION * math.hypot(_deviation(old), _deviation(new))
    noise = max(least_bytes, LEAST_PEAK_BYTES, STANDARD_ERRORS * spread)
    largest = Shift("largest", max(old), max(new), noise, PEAK_SHARE)
    noise = max(typical.noise, LEAST_PEAK_BYTES / len(new))
    mean = Shift("mean", fmean(old), fmean(new), noise, share)
    moved = (each for each in (typical, largest, mean) if each.sign * mean.change > 0)
    return next(moved, replace(typical, is_void=True))


def peak_shift(old: Sequence[float], new: Sequence[float]) -> Shift:
    """As `shift_of`, with the wider thresholds of a peak."""
    return shift_of(old, new, LEAST_PEAK_BYTES, PEAK_SHARE)
