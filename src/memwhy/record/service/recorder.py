"""The recorder's schedule: takes each kind of reading when it is due, and writes it.

Every step *polls* the cheap counters of all processes. The costly readings, a tracer's table of
allocation sites and smaps, are taken in *rounds* that visit each process in turn. Each has a CPU
budget, so a large job is read less often. The collectors add every other kind of reading.
"""

import gc
import os
import random
import resource
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from memwhy import __version__, lifecycle
from memwhy.probes.cgroup import Cgroup
from memwhy.record.collectors import inspector
from memwhy.record.collectors.budget import Budget, Rounds
from memwhy.record.collectors.collector import Collector, Collectors, Context
from memwhy.record.collectors.failures import Failures
from memwhy.record.collectors.host import HostMemory, HostReading
from memwhy.record.collectors.marks import Marks
from memwhy.record.helpers.resolver import Resolver
from memwhy.record.launch.first_record import printable, start_record
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.cells import NotebookCells
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.record.processes.tree import ProcessTree
from memwhy.record.service.poller import MEMORY_COLUMNS, JobPoller
from memwhy.record.service.retention import Retention
from memwhy.store import coverage, layout, records
from memwhy.store.records import JOB
from memwhy.store.writer import Writer

# The CPU budgets, as shares of one core. Together they stay under 1%.
POLL_SHARE, SITES_SHARE, SMAPS_SHARE = 0.002, 0.0015, 0.002
# Only smaps show copy-on-write, so they get a larger budget once a fork shares this much.
FORKS_SMAPS_SHARE, FORKS_SHARED_BYTES = 0.005, 32 << 20
# The interval between polls is the run's age over POLLS_PER_AGE, between these bounds.
FIRST_POLL_S, STEADY_POLL_S, POLLS_PER_AGE = 0.05, 0.5, 80
# A kill may lose at most the last two seconds, so polls are never further apart than this.
RAREST_POLL_S = 1.4
# Rounds of the tracers' tables are at least this many poll intervals apart.
POLLS_PER_SITES_ROUND = 2.5
# The interval between rounds of smaps grows with the run's age too.
FIRST_SMAPS_S, STEADY_SMAPS_S, SMAPS_PER_AGE = 0.2, 3, 8
# Each sleep is shortened at random by up to this share.
JITTER = 0.25
FLUSH_S = 0.35
HOST_S = 1.0
# The wait for children that exit because the command has exited. They were not left running.
CHILDREN_WAIT_S = 0.15
# A supervisor's report of its job's end dates the run's end only if it is this recent.
END_LAG_MS = 5000
# The totals of short-lived processes are written at intervals that grow with the run's age.
BRIEF_RECORDS_PER_AGE, RAREST_BRIEF_S = 8, 3600
# Later steps are counted, but their names are not recorded.
MAX_NAMED_MARKS = 2000
# A child of vfork shows its parent's memory as its own, but not for this long.
LEAST_SMAPS_AGE_MS = 30
GAUGES = inspector.GAUGES | {
    "memory": MEMORY_COLUMNS,
    "job": ("total", "processes", "segments", "segment_count", "segment_size", "steps"),
    "host": HostReading._fields,
}


class Settings(msgspec.Struct, kw_only=True):
    """What to record and where. A supervisor sends these fields as JSON."""

    folder: str
    command: list[str]
    limit_bytes: int | None
    started: float  # on the clock of time.monotonic()
    started_wall: float
    allowed: dict[str, int] = {}  # by `--allow`
    home: str | None = None  # where the recording goes at the end, if it is staged until then
    has_companion: bool = False  # whether an alerts process gives verdicts while the job runs
    notifies: bool = False  # whether the job's service manager waits for `READY=1`
    mode: str = "run"
    job_id: str | None = None
    trace: bool = False
    holders: bool = True
    profilers: list[str] = []
    max_size_bytes: int | None = None
    workspace: str | None = None  # the run's private folder on this host
    tables: str | None = None  # the same folder, if the job is traced
    events_fd: int | None = None  # the FIFO that the tracers write to


