"""Turns the stored rows of a gauge into one table for each subject (a process, or the job).

The log has coarse spans of the whole run and the tails have every recent reading, so most moments
are stored twice. A day of a large job has millions of rows, which is why they are handled as
numpy arrays and not one by one.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from memwhy.model.series import Array, Readings, Shares
from memwhy.model.sites import Site
from memwhy.store.records import Row, ShareRow
from memwhy.units import MAX_SIZE_BYTES

R = TypeVar("R", Row, ShareRow)
G = TypeVar("G", bound=Readings)
Indexes = NDArray[np.intp]

# A process keeps this many sites apart. Any smaller ones are added up into one site for each kind.
MAX_SITES = 400
# Rows are copied into arrays in batches of this many, while they are still in the CPU's cache.
BATCH_ROWS = 512
_NO_SHARES = Shares()
_NO_INDEXES = np.zeros(0, np.intp)


def _to_array(numbers: list[int]) -> Array:
    try:  # several times as fast as numpy's own conversion
        return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64).astype(float)
    except struct.error:  # a number needs all 64 bits
        return np.array(numbers, float)


def without_overlaps(start_ms: Array, end_ms: Array) -> Indexes:
    """Choose rows so that each moment is in one, which is the finest that loses nothing.

    Takes one subject's rows in the order in which they were read, and returns the indexes of the
    chosen ones in order of time.
    """
    is_reading = start_ms == end_ms
    read_ms = np.append(np.sort(start_ms[is_reading]), np.inf)
    has_start, has_end = (read_ms[read_ms.searchsorted(ms)] == ms for ms in (start_ms, end_ms))
    # A span starts and ends at a reading. If the tails have both of those, they have all between.
    is_span = (start_ms < end_ms) & ~(has_start & has_end)
    # Of rows with one start, the last in this order wins. A tail begins with the part of a span
    # that came before it, which is better than the whole span: that would hide the tail's readings.
    order = np.lexsort((end_ms, ~has_end, start_ms))
    order = order[(is_reading | is_span)[order]]
    order = order[np.diff(start_ms[order], append=np.inf) > 0]
    starts_ms, ends_ms = start_ms[order], end_ms[order]
    if (starts_ms[1:] > ends_ms[:-1]).all():
        return np.asarray(order)
    kept, covered_ms = [], -np.inf
    for index, first_ms, last_ms in zip(
        order.tolist(), starts_ms.tolist(), ends_ms.tolist(), strict=True
    ):
        if first_ms > covered_ms:
            kept.append(index)
            covered_ms = last_ms
    return np.array(kept, np.intp)


class _GaugeRows(Generic[R]):
    """The rows of one gauge, for all subjects. Add every row before asking about any."""

    def __init__(self) -> None:
        self._batch: list[R] = []
        self._headers: list[Array] = []

    def add(self, rows: Sequence[R]) -> None:
        self._batch += rows
        if len(self._batch) >= BATCH_ROWS:
            self._store_batch()

    def _store_batch(self) -> None:
        batch, self._batch = self._batch, []
        fields = [row.subject for row in batch] + [row.start_ms for row in batch]
        self._headers.append(_to_array(fields + [row.end_ms for row in batch]).reshape(3, -1))
        self._store_values(batch)

    def _store_values(self, batch: list[R]) -> None:
        raise NotImplementedError

    @cached_property
    def _header(self) -> Array:
        """The subject, the start and the end of every row, as three arrays."""
        self._store_batch()
        return np.concatenate(self._headers, axis=1)

    @cached_property
    def subjects(self) -> dict[int, Indexes]:
        """The indexes of the rows of each subject that has not been taken yet."""
        order = np.argsort(self._header[0], kind="stable")
        keys, firsts = np.unique(self._header[0][order], return_index=True)
        return dict(zip(map(int, keys.tolist()), np.split(order, firsts[1:]), strict=False))

    def extent_ms(self, subject: int) -> tuple[int, int]:
        """The earliest start and the latest end among a subject's rows."""
        _, start_ms, end_ms = self._header[:, self.subjects[subject]]
        return int(start_ms.min()), int(end_ms.max())

    def _take(self, subject: int) -> Indexes:
        indexes = self.subjects.pop(subject, _NO_INDEXES)
        if not len(indexes):
            return indexes
        times_ms: Array = self._header[1:].take(indexes, axis=1)
        # `ps`, where speed shows, has one reading, which is in both the log and the tail.
        if len(indexes) <= 2 and len({*times_ms.ravel().tolist()}) == 1:
            return indexes[-1:]
        return indexes[without_overlaps(*times_ms)]

    def _times_s(self, indexes: Indexes, offset_s: float) -> tuple[Array, Array]:
        start_s, end_s = self._header[1:].take(indexes, axis=1) / 1000 + offset_s
        return start_s, end_s


