"""Records what each process's runtime says of itself."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import LiveProcess
from memwhy.probes.runtimes import PROBES
from memwhy.probes.runtimes.probe import Probe, Target
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member
from memwhy.store import records


@dataclass
class _Known:
    probes: dict[type[Probe], Probe] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)


class Runtimes(Collector):
    gauges = {kind.gauge: kind.columns for kind in PROBES if kind.gauge}  # noqa: RUF012

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[Member, _Known] = {}

    def _read_memory(self, member: Member, address: int, size_bytes: int) -> bytes | None:
        if not self.context.may_read:
            return None
        try:
            with closing(LiveProcess.open(member.handle.pid, member.handle.folder)) as memory:
                return memory.read(address, size_bytes)
        except Unreadable:
            return None

    def _target(self, member: Member) -> Target | None:
        if member.smaps is None:
            return None
        return Target(
            folder=member.handle.folder,
            command=member.info.command,
            first_command=member.first_command,
            environment=member.environment,
            smaps=member.smaps,
            threads=member.memory.threads if member.memory else 0,
            read_memory=partial(self._read_memory, member),
        )

    def note_smaps(self, member: Member) -> None:
        target = self._target(member)
        probes = self._known.setdefault(member, _Known()).probes
        for kind in PROBES:
            if target and kind not in probes and (probe := kind.find(target)):
                probes[kind] = probe
                self._read(member, probe, target)

    def _read(self, member: Member, probe: Probe, target: Target) -> None:
        if probe.watched_address and member.image:
            member.image.table.watch(probe.watched_address)
            probe.last_words = member.image.table.last_words()
        jars = probe.jars
        if (values := probe.read(target)) and probe.gauge:
            self.context.reading(member, probe.gauge, values)
        written = self._known[member].facts
        for name, text in sorted(probe.facts.items() - written.items()):
            fact = records.Fact(key=member.key, name=name, text=text)
            member.write(partial(self.context.writer.fact, fact))
            written[name] = text
        if probe.jars != jars:
            ask = self.context.resolver.ask_about_jars
            member.write(partial(ask, member.key, member.info.pid, probe.jars))

    def visit(self, member: Member) -> None:
        known = self._known.get(member)
        if known and known.probes and (target := self._target(member)):
            for probe in known.probes.values():
                self._read(member, probe, target)

    def note_exec(self, member: Member) -> None:
        self._known.pop(member, None)

    def note_end(self, member: Member) -> None:
        self.visit(member)
        known = self._known.pop(member, None)
        if known and known.probes:
            if member.exit_status:
                self.context.keep(member)  # a JVM can fill its heap in under a second
            own_pid = member.own_pid or member.info.pid
            self.context.resolver.ask_about_ended(member.key, own_pid, member.info.executable)
