"""Notices the job's own seccomp filters, and tells a tracer that has not noticed one itself."""

from memwhy.probes.tracer import seccomp
from memwhy.record.collectors.collector import Collector
from memwhy.record.processes.member import Member


class Sandboxes(Collector):
    def visit(self, member: Member) -> None:
        image = member.image
        is_open = (image or member.info.traced) and "sandboxed" not in member.info.gaps
        if is_open and seccomp.has_own_filter(member.handle.folder):
            member.add_gap("sandboxed")
            if image:
                image.table.set_flag("is_filtered")