class ReadingRows(_GaugeRows[Row]):
    """The rows of a gauge with fixed, named columns."""

    def __init__(self) -> None:
        super().__init__()
        self._values: list[Array] = []
        self._lengths: list[Array] = []
        self._windows: dict[int, Array] = {}  # by width: the row of values at each offset

    def _store_values(self, batch: list[Row]) -> None:
        values: list[int] = []
        lengths: list[int] = []
        for row in batch:
            low, high = row.low, row.high or ()
            values += low
            values += high
            lengths += (len(low), len(high))
        self._values.append(_to_array(values))
        self._lengths.append(_to_array(lengths))

    @cached_property
    def _cells(self) -> tuple[Array, Indexes, Indexes]:
        """All values in one array, with the offsets and lengths of each row's `low` and `high`."""
        values, self._values = np.concatenate(self._values), []
        lengths = np.concatenate(self._lengths).astype(np.intp)
        offsets = (lengths.cumsum() - lengths).reshape(-1, 2)
        lengths = lengths.reshape(-1, 2)
        is_single = lengths[:, 1] == 0  # one reading is its own `high`
        offsets[is_single, 1], lengths[is_single, 1] = offsets[is_single, 0], lengths[is_single, 0]
        return values, offsets, lengths

    def take(self, subject: int, kind: type[G], names: Sequence[str], offset_s: float) -> G:
        """Remove a subject's rows and return them as a table. Rows that do not fit are dropped."""
        indexes = self._take(subject)
        if not len(indexes):
            return kind()
        values, offsets, lengths = self._cells
        indexes = indexes[(lengths[indexes] == len(names)).all(axis=1)]
        if not len(indexes):
            return kind()
        if len(names) not in self._windows:
            self._windows[len(names)] = sliding_window_view(values, len(names))
        low, high = self._windows[len(names)][offsets[indexes].T]
        return kind(tuple(names), *self._times_s(indexes, offset_s), low, high)


def without_unknown(readings: G) -> G:
    """Leave out the columns that the kernel never gave, which are written as -1."""
    if not len(readings):
        return readings
    is_known = readings.high.max(axis=0) >= 0
    names = tuple(itertools.compress(readings.names, is_known))
    low, high = readings.low[:, is_known], readings.high[:, is_known]
    return replace(readings, names=names, low=low, high=high)


def _sizes(arrays: list[bytes]) -> NDArray[np.float32]:
    """Join arrays of float32. Sizes that only a damaged row could have are brought into range."""
    sizes = np.frombuffer(b"".join(arrays), "<f4")
    if sizes.min(initial=0) >= 0 and sizes.max(initial=0) <= MAX_SIZE_BYTES:
        return sizes
    return np.where(np.isfinite(sizes), sizes, 0).clip(0, MAX_SIZE_BYTES)


def _distinct(ids: NDArray[np.uint32]) -> tuple[list[int], Indexes]:
    """Like `np.unique` with `return_inverse`, but with no sort where the ids are dense."""
    if ids.max(initial=0) > len(ids):
        distinct, places = np.unique(ids, return_inverse=True)
        return distinct.tolist(), places
    indexes = ids.astype(np.intp)
    is_present = np.bincount(indexes) > 0
    return np.flatnonzero(is_present).tolist(), (is_present.cumsum() - 1)[indexes]


class SiteRows(_GaugeRows[ShareRow]):
    """The rows of a gauge with a column for each site. Each row lists its own sites."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: list[ShareRow | None] = []  # None in place of a malformed one

    def _store_values(self, batch: list[ShareRow]) -> None:
        self._rows += [
            row
            if (size := len(low := row.low)) % 4 == 0
            and size == len(row.sites) == len(row.high or low) == len(row.reserved or low)
            else None
            for row in batch
        ]

    def take(self, subject: int, site_of: Callable[[int], Site], offset_s: float) -> Shares:
        """Remove a subject's rows and return them as a table. `site_of` looks up a site's id."""
        indexes = self._take(subject)
        chosen = [self._rows[index] for index in indexes.tolist()]
        rows = [row for row in chosen if row is not None]
        if not rows:
            return _NO_SHARES
        if len(rows) < len(chosen):
            indexes = indexes[[row is not None for row in chosen]]
        times_s = self._times_s(indexes, offset_s)
        site_lists = [row.sites for row in rows]
        ids = np.frombuffer(b"".join(site_lists), "<u4")
        low = reserved = _sizes([row.low for row in rows])
        high = _sizes([row.high or row.low for row in rows])
        if any(row.reserved for row in rows):
            reserved = _sizes([row.reserved or row.low for row in rows])
        if len(rows) == 1 and len(ids) <= MAX_SITES:  # as in `ps`, where speed shows
            only = tuple(map(site_of, ids.tolist()))
            if len(set(only)) == len(only):
                return Shares(only, *times_s, low[None], high[None], reserved[None])

        distinct_ids, places = _distinct(ids)
        sites = list(map(site_of, distinct_ids))
        if len(sites) > MAX_SITES:
            folded: dict[str, Site] = {}
            for index in np.argsort(-np.bincount(places, high, len(sites)))[MAX_SITES:]:
                kind = sites[index].kind
                sites[index] = folded.setdefault(kind, Site(kind, is_folded=True))
        columns = {site: column for column, site in enumerate(dict.fromkeys(sites))}
        cells = np.repeat(np.arange(len(rows)) * len(columns), [len(x) // 4 for x in site_lists])
        cells += np.array([columns[site] for site in sites], np.intp)[places]

        def table(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
            sums = np.bincount(cells, sizes, len(rows) * len(columns))
            return sums.astype(np.float32).reshape(len(rows), len(columns))

        lows = table(low)
        return Shares(
            tuple(columns),
            *times_s,
            lows,
            table(high),
            lows if reserved is low else table(reserved),
        )
