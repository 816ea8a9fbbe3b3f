"""Notices that a process's memory rises, at any pace. It says when to look, and is no verdict."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

# Floors are kept for spans of this length, of twice that, and so on.
SHORTEST_S, SCALES = 1.0, 13
# Two floors in a row must each be this much above all the recent ones. A sawtooth seldom does so.
STEP_BYTES = 192 << 10
RECENT_FLOORS = 8


class Rise(NamedTuple):
    since_s: float
    span_s: float  # in which it gains a step at least
    bytes_per_second: float


@dataclass
class _Scale:
    span_s: float
    floors: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_FLOORS))
    steps: int = 0  # in a row
    half: float | None = None  # the floor of the first half of the span that is open


class Rising:
    def __init__(self, now_s: float) -> None:
        self._scales = [_Scale(SHORTEST_S * 2**power) for power in range(SCALES)]
        self._opened_s, self._low = now_s, math.inf
        self._rising: list[_Scale] = []

    def add(self, now_s: float, size_bytes: int) -> None:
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
            self._rising = [scale for scale in self._scales if scale.steps >= 2]

    def rise(self, now_s: float) -> Rise | None:
        """By the shortest spans that show one. It lasts as long as any of the longer ones say."""
        if not (rising := self._rising):
            return None
        floors, span_s = rising[0].floors, rising[0].span_s
        since_s = now_s - max(scale.steps * scale.span_s for scale in rising)
        return Rise(since_s, span_s, (floors[-1] - floors[-2]) / span_s)
