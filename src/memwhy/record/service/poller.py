"""Polls the job's processes: finds new ones, reads their memory counters, and sees them end.

A poll reads only the cheap /proc/PID/status. What a poll cannot see, such as an exit status or a
process that lived between two polls, arrives as events from the tracers and the supervisor.
"""

import os
import time
from functools import partial

from memwhy.probes import cgroup, proc
from memwhy.probes.tracer import events, table
from memwhy.probes.tracer.events import EventKind, TracerEvent
from memwhy.record.collectors.collector import Collectors, Context
from memwhy.record.collectors.footprint import Footprint
from memwhy.record.collectors.inspector import Inspector
from memwhy.record.processes.image import TracedImage
from memwhy.record.processes.tracked_process import TrackedProcess, remove_table
from memwhy.record.service.retention import BRIEF_MS, Retention, died_badly
from memwhy.record.service.unpolled import Remains, Unpolled
from memwhy.store import records

MEMORY_COLUMNS = (*proc.MemoryCounters._fields[:6], "cpu_ms", "stopped")
# How long the end of an exited process is held back, for its parent to report its exit status.
STATUS_WAIT_S = 1.0
# The most pids that are remembered after their processes have ended.
REMEMBERED_ENDS = 4096
# On a crowded host, a job may run this long before its supervisor has told the recorder of it.
JOIN_WAIT_S = 15
# The kernel dates a process only to a clock tick, so its table may seem this much older than it.
START_SLACK_MS = 20


