"""Keeps what the tracers left of processes that no poll saw, until it is known how each ended.

Most such processes are ordinary short commands, and get no record. But one may fill its memory and
be killed between two polls, or before the recorder has started. Its table is then all there is.
"""

import time
from dataclasses import dataclass, field

from memwhy.probes.tracer.events import TracerEvent
from memwhy.record.processes.tracked_process import remove_table

# How long the remains of an ended process wait for its parent to report how it ended.
KEPT_S = 2.0
# The most processes that are remembered at once.
MAX_PROCESSES = 4096


@dataclass
class Remains:
    """What is known of one process that no poll saw."""

    table_path: str | None = None
    table_created_s: float | None = None  # on the clock of time.monotonic()
    refusal: TracerEvent | None = None  # its last failed allocation
    exit: TracerEvent | None = None
    is_sandboxed: bool = False
    noted_s: float = field(default_factory=time.monotonic)

    def drop_table(self) -> None:
        if self.table_path:
            remove_table(self.table_path)
        self.table_path = None


class Unpolled:
    """The remains of each process, by pid."""

    def __init__(self) -> None:
        self._remains: dict[int, Remains] = {}

    def of(self, pid: int) -> Remains:
        """Return a process's remains, to add to."""
        if len(self._remains) >= MAX_PROCESSES:
            self.take(next(iter(self._remains))).drop_table()
        return self._remains.setdefault(pid, Remains())

    def add_table(self, pid: int, path: str, created_s: float) -> None:
        """Keep an ended process's table, in place of one from before its exec."""
        remains = self.of(pid)
        remains.drop_table()
        remains.table_path, remains.table_created_s = path, created_s
        remains.noted_s = time.monotonic()

    def take(self, pid: int) -> Remains:
        """Remove and return a process's remains. The caller must use or drop the table."""
        return self._remains.pop(pid, None) or Remains()

    def drop_old_tables(self) -> None:
        """Delete the tables of processes whose end nobody has reported: they take up memory."""
        oldest_s = time.monotonic() - KEPT_S
        for remains in self._remains.values():
            if remains.noted_s < oldest_s:
                remains.drop_table()
