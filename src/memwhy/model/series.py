"""Measurements over time. Each point is a span with the least and greatest value seen in it;
a single reading is a span of no length."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from memwhy.model.sites import Site

Array = NDArray[np.float64]
# The readings of one look are this far apart at most. The job's follows those of its processes.
LOOK_S = 0.02


def _nothing() -> Array:
    return np.zeros(0)


def _index_at(start_s: Array, time_s: float) -> int:
    return max(0, int(start_s.searchsorted(time_s, "right")) - 1) if len(start_s) > 1 else 0


def median(values: Iterable[float]) -> float:
    """0 if there are none."""
    return float(statistics.median([*values] or [0]))


@dataclass(frozen=True, eq=False)
class Series:
    start_s: Array = field(default_factory=_nothing)
    end_s: Array = field(default_factory=_nothing)
    low: Array = field(default_factory=_nothing)
    high: Array = field(default_factory=_nothing)

    @classmethod
    def of_points(cls, times_s: Array, values: Array) -> Self:
        return cls(times_s, times_s, values, values)

    def __len__(self) -> int:
        return len(self.start_s)

    def __add__(self, other: "Series") -> "Series":
        """Of two columns that were read together. It is unknown if either is."""
        if not (len(self) and len(other)):
            return _NO_SERIES
        return Series(self.start_s, self.end_s, self.low + other.low, self.high + other.high)

    @property
    def peak(self) -> float:
        return float(self.high.max(initial=0))

    def between(self, first_s: float, last_s: float) -> "Series":
        kept = (self.start_s >= first_s) & (self.start_s <= last_s)
        return Series(self.start_s[kept], self.end_s[kept], self.low[kept], self.high[kept])

    def known(self) -> "Series":
        """A figure that could not be had is written as negative."""
        kept = self.low >= 0
        return Series(self.start_s[kept], self.end_s[kept], self.low[kept], self.high[kept])

    def index_at(self, time_s: float) -> int:
        return _index_at(self.start_s, time_s)

    def at(self, time_s: float) -> float:
        return float(self.low[self.index_at(time_s)]) if len(self) else 0.0


_NO_SERIES = Series()


@dataclass(frozen=True, eq=False)
class Readings:
    """Several quantities that were read together, a column each. `gauges` has their kinds."""

    names: tuple[str, ...] = ()
    start_s: Array = field(default_factory=_nothing)
    end_s: Array = field(default_factory=_nothing)
    low: Array = field(default_factory=_nothing)
    high: Array = field(default_factory=_nothing)

    def __len__(self) -> int:
        return len(self.start_s)


class Column:
    """A field of a kind of `Readings`. It is stored under the field's name, unless told another."""

    def __init__(self, stored_as: str = "") -> None:
        self._name = stored_as

    def __set_name__(self, owner: type[Readings], name: str) -> None:
        self._name = self._name or name

    def __get__(self, readings: Readings, owner: type[Readings]) -> Series:
        if self._name not in readings.names:
            return _NO_SERIES
        index = readings.names.index(self._name)
        low, high = readings.low[:, index], readings.high[:, index]
        return Series(readings.start_s, readings.end_s, low, high)


def _no_rows() -> NDArray[np.float32]:
    return np.zeros((0, 0), np.float32)


@dataclass(frozen=True, eq=False)
class Shares:
    """What each site held: resident bytes, or a count for sites that make threads and the like."""

    sites: tuple[Site, ...] = ()
    start_s: Array = field(default_factory=_nothing)
    end_s: Array = field(default_factory=_nothing)
    low: NDArray[np.float32] = field(default_factory=_no_rows)
    high: NDArray[np.float32] = field(default_factory=_no_rows)
    reserved: NDArray[np.float32] = field(default_factory=_no_rows)

    def __len__(self) -> int:
        return len(self.start_s)

    def index_at(self, time_s: float) -> int:
        return _index_at(self.start_s, time_s)

    def columns(self, *kinds: str) -> list[int]:
        return [column for column, site in enumerate(self.sites) if site.kind in kinds]

    def series(self, columns: list[int]) -> Series:
        if len(columns) == 1:  # the usual case, in which the sum would take most of the time
            low, high = (rows[:, columns[0]].astype(float) for rows in (self.low, self.high))
        else:
            low, high = (x[:, columns].sum(axis=1, dtype=float) for x in (self.low, self.high))
        return Series(self.start_s, self.end_s, low, high)
