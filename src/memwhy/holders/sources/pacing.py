"""Slows a heap walk down while it competes with the job for the job's mmap lock.

The kernel takes that lock for every page that is read from `/proc/PID/mem`, however large the
read, and the job's `mmap`, `munmap` and `brk` need it too. A reader that finds the lock taken goes
to sleep. So our own voluntary context switches count the collisions, at no cost to the job.
"""

import resource
import time
from typing import NamedTuple

# After a collision the lock passes to us while we are still asleep, and the job's next call waits
# until we run. On an idle core that takes up to this long.
WAKE_UP_S = 100e-6
# A shorter stall between two calls of `pace` is a lone collision, which the job seldom waits for.
LEAST_STALL_S = 4 * WAKE_UP_S
# With a pause this many times as long as the job may have stalled, it loses at most a tenth.
PAUSE_FACTOR = 9
# Calls that are further apart belong to different bursts of reading, with other waits in between.
MAX_INTERVAL_S = 0.1


class _ThreadUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    context_switches: int


def _thread_usage() -> _ThreadUsage:
    switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return _ThreadUsage(time.monotonic(), time.thread_time(), switches)


def pause_s(wall_s: float, cpu_s: float, collisions: int) -> float:
    """Return how long to pause after an interval of reading with this many collisions."""
    if not collisions or wall_s > MAX_INTERVAL_S:
        return 0
    # On a busy host we wait for a core with the lock held, so all our time off the CPU counts.
    stall_s = min(wall_s, max(collisions * WAKE_UP_S, wall_s - cpu_s))
    return PAUSE_FACTOR * stall_s if stall_s >= LEAST_STALL_S else 0


class Pacer:
    """Call `pace` at short, regular intervals from the thread that reads."""

    def __init__(self) -> None:
        self._last = _ThreadUsage(0, 0, 0)

    def pace(self) -> None:
        """Sleep if the reads since the last call may have stalled the job."""
        now, last = _thread_usage(), self._last
        collisions = now.context_switches - last.context_switches
        if seconds := pause_s(now.wall_s - last.wall_s, now.cpu_s - last.cpu_s, collisions):
            time.sleep(seconds)
            now = _thread_usage()
        self._last = now
