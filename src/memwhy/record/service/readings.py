"""Takes each of the recorder's own kinds of reading, and writes it. `timetable.py` says when."""

import os

from memwhy.record.collectors import inspector
from memwhy.record.collectors.collector import Collectors, Context
from memwhy.record.collectors.host import HostMemory, HostReading
from memwhy.record.collectors.marks import Marks
from memwhy.record.collectors.resting import LARGE_JOB_PROCESSES, Need, Resting
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.record.service.poller import MEMORY_COLUMNS, JobPoller
from memwhy.record.service.retention import Retention
from memwhy.record.service.settings import Settings
from memwhy.store import layout, records
from memwhy.store.records import JOB

# Later steps are counted, but their names are not recorded.
MAX_NAMED_MARKS = 2000
# A child of vfork shows its parent's memory as its own, but not for this long.
LEAST_SMAPS_AGE_MS = 30
GAUGES = inspector.GAUGES | {
    "memory": MEMORY_COLUMNS,
    "job": ("total", "processes", "segments", "segment_count", "segment_size", "steps"),
    "host": HostReading._fields,
}


class Readings:
    """The readings of a job. `total_bytes` is its size at the last `read_job`."""

    def __init__(
        self,
        settings: Settings,
        context: Context,
        host: HostMemory,
        inspect: inspector.Inspector,
        retention: Retention,
        collectors: Collectors,
    ) -> None:
        self.host, self.retention, self.collectors = host, retention, collectors
        self.poller = JobPoller(context, inspect, retention, collectors, settings.tables)
        self.marks = Marks(os.path.join(settings.folder, layout.MARKS))
        self.total_bytes = 0
        self._settings, self._inspector = settings, inspect
        self._writer, self._failures = context.writer, context.failures
        self._processes, self._now_ms = context.tree.members.values(), context.now_ms
        self._site_rests = Resting()
        for gauge, columns in GAUGES.items():
            self._writer.declare(gauge, columns)

    def poll(self) -> None:
        """Find new and ended processes, and record the cheap counters of all."""
        self.poller.poll(self._settings.events_fd)

    @property
    def _is_large(self) -> bool:
        return len(self._processes) > LARGE_JOB_PROCESSES

    def _read_sites(self, process: TrackedProcess) -> None:
        need = self._site_rests.take_need(process, self._now_ms() / 1000)
        if not self._is_large or need is not Need.NONE:
            self._inspector.read_sites(process, self._is_large and need is Need.REFRESH)

    def visit_sites(self, process: TrackedProcess) -> None:
        """Record a process's allocation sites, and let each collector visit it."""
        if process.exit_s is None:
            with self._failures.counted("sites"):
                self._read_sites(process)
            self.collectors.each(lambda collector: collector.visit(process))

    def read_smaps(self, process: TrackedProcess, read_ahead: bytes | None = None) -> None:
        """Record a process's smaps if they are due. `read_ahead` is the file, if it was just
        read."""
        if self._inspector.read_smaps(process, read_ahead, self._is_large):
            self.collectors.each(lambda collector: collector.note_smaps(process))
            self.retention.update(process)

    def visit_smaps(self, process: TrackedProcess) -> None:
        """Read a process's name and descriptors again, and its smaps if they are due."""
        if process.exit_s is None and self._now_ms() - process.info.start_ms >= LEAST_SMAPS_AGE_MS:
            with self._failures.counted("smaps"):
                self.poller.identify(process)
                self.poller.footprint.note_descriptors(process)
                self.read_smaps(process)

    def end_smaps_round(self) -> None:
        """Recompute the job's shared memory, now that every process has been visited."""
        self.poller.footprint.end_round(self._processes)
        for segment in self.poller.footprint.changed_segments():
            self._writer.fact(segment)

    def read_marks(self) -> bool:
        """Record the job's new marks. Return whether there were new steps."""
        steps = self.marks.steps
        for name in self.marks.read_new(max(0, MAX_NAMED_MARKS - steps)):
            self._writer.fact(records.MarkRecord(time_ms=self._now_ms(), name=name))
        self.marks.empty_if_over(self._writer.room.marks_bytes)
        return self.marks.steps > steps

    def read_job(self) -> None:
        """Record the totals of the whole job."""
        self.read_marks()
        footprint = self.poller.footprint
        self.total_bytes = footprint.total_bytes(self._processes)
        values = [self.total_bytes, len(self._processes), footprint.segment_bytes]
        values += [footprint.segment_count, footprint.segment_size_bytes, self.marks.steps]
        self._writer.reading(JOB, "job", self._now_ms(), values)

    def read_host(self) -> None:
        """Record the memory of the host and of the job's cgroup."""
        self._writer.reading(JOB, "host", self._now_ms(), list(self.host.usage()))
