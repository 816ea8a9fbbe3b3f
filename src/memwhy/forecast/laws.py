"""Fits a + b * x**k to a few measurements, with neither part negative. It knows nothing of memory.

Two points fit endless such laws. But a line of code allocates an array whose size is a product of
the program's dimensions, so the simplest law that fits within the errors is taken.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memwhy.model.series import Array

WHOLE_POWERS = (1, 2, 3, 4, -1)
# As for sparse factors, the surface of a domain, or n log n.
OTHER_POWERS = tuple(step / 100 for step in range(-150, 401) if step % 100)


class Law(NamedTuple):
    power: float
    has_constant: bool = False
    skips_one: bool = False  # x**k becomes x**(k - 1) * (x - 1): each rank has all the others

    def terms(self, x: Array) -> Array:
        term = x**self.power * (1 - self.skips_one / x)
        return np.stack([term, np.ones_like(x)][: 1 + self.has_constant], axis=1)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    power: float


@dataclass(frozen=True)
class Points:
    """In the order of `x`, which is positive. Each `y` may be off by its `error`."""

    x: Array
    y: Array
    error: Array

    def _factors(self, law: Law, y: Array) -> Array:
        terms = law.terms(self.x) / self.error[:, None]
        scale = np.abs(terms).max(axis=0)
        factors: Array = np.linalg.lstsq(terms / scale, y / self.error, rcond=None)[0] / scale
        return factors.clip(0)

    def misfit(self, law: Law) -> float:
        """The law fits if this is 1 or less."""
        fitted = law.terms(self.x) @ self._factors(law, self.y)
        return float(np.max(np.abs(fitted - self.y) / self.error))

    def at(self, law: Law, x: float) -> list[float]:
        """The law's value, and its values if the errors make it as flat or as steep as they can."""
        tilt = self.error * np.linspace(-1, 1, len(self.x))
        terms = law.terms(np.array([float(x)]))[0]
        return [float(terms @ self._factors(law, self.y + way * tilt)) for way in (0, -1, 1)]


def _simplest_first(counts_ranks: bool, likely_power: float | None) -> Iterator[Sequence[Law]]:
    yield [Law(0)]
    if likely_power:
        yield [Law(likely_power, has_constant=True)]
    skipping = [Law(power, skips_one=True) for power in (1, 2) if counts_ranks]
    yield [*map(Law, WHOLE_POWERS), *skipping]
    yield [Law(power, has_constant=True) for power in (1, -1)]
    yield [*map(Law, OTHER_POWERS)]
    yield [Law(power, has_constant=True) for power in WHOLE_POWERS]
    yield [Law(power, has_constant=True) for power in OTHER_POWERS]


def estimate(
    points: Points, x: float, counts_ranks: bool, likely_power: float | None = None
) -> Estimate | None:
    """None if no law fits. The range covers the laws that are as simple and fit too."""
    for laws in _simplest_first(counts_ranks, likely_power):
        if fitting := [law for law in laws if points.misfit(law) <= 1]:
            best = min(fitting, key=points.misfit)
            values = [value for law in fitting for value in points.at(law, x)]
            if not best.power:  # a rise too small to be sure of may still be one
                values.append(points.at(Law(likely_power or 1, has_constant=True), x)[0])
            value = points.at(best, x)[0]
            error = value * float(points.error[-1] / max(points.y[-1], points.error[-1]))
            return Estimate(
                value, min(value - error, *values), max(value + error, *values), best.power
            )
    return None
