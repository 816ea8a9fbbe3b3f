"""Notes when each server process has finished starting up.

A process that opens a listening socket is ready from then on. A worker that inherits one has it
from birth, and is ready once it waits for connections.
"""

from memwhy import lifecycle
from memwhy.probes import listeners
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member

# Most processes never listen, so checks are this share of the process's age apart, and then stop.
AGE_SHARE, LEAST_GAP_MS, LAST_AGE_MS = 0.1, 500, 3_600_000


class Readiness(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._due_ms: dict[Member, float] = {}
        self._workers: set[Member] = set()  # that have inherited a listener, and are not ready

    def _listeners_of(self, member: Member) -> set[int]:
        sockets = listeners.sockets_of(member.handle.folder)
        tables = (listeners.listening_in(member.handle.folder, x) for x in {*sockets.values()})
        return {inode for table in tables for inode in table if inode in sockets}

    def _note_ready(self, member: Member) -> None:
        self.context.note(member, lifecycle.TOPIC, lifecycle.READY)
        self._due_ms[member] = float("inf")
        self._workers.discard(member)

    def _check_sockets(self, member: Member) -> None:
        if own := self._listeners_of(member):
            inherited = listeners.sockets_of(member.parent.handle.folder) if member.parent else {}
            if own.isdisjoint(inherited):
                self._note_ready(member)
            else:
                self.context.note(member, lifecycle.TOPIC, lifecycle.STARTING)
                self._workers.add(member)

    def visit(self, member: Member) -> None:
        now_ms = self.context.now_ms()
        age_ms = now_ms - member.info.start_ms
        if not member.is_kept or age_ms > LAST_AGE_MS:
            return
        if member not in self._workers and now_ms >= self._due_ms.get(member, 0):
            self._due_ms[member] = now_ms + max(LEAST_GAP_MS, AGE_SHARE * age_ms)
            self._check_sockets(member)
        if member in self._workers and listeners.is_waiting_for_input(member.handle.folder):
            self._note_ready(member)

    def note_end(self, member: Member) -> None:
        self._due_ms.pop(member, None)
        self._workers.discard(member)