class Recorder:
    """Records the processes of `tree`. Call `step` repeatedly, then `last_poll` and `finish`; or
    only `record_once`.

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
        self._inspector = inspector.Inspector(
            writer, self._catalog, self.resolver, settings.tables, self._now_ms
        )
        self.failures = Failures(settings.folder, writer.fact)
        self._collectors = Collectors(self.failures)
        self._retention = Retention(
            writer, self._inspector, self._collectors, self._credit_new_process
        )
        self._tree = tree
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
            keep=self._retention.keep,
            free_bytes=lambda: self._host.free_bytes,
            size_and_room_bytes=self._size_and_room_bytes,
        )
        self.poller = JobPoller(
            context, self._inspector, self._retention, self._collectors, settings.tables
        )
        self._footprint = self.poller.footprint
        self._marks = Marks(os.path.join(settings.folder, layout.MARKS))
        self._poll_budget = Budget(POLL_SHARE)
        self._site_rounds = Rounds(SITES_SHARE, self._visit_sites, self._footprint.measure_segments)
        self._smaps_rounds = Rounds(SMAPS_SHARE, self._visit_smaps, self._end_smaps_round)
        self._due_s = {"flush": 0.0, "host": 0.0, "brief": 1.0}
        self._has_warned = False
        self._total_bytes = self._last_end_ms = 0
        self._finish = records.FinishRecord(time_ms=0)
        for gauge, columns in GAUGES.items():
            writer.declare(gauge, columns)
        for limit in self._host.limits(settings.limit_bytes):
            writer.fact(limit)
        if settings.allowed:
            context.note(None, "allowed", settings.allowed)
        if settings.notifies:
            self.note_stage(lifecycle.STARTING)
        writer.flush(0)
        self._collectors.start(collectors, context)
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
        size_bytes = self._total_bytes
        return size_bytes, self._host.room_bytes(size_bytes, self._settings.limit_bytes)

    def _write_fact(self, record: records.Record) -> None:
        self._writer.fact(record)

    def _write_frame(self, frame: records.FrameRecord, pid: int) -> None:
        """Write a stack frame's record, and queue the frame for symbol resolution."""
        frame = self._cells.named(frame, pid)
        self._writer.fact(frame)
        self.resolver.ask_about_frame(frame, pid)

    def _credit_new_process(self) -> None:
        """Give each budget the credit for a new process's first readings."""
        for budget in (self._poll_budget, self._site_rounds.budget, self._smaps_rounds.budget):
            budget.credit_new_process()

    def _visit_sites(self, process: TrackedProcess) -> None:
        if process.exit_s is None:
            with self.failures.counted("sites"):
                self._inspector.read_sites(process)
            self._collectors.each(lambda collector: collector.visit(process))

    def _read_smaps(self, process: TrackedProcess, read_ahead: bytes | None = None) -> None:
        if self._inspector.read_smaps(process, read_ahead):
            self._collectors.each(lambda collector: collector.note_smaps(process))
            self._retention.update(process)

    def _visit_smaps(self, process: TrackedProcess) -> None:
        if process.exit_s is None and self._now_ms() - process.info.start_ms >= LEAST_SMAPS_AGE_MS:
            with self.failures.counted("smaps"):
                self.poller.identify(process)
                self._footprint.note_descriptors(process)
                self._read_smaps(process)

    def _end_smaps_round(self) -> None:
        """Recompute the job's shared memory, now that every process has been visited."""
        processes = self._tree.members.values()
        shared_bytes = max((m.smaps.anonymous_shared for m in processes if m.smaps), default=0)
        has_forks = shared_bytes > FORKS_SHARED_BYTES
        self._smaps_rounds.budget.share = FORKS_SMAPS_SHARE if has_forks else SMAPS_SHARE
        self._footprint.end_round(processes)
        for segment in self._footprint.changed_segments():
            self._writer.fact(segment)

    def _is_due(self, chore: str, now_s: float, interval_s: float) -> bool:
        """Whether a periodic chore is due. If so, it is scheduled again."""
        is_due = now_s >= self._due_s[chore]
        if is_due:
            self._due_s[chore] = now_s + interval_s
        return is_due

    def _read_marks(self) -> bool:
        """Record the job's new marks. Return whether there were new steps."""
        steps = self._marks.steps
        for name in self._marks.read_new(max(0, MAX_NAMED_MARKS - steps)):
            self._writer.fact(records.MarkRecord(time_ms=self._now_ms(), name=name))
        self._marks.empty_if_over(self._writer.room.marks_bytes)
        return self._marks.steps > steps

    def _read_job(self) -> None:
        """Record the totals of the whole job."""
        self._read_marks()
        processes, footprint = self._tree.members.values(), self._footprint
        self._total_bytes = footprint.total_bytes(processes)
        values = [self._total_bytes, len(processes), footprint.segment_bytes]
        values += [footprint.segment_count, footprint.segment_size_bytes, self._marks.steps]
        self._writer.reading(JOB, "job", self._now_ms(), values)

    def _read_host(self) -> None:
        self._writer.reading(JOB, "host", self._now_ms(), list(self._host.usage()))

    def _make_room(self) -> float:
        """Let the writer compact the recording. Return the CPU time that this took, which is not
        charged to the budget for polls."""
        before_s = time.process_time()
        with self.failures.counted("compaction"):
            self._writer.make_room(self._now_ms())
        return time.process_time() - before_s

    def move_to(self, folder: str) -> None:
        """Append to the files in `folder` from now on. The caller has copied them all there."""
        old_lock_fd, self._live_lock_fd = self._live_lock_fd, coverage.hold(folder)
        if old_lock_fd is not None:
            os.close(old_lock_fd)
        self._settings.folder = self._context.folder = folder
        self.resolver.move_to(folder)
        self._marks.move_to(os.path.join(folder, layout.MARKS))
        self._writer.move_to(folder)

    def note_stage(self, stage: str) -> None:
        """Record a stage of the whole job's life: one of the constants in `lifecycle`."""
        self._context.note(None, lifecycle.TOPIC, stage)

    def note_stopped(self, monotonic_s: float) -> None:
        """Record when `--for` asked the job to stop."""
        self._finish.stopped_ms = self._to_ms(monotonic_s)

    def note_end(self, status: int, monotonic_s: float) -> None:
        """Record the end of one supervisor's job. The first failure becomes the run's status."""
        self._finish.status = self._finish.status or status
        self._last_end_ms = self._to_ms(monotonic_s)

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
        warning = self._host.warning(self._total_bytes, self._settings.limit_bytes)
        self._has_warned = bool(warning)
        run = os.path.dirname(self._settings.folder)
        return warning and f"{warning} For the cause so far: memwhy report {printable(run)}"

    def catch_up(self) -> None:
        """Write what is known of a job that has just ended, while others go on."""
        self.poller.poll(self._settings.events_fd)
        self.poller.write_ends(is_last=True)
        self._read_host()
        self._writer.flush(self._now_ms())

    def record_once(self, smaps: Mapping[int, bytes] | None = None) -> None:
        """Take every reading once, ignoring the budgets, and close the recording. `smaps` has files
        that were just read, by pid."""
        for pid, process in self._tree.members.items():
            if smaps and smaps.get(pid):
                self._read_smaps(process, smaps[pid])
        self.poller.poll(None)
        for process in self._tree.members.values():
            self._retention.keep(process)
            if not process.smaps:
                self._read_smaps(process)
            self._visit_sites(process)
        self._end_smaps_round()
        self._read_job()
        self._read_host()
        self._collectors.each(lambda collector: collector.record_once())
        gaps = self._close_collectors()
        self._writer.close(records.FinishRecord(time_ms=self._now_ms(), gaps=gaps))

    def step(self) -> float:
        """Take the readings that are due, and return how many seconds to sleep. An error is counted
        and not raised, so one bad reading does not end the recording."""
        try:
            return self._step()
        except Exception as error:
            self.failures.count("schedule", error)
            self._writer.flush(self._now_ms())
            return STEADY_POLL_S

    def _step(self) -> float:
        before_s = time.process_time()
        self.poller.poll(self._settings.events_fd)
        # The evidence of what killed a process, such as a full /dev/shm, does not last.
        if self.poller.has_unwritten_ends:
            self._due_s["host"] = 0
        self.poller.write_ends()
        processes = self._tree.members.values()
        now_s, count = self._now_ms() / 1000, len(processes)
        poll_s = min(max(FIRST_POLL_S, now_s / POLLS_PER_AGE), STEADY_POLL_S)
        # CPU time that has a budget of its own is not charged to the polls.
        other_cpu_s = self._site_rounds.advance(
            now_s, poll_s * POLLS_PER_SITES_ROUND, processes, count
        )
        smaps_s = min(FIRST_SMAPS_S + now_s / SMAPS_PER_AGE, STEADY_SMAPS_S)
        other_cpu_s += self._smaps_rounds.advance(now_s, smaps_s, processes, count)
        other_cpu_s += self._collectors.advance(now_s)
        self._read_job()
        if self._is_due("host", now_s, HOST_S):
            self._read_host()
            self.resolver.advance(now_s, self._host.free_bytes)
            self._catalog.prune(self._writer.sites_in_open_spans)
        if self._is_due(
            "brief", now_s, min(max(1.0, now_s / BRIEF_RECORDS_PER_AGE), RAREST_BRIEF_S)
        ):
            self._retention.write_brief()
        if self._is_due("flush", now_s, FLUSH_S):
            self._writer.flush(self._now_ms())
            other_cpu_s += self._make_room()
        self._poll_budget.spend(time.process_time() - before_s - other_cpu_s)
        # Evenly spaced polls could alias with a cycle of the job's, and show a false slow drift.
        sleep_s = min(max(poll_s, self._poll_budget.wait_s(now_s, count)), RAREST_POLL_S)
        return sleep_s * random.uniform(1 - JITTER, 1)

    def _close_collectors(self) -> list[str]:
        """Close the collectors, write what they changed about each process, and return the host's
        gaps: the codes of what could not be recorded."""
        gaps = self._collectors.close()
        for process in self._tree.members.values():
            with self.failures.counted("ends"):
                self._retention.update(process)
        return gaps

    def last_poll(self) -> None:
        """Poll for the last time, and write the end of every process that has exited."""
        if self._read_marks():
            self._read_job()
        self.poller.poll(self._settings.events_fd)
        if self._tree.members:
            time.sleep(CHILDREN_WAIT_S)
            self.poller.poll(self._settings.events_fd)
        self.poller.write_ends(is_last=True)

    def finish(self, on_closed: Callable[[], None] = lambda: None) -> bool:
        """Close the recording, after `last_poll`. Return whether everything was written.
        `on_closed` is called once the recording can be read, before the last symbols are
        resolved."""
        self._read_host()
        finish = self._finish
        # A supervisor that was killed has not reported the end of its job.
        is_known = self._now_ms() - self._last_end_ms < END_LAG_MS and self._last_end_ms
        finish.time_ms = self._last_end_ms if is_known else self._now_ms()
        for process in self._tree.members.values():
            with self.failures.counted("ends"):
                self._retention.keep(process)
            if self._settings.mode == "run":
                finish.left_running.append(process.key)
        self._retention.write_brief()
        finish.gaps += self._close_collectors()
        self.failures.write_totals()
        for gap, applies in (
            ("no-workspace", self._settings.trace and not self._settings.tables),
            ("few-descriptors", self._tree.has_lacked_descriptors),
            ("symbols-failed", self.resolver.has_failed),
        ):
            if applies:
                finish.gaps.append(gap)
        self._writer.close(finish)
        on_closed()
        self.failures.log("finished: %s; first failed write: %s", finish, self._writer.error)
        self.resolver.finish(self._host.free_bytes)
        return self._writer.error is None


def prepare_process() -> None:
    """Set this process up to record: raise its limit on open files, as each process of the job
    takes a few, and exempt the loaded modules from GC."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.freeze()
