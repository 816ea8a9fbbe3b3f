"""Samples where the main threads of the largest Python processes are in the user's code.

Each sample is a stack, read from the process's memory, with the RSS at that moment. That divides a
run into stages with no marks, and says which line waits while a pool's threads or processes do the
work. It also shows whether a process is still importing its application.
"""

import time
from collections.abc import Iterable
from functools import partial
from heapq import nlargest
from itertools import takewhile

from memwhy import lifecycle
from memwhy.holder import POSITIONS_GAUGE
from memwhy.holders.objects.python.roots import Roots, roots_of
from memwhy.holders.objects.python.stacks import Position, Positions, is_loading
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.code import origins
from memwhy.probes.code.program import PythonProgram
from memwhy.probes.tracer import table
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess

CPU_SHARE = 0.003
FOLLOWED = 2  # how many of the largest are sampled, along with their Python ancestors
# Readings are this share of the process's age apart, within these bounds.
AGE_SHARE, LEAST_GAP_S, MOST_GAP_S = 0.02, 0.2, 30
# The library's frames just beneath the user's line are enough to name its public call.
LIBRARY_FRAMES, USER_FRAMES = 4, 12
# A process is given up on after this many failures that may pass, or after one that will not.
MOST_TRIES = 20


def _is_user_code(position: Position) -> bool:
    return origins.of_python_file(position.file) == origins.USER


class _StackReader:
    """Reads the stack of one process's main thread."""

    def __init__(self, memory: LiveProcess, roots: Roots, program: PythonProgram) -> None:
        self.memory, self.program = memory, program
        self.is_loading = False  # at the latest sample
        self._roots, self._positions = roots, Positions(roots.objects)

    def stack(self) -> list[Position]:
        """Return the user's frames and the few beneath them, innermost first. Return none if none
        of the user's code is running."""
        self.memory.forget()
        frames = [*self._roots.code_frames(self._roots.main_thread)]
        read = [(code, self._positions.of(frame, code)) for frame, code in frames]
        self.memory.forget()
        found = [
            position
            for code, position in read
            if not _is_user_code(position) or self._positions.is_intact(code, position)
        ]
        self.memory.forget()
        self.is_loading = is_loading(each.file for each in found)
        own = [each for each in found if _is_user_code(each)]
        below = [*takewhile(lambda each: not _is_user_code(each), found)]
        return [*below[-LIBRARY_FRAMES:], *own[-USER_FRAMES:]] if own else []


class CodePositions(Collector):
    """Samples the chosen processes, less often as the run ages."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        self._readers: dict[TrackedProcess, _StackReader] = {}
        self._failures: dict[TrackedProcess, int] = {}
        self._due_s = 0.0

    def _chosen(self) -> set[TrackedProcess]:
        """Return the largest Python processes, and the Python processes that started them."""
        processes = self.context.tree.members
        pythons = (x for x in processes.values() if x.interpreter and x.memory and x.exit_s is None)
        chosen = set()
        for process in nlargest(FOLLOWED, pythons, key=lambda each: each.peak_rss_bytes):
            each: TrackedProcess | None = process
            while each and each.interpreter and processes.get(each.handle.pid) is each:
                chosen.add(each)
                each = each.parent
        return chosen

    def _open(self, process: TrackedProcess) -> _StackReader:
        """Find the interpreter in a process. Raises `Unreadable`."""
        memory = self.context.memory_of(process)
        try:
            roots = roots_of(memory)
            if not roots.main_thread:
                raise Unreadable("gone")  # Python has not started yet
        except Unreadable:
            memory.close()
            raise
        return _StackReader(memory, roots, self.context.program_of(process))

    def _read(self, process: TrackedProcess) -> None:
        """Record one sample of a process."""
        if process not in self._readers:
            self._readers[process] = self._open(process)
        reader, catalog = self._readers[process], self.context.catalog
        was_loading, stack = reader.is_loading, reader.stack()
        age_s = (self.context.now_ms() - process.info.start_ms) / 1000
        if reader.is_loading != was_loading and age_s < lifecycle.LONGEST_START_UP_S:
            self.context.note(process, lifecycle.LOADING_TOPIC, reader.is_loading)
        frames = (
            table.TableFrame(x.file, function=x.function, line=x.line, first_line=x.first_line)
            for x in stack
            if 0 < x.first_line <= x.line < 1 << 31 and x.function
        )
        ids = tuple(catalog.frame_id(each, process.handle.pid, reader.program) for each in frames)
        if ids and process.memory:
            site, size_bytes = catalog.report(catalog.site("position", (), ids)), process.memory.rss
            shares = {site: (float(size_bytes), float(size_bytes))}
            write = self.context.writer.shares
            process.write(
                partial(write, process.key, POSITIONS_GAUGE, self.context.now_ms(), shares)
            )

    def _close(self, processes: Iterable[TrackedProcess]) -> None:
        for process in [*processes]:
            if reader := self._readers.pop(process, None):
                reader.memory.close()
                if reader.is_loading:  # it may be no longer, and that would not be seen
                    self.context.note(process, lifecycle.LOADING_TOPIC, False)

    def advance(self, now_s: float) -> float:
        if now_s < self._due_s or not self.context.may_read or self._budget.wait_s(now_s, 1):
            return 0
        before_s, chosen = time.process_time(), self._chosen()
        self._close(self._readers.keys() - chosen)
        is_warm = all(each in self._readers for each in chosen)
        for process in (each for each in chosen if self._failures.get(each, 0) < MOST_TRIES):
            try:
                self._read(process)
            except Unreadable as error:
                self._close([process])
                tries = 1 if error.cause in ("gone", "python") else MOST_TRIES
                self._failures[process] = self._failures.get(process, 0) + tries
        self._due_s = now_s + min(max(LEAST_GAP_S, AGE_SHARE * now_s), MOST_GAP_S)
        cpu_s = time.process_time() - before_s
        # Opening a process is paid once, and must not hold up the readings of a short job.
        self._budget.spend(cpu_s if is_warm or now_s > MOST_GAP_S else 0)
        return cpu_s

    def note_exec(self, process: TrackedProcess) -> None:
        self._close([process])
        self._failures.pop(process, None)

    note_end = note_exec

    def close(self) -> tuple[()]:
        self._close(self._readers)
        return ()
