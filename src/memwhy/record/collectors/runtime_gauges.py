"""Records what each process's runtime reports of itself, such as its heap and its GC counters.

The reading is done by the probes in `probes/runtimes`. This collector finds which probes apply to a
process, calls them, and writes their results. Slow work that a probe asks for, an *errand*, runs in
a helper process.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.runtimes import profilers
from memwhy.probes.runtimes.probe import Errand, Probe, Profile, Target
from memwhy.probes.runtimes.registry import probes_with
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.helpers.errands import Errands
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

# The report waits at most this long for errands that read what a runtime left as it ended.
LAST_ERRANDS_S = 15


@dataclass
class _ProbeState:
    """The probes that apply to one process, and what has been recorded from them."""

    seen_ms: int  # when its program was first seen
    probes: dict[type[Probe], Probe] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    archives: frozenset[str] = frozenset()  # packages, such as jars, that it has loaded


@dataclass(slots=True)
class _LazyMemory:
    """A process's memory, which is opened at most once, if `may_open`. Few probes need it."""

    context: Context
    process: TrackedProcess
    may_open: bool
    opened: LiveProcess | None = None

    def open(self) -> LiveProcess | None:
        if self.may_open:
            self.may_open = False
            with suppress(Unreadable):
                self.opened = self.context.memory_of(self.process)
        return self.opened

    def close(self) -> None:
        if self.opened:
            self.opened.close()


class Runtimes(Collector):
    """Runs the runtimes' probes on every process."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._states: dict[TrackedProcess, _ProbeState] = {}
        self._errands = Errands()
        self._kinds = probes_with(context.profilers)
        for kind in self._kinds:
            if kind.gauge:
                context.writer.declare(kind.gauge, kind.columns)

    @contextmanager
    def _target(
        self, process: TrackedProcess, state: _ProbeState, has_ended: bool = False
    ) -> Iterator[Target]:
        """Yield what a probe may know of a process, which must have smaps. If a probe opens the
        process's memory, that stays open, with its pages cached, until the block ends."""
        assert process.smaps
        context = self.context
        memory = _LazyMemory(context, process, context.may_read and not has_ended)
        with closing(memory), suppress(Unreadable):
            yield Target(
                folder=process.handle.folder,
                command=process.info.command,
                first_command=process.first_command,
                environment=process.environment,
                smaps=process.smaps,
                threads=process.memory.threads if process.memory else 0,
                open_memory=memory.open,
                pid=process.info.pid,
                own_pid=process.own_pid or process.info.pid,
                age_s=(context.now_ms() - state.seen_ms) / 1000,
                private_bytes=process.memory.anonymous if process.memory else 0,
                room_bytes=context.size_and_room_bytes()[1],
                run_folder=os.path.dirname(context.folder),
                is_watched=context.mode != "run",
                has_ended=has_ended,
            )

    def _write_profile(self, process: TrackedProcess, profile: Profile) -> None:
        """Record the stacks from a runtime's own profiler."""
        catalog, writer = self.context.catalog, self.context.writer
        shares = {catalog.runtime_site(stack): amounts for stack, amounts in profile.items()}
        now_ms = self.context.now_ms()
        process.write(partial(writer.shares, process.key, records.PROFILE, now_ms, shares))

    def _collect_results(self, process: TrackedProcess, state: _ProbeState, probe: Probe) -> None:
        """Record the probe's new facts and its profile, and queue its errands."""
        for name, text in sorted(probe.facts.items() - state.facts.items()):
            fact = records.FactRecord(key=process.key, name=name, text=text)
            process.write(partial(self.context.writer.fact, fact))
            state.facts[name] = text
        if probe.profile is not None:
            self._write_profile(process, probe.profile)
        if probe.archives - state.archives:
            state.archives |= probe.archives
            self.context.resolver.note_archives(process.info.pid, state.archives)
        for work, when_done in probe.errands if self.context.mode != "ps" else ():
            errand = Errand(work, partial(self._end_errand, process, state, probe, when_done))
            process.write(partial(self._errands.add, errand))
        probe.profile, probe.errands = None, []

    def _end_errand(
        self,
        process: TrackedProcess,
        state: _ProbeState,
        probe: Probe,
        when_done: Callable[[object], None],
        result: object,
    ) -> None:
        when_done(result)
        self._collect_results(process, state, probe)

    def _read(
        self, process: TrackedProcess, state: _ProbeState, probe: Probe, target: Target
    ) -> None:
        """Take and record one probe's reading."""
        if probe.watched_address and process.image:
            process.image.table.watch(probe.watched_address)
            probe.last_words = process.image.table.last_words()
        with suppress(Unreadable):
            if (values := probe.read(target)) and probe.gauge:
                self.context.reading(process, probe.gauge, values)
        self._collect_results(process, state, probe)

    def _read_all(self, process: TrackedProcess, has_ended: bool = False) -> None:
        if (state := self._states.get(process)) and process.smaps:
            with self._target(process, state, has_ended) as target:
                for probe in state.probes.values():
                    self._read(process, state, probe, target)

    def note_smaps(self, process: TrackedProcess) -> None:
        """Look for runtimes that the process has loaded since its last smaps."""
        if not process.smaps:
            return
        state = self._states.setdefault(process, _ProbeState(self.context.now_ms()))
        with self._target(process, state) as target:
            for kind in self._kinds:
                if kind not in state.probes and (probe := kind.find(target)):
                    state.probes[kind] = probe
                    self._read(process, state, probe, target)

    def visit(self, process: TrackedProcess) -> None:
        self._read_all(process)

    def advance(self, now_s: float) -> float:
        self._errands.advance()
        return 0

    def note_exec(self, process: TrackedProcess) -> None:
        self._states.pop(process, None)

    def note_end(self, process: TrackedProcess) -> None:
        self._read_all(process, has_ended=True)
        state = self._states.pop(process, None)
        # A runtime can fill its heap in under a second, so even a brief process's failure is
        # recorded.
        if state and process.exit_status and any(kind.has_own_limits for kind in state.probes):
            self.context.keep(process)

    def close(self) -> Iterable[str]:
        for process, state in self._states.items():
            if process.smaps:
                with self._target(process, state) as target:
                    for probe in state.probes.values():
                        probe.leave(target)
                        self._collect_results(process, state, probe)
        self._errands.finish(LAST_ERRANDS_S)
        context = self.context
        profilers.clear_up(context.profilers, os.path.dirname(context.folder), not self._states)
        return ()
