"""Takes the readings when they are due, and writes them."""

import gc
import os
import random
import resource
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from memwhy import __version__, lifecycle
from memwhy.probes import proc
from memwhy.probes.cgroup import Cgroup
from memwhy.record.collectors import inspector
from memwhy.record.collectors.budget import Budget, Rounds
from memwhy.record.collectors.collector import Collector, Collectors, Context
from memwhy.record.collectors.failures import Failures
from memwhy.record.collectors.host import Host, Usage
from memwhy.record.collectors.marks import Marks
from memwhy.record.helpers.resolver import Resolver
from memwhy.record.launch.first_record import start_record
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.cells import Cells
from memwhy.record.processes.member import Member
from memwhy.record.processes.tree import Tree
from memwhy.record.service.follower import MEMORY_COLUMNS, Follower
from memwhy.record.service.retention import Retention
from memwhy.store import coverage, layout, records
from memwhy.store.records import JOB
from memwhy.store.writer import Writer

# Shares of a core. Together they stay under 1%.
LOOK_SHARE, SITES_SHARE, SMAPS_SHARE = 0.002, 0.0015, 0.002
# Only smaps show copy-on-write, so they get more where forks share this much.
FORKS_SMAPS_SHARE, FORKS_SHARED_BYTES = 0.005, 32 << 20
# Looks grow rarer as the run ages, between these intervals.
FIRST_LOOK_S, STEADY_LOOK_S, LOOKS_PER_AGE = 0.05, 0.5, 80
# A kill may cost the last two seconds, so looks are never further apart than this.
RAREST_LOOK_S = 1.4
LOOKS_PER_SITES = 2.5
FIRST_SMAPS_S, STEADY_SMAPS_S, SMAPS_PER_AGE = 0.2, 3, 8
JITTER = 0.25
FLUSH_S = 0.35
HOST_S = 1.0
# Children that end because the command has ended were not left running.
FOLLOWERS_WAIT_S = 0.15
END_LAG_MS = 5000
BRIEF_RECORDS_PER_AGE, RAREST_BRIEF_S = 8, 3600
MAX_NAMED_MARKS = 2000
# A child of vfork shows its parent's memory as its own, but not for this long.
LEAST_SMAPS_AGE_MS = 30
GAUGES = inspector.GAUGES | {
    "memory": MEMORY_COLUMNS,
    "job": ("total", "processes", "segments", "segment_count", "segment_size", "steps"),
    "host": Usage._fields,
}


class Settings(msgspec.Struct, kw_only=True):
    folder: str
    command: list[str]
    limit_bytes: int | None
    started: float
    started_wall: float
    allowed: dict[str, int] = {}  # by `--allow`
    home: str | None = None  # where the recording goes at the end, if it is staged until then
    has_companion: bool = False  # that gives verdicts while the job runs
    notifies: bool = False  # its service manager waits for `READY=1`
    mode: str = "run"
    job_id: str | None = None
    trace: bool = False
    holders: bool = True
    profilers: list[str] = []
    max_size_bytes: int | None = None
    workspace: str | None = None
    tables: str | None = None
    events_fd: int | None = None


def _printable(text: str) -> str:
    return proc.text(os.fsencode(text))


