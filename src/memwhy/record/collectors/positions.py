"""Records where the main threads of the largest Python processes are in the user's code.

Each reading is a site with the process's RSS at that moment. That divides a run into stages with no
marks, and says which line waits while a pool's threads or processes do the work.
"""

import time
from collections.abc import Iterable
from functools import partial
from heapq import nlargest
from itertools import takewhile

from memwhy.holder import POSITIONS_GAUGE
from memwhy.holders.objects.python.roots import Roots, roots_of
from memwhy.holders.objects.python.stacks import Position, Positions
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.code import origins
from memwhy.probes.code.program import Program
from memwhy.probes.tracer import table
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member

CPU_SHARE = 0.003
FOLLOWED = 2  # the largest processes, beside the Python processes that started them
# Readings are this share of the process's age apart, within these bounds.
AGE_SHARE, LEAST_GAP_S, MOST_GAP_S = 0.02, 0.2, 30
# The library's frames just beneath the user's line are enough to name its public call.
LIBRARY_FRAMES, USER_FRAMES = 4, 12
MOST_TRIES = 20


def _is_users(position: Position) -> bool:
    return origins.of_python_file(position.file) == origins.USER


class _Reader:
    def __init__(self, memory: LiveProcess, roots: Roots, thread: int, program: Program) -> None:
        self.memory, self.program = memory, program
        self._roots, self._thread, self._positions = roots, thread, Positions(roots.objects)

    def stack(self) -> list[Position]:
        """Innermost first. Empty if none of the user's code is running."""
        self.memory.forget()
        frames = self._roots.code_frames(self._thread)
        found = [self._positions.of(*each) for each in frames]
        self.memory.forget()
        own = [each for each in found if _is_users(each)]
        below = [*takewhile(lambda each: not _is_users(each), found)]
        return [*below[-LIBRARY_FRAMES:], *own[-USER_FRAMES:]] if own else []


class CodePositions(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        self._readers: dict[Member, _Reader] = {}
        self._failures: dict[Member, int] = {}
        self._due_s = 0.0

    def _chosen(self) -> set[Member]:
        members = self.context.tree.members
        pythons = (x for x in members.values() if x.interpreter and x.memory and x.exit_s is None)
        chosen = set()
        for member in nlargest(FOLLOWED, pythons, key=lambda each: each.peak_rss_bytes):
            each: Member | None = member
            while each and each.interpreter and members.get(each.handle.pid) is each:
                chosen.add(each)
                each = each.parent
        return chosen

    def _open(self, member: Member) -> _Reader:
        memory = self.context.memory_of(member)
        try:
            roots = roots_of(memory)
            if not (thread := next((x for x in roots.threads if any(roots.code_frames(x))), 0)):
                raise Unreadable("gone")  # Python has not started yet
        except Unreadable:
            memory.close()
            raise
        return _Reader(memory, roots, thread, self.context.program_of(member))

    def _read(self, member: Member) -> None:
        if member not in self._readers:
            self._readers[member] = self._open(member)
        reader, catalog = self._readers[member], self.context.catalog
        frames = (
            table.Frame(x.file, function=x.function, line=x.line, first_line=x.first_line)
            for x in reader.stack()
            if 0 < x.first_line <= x.line < 1 << 31 and x.function
        )
        ids = tuple(catalog.frame_id(each, member.handle.pid, reader.program) for each in frames)
        if ids and member.memory:
            site, size_bytes = catalog.report(catalog.site("position", (), ids)), member.memory.rss
            shares = {site: (float(size_bytes), float(size_bytes))}
            write = self.context.writer.shares
            member.write(partial(write, member.key, POSITIONS_GAUGE, self.context.now_ms(), shares))

    def _close(self, members: Iterable[Member]) -> None:
        for member in [*members]:
            if reader := self._readers.pop(member, None):
                reader.memory.close()

    def advance(self, now_s: float) -> float:
        if now_s < self._due_s or not self.context.may_read or self._budget.wait_s(now_s, 1):
            return 0
        before_s, chosen = time.process_time(), self._chosen()
        self._close(self._readers.keys() - chosen)
        is_warm = all(each in self._readers for each in chosen)
        for member in (each for each in chosen if self._failures.get(each, 0) < MOST_TRIES):
            try:
                self._read(member)
            except Unreadable as error:
                self._close([member])
                tries = 1 if error.cause in ("gone", "python") else MOST_TRIES
                self._failures[member] = self._failures.get(member, 0) + tries
        self._due_s = now_s + min(max(LEAST_GAP_S, AGE_SHARE * now_s), MOST_GAP_S)
        cpu_s = time.process_time() - before_s
        # Opening a process is paid once, and must not hold up the readings of a short job.
        self._budget.spend(cpu_s if is_warm or now_s > MOST_GAP_S else 0)
        return cpu_s

    def note_exec(self, member: Member) -> None:
        self._close([member])
        self._failures.pop(member, None)

    note_end = note_exec

    def close(self) -> tuple[()]:
        self._close(self._readers)
        return ()
