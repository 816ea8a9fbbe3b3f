"""Puts all tracks on one x-axis, of seconds or of steps, and converts them to `Readings`."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from memwhy.model.series import Array, Readings
from memwhy.pasted.parsed import Track
from memwhy.pasted.sizes import HUGE_BYTES
from memwhy.pasted.timestamps import Calendar

G = TypeVar("G", bound=Readings)
# A longer series is reduced to this many buckets, each with its minimum and its maximum.
MAX_POINTS = 16_384


def _same_clock(coords: Array, place: float) -> bool:
    """True if both use one clock: an uptime, a date and a yearless date are decades apart."""
    return bool(abs(coords.min() - place) < 3e8)


class Axis:
    """Each track's x-coordinates. The longest track decides whether they are seconds or steps."""

    def __init__(self, tracks: list[Track], calendar: Calendar) -> None:
        stamps_s = calendar.stamps_s([stamp for track in tracks for stamp in track.stamps])
        own_s = np.split(stamps_s, np.cumsum([len(track.stamps) for track in tracks], dtype=int))
        # NaN where a sample has neither a time nor a step.
        self.coords = {
            track: np.concatenate([stamped_s, *(coords for coords, _ in track.series)])
            for track, stamped_s in zip(tracks, own_s, strict=False)
        }
        longest = max(tracks, key=lambda track: track.length, default=Track())
        coords = self.coords.get(longest, stamps_s)
        known = coords[~np.isnan(coords)]
        # If most samples share their timestamp with others, it dates only the first: count steps.
        is_lumped = not longest.series and len(np.unique(known)) <= len(coords) / 2
        self._uses_index = len(known) <= len(coords) / 2 or (is_lumped and len(coords) > 1)
        self.in_steps = len(coords) > 1 and (longest.in_steps or self._uses_index)
        self.first = self._length = 0.0
        if not self._uses_index:
            # Series that follow one another, such as pods that were replaced, share the clock.
            series = [x for x in self.coords.values() if len(x) > 1 and _same_clock(x, known.max())]
            every = np.concatenate([known, *(series if np.ptp(known) else ())])
            self.first, self._length = float(every.min()), float(np.ptp(every))

    def readings(self, kind: type[G], track: Track, names: Iterable[str]) -> G:
        names, coords = tuple(names), self.coords[track]
        if not names or not track.length:
            return kind()
        values = np.array([[s.get(name, 0) for s in track.samples] for name in names], float).T
        if len(track.samples) == 1 and not track.series:
            # A single snapshot from outside the series' time span is moved to the nearest end.
            place = np.nan_to_num(coords - self.first).clip(0, self._length)
            return kind(names, place, place, values, values)
        runs = [np.transpose([r.get(x, np.zeros(len(t))) for x in names]) for t, r in track.series]
        values = np.concatenate([values.reshape(-1, len(names)), *runs]).clip(0, HUGE_BYTES)
        is_placed = ~np.isnan(coords)
        if self._uses_index or is_placed.sum() <= len(coords) / 2:
            coords = np.arange(len(coords), dtype=float)
        else:
            values, coords = values[is_placed], coords[is_placed]
            coords -= self.first if _same_clock(coords, self.first) else coords.min()
            coords = coords.clip(0, self._length if len(coords) == 1 else None)
        order = np.argsort(coords, kind="stable")
        values, coords = values[order], coords[order]
        starts = np.flatnonzero(np.diff(coords, prepend=-1))
        starts = starts[:: -(-len(starts) // MAX_POINTS)]
        ends = np.append(starts[1:], len(coords)) - 1
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        return kind(names, coords[starts], coords[ends], low, high)
