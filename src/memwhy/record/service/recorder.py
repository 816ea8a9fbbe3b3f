"""Puts a recorder together from its parts: `readings.py` takes the readings, `timetable.py` says
when, and `ending.py` closes the recording."""

import gc
import os
import resource
import time
from collections.abc import Callable, Iterable, Mapping

from memwhy import __version__, lifecycle
from memwhy.probes.cgroup import Cgroup
from memwhy.record.collectors.collector import Collector, Collectors, Context
from memwhy.record.collectors.failures import Failures
from memwhy.record.collectors.host import HostMemory
from memwhy.record.collectors.inspector import Inspector
from memwhy.record.helpers.resolver import Resolver
from memwhy.record.launch.first_record import printable, start_record
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.cells import NotebookCells
from memwhy.record.processes.tree import ProcessTree
from memwhy.record.service.ending import Ending
from memwhy.record.service.readings import Readings
from memwhy.record.service.retention import Retention
from memwhy.record.service.settings import Settings
from memwhy.record.service.timetable import STEADY_POLL_S, Timetable
from memwhy.store import coverage, layout, records
from memwhy.store.writer import Writer


class Recorder:
    """Records the processes of `tree`. Call `step` repeatedly, and then close the recording
    through `ending`; or call only `record_once`.

    `limited_by` is the job's memory cgroup. `open_memory` opens a pid's /proc/PID/mem through the
    job's parent, for hosts on which only an ancestor may.
    """

    def __init__(
        self,
        settings: Settings,
        tree: ProcessTree,
        limited_by: Cgroup | None,
        collectors: Iterable[type[Collector]],
        open_memory: Callable[[int], int] | None = None,
    ) -> None:
        self._settings = settings
        self._live_lock_fd = coverage.hold(settings.folder)
        self.resolver = Resolver(settings.folder)
        self._cells = NotebookCells(settings.holders, open_memory)
        self._catalog = Catalog(self._write_frame, self._write_fact)
        start = start_record(
            settings.command,
            settings.mode,
            settings.job_id,
            settings.trace,
            settings.started,
            settings.started_wall,
        )
        self._writer = writer = Writer(
            settings.folder, start, self._catalog.define, settings.max_size_bytes
        )
        inspector = Inspector(writer, self._catalog, self.resolver, settings.tables, self._now_ms)
        self.failures = Failures(settings.folder, writer.fact)
        hooks = Collectors(self.failures)
        retention = Retention(writer, inspector, hooks, self._credit_new_process)
        self._host = HostMemory(limited_by)
        self._context = context = Context(
            writer=writer,
            tree=tree,
            catalog=self._catalog,
            resolver=self.resolver,
            cells=self._cells,
            failures=self.failures,
            folder=settings.folder,
            mode=settings.mode,
            holders=settings.holders,
            profilers=settings.profilers,
            open_memory=open_memory,
            now_ms=self._now_ms,
            to_ms=self._to_ms,
            keep=retention.keep,
            free_bytes=lambda: self._host.free_bytes,
            size_and_room_bytes=self._size_and_room_bytes,
        )
        self._readings = Readings(settings, context, self._host, inspector, retention, hooks)
        self._timetable: Timetable = Timetable(context, self._readings)
        self.ending = Ending(settings, context, self._readings)
        self.poller = self._readings.poller
        self._has_warned = False
        for limit in self._host.limits(settings.limit_bytes):
            writer.fact(limit)
        if settings.allowed:
            context.note(None, "allowed", settings.allowed)
        if settings.notifies:
            self.note_stage(lifecycle.STARTING)
        writer.flush(0)
        hooks.start(collectors, context)
        self.failures.log(
            "memwhy %s records into %s, under %s", __version__, settings.folder, limited_by
        )

    def _to_ms(self, monotonic_s: float) -> int:
        """Convert a time.monotonic() value to milliseconds since the run's start."""
        return int((monotonic_s - self._settings.started) * 1000)

    def _now_ms(self) -> int:
        return self._to_ms(time.monotonic())

    def _size_and_room_bytes(self) -> tuple[int, int]:
        """Return the job's size, and how much more it can take before it meets a limit."""
        size_bytes = self._readings.total_bytes
        return size_bytes, self._host.room_bytes(size_bytes, self._settings.limit_bytes)

    def _write_fact(self, record: records.Record) -> None:
        self._writer.fact(record)

    def _write_frame(self, frame: records.FrameRecord, pid: int) -> None:
        """Write a stack frame's record, and queue the frame for symbol resolution."""
        frame = self._cells.named(frame, pid)
        self._writer.fact(frame)
        self.resolver.ask_about_frame(frame, pid)

    def _credit_new_process(self) -> None:
        self._timetable.credit_new_process()

    def move_to(self, folder: str) -> None:
        """Append to the files in `folder` from now on. The caller has copied them all there."""
        old_lock_fd, self._live_lock_fd = self._live_lock_fd, coverage.hold(folder)
        if old_lock_fd is not None:
            os.close(old_lock_fd)
        self._settings.folder = self._context.folder = folder
        self.resolver.move_to(folder)
        self._readings.marks.move_to(os.path.join(folder, layout.MARKS))
        self._writer.move_to(folder)

    def note_stage(self, stage: str) -> None:
        """Record a stage of the whole job's life: one of the constants in `lifecycle`."""
        self._context.note(None, lifecycle.TOPIC, stage)

    def take_verdict_request(self) -> bool:
        """Return whether an early verdict is wanted, and clear the request. The readings that call
        for it are flushed first."""
        wants_verdict, self._context.wants_verdict = self._context.wants_verdict, False
        if wants_verdict:
            self._writer.flush(self._now_ms())
        return wants_verdict

    def take_warning(self) -> str | None:
        """Return the warning that a limit is near, at most once in a run."""
        if self._has_warned:
            return None
        warning = self._host.warning(self._readings.total_bytes, self._settings.limit_bytes)
        self._has_warned = bool(warning)
        run = os.path.dirname(self._settings.folder)
        return warning and f"{warning} For the cause so far: memwhy report {printable(run)}"

    def catch_up(self) -> None:
        """Write what is known of a job that has just ended, while others go on."""
        self._readings.poll()
        self.poller.write_ends(is_last=True)
        self._readings.read_host()
        self._writer.flush(self._now_ms())

    def record_once(self, smaps: Mapping[int, bytes] | None = None) -> None:
        """Take every reading once, ignoring the budgets, and close the recording. `smaps` has files
        that were just read, by pid."""
        readings, members = self._readings, self._context.tree.members
        for pid, process in members.items():
            if smaps and smaps.get(pid):
                readings.read_smaps(process, smaps[pid])
        readings.poll()
        for process in members.values():
            readings.retention.keep(process)
            if not process.smaps:
                readings.read_smaps(process)
            readings.visit_sites(process)
        readings.end_smaps_round()
        readings.read_job()
        readings.read_host()
        readings.collectors.each(lambda collector: collector.record_once())
        gaps = self.ending.close_collectors()
        self._writer.close(records.FinishRecord(time_ms=self._now_ms(), gaps=gaps))

    def step(self) -> float:
        """Take the readings that are due, and return how many seconds to sleep. An error is counted
        and not raised, so one bad reading does not end the recording."""
        try:
            return self._timetable.step()
        except Exception as error:
            self.failures.count("schedule", error)
            self._writer.flush(self._now_ms())
            return STEADY_POLL_S


def prepare_process() -> None:
    """Set this process up to record: raise its limit on open files, as each process of the job
    takes a few, and exempt the loaded modules from GC."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.freeze()
