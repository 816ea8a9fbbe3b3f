"""The interface between the recorder and its collectors: the hooks that the recorder calls, and the
context that a collector may use. `registry.py` lists the collectors."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.code.program import PythonProgram
from memwhy.record.collectors.failures import Failures
from memwhy.record.helpers.resolver import Resolver
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.cells import NotebookCells
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.record.processes.tree import ProcessTree
from memwhy.store import records
from memwhy.store.writer import Writer


@dataclass(kw_only=True)
class Context:
    """The parts of the recorder that every collector shares."""

    writer: Writer
    tree: ProcessTree
    catalog: Catalog
    resolver: Resolver
    cells: NotebookCells
    failures: Failures
    folder: str  # the recorder's folder, which changes if the job deletes it
    mode: str  # run, watch or ps
    holders: bool  # whether the job's memory may be read
    profilers: Collection[str] = ()  # the runtimes' profilers that the user has asked for
    open_memory: Callable[[int], int] | None  # has the job's parent open a pid's `mem`, for Yama
    now_ms: Callable[[], int]  # since the run's start
    to_ms: Callable[[float], int]  # converts a time.monotonic() value to the same scale
    keep: Callable[
        [TrackedProcess], None
    ]  # gives a process records of its own, however brief it is
    free_bytes: Callable[[], int]  # under the tightest limit
    # The job's size, and its headroom with `--limit` counted too.
    size_and_room_bytes: Callable[[], tuple[int, int]]
    wants_verdict: bool = False  # set when something has happened that may change the verdict

    @property
    def may_read(self) -> bool:
        """Whether a runtime's state may be read from the job's memory. `ps` reads none."""
        return self.holders and self.mode != "ps"

    def memory_of(self, process: TrackedProcess) -> LiveProcess:
        """Open a process's memory for reading. The caller closes it. Raises `Unreadable`."""
        return LiveProcess.open(process.handle.pid, process.handle.folder, self.open_memory)

    def program_of(self, process: TrackedProcess, started_ns: int = 0) -> PythonProgram:
        """Return what locates and reads the source files of a process's program. `started_ns`, on
        the wall clock, is given for a program that has just been found."""
        if process.image and not started_ns:
            return process.image.program
        age_ns = (self.now_ms() - process.info.start_ms) * 1_000_000
        handle, started_ns = process.handle, started_ns or time.time_ns() - age_ns
        # A fork runs the code that its ancestors loaded.
        ancestor = process
        while ancestor.info.is_fork and ancestor.parent:
            ancestor = ancestor.parent
            started_ns = min(started_ns, ancestor.program_started_ns or started_ns)
        process.program_started_ns = started_ns
        return PythonProgram(
            started_ns,
            process.info.command,
            root=f"{handle.folder}/root" if handle.has_own_mounts() else "",
            folder=handle.link("cwd") or "/",
            read_cell=partial(self.cells.text_of, handle.pid),
        )

    def reading(self, process: TrackedProcess, gauge: str, values: Iterable[int]) -> None:
        """Record one row of a process's time series, with a value for each of the gauge's
        columns."""
        process.write(partial(self.writer.reading, process.key, gauge, self.now_ms(), [*values]))

    def note(
        self, process: TrackedProcess | None, topic: str, body: object, sites: Sequence[int] = ()
    ) -> None:
        """Record a lasting fact about a process, or with None about the host. `sites` has the ids
        of the allocation sites that `body` refers to. See `records.NoteRecord`."""
        key = process.key if process else records.JOB
        note = records.NoteRecord(
            topic=topic, key=key, time_ms=self.now_ms(), body=body, sites=[*sites]
        )
        write = partial(self.writer.fact, note, sites)
        if process:
            process.write(write)
        else:
            write()


class Collector:
    """The base class for one kind of reading. A collector overrides the hooks that it needs, and
    never blocks. An exception in a hook is counted as a failure, and the other readings go on."""

    # The time series that it writes, with their columns.
    gauges: ClassVar[Mapping[str, Sequence[str]]] = {}

    def __init__(self, context: Context) -> None:
        self.context = context

    def advance(self, now_s: float) -> float:
        """Called at each poll, up to 20 times a second, with the run's age. Return the CPU time
        that was charged to the collector's own budget, so that the polls are not charged for it
        too."""
        return 0

    def visit(self, process: TrackedProcess) -> None:
        """Called for each process just after its allocation sites were read: about once a second,
        or as the budget allows."""

    def note_smaps(self, process: TrackedProcess) -> None:
        """Called when `process.smaps` has just been read again."""

    def note_exec(self, process: TrackedProcess) -> None:
        """Called when the process has called exec."""

    def note_end(self, process: TrackedProcess) -> None:
        """Called when the process has ended. Its `exit_status` is as known as it will be, and its
        tracer's table is still open."""

    def record_once(self) -> None:
        """Called once by `memwhy ps`, after each process's `note_smaps` and `visit`."""

    def close(self) -> Iterable[str]:
        """Called when the recording ends. Return the host's gaps: codes for what could not be
        recorded, which the report shows as blind spots."""
        return ()


class Collectors:
    """Calls a hook of every collector in turn, and counts their exceptions."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._all: list[Collector] = []

    def start(self, kinds: Iterable[type[Collector]], context: Context) -> None:
        """Create the collectors, and declare their time series."""
        for kind in kinds:
            for gauge, columns in kind.gauges.items():
                context.writer.declare(gauge, columns)
            with self._failures.counted(kind.__name__):
                self._all.append(kind(context))

    def each(self, call: Callable[[Collector], object]) -> None:
        for collector in self._all:
            try:
                call(collector)
            except Exception as error:
                self._failures.count(type(collector).__name__, error)

    def advance(self, now_s: float) -> float:
        costs_s: list[float] = []
        self.each(lambda collector: costs_s.append(collector.advance(now_s)))
        return sum(costs_s)

    def close(self) -> list[str]:
        gaps: list[str] = []
        self.each(lambda collector: gaps.extend(collector.close()))
        return gaps
