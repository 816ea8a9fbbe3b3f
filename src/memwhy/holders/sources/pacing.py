"""Slows a heap walk down while it competes with the job for the job's mmap lock.

The kernel takes that lock for every page that is read from `/proc/PID/mem`, however large the
read, and the job's `mmap`, `munmap` and `brk` need it too. A reader that finds the lock taken goes
to sleep. So our own voluntary context switches count the collisions, at no cost to the job.
"""

import resource
import time
from typing import NamedTuple

# Between two calls, fewer collisions than this cost the job little: it seldom waits for a lone one.
LEAST_COLLISIONS = 4
# An upper estimate. The job waits while the lock passes to a reader that is still waking up.
COLLISION_S = 100e-6
# With a pause this many times as long as the job may have stalled, it loses at most a tenth.
PAUSE_FACTOR = 9
# Calls that are further apart belong to different bursts of reading, with other waits in between.
MAX_INTERVAL_S = 0.1


class _Reading(NamedTuple):
    time_s: float
    context_switches: int


def _read() -> _Reading:
    return _Reading(time.monotonic(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)


def pause_s(interval_s: float, collisions: int) -> float:
    """Return how long to pause after an interval of reading with this many collisions."""
    if collisions < LEAST_COLLISIONS or interval_s > MAX_INTERVAL_S:
        return 0
    return PAUSE_FACTOR * min(interval_s, collisions * COLLISION_S)


class Pacer:
    """Call `pace` at short, regular intervals from the thread that reads."""

    def __init__(self) -> None:
        self._last = _Reading(0, 0)

    def pace(self) -> None:
        """Sleep if the reads since the last call often collided with the job."""
        now, last = _read(), self._last
        if seconds := pause_s(
            now.time_s - last.time_s, now.context_switches - last.context_switches
        ):
            time.sleep(seconds)
            now = _read()
        self._last = now
