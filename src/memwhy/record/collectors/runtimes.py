"""Records what each process's runtime says of itself."""

from functools import partial

from memwhy.probes.runtimes import GAUGES, Probes
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member
from memwhy.store import records


class Runtimes(Collector):
    gauges = GAUGES

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._probes: dict[Member, Probes] = {}

    def note_smaps(self, member: Member) -> None:
        if member.smaps:
            probes = self._probes.setdefault(member, Probes())
            probes.notice(member.handle, member.environment, member.smaps)

    def visit(self, member: Member) -> None:
        if probes := self._probes.get(member):
            for gauge, values in probes.readings():
                self.context.reading(member, gauge, values)
            for name, text in probes.new_facts().items():
                fact = records.Fact(key=member.key, name=name, text=text)
                member.write(partial(self.context.writer.fact, fact))

    def note_exec(self, member: Member) -> None:
        self._probes.pop(member, None)

    def note_end(self, member: Member) -> None:
        self.visit(member)
        self._probes.pop(member, None)
        if member.is_kept:
            self.context.resolver.ask_about_ended(member.key, member.own_pid or member.info.pid)
