"""Detects that a process's memory is rising, at any pace from seconds to hours.

The size's *floor* is its minimum over a span of time. A rise is a floor that keeps stepping up.
This only decides when to scan a heap: the verdict on growth is made later, from the recording.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

# Floors are kept for spans of this length, of twice that, and so on.
SHORTEST_S, SCALES = 1.0, 13
# A step is a floor this much above all the recent ones. A rise takes several steps in a row, which
# a sawtooth seldom makes.
STEP_BYTES = 192 << 10
RECENT_FLOORS, LEAST_STEPS = 8, 2


class Rise(NamedTuple):
    """A rise that is going on."""

    since_s: float
    span_s: float  # the shortest span in which it gains a step
    bytes_per_second: float


@dataclass
class _Scale:
    """The floors of consecutive spans of one length."""

    span_s: float
    floors: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_FLOORS))
    steps: int = 0  # in a row
    half: float | None = None  # the floor of the first half of the span that is open


class RiseDetector:
    """Follows one size. Each scale's floors are made from pairs of the next shorter scale's."""

    def __init__(self, now_s: float) -> None:
        self._scales = [_Scale(SHORTEST_S * 2**power) for power in range(SCALES)]
        self._opened_s, self._low = now_s, math.inf
        self._rising: list[_Scale] = []  # the scales that show a rise

    def add(self, now_s: float, size_bytes: int) -> None:
        """Take in a reading of the size."""
        self._low = min(self._low, size_bytes)
        if now_s - self._opened_s < SHORTEST_S:
            return
        floor, self._low = self._low, math.inf
        self._opened_s = max(self._opened_s + SHORTEST_S, now_s - SHORTEST_S)
        has_changed = False
        for index, scale in enumerate(self._scales):
            if index and scale.half is None:
                scale.half = floor
                break
            floor, scale.half = min(floor, scale.half or floor), None
            floors = scale.floors
            # The last floor alone nearly always rules a step out.
            if floors and floor >= floors[-1] + STEP_BYTES and floor >= max(floors) + STEP_BYTES:
                scale.steps, has_changed = scale.steps + 1, True
            elif scale.steps:
                scale.steps, has_changed = 0, True
            floors.append(floor)
        if has_changed:
            self._rising = [scale for scale in self._scales if scale.steps >= LEAST_STEPS]

    def rise(self, now_s: float) -> Rise | None:
        """Return the current rise, if any. Its pace is that of the shortest scale that shows it,
        and its start the earliest that any scale gives."""
        if not (rising := self._rising):
            return None
        floors, span_s = rising[0].floors, rising[0].span_s
        since_s = now_s - max(scale.steps * scale.span_s for scale in rising)
        return Rise(since_s, span_s, (floors[-1] - floors[-2]) / span_s)
