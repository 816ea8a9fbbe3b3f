"""Notes when each server process has finished starting up.

A process that opens a listening socket is ready from then on. A worker that inherits one has it
from birth, and is ready once it waits for connections.
"""

from memwhy import lifecycle
from memwhy.probes import listeners
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess

# Most processes never listen, so checks are this share of the process's age apart, and then stop.
AGE_SHARE, LEAST_GAP_MS, LAST_AGE_MS = 0.1, 500, 3_600_000


class Readiness(Collector):
    """Checks each process's sockets until it is ready, or too old to be starting."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._due_ms: dict[TrackedProcess, float] = {}
        self._workers: set[TrackedProcess] = (
            set()
        )  # those that inherited a listener and are not ready yet

    def _listeners_of(self, process: TrackedProcess) -> set[int]:
        """Return the inodes of the listening sockets that a process has open."""
        sockets = listeners.sockets_of(process.handle.folder)
        tables = (listeners.listening_in(process.handle.folder, x) for x in {*sockets.values()})
        return {inode for table in tables for inode in table if inode in sockets}

    def _note_ready(self, process: TrackedProcess) -> None:
        self.context.note(process, lifecycle.TOPIC, lifecycle.READY)
        process.is_ready = True
        self._due_ms[process] = float("inf")
        self._workers.discard(process)

    def _check_sockets(self, process: TrackedProcess) -> None:
        if own := self._listeners_of(process):
            inherited = listeners.sockets_of(process.parent.handle.folder) if process.parent else {}
            if own.isdisjoint(inherited):
                self._note_ready(process)
            else:
                self.context.note(process, lifecycle.TOPIC, lifecycle.STARTING)
                self._workers.add(process)

    def visit(self, process: TrackedProcess) -> None:
        now_ms = self.context.now_ms()
        age_ms = now_ms - process.info.start_ms
        if not process.is_kept or age_ms > LAST_AGE_MS:
            return
        if process not in self._workers and now_ms >= self._due_ms.get(process, 0):
            self._due_ms[process] = now_ms + max(LEAST_GAP_MS, AGE_SHARE * age_ms)
            self._check_sockets(process)
        if process in self._workers and listeners.is_waiting_for_input(process.handle.folder):
            self._note_ready(process)

    def note_end(self, process: TrackedProcess) -> None:
        self._due_ms.pop(process, None)
        self._workers.discard(process)