class Recorder:
    def __init__(
        self,
        given: Settings,
        tree: Tree,
        limited_by: Cgroup | None,
        collectors: Iterable[type[Collector]],
        open_memory: Callable[[int], int] | None = None,
    ) -> None:
        self._given = given
        self._held = coverage.hold(given.folder)
        self.resolver = Resolver(given.folder)
        self._cells = Cells(given.holders, open_memory)
        self._catalog = Catalog(self._write_frame, self._write_fact)
        start = start_record(
            given.command, given.mode, given.job_id, given.trace, given.started, given.started_wall
        )
        self._writer = writer = Writer(
            given.folder, start, self._catalog.define, given.max_size_bytes
        )
        self._inspector = inspector.Inspector(
            writer, self._catalog, self.resolver, given.tables, self._now_ms
        )
        self.failures = Failures(given.folder, writer.fact)
        self._collectors = Collectors(self.failures)
        self._retention = Retention(writer, self._inspector, self._collectors, self._welcome)
        self._tree = tree
        self._host = Host(limited_by)
        self._context = context = Context(
            writer=writer,
            tree=tree,
            catalog=self._catalog,
            resolver=self.resolver,
            cells=self._cells,
            failures=self.failures,
            folder=given.folder,
            mode=given.mode,
            holders=given.holders,
            profilers=given.profilers,
            open_memory=open_memory,
            now_ms=self._now_ms,
            to_ms=self._to_ms,
            keep=self._retention.keep,
            free_bytes=lambda: self._host.free_bytes,
            size_and_room_bytes=self._size_and_room_bytes,
        )
        self.follower = Follower(
            context, self._inspector, self._retention, self._collectors, given.tables
        )
        self._footprint = self.follower.footprint
        self._marks = Marks(os.path.join(given.folder, layout.MARKS))
        self._looks = Budget(LOOK_SHARE)
        self._site_rounds = Rounds(SITES_SHARE, self._visit_sites, self._footprint.measure_segments)
        self._smaps_rounds = Rounds(SMAPS_SHARE, self._visit_smaps, self._end_smaps_round)
        self._due_s = {"flush": 0.0, "host": 0.0, "brief": 1.0}
        self._has_warned = False
        self._total_bytes = self._last_end_ms = 0
        self._finish = records.FinishRecord(time_ms=0)
        for gauge, columns in GAUGES.items():
            writer.declare(gauge, columns)
        for limit in self._host.limits(given.limit_bytes):
            writer.fact(limit)
        if given.allowed:
            context.note(None, "allowed", given.allowed)
        if given.notifies:
            self.note_stage(lifecycle.STARTING)
        writer.flush(0)
        self._collectors.start(collectors, context)
        self.failures.log(
            "memwhy %s records into %s, under %s", __version__, given.folder, limited_by
        )

    def _to_ms(self, monotonic_s: float) -> int:
        return int((monotonic_s - self._given.started) * 1000)

    def _now_ms(self) -> int:
        return self._to_ms(time.monotonic())

    def _size_and_room_bytes(self) -> tuple[int, int]:
        size_bytes = self._total_bytes
        return size_bytes, self._host.room_bytes(size_bytes, self._given.limit_bytes)

    def _write_fact(self, record: records.Record) -> None:
        self._writer.fact(record)

    def _write_frame(self, frame: records.FrameRecord, pid: int) -> None:
        frame = self._cells.named(frame, pid)
        self._writer.fact(frame)
        self.resolver.ask_about_frame(frame, pid)

    def _welcome(self) -> None:
        for budget in (self._looks, self._site_rounds.budget, self._smaps_rounds.budget):
            budget.welcome_process()

    def _visit_sites(self, member: Member) -> None:
        if member.exit_s is None:
            with self.failures.counted("sites"):
                self._inspector.read_sites(member)
            self._collectors.each(lambda collector: collector.visit(member))

    def _read_smaps(self, member: Member, read_ahead: bytes | None = None) -> None:
        if self._inspector.read_smaps(member, read_ahead):
            self._collectors.each(lambda collector: collector.note_smaps(member))
            self._retention.update(member)

    def _visit_smaps(self, member: Member) -> None:
        if member.exit_s is None and self._now_ms() - member.info.start_ms >= LEAST_SMAPS_AGE_MS:
            with self.failures.counted("smaps"):
                self.follower.identify(member)
                self._footprint.note_descriptors(member)
                self._read_smaps(member)

    def _end_smaps_round(self) -> None:
        members = self._tree.members.values()
        shared_bytes = max((m.smaps.anonymous_shared for m in members if m.smaps), default=0)
        has_forks = shared_bytes > FORKS_SHARED_BYTES
        self._smaps_rounds.budget.share = FORKS_SMAPS_SHARE if has_forks else SMAPS_SHARE
        self._footprint.end_round(members)
        for segment in self._footprint.changed_segments():
            self._writer.fact(segment)

    def _is_due(self, chore: str, now_s: float, interval_s: float) -> bool:
        is_due = now_s >= self._due_s[chore]
        if is_due:
            self._due_s[chore] = now_s + interval_s
        return is_due

    def _read_marks(self) -> bool:
        """Returns whether there were new steps."""
        steps = self._marks.steps
        for name in self._marks.read_new(max(0, MAX_NAMED_MARKS - steps)):
            self._writer.fact(records.MarkRecord(time_ms=self._now_ms(), name=name))
        self._marks.empty_if_over(self._writer.room.marks_bytes)
        return self._marks.steps > steps

    def _read_job(self) -> None:
        self._read_marks()
        members, footprint = self._tree.members.values(), self._footprint
        self._total_bytes = footprint.total_bytes(members)
        values = [self._total_bytes, len(members), footprint.segment_bytes]
        values += [footprint.segment_count, footprint.segment_size_bytes, self._marks.steps]
        self._writer.reading(JOB, "job", self._now_ms(), values)

    def _read_host(self) -> None:
        self._writer.reading(JOB, "host", self._now_ms(), list(self._host.usage()))

    def _make_room(self) -> float:
        """Returns the CPU time that it took, which is no reason to look less often."""
        before_s = time.process_time()
        with self.failures.counted("compaction"):
            self._writer.make_room(self._now_ms())
        return time.process_time() - before_s

    def move_to(self, folder: str) -> None:
        """Copies of all the files are now in `folder`. From now on, append there."""
        held, self._held = self._held, coverage.hold(folder)
        if held is not None:
            os.close(held)
        self._given.folder = self._context.folder = folder
        self.resolver.move_to(folder)
        self._marks.move_to(os.path.join(folder, layout.MARKS))
        self._writer.move_to(folder)

    def note_stage(self, stage: str) -> None:
        """Of the whole job's life, in the words of `lifecycle`."""
        self._context.note(None, lifecycle.TOPIC, stage)

    def note_stopped(self, monotonic_s: float) -> None:
        self._finish.stopped_ms = self._to_ms(monotonic_s)

    def note_end(self, status: int, monotonic_s: float) -> None:
        self._finish.status = self._finish.status or status
        self._last_end_ms = self._to_ms(monotonic_s)

    def take_news(self) -> bool:
        """Whether an early verdict is called for. What calls for it has been written."""
        has_news, self._context.has_news = self._context.has_news, False
        if has_news:
            self._writer.flush(self._now_ms())
        return has_news

    def take_warning(self) -> str | None:
        """The one line that is printed while the job runs."""
        if self._has_warned:
            return None
        warning = self._host.warning(self._total_bytes, self._given.limit_bytes)
        self._has_warned = bool(warning)
        run = os.path.dirname(self._given.folder)
        return warning and f"{warning} For the cause so far: memwhy report {_printable(run)}"

    def catch_up(self) -> None:
        """Write what is known of a job that has just ended, while others go on."""
        self.follower.look(self._given.events_fd)
        self.follower.settle(is_last=True)
        self._read_host()
        self._writer.flush(self._now_ms())

    def look_once(self, smaps: Mapping[int, bytes] | None = None) -> None:
        """Every reading, once, whatever it costs. `smaps` are those just read, by pid."""
        for pid, member in self._tree.members.items():
            if smaps and smaps.get(pid):
                self._read_smaps(member, smaps[pid])
        self.follower.look(None)
        for member in self._tree.members.values():
            self._retention.keep(member)
            if not member.smaps:
                self._read_smaps(member)
            self._visit_sites(member)
        self._end_smaps_round()
        self._read_job()
        self._read_host()
        self._collectors.each(lambda collector: collector.look_once())
        gaps = self._close_collectors()
        self._writer.close(records.FinishRecord(time_ms=self._now_ms(), gaps=gaps))

    def step(self) -> float:
        """Do what is due, and return how long to sleep. One bad reading must not end the rest."""
        try:
            return self._step()
        except Exception as error:
            self.failures.count("schedule", error)
            self._writer.flush(self._now_ms())
            return STEADY_LOOK_S

    def _step(self) -> float:
        before_s = time.process_time()
        self.follower.look(self._given.events_fd)
        # The evidence of what killed a process, such as a full /dev/shm, does not last.
        if self.follower.has_news_of_ends:
            self._due_s["host"] = 0
        self.follower.settle()
        members = self._tree.members.values()
        now_s, count = self._now_ms() / 1000, len(members)
        look_s = min(max(FIRST_LOOK_S, now_s / LOOKS_PER_AGE), STEADY_LOOK_S)
        apart_s = self._site_rounds.advance(now_s, look_s * LOOKS_PER_SITES, members, count)
        smaps_s = min(FIRST_SMAPS_S + now_s / SMAPS_PER_AGE, STEADY_SMAPS_S)
        apart_s += self._smaps_rounds.advance(now_s, smaps_s, members, count)
        apart_s += self._collectors.advance(now_s)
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
            apart_s += self._make_room()
        self._looks.spend(time.process_time() - before_s - apart_s)
        # Regular looks could beat against the job's own rhythm, and show a slow false drift.
        sleep_s = min(max(look_s, self._looks.wait_s(now_s, count)), RAREST_LOOK_S)
        return sleep_s * random.uniform(1 - JITTER, 1)

    def _close_collectors(self) -> list[str]:
        """They may have a last word on a process."""
        gaps = self._collectors.close()
        for member in self._tree.members.values():
            with self.failures.counted("ends"):
                self._retention.update(member)
        return gaps

    def last_look(self) -> None:
        if self._read_marks():
            self._read_job()
        self.follower.look(self._given.events_fd)
        if self._tree.members:
            time.sleep(FOLLOWERS_WAIT_S)
            self.follower.look(self._given.events_fd)
        self.follower.settle(is_last=True)

    def finish(self, when_closed: Callable[[], None] = lambda: None) -> bool:
        """Follows `last_look`. Returns whether everything was written."""
        self._read_host()
        finish = self._finish
        # If a supervisor was killed, no word came of the end of its job.
        is_known = self._now_ms() - self._last_end_ms < END_LAG_MS and self._last_end_ms
        finish.time_ms = self._last_end_ms if is_known else self._now_ms()
        for member in self._tree.members.values():
            with self.failures.counted("ends"):
                self._retention.keep(member)
            if self._given.mode == "run":
                finish.left_running.append(member.key)
        self._retention.write_brief()
        finish.gaps += self._close_collectors()
        self.failures.write_totals()
        for gap, is_open in (
            ("no-workspace", self._given.trace and not self._given.tables),
            ("few-descriptors", self._tree.has_lacked_descriptors),
            ("symbols-failed", self.resolver.has_failed),
        ):
            if is_open:
                finish.gaps.append(gap)
        self._writer.close(finish)
        when_closed()
        self.failures.log("finished: %s; first failed write: %s", finish, self._writer.error)
        self.resolver.finish(self._host.free_bytes)
        return self._writer.error is None


def prepare_process() -> None:
    """Each process of the job takes a few descriptors."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