class JobPoller:
    """Keeps `tree` and the recording up to date with the job. `tables` is the folder in which
    tracers create their tables, or None if the job is not traced."""

    def __init__(
        self,
        context: Context,
        inspector: Inspector,
        retention: Retention,
        collectors: Collectors,
        tables: str | None,
    ) -> None:
        self.tree = context.tree
        self.footprint = Footprint()
        self.supervisor_events: list[TracerEvent] = []  # for the next poll
        self._writer = context.writer
        self._catalog = context.catalog
        self._failures = context.failures
        self._inspector = inspector
        self._retention = retention
        self._collectors = collectors
        self._program_of = context.program_of
        self._tables = tables
        self._tables_are_shared = bool(tables and proc.is_on_tmpfs(tables))
        self._to_ms = context.to_ms
        # Processes that have exited, and whose ends are not written yet, by pid.
        self._exited: dict[int, TrackedProcess] = {}
        self._ended_pids: dict[int, None] = {}  # an ordered set
        self._unpolled = Unpolled()
        # Processes in another pid namespace, by the pid that they have there.
        self._inner_pids: dict[int, TrackedProcess] = {}
        self._table_names: set[str] = set()
        # Tables whose process has not been found yet.
        self._unmatched_tables: set[str] = set()
        self._frozen: dict[str, bool] = {}  # by a cgroup's freezer file, cached for one poll

    def _process_known_as(self, pid: int) -> TrackedProcess | None:
        """Return the process that a tracer means. A tracer reports the pid that its process has in
        its own namespace."""
        return self._inner_pids.get(pid) or self.tree.members.get(pid) or self._exited.get(pid)

    def _attach(self, process: TrackedProcess, path: str) -> None:
        """Start reading the table at `path`, in place of the process's earlier one."""
        process.drop_image()
        try:
            program = self._program_of(process, table.created_wall_ns(path))
            process.image = TracedImage(
                path, process.handle, program, self._catalog, self._writer.redefine_site
            )
        except OSError as error:
            self._inspector.note_no_table(process, error.errno or 0)
            remove_table(path)
        else:
            process.info.traced = True
            process.raw_memory = None
            process.image.table.set_flag("is_known")

    def _owner_of_table(self, name: str, pid: int) -> TrackedProcess | None:
        """Return the process that created a table. Processes in different namespaces may have the
        same pid, and then the owner is the one that maps the file."""
        processes = (
            [m for m in self.tree.members.values() if m.own_pid == pid] if self._inner_pids else []
        )
        if len(processes) < 2:
            return self._process_known_as(pid)
        maps = {process: proc.read(f"{process.handle.folder}/maps") or b"" for process in processes}
        return next((process for process in processes if name.encode() in maps[process]), None)

    def _find_tables(self) -> None:
        """Attach each new table to its process, oldest first, and delete the abandoned ones."""
        try:
            names = set(os.listdir(self._tables)) if self._tables else set()
        except OSError:
            return
        new = {
            name: parsed for name in names - self._table_names if (parsed := table.parse_name(name))
        }
        unmatched, now_s = set(), time.monotonic()
        for name, (pid, created_ns) in sorted(new.items(), key=lambda item: item[1][1]):
            path = f"{self._tables}/{name}"
            process = self._owner_of_table(name, pid)
            if process and self._to_ms(created_ns / 1e9) >= process.info.start_ms - START_SLACK_MS:
                self._attach(process, path)
            elif not (stat := proc.read_stat(pid)) or stat.has_ended:
                self._unpolled.add_table(pid, path, created_ns / 1e9)
            elif name in self._unmatched_tables and now_s - created_ns / 1e9 > JOIN_WAIT_S:
                remove_table(path)
            else:
                unmatched.add(name)  # its process started after this poll listed /proc
        self._table_names, self._unmatched_tables = names - unmatched, unmatched

    def identify(self, process: TrackedProcess) -> None:
        """Read the process's name and command again, and handle an exec if there was one."""
        if process.identify():
            self._failures.log("process %d now runs %s", process.handle.pid, process.info.name)
            self._collectors.each(lambda collector: collector.note_exec(process))
            self.footprint.forget(process)
            maps = proc.read(f"{process.handle.folder}/maps") if process.image else None
            if process.image and maps and os.fsencode(process.image.table.path) not in maps:
                process.drop_image()
            self._retention.update(process)

    def _is_stopped(self, process: TrackedProcess) -> bool:
        """Whether a signal has stopped the process, or its cgroup is frozen. `status` shows a
        frozen process as merely sleeping."""
        if process.freezer_files is None:
            process.freezer_files = cgroup.freezer_files(process.handle.folder)
        for file in process.freezer_files:
            if file not in self._frozen:
                self._frozen[file] = cgroup.is_frozen(file)
        return process.handle.is_stopped or any(
            self._frozen[file] for file in process.freezer_files
        )

    def _poll_process(self, process: TrackedProcess) -> bool:
        """Record the process's memory counters. Return False if it has ended."""
        memory = process.read_memory(self._tables_are_shared)
        if memory is None:
            stat = proc.read_stat(process.handle.pid)
            if stat and stat.start_ticks == process.stat.start_ticks:
                if stat.has_ended and process.exit_status is None and stat.exit_status:
                    process.exit_status = stat.exit_status
                return not stat.has_ended
            return False
        now_ms = self._to_ms(time.monotonic())
        name, process.status_name = process.status_name, process.handle.name
        # A new name suggests an exec, and a young process may exec without changing its name.
        if name and (name != process.status_name or now_ms - process.info.start_ms < BRIEF_MS):
            self.identify(process)
        earlier_cpu_ms, process.cpu_ms = process.cpu_ms, process.handle.cpu_ms()
        is_stopped = process.cpu_ms == earlier_cpu_ms and self._is_stopped(process)
        values = [*memory[:6], process.cpu_ms, int(is_stopped)]
        process.write(partial(self._writer.reading, process.key, "memory", now_ms, values))
        self._retention.consider(process, now_ms)
        return True

    def _note_exit(self, process: TrackedProcess) -> None:
        """Move an exited process out of the tree, to wait for its exit status."""
        pid = process.handle.pid
        del self.tree.members[pid]
        self.footprint.forget(process)
        process.exit_s = process.exit_s or time.monotonic()
        if earlier := self._exited.get(pid):
            self._write_end(earlier)
        self._exited[pid] = process

    def _write_end(self, process: TrackedProcess) -> None:
        """Write the end of an exited process, and forget it."""
        del self._exited[process.handle.pid]
        if self._inner_pids.get(process.own_pid) is process:
            del self._inner_pids[process.own_pid]
        self._remember_end(process.own_pid)
        self._failures.log("process %d ended, status %s", process.handle.pid, process.exit_status)
        with self._failures.counted("ends"):
            self._retention.end(process, self._to_ms(process.exit_s or time.monotonic()))

    def _remember_end(self, pid: int) -> None:
        self._ended_pids[pid] = None
        if len(self._ended_pids) > REMEMBERED_ENDS:
            del self._ended_pids[next(iter(self._ended_pids))]

    def dismiss(self, pid: int) -> None:
        """Stop recording a process that has turned out to be one of memwhy's own helpers."""
        self.tree.ignore(pid)
        if process := self.tree.members.pop(pid, None):
            process.handle.close()

    def _note_reaped(self, pid: int, status: int, time_s: float, family_peak_bytes: int) -> None:
        """Handle a parent's report of a child that it has waited for.

        `family_peak_bytes` is the kernel's `ru_maxrss`: the peak of the child or of any process
        that the child waited for.
        """
        process = self._process_known_as(pid)
        if process and self._to_ms(time_s) >= process.info.start_ms:
            process.exit_status, process.exit_s = status, process.exit_s or time_s
            is_unknown = not process.has_reported_peak and (
                not process.image or os.WIFSIGNALED(status)
            )
            if is_unknown and not process.has_had_children:
                process.peak_rss_bytes = max(process.peak_rss_bytes, family_peak_bytes)
            return
        remains, is_root = self._unpolled.take(pid), self.tree.is_root(pid)
        has_failed = (status and remains.refusal) or (
            died_badly(status) and pid not in self._ended_pids
        )
        if not self.tree.forget(pid) and (is_root or has_failed):
            self._record_unpolled(pid, remains, status, time_s, family_peak_bytes)
        remains.drop_table()

    def _record_unpolled(
        self, pid: int, remains: Remains, status: int, end_s: float, family_peak_bytes: int
    ) -> None:
        """Record a process that no poll saw, from its tracer's events and table alone."""
        start_ms = 0 if self.tree.is_root(pid) else self._to_ms(remains.table_created_s or end_s)
        process = TrackedProcess.ended(self.tree.describe(pid, 0, start_ms), status, end_s)
        process.info.traced = bool(remains.refusal or remains.exit or remains.is_sandboxed)
        if process.info.is_root:  # any other may be a fork, whose peak includes its parent's pages
            process.peak_rss_bytes = (remains.exit and remains.exit.extra) or family_peak_bytes
        if remains.is_sandboxed:
            process.add_gap("sandboxed")
        if remains.refusal:
            process.refusal = self._refusal_record(process.key, remains.refusal)
        if remains.table_path:
            self._attach(process, remains.table_path)
            process.identify_by_table()
        self._remember_end(pid)
        self._retention.end(process, self._to_ms(end_s))

    def _note_unpolled_event(self, event: TracerEvent) -> None:
        """Apply an event from the tracer of a process that no poll has seen."""
        is_root = self.tree.is_root(event.pid)
        if event.kind == EventKind.REFUSED:
            self._unpolled.of(event.pid).refusal = event
        elif event.kind == EventKind.SANDBOXED and is_root:
            self._unpolled.of(event.pid).is_sandboxed = True
        elif event.kind == EventKind.EXIT:
            self._remember_end(event.pid)
            if is_root:
                self._unpolled.of(event.pid).exit = event
                return
            self._retention.count_brief(proc.text(event.text), event.extra)
            if not event.value:
                self._unpolled.take(event.pid).drop_table()

    def _note_event(self, event: TracerEvent) -> None:
        """Apply one event from a tracer or the supervisor."""
        process = self._process_known_as(event.pid)
        if event.kind == EventKind.REAPED:
            self._note_reaped(event.pid, event.value & 0xFFFF, event.time_s, event.extra)
        elif event.kind == EventKind.SEGMENT:
            self.footprint.note_created(event.text, process.key if process else 0)
        elif process is None or self._to_ms(event.time_s) < process.info.start_ms:
            self._note_unpolled_event(event)
        elif event.kind == EventKind.EXIT:
            process.exit_status, process.exit_s = event.value & 0xFFFF, event.time_s
            if not process.is_kept:  # a poll may have seen it only before its exec
                process.info.name = proc.text(event.text)
            own_bytes = (
                process.image.header.own_bytes if process.image and process.image.header else 0
            )
            process.peak_rss_bytes = max(process.peak_rss_bytes, event.extra - own_bytes)
            process.has_reported_peak = event.extra > 0
            process.info.traced = not any(gap.startswith("untraced:") for gap in process.info.gaps)
        elif event.kind == EventKind.SANDBOXED:
            process.add_gap("sandboxed")
        elif event.kind == EventKind.NO_TABLE:
            self._inspector.note_no_table(process, event.value)
        elif event.kind == EventKind.REFUSED:
            process.refusal = self._refusal_record(process.key, event)
        elif event.kind in (EventKind.WINDOW, EventKind.PRIVATE_WINDOW):
            self._inspector.note_window(process, event)

    def _refusal_record(self, key: int, event: TracerEvent) -> records.RefusalRecord:
        """Return the record of an allocation that failed."""
        return records.RefusalRecord(
            key=key,
            time_ms=self._to_ms(event.time_s),
            size_bytes=event.value,
            mappings=event.extra,
            address_limit_bytes=(int(event.text) or None) if event.text.isdigit() else None,
        )

    def poll(self, events_fd: int | None) -> None:
        """Poll the whole job once. `events_fd` is the tracers' FIFO, if there is one."""
        # Events are read before /proc is listed, so each sender is either found below or has
        # exited.
        pending = events.drain(events_fd) if events_fd is not None else []
        pending += self.supervisor_events
        self.supervisor_events, self._frozen = [], {}
        for process in self.tree.discover():
            process.read_memory(self._tables_are_shared)
            process.own_pid = process.handle.own_pid
            if process.own_pid != process.handle.pid:
                self._inner_pids[process.own_pid] = process
            self.footprint.note_start(process)
            self._failures.log("found process %d, %s", process.handle.pid, process.info.name)
        with self._failures.counted("tables"):
            self._find_tables()
        for process in list(self.tree.members.values()):
            try:
                if not self._poll_process(process):
                    self._note_exit(process)
            except Exception as error:
                self._failures.count("status", error)
        for event in pending:
            with self._failures.counted("events"):
                self._note_event(event)
        self._unpolled.drop_old_tables()

    @property
    def has_unwritten_ends(self) -> bool:
        """Whether a process with records of its own has exited, and its end is not written yet."""
        return any(process.is_kept for process in self._exited.values())

    def write_ends(self, is_last: bool = False) -> None:
        """Write the end of each exited process whose status is known or overdue. With `is_last`,
        write them all."""
        now_s = time.monotonic()
        for process in list(self._exited.values()):
            is_known = process.exit_status is not None and not process.info.is_root
            if is_last or is_known or now_s - (process.exit_s or 0) > STATUS_WAIT_S:
                self._write_end(process)
