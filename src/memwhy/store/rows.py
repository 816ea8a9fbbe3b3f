"""Joins the log's coarse spans and the tails' readings into one series for each subject."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from memwhy.model.series import Array, Readings, Shares
from memwhy.model.sites import Site
from memwhy.store.records import Row, ShareRow
from memwhy.units import MAX_SIZE_BYTES

R = TypeVar("R", Row, ShareRow)
G = TypeVar("G", bound=Readings)

# A process keeps this many sites apart. The least of any more are added up, kind by kind.
MAX_SITES = 400
_NO_SHARES = Shares()


def join(rows: Sequence[R]) -> list[R]:
    """In order of time, with each moment in one row, which is the finest that loses nothing."""
    found = {row.start_ms: row for row in rows if row.start_ms == row.end_ms}
    read_ms = set(found)
    # A span's ends are times of readings. If the tails have both, they have all between.
    spans = [
        row
        for row in rows
        if row.start_ms < row.end_ms and not (row.start_ms in read_ms and row.end_ms in read_ms)
    ]
    if not spans:
        return [found[time_ms] for time_ms in sorted(found)]
    # The last one wins. A tail starts with the part of a span that came before it, and that is
    # better than the whole span, which would hide the tail's readings.
    spans.sort(key=lambda row: (row.end_ms not in read_ms, row.end_ms))
    found.update((row.start_ms, row) for row in spans)
    joined: list[R] = []
    for start_ms in sorted(found):
        if not joined or start_ms > joined[-1].end_ms:
            joined.append(found[start_ms])
    return joined


def _times(rows: Sequence[R], offset_s: float) -> tuple[Array, Array]:
    return (
        np.array([row.start_ms / 1000 + offset_s for row in rows]),
        np.array([row.end_ms / 1000 + offset_s for row in rows]),
    )


def to_readings(kind: type[G], rows: Sequence[Row], names: Sequence[str], offset_s: float) -> G:
    rows = [row for row in join(rows) if len(row.low) == len(row.high or row.low) == len(names)]
    if not rows:
        return kind()
    values = itertools.chain.from_iterable(row.low for row in rows)
    low = high = np.fromiter(values, float, len(rows) * len(names)).reshape(len(rows), len(names))
    if highs := {index: row.high for index, row in enumerate(rows) if row.high}:
        high = low.copy()
        high[list(highs)] = list(highs.values())
    return kind(tuple(names), *_times(rows, offset_s), low, high)


def without_unknown(readings: G) -> G:
    """Leaves out the columns that the kernel never gave, which are written as -1."""
    if not len(readings):
        return readings
    is_known = readings.high.max(axis=0) >= 0
    names = tuple(itertools.compress(readings.names, is_known))
    low, high = readings.low[:, is_known], readings.high[:, is_known]
    return replace(readings, names=names, low=low, high=high)


def _is_whole(row: ShareRow) -> bool:
    size, low = len(row.sites), row.low
    return size % 4 == 0 and size == len(low) == len(row.high or low) == len(row.reserved or low)


def to_shares(rows: Sequence[ShareRow], site_of: Callable[[int], Site], offset_s: float) -> Shares:
    rows = list(filter(_is_whole, join(rows)))
    if not rows:
        return _NO_SHARES
    listed = np.frombuffer(b"".join(row.sites for row in rows), "<u4")
    arrays = [row.low for row in rows] + [row.high or row.low for row in rows]
    arrays += [row.reserved or row.low for row in rows]
    sizes = np.frombuffer(b"".join(arrays), "<f4").reshape(3, len(listed))
    low, high, reserved = np.where(np.isfinite(sizes), sizes, 0).clip(0, MAX_SIZE_BYTES)
    if len(rows) == 1 and len(listed) <= MAX_SITES:  # as in one look, where speed shows
        only = tuple(map(site_of, listed.tolist()))
        if len(set(only)) == len(only):
            return Shares(only, *_times(rows, offset_s), low[None], high[None], reserved[None])
    ids, which = np.unique(listed, return_inverse=True)
    sites = [site_of(int(id_)) for id_ in ids]
    others: dict[str, Site] = {}
    for index in np.argsort(-np.bincount(which, high, len(ids)))[MAX_SITES:]:
        kind = sites[index].kind
        sites[index] = others.setdefault(kind, Site(kind, is_folded=True))
    columns = {site: column for column, site in enumerate(dict.fromkeys(sites))}
    row_numbers = np.repeat(np.arange(len(rows)), [len(row.sites) // 4 for row in rows])
    cells = row_numbers * len(columns) + np.array([columns[site] for site in sites], int)[which]
    shape = (len(rows), len(columns))
    tables = (
        np.bincount(cells, values, shape[0] * shape[1]).astype(np.float32).reshape(shape)
        for values in (low, high, reserved)
    )
    return Shares(tuple(columns), *_times(rows, offset_s), *tables)
