"""Spares a large job the readings that would only repeat the last ones.

A young run needs rounds at a pace that no budget limits (see `budget.py`), to explain what grows.
With hundreds of processes that is costly, and explains nothing in those that stay the same.
"""

from enum import Enum, auto
from weakref import WeakKeyDictionary

from memwhy.probes.proc import MemoryCounters
from memwhy.record.processes.tracked_process import TrackedProcess

# Up to this many processes, reading them all at that pace takes about 1% of a core.
LARGE_JOB_PROCESSES = 64
# A smaller change is within the sampling error of a tracer's table.
NOTABLE_BYTES = 256 << 10
# A process that stays the same is read again after this share of its age, or this long.
AGE_SHARE, LONGEST_REST_S = 1 / 3, 60


def _is_same(old: MemoryCounters, new: MemoryCounters) -> bool:
    changes = (abs(before - after) for before, after in zip(old, new, strict=True))
    return old == new or (old.threads == new.threads and max(changes) <= NOTABLE_BYTES)


class Need(Enum):
    """Why a process is to be read."""

    NONE = auto()
    REFRESH = auto()  # its size is the same, but its last reading is old
    CHANGE = auto()


class Resting:
    """Follows one kind of reading."""

    def __init__(self) -> None:
        # When each process was last read, and its size at its last change.
        self._last: WeakKeyDictionary[TrackedProcess, tuple[float, MemoryCounters]]
        self._last = WeakKeyDictionary()

    def take_need(self, process: TrackedProcess, now_s: float) -> Need:
        """Return why a process is to be read now, and note that it will be."""
        if not process.memory:
            return Need.CHANGE
        read_s, memory = self._last.get(process, (0, None))
        if not (memory and _is_same(memory, process.memory)):
            self._last[process] = now_s, process.memory
            return Need.CHANGE
        age_s = read_s - process.info.start_ms / 1000
        if now_s - read_s < min(AGE_SHARE * age_s, LONGEST_REST_S):
            return Need.NONE
        self._last[process] = now_s, memory
        return Need.REFRESH
