"""What a collector may use, and when the recorder calls it. `registry` lists them all."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.code.program import Program
from memwhy.record.collectors.failures import Failures
from memwhy.record.helpers.resolver import Resolver
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.cells import Cells
from memwhy.record.processes.member import Member
from memwhy.record.processes.tree import Tree
from memwhy.store import records
from memwhy.store.writer import Writer


@dataclass(kw_only=True)
class Context:
    writer: Writer
    tree: Tree
    catalog: Catalog
    resolver: Resolver
    cells: Cells
    failures: Failures
    folder: str  # it changes if the job removes it
    mode: str  # run, watch or ps
    holders: bool  # whether the job's memory may be read
    profilers: Collection[str] = ()  # the runtimes' own, that the user has asked for
    open_memory: Callable[[int], int] | None  # has the job's parent open a pid's `mem`, for Yama
    now_ms: Callable[[], int]
    to_ms: Callable[[float], int]  # from time.monotonic()
    keep: Callable[[Member], None]  # gives a process records of its own, however brief it is
    free_bytes: Callable[[], int]  # under the tightest limit
    size_and_room_bytes: Callable[[], tuple[int, int]]  # of the job, with `--limit` counted too
    has_news: bool = False  # something has happened that may change the verdict

    @property
    def may_read(self) -> bool:
        """Whether a runtime's state may be read from the job's memory. `ps` reads none."""
        return self.holders and self.mode != "ps"

    def memory_of(self, member: Member) -> LiveProcess:
        """The caller closes it. Raises `Unreadable`."""
        return LiveProcess.open(member.handle.pid, member.handle.folder, self.open_memory)

    def program_of(self, member: Member, started_ns: int = 0) -> Program:
        """`started_ns`, on the wall clock, is given for a program that has just been found."""
        if member.image and not started_ns:
            return member.image.program
        age_ns = (self.now_ms() - member.info.start_ms) * 1_000_000
        handle, started_ns = member.handle, started_ns or time.time_ns() - age_ns
        # A fork runs the code that its ancestors loaded.
        ancestor = member
        while ancestor.info.is_fork and ancestor.parent:
            ancestor = ancestor.parent
            started_ns = min(started_ns, ancestor.program_started_ns or started_ns)
        member.program_started_ns = started_ns
        return Program(
            started_ns,
            member.info.command,
            root=f"{handle.folder}/root" if handle.has_own_mounts() else "",
            folder=handle.link("cwd") or "/",
            read_cell=partial(self.cells.text_of, handle.pid),
        )

    def reading(self, member: Member, gauge: str, values: Iterable[int]) -> None:
        member.write(partial(self.writer.reading, member.key, gauge, self.now_ms(), [*values]))

    def note(
        self, member: Member | None, topic: str, body: object, sites: Sequence[int] = ()
    ) -> None:
        """A lasting fact about a process, or with None about the host. See `records.NoteRecord`."""
        key = member.key if member else records.JOB
        note = records.NoteRecord(
            topic=topic, key=key, time_ms=self.now_ms(), body=body, sites=[*sites]
        )
        write = partial(self.writer.fact, note, sites)
        member.write(write) if member else write()


class Collector:
    """One kind of reading. It overrides what it needs, and never blocks. If a call raises, that is
    counted as a failure, and the other readings go on."""

    gauges: ClassVar[Mapping[str, Sequence[str]]] = {}  # each with its columns

    def __init__(self, context: Context) -> None:
        self.context = context

    def advance(self, now_s: float) -> float:
        """At each look, 2 to 20 times a second. Returns the CPU time with a budget of its own."""
        return 0

    def visit(self, member: Member) -> None:
        """For each process about once a second, within a budget, just after its sites were read."""

    def note_smaps(self, member: Member) -> None:
        """`member.smaps` has just been read afresh."""

    def note_exec(self, member: Member) -> None:
        """It now runs another program."""

    def note_end(self, member: Member) -> None:
        """It has ended. Its `exit_status` is as known as it will be, and its table still open."""

    def look_once(self) -> None:
        """The only look of `ps`, after each process's `note_smaps` and `visit`."""

    def close(self) -> Iterable[str]:
        """The recording ends. Returns the host's gaps, which `blind_spots` puts into words."""
        return ()


class Collectors:
    """Calls each collector in turn."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._all: list[Collector] = []

    def start(self, kinds: Iterable[type[Collector]], context: Context) -> None:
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
