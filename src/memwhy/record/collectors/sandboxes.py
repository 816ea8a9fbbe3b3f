"""Detects the job's own seccomp filters, under which a system call by the tracer could kill the
job."""

from memwhy.probes.tracer import seccomp
from memwhy.record.collectors.collector import Collector
from memwhy.record.processes.tracked_process import TrackedProcess


class Sandboxes(Collector):
    """Notes a filtered process's gap, and warns a tracer that has not noticed the filter itself."""

    def visit(self, process: TrackedProcess) -> None:
        image = process.image
        if not (image or process.info.traced):
            return
        if seccomp.has_own_filter(process.handle.status):
            process.add_gap("sandboxed")
            if image:
                image.table.set_flag("is_filtered")
        # A tracer with no table must report a filter before it is installed, and the kernel may
        # then reject it. So a report that has proved false is withdrawn.
        elif image and image.header and not image.header.is_filtered:
            process.info.gaps = [gap for gap in process.info.gaps if gap != "sandboxed"]
