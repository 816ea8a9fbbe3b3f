"""Puts every track on one line of time or of steps, as the model's readings."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from memwhy.model.series import Array, Readings
from memwhy.pasted.evidence import Track
from memwhy.pasted.moments import Calendar
from memwhy.pasted.sizes import MOST_BYTES

G = TypeVar("G", bound=Readings)
# A longer series is kept as this many spans, each with its least and its greatest size.
MOST_POINTS = 16_384


def _is_near(places: Array, place: float) -> bool:
    """A date and the seconds since a start, or a date with no year, are not one clock."""
    return bool(abs(places.min() - place) < 3e8)


class Axis:
    """The longest track says whether places are seconds or steps."""

    def __init__(self, tracks: list[Track], calendar: Calendar) -> None:
        stamps_s = calendar.stamps_s([stamp for track in tracks for stamp in track.stamps])
        own_s = np.split(stamps_s, np.cumsum([len(track.stamps) for track in tracks], dtype=int))
        # NaN where a sample has neither a time nor a step.
        self.places = {
            track: np.concatenate([stamped_s, *(places for places, _ in track.runs)])
            for track, stamped_s in zip(tracks, own_s, strict=False)
        }
        longest = max(tracks, key=lambda track: track.length, default=Track())
        places = self.places.get(longest, stamps_s)
        known = places[~np.isnan(places)]
        # One time for several samples was the time of only the first.
        is_lumped = not longest.runs and len(np.unique(known)) <= len(places) / 2
        self._is_counted = len(known) <= len(places) / 2 or (is_lumped and len(places) > 1)
        self.in_steps = len(places) > 1 and (longest.in_steps or self._is_counted)
        self.first = self._length = 0.0
        if not self._is_counted:
            # Series that follow one another, such as pods that were replaced, share the clock.
            series = [x for x in self.places.values() if len(x) > 1 and _is_near(x, known.max())]
            every = np.concatenate([known, *(series if np.ptp(known) else ())])
            self.first, self._length = float(every.min()), float(np.ptp(every))

    def readings(self, kind: type[G], track: Track, names: Iterable[str]) -> G:
        names, places = tuple(names), self.places[track]
        if not names or not track.length:
            return kind()
        values = np.array([[s.get(name, 0) for name in names] for s in track.samples], float)
        if len(track.samples) == 1 and not track.runs:
            # A table from another moment than the series still belongs with it.
            place = np.nan_to_num(places - self.first).clip(0, self._length)
            return kind(names, place, place, values, values)
        runs = [np.transpose([r.get(x, np.zeros(len(at))) for x in names]) for at, r in track.runs]
        values = np.concatenate([values.reshape(-1, len(names)), *runs]).clip(0, MOST_BYTES)
        is_placed = ~np.isnan(places)
        if self._is_counted or is_placed.sum() <= len(places) / 2:
            places = np.arange(len(places), dtype=float)
        else:
            values, places = values[is_placed], places[is_placed]
            places -= self.first if _is_near(places, self.first) else places.min()
            places = places.clip(0, self._length if len(places) == 1 else None)
        order = np.argsort(places, kind="stable")
        values, places = values[order], places[order]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        starts = starts[:: -(-len(starts) // MOST_POINTS)]
        ends = np.append(starts[1:], len(places)) - 1
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        return kind(names, places[starts], places[ends], low, high)
