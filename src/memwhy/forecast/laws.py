"""Fits a * x**j + b * x**k to a few measurements, with neither part negative, and extrapolates.

A line of code allocates an array whose size is a product of the program's dimensions, so the
estimate follows the simplest law that fits within the errors. But two points fit endless laws, and
a steep part can hide in a small run. So the range covers the less simple laws that fit, too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memwhy.model.series import Array

WHOLE_POWERS = (1, 2, 3, 4, -1)
# Fractional powers, as for sparse factors, the surface of a domain, or n log n.
OTHER_POWERS = tuple(step / 100 for step in range(-150, 401) if step % 100)


class Law(NamedTuple):
    """The form of a fit: a * x**power, plus b * x**lower_power if that is given."""

    power: float
    lower_power: int | None = None  # of a second part, which is a constant for 0
    skips_one: bool = False  # x**k becomes x**(k - 1) * (x - 1): each rank has all the others

    def terms(self, x: Array) -> Array:
        """Return the value of each part, with a factor of 1, in one row for each `x`."""
        term = x**self.power * (1 - self.skips_one / x)
        return np.stack([term] if self.lower_power is None else [term, x**self.lower_power], axis=1)


TWO_PART_LAWS = [Law(power, lower) for power in range(1, 5) for lower in range(power)]


@dataclass(frozen=True)
class Estimate:
    """A value that was extrapolated, its range, and the leading power of its law."""

    value: float
    low: float
    high: float
    power: float
    simple_high: float  # the top of the range if the law is as simple as the estimate's


@dataclass(frozen=True)
class Points:
    """Measurements, in the order of `x`, which is positive. Each `y` may be off by its `error`."""

    x: Array
    y: Array
    error: Array

    def _factors(self, law: Law, y: Array) -> Array:
        """Return the law's factors by weighted least squares, with negative ones set to 0."""
        terms = law.terms(self.x) / self.error[:, None]
        scale = np.abs(terms).max(axis=0)
        factors: Array = np.linalg.lstsq(terms / scale, y / self.error, rcond=None)[0] / scale
        return factors.clip(0)

    def misfit(self, law: Law) -> float:
        """Return the largest residual, in units of its error. The law fits if this is 1 or less."""
        fitted = law.terms(self.x) @ self._factors(law, self.y)
        return float(np.max(np.abs(fitted - self.y) / self.error))

    def at(self, law: Law, x: float) -> list[float]:
        """Return the law's value at `x`, then the same if the errors flatten or steepen it most."""
        tilt = self.error * np.linspace(-1, 1, len(self.x))
        terms = law.terms(np.array([float(x)]))[0]
        return [float(terms @ self._factors(law, self.y + way * tilt)) for way in (0, -1, 1)]


def _simplest_first(counts_ranks: bool, likely_power: float | None) -> Iterator[Sequence[Law]]:
    """Yield groups of equally simple laws, the simplest group first."""
    yield [Law(0)]
    if likely_power:
        yield [Law(likely_power, 0)]
    skipping = [Law(power, skips_one=True) for power in (1, 2) if counts_ranks]
    yield [*map(Law, WHOLE_POWERS), *skipping]
    yield [Law(power, 0) for power in (1, -1)]
    yield [*map(Law, OTHER_POWERS)]
    yield [Law(power, 0) for power in WHOLE_POWERS]
    yield TWO_PART_LAWS
    yield [Law(power, 0) for power in OTHER_POWERS]


def _other_values(points: Points, best: Law, x: float) -> list[float]:
    """Return the values at `x` of the two-part laws that also fit, to widen the range.

    With three or more sizes the best law has been tested, so only a part that is one power steeper
    is allowed for: the errors alone would admit a little of any power.
    """
    steepest = round(best.power) + 1 if len(set(points.x)) > 2 else max(WHOLE_POWERS)
    laws = (law for law in TWO_PART_LAWS if law.power <= steepest and points.misfit(law) <= 1)
    return [points.at(law, x)[0] for law in laws]


def estimate(
    points: Points, x: float, counts_ranks: bool, likely_power: float | None = None
) -> Estimate | None:
    """Extrapolate to `x` by the simplest law that fits, or return None if none does.

    `counts_ranks` says that `x` is a number of MPI ranks. `likely_power` is known from elsewhere,
    and is believed if it fits.
    """
    for laws in _simplest_first(counts_ranks, likely_power):
        if fitting := [law for law in laws if points.misfit(law) <= 1]:
            best = min(fitting, key=points.misfit)
            value = points.at(best, x)[0]
            error = value * float(points.error[-1] / max(points.y[-1], points.error[-1]))
            values = [value - error, value + error]
            values += [each for law in fitting for each in points.at(law, x)]
            if not best.power:  # a rise too small to be sure of may still be one
                values.append(points.at(Law(likely_power or 1, 0), x)[0])
            simple_high = max(values)
            if best.power > 0 and best.power != likely_power:
                values += _other_values(points, best, x)
            return Estimate(value, min(values), max(values), best.power, simple_high)
    return None
