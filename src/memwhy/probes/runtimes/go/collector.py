"""Reads the state of Go's garbage collector from the program's memory, with no symbols.

`gcController` in runtime/mgcpacer.go begins with GOGC, GOMEMLIMIT and a minimum heap that follows
from GOGC. A little later come the heap goal and the figures that it is computed from. Checking
those two formulas finds the struct and proves its layout, which holds from Go 1.19.
"""

import struct
from typing import NamedTuple

from memwhy.probes.runtimes.probe import MemoryReader

MAX_SEARCHED_BYTES = 4 << 20
MAX_SEARCHES = 5
_MIN_HEAP_BYTES, _WORD, _NO_LIMIT = 4 << 20, 1 << 64, 1 << 60
# A fall of more than this in the heap's size means that a collection has run.
_MIN_FALL_BYTES = 1 << 20
_SETTINGS = struct.Struct("<i4xqQ")  # GOGC, GOMEMLIMIT, minimum heap
_PACING = struct.Struct("<Q24xQ16xQ8xQQ")  # goal, used, stacks, globals, marked
_PACING_OFFSETS = range(40, 160, 8)
_STATE_BYTES = _PACING_OFFSETS[-1] + _PACING.size


class GoHeapStats(NamedTuple):
    """One reading of the Go heap, in bytes. The goal and the limit are 0 if there is none."""

    used: int
    marked: int  # live after the last collection
    goal: int  # the size at which the next collection is due
    limit: int
    collections: int  # several between two readings count as one


def _is_settings(data: bytes, offset: int) -> bool:
    percent, limit_bytes, least_bytes = _SETTINGS.unpack_from(data, offset)
    return bool(limit_bytes > 0 and least_bytes == _MIN_HEAP_BYTES * percent % _WORD // 100)


def _is_pacing(state: bytes, offset: int) -> bool:
    percent, _, least_bytes = _SETTINGS.unpack_from(state)
    goal, _, stacks, globals_, marked = _PACING.unpack_from(state, offset)
    due = max(least_bytes, marked + (marked + stacks + globals_) * percent // 100)
    return bool(goal == (due if percent >= 0 else _WORD - 1))


def locate(data: bytes) -> tuple[int, int] | None:
    """Return the offset of `gcController` in `data`, and of the heap goal within it, or None."""
    words = memoryview(data[: len(data) // 8 * 8]).cast("Q")
    for index in range(len(words) - _STATE_BYTES // 8):
        if words[index + 2] and words[index] and _is_settings(data, 8 * index):
            state = data[8 * index : 8 * index + _STATE_BYTES]
            for offset in _PACING_OFFSETS:
                if _is_pacing(state, offset):
                    return 8 * index, offset
    return None


class GcController:
    """Finds and polls `gcController`. `variables` is the range of `.noptrbss` in the process."""

    def __init__(self, variables: range) -> None:
        self._variables = variables
        self._searches_left = MAX_SEARCHES
        self._place: tuple[int, int] | None = None
        self._last = GoHeapStats(0, 0, 0, 0, 0)

    @property
    def is_unknown(self) -> bool:
        return not (self._place or self._searches_left)

    def _search(self, memory: MemoryReader) -> tuple[int, int] | None:
        start = self._variables.start
        data = memory.read(start, min(len(self._variables), MAX_SEARCHED_BYTES))
        found = locate(data + bytes(_STATE_BYTES))
        return found and (start + found[0], found[1])

    def read(self, memory: MemoryReader) -> GoHeapStats | None:
        """Return the heap's figures, or None if the struct is not found or is inconsistent now."""
        if not self._place and self._searches_left:
            self._searches_left -= 1
            self._place = self._search(memory)
        if not self._place:
            return None
        address, offset = self._place
        state = memory.read(address, offset + _PACING.size)
        if not (any(state) and _is_pacing(state, offset)):
            return None  # the process has ended, or the runtime is updating the struct
        limit = _SETTINGS.unpack_from(state)[1]
        goal, used, _, _, marked = _PACING.unpack_from(state, offset)
        has_collected = marked != self._last.marked or used < self._last.used - _MIN_FALL_BYTES
        sizes = (size if 0 < size < _NO_LIMIT else 0 for size in (used, marked, goal, limit))
        self._last = GoHeapStats._make([*sizes, self._last.collections + has_collected])
        return self._last
