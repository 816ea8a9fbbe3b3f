"""Puts every track on one line of time or of steps, as the model's readings."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from memwhy.model.series import Array, Readings
from memwhy.pasted.evidence import Track
from memwhy.pasted.sizes import MOST_BYTES

G = TypeVar("G", bound=Readings)
# A longer series is kept as this many spans, each with its least and its greatest size.
MOST_POINTS = 16_384


class Axis:
    """The longest track says whether places are seconds or steps."""

    def __init__(self, tracks: list[Track], stamps_s: Array) -> None:
        self._stamps_s = stamps_s
        longest = max(tracks, key=lambda track: track.length, default=Track())
        places = self._places(longest)
        known = places[~np.isnan(places)]
        # One time for several samples was the time of only the first.
        is_lumped = not longest.runs and len(np.unique(known)) <= len(places) / 2
        self._is_counted = len(known) <= len(places) / 2 or (is_lumped and len(places) > 1)
        self.in_steps = len(places) > 1 and (longest.in_steps or self._is_counted)
        self.first = self._length = 0.0
        if not self._is_counted:
            self.first, self._length = float(known.min()), float(np.ptp(known))
        if self._length:
            # Series that follow one another, such as pods that were replaced, share the clock.
            series = (self._places(track) for track in tracks if track.length > 1)
            ends = [(each.min(), each.max()) for each in series if self._is_near(each, known.max())]
            self.first = float(min([self.first, *(first for first, _ in ends)]))
            self._length = float(max([known.max(), *(last for _, last in ends)])) - self.first

    @staticmethod
    def _is_near(places: Array, place: float) -> bool:
        """A date and the seconds since a start, or a date with no year, are not one clock."""
        return bool(abs(places.min() - place) < 3e8)

    def _places(self, track: Track) -> Array:
        stamped = [np.nan if stamp is None else self._stamps_s[stamp] for stamp in track.stamps]
        own = (
            np.full(len(next(iter(run.values()))), np.nan) if places is None else places
            for places, run in track.runs
        )
        return np.concatenate([stamped, *own])

    def _one(self, track: Track) -> Array:
        """A table from another moment than the series still belongs with it."""
        stamp = track.stamps[0]
        place = 0.0 if stamp is None or self._is_counted else self._stamps_s[stamp] - self.first
        return np.array([min(place, self._length) if place > 0 else 0.0])

    def readings(self, kind: type[G], track: Track, names: Iterable[str]) -> G:
        names = tuple(names)
        if not names or not track.length:
            return kind()
        values = np.array([[s.get(name, 0) for name in names] for s in track.samples], float)
        if len(track.samples) == 1 and not track.runs:
            place = self._one(track)
            return kind(names, place, place, values, values)
        blocks = [values.reshape(-1, len(names))]
        for _, run in track.runs:
            zeros = np.zeros(len(next(iter(run.values()))))
            blocks.append(np.column_stack([run.get(name, zeros) for name in names]))
        values, places = np.concatenate(blocks).clip(0, MOST_BYTES), self._places(track)
        is_placed = ~np.isnan(places)
        if self._is_counted or is_placed.sum() <= len(places) / 2:
            places = np.arange(len(places), dtype=float)
        else:
            values, places = values[is_placed], places[is_placed]
            places -= self.first if self._is_near(places, self.first) else places.min()
            places = places.clip(0, self._length if len(places) == 1 else None)
        order = np.argsort(places, kind="stable")
        values, places = values[order], places[order]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        starts = starts[:: -(-len(starts) // MOST_POINTS)]
        ends = np.append(starts[1:], len(places)) - 1
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        return kind(names, places[starts], places[ends], low, high)
