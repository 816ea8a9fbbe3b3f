"""Records what each process's runtime says of itself."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial

from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.runtimes import profilers
from memwhy.probes.runtimes.probe import Errand, Probe, Profile, Target
from memwhy.probes.runtimes.registry import probes_with
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.helpers.errands import Errands
from memwhy.record.processes.member import Member
from memwhy.store import records

# The report waits this long at most for what a runtime left as it ended.
LAST_ERRANDS_S = 15


@dataclass
class _Known:
    seen_ms: int
    probes: dict[type[Probe], Probe] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    archives: frozenset[str] = frozenset()


class Runtimes(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[Member, _Known] = {}
        self._errands = Errands()
        self._kinds = probes_with(context.profilers)
        for kind in self._kinds:
            if kind.gauge:
                context.writer.declare(kind.gauge, kind.columns)

    def _open_memory(self, member: Member, opened: ExitStack) -> LiveProcess | None:
        with suppress(Unreadable):
            if self.context.may_read:
                return opened.enter_context(closing(self.context.memory_of(member)))
        return None

    @contextmanager
    def _target(self, member: Member, known: _Known, has_ended: bool = False) -> Iterator[Target]:
        """The member has smaps. Its memory stays open, with its pages cached, until the exit."""
        assert member.smaps
        context = self.context
        with ExitStack() as opened, suppress(Unreadable):
            yield Target(
                folder=member.handle.folder,
                command=member.info.command,
                first_command=member.first_command,
                environment=member.environment,
                smaps=member.smaps,
                threads=member.memory.threads if member.memory else 0,
                open_memory=cache(lambda: None if has_ended else self._open_memory(member, opened)),
                pid=member.info.pid,
                own_pid=member.own_pid or member.info.pid,
                age_s=(context.now_ms() - known.seen_ms) / 1000,
                private_bytes=member.memory.anonymous if member.memory else 0,
                room_bytes=context.size_and_room_bytes()[1],
                run_folder=os.path.dirname(context.folder),
                is_watched=context.mode != "run",
                has_ended=has_ended,
            )

    def _write_profile(self, member: Member, profile: Profile) -> None:
        catalog, writer = self.context.catalog, self.context.writer
        shares = {catalog.runtime_site(stack): amounts for stack, amounts in profile.items()}
        now_ms = self.context.now_ms()
        member.write(partial(writer.shares, member.key, records.PROFILE, now_ms, shares))

    def _take_news(self, member: Member, known: _Known, probe: Probe) -> None:
        for name, text in sorted(probe.facts.items() - known.facts.items()):
            fact = records.FactRecord(key=member.key, name=name, text=text)
            member.write(partial(self.context.writer.fact, fact))
            known.facts[name] = text
        if probe.profile is not None:
            self._write_profile(member, probe.profile)
        if probe.archives - known.archives:
            known.archives |= probe.archives
            self.context.resolver.note_archives(member.info.pid, known.archives)
        for work, when_done in probe.errands if self.context.mode != "ps" else ():
            errand = Errand(work, partial(self._end_errand, member, known, probe, when_done))
            member.write(partial(self._errands.add, errand))
        probe.profile, probe.errands = None, []

    def _end_errand(
        self,
        member: Member,
        known: _Known,
        probe: Probe,
        when_done: Callable[[object], None],
        result: object,
    ) -> None:
        when_done(result)
        self._take_news(member, known, probe)

    def _read(self, member: Member, known: _Known, probe: Probe, target: Target) -> None:
        if probe.watched_address and member.image:
            member.image.table.watch(probe.watched_address)
            probe.last_words = member.image.table.last_words()
        with suppress(Unreadable):
            if (values := probe.read(target)) and probe.gauge:
                self.context.reading(member, probe.gauge, values)
        self._take_news(member, known, probe)

    def _read_all(self, member: Member, has_ended: bool = False) -> None:
        if (known := self._known.get(member)) and member.smaps:
            with self._target(member, known, has_ended) as target:
                for probe in known.probes.values():
                    self._read(member, known, probe, target)

    def note_smaps(self, member: Member) -> None:
        if not member.smaps:
            return
        known = self._known.setdefault(member, _Known(self.context.now_ms()))
        with self._target(member, known) as target:
            for kind in self._kinds:
                if kind not in known.probes and (probe := kind.find(target)):
                    known.probes[kind] = probe
                    self._read(member, known, probe, target)

    def visit(self, member: Member) -> None:
        self._read_all(member)

    def advance(self, now_s: float) -> float:
        self._errands.advance()
        return 0

    def note_exec(self, member: Member) -> None:
        self._known.pop(member, None)

    def note_end(self, member: Member) -> None:
        self._read_all(member, has_ended=True)
        known = self._known.pop(member, None)
        # A runtime can fill its heap in under a second.
        if known and member.exit_status and any(kind.has_own_limits for kind in known.probes):
            self.context.keep(member)

    def close(self) -> Iterable[str]:
        for member, known in self._known.items():
            if member.smaps:
                with self._target(member, known) as target:
                    for probe in known.probes.values():
                        probe.leave(target)
                        self._take_news(member, known, probe)
        self._errands.finish(LAST_ERRANDS_S)
        context = self.context
        profilers.clear_up(context.profilers, os.path.dirname(context.folder), not self._known)
        return ()
