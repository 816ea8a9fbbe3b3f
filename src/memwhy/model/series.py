"""Measurements over time, as numpy arrays.

Each point is a span, with the least (`low`) and greatest (`high`) value seen from its start to its
end. A single reading is a span of no length. An empty table means unknown, not zero.
"""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from memwhy.model.sites import Site

Array = NDArray[np.float64]
# The readings of one poll are at most this far apart. The job's total is read after its processes.
POLL_SKEW_S = 0.02


def _empty_array() -> Array:
    return np.zeros(0)


def _index_at(start_s: Array, time_s: float) -> int:
    return max(0, int(start_s.searchsorted(time_s, "right")) - 1) if len(start_s) > 1 else 0


def median(values: Iterable[float]) -> float:
    """Return the median, or 0 if there are no values."""
    return float(statistics.median([*values] or [0]))


@dataclass(frozen=True, eq=False)
class Series:
    """One quantity over time. It is falsy if empty."""

    start_s: Array = field(default_factory=_empty_array)
    end_s: Array = field(default_factory=_empty_array)
    low: Array = field(default_factory=_empty_array)
    high: Array = field(default_factory=_empty_array)

    @classmethod
    def of_points(cls, times_s: Array, values: Array) -> Self:
        return cls(times_s, times_s, values, values)

    def __len__(self) -> int:
        return len(self.start_s)

    def __add__(self, other: "Series") -> "Series":
        """Add two columns that were read together. The sum is empty if either is."""
        if not (len(self) and len(other)):
            return _NO_SERIES
        return Series(self.start_s, self.end_s, self.low + other.low, self.high + other.high)

    @property
    def peak(self) -> float:
        return float(self.high.max(initial=0))

    def between(self, first_s: float, last_s: float) -> "Series":
        """Return the spans that start between the two times, inclusive."""
        kept = (self.start_s >= first_s) & (self.start_s <= last_s)
        return Series(self.start_s[kept], self.end_s[kept], self.low[kept], self.high[kept])

    def known(self) -> "Series":
        """Drop the readings that could not be taken, which are stored as negative."""
        kept = self.low >= 0
        return Series(self.start_s[kept], self.end_s[kept], self.low[kept], self.high[kept])

    def index_at(self, time_s: float) -> int:
        """Return the index of the last span that starts by `time_s`, or else 0."""
        return _index_at(self.start_s, time_s)

    def indexes_at(self, times_s: Array) -> NDArray[np.intp]:
        """Return `index_at` for each of these times."""
        return np.maximum(self.start_s.searchsorted(times_s, "right") - 1, 0)

    def at(self, time_s: float) -> float:
        """Return `low` of the span at `index_at(time_s)`, or 0 if the series is empty."""
        return float(self.low[self.index_at(time_s)]) if len(self) else 0.0


_NO_SERIES = Series()


@dataclass(frozen=True, eq=False)
class Readings:
    """Several quantities that were read together, with a column for each in `low` and `high`.

    The subclasses in `gauges` give the columns as attributes.
    """

    names: tuple[str, ...] = ()
    start_s: Array = field(default_factory=_empty_array)
    end_s: Array = field(default_factory=_empty_array)
    low: Array = field(default_factory=_empty_array)
    high: Array = field(default_factory=_empty_array)

    def __len__(self) -> int:
        return len(self.start_s)


class Column:
    """A descriptor that returns one column of a `Readings` as a `Series`.

    The column's stored name is the attribute's, unless `stored_as` is given.
    """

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
    """Sizes by allocation site over time, with a row for each span and a column for each site.

    `low` and `high` are resident bytes, or counts for sites that create threads and the like.
    `reserved` also includes pages that were allocated and not yet touched.
    """

    sites: tuple[Site, ...] = ()
    start_s: Array = field(default_factory=_empty_array)
    end_s: Array = field(default_factory=_empty_array)
    low: NDArray[np.float32] = field(default_factory=_no_rows)
    high: NDArray[np.float32] = field(default_factory=_no_rows)
    reserved: NDArray[np.float32] = field(default_factory=_no_rows)

    def __len__(self) -> int:
        return len(self.start_s)

    def index_at(self, time_s: float) -> int:
        return _index_at(self.start_s, time_s)

    def columns(self, *kinds: str) -> list[int]:
        """Return the columns of the sites of these kinds."""
        return [column for column, site in enumerate(self.sites) if site.kind in kinds]

    def series(self, columns: list[int]) -> Series:
        """Return the sum of these columns."""
        if len(columns) == 1:  # the usual case, in which the sum would take most of the time
            low, high = (rows[:, columns[0]].astype(float) for rows in (self.low, self.high))
        else:
            low, high = (x[:, columns].sum(axis=1, dtype=float) for x in (self.low, self.high))
        return Series(self.start_s, self.end_s, low, high)
