"""Notices the job's own seccomp filters, and tells a tracer that has not noticed one itself."""

from memwhy.probes.tracer import seccomp
from memwhy.record.collectors.collector import Collector
from memwhy.record.processes.member import Member


class Sandboxes(Collector):
    def visit(self, member: Member) -> None:
        image = member.image
        if not (image or member.info.traced):
            return
        if seccomp.has_own_filter(member.handle.folder):
            member.add_gap("sandboxed")
            if image:
                image.table.set_flag("is_filtered")
        # A tracer with no table has to report a filter before the kernel may yet refuse it.
        elif image and image.header and not image.header.is_filtered:
            member.info.gaps = [gap for gap in member.info.gaps if gap != "sandboxed"]
