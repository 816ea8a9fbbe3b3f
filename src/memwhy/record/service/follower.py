"""Follows the job's processes to their ends, with what the tracers and the supervisor report."""

import os
import time
from functools import partial

from memwhy.probes import cgroup, proc
from memwhy.probes.tracer import events, table
from memwhy.probes.tracer.events import Event, Kind
from memwhy.record.collectors.collector import Collectors, Context
from memwhy.record.collectors.footprint import Footprint
from memwhy.record.collectors.inspector import Inspector
from memwhy.record.processes.image import Image
from memwhy.record.processes.member import Member, remove_table
from memwhy.record.service.retention import BRIEF_MS, Retention
from memwhy.store import records

MEMORY_COLUMNS = (*proc.Memory._fields[:6], "cpu_ms", "stopped")
# How long a process that has gone is held, for its parent to say how it ended.
STATUS_WAIT_S = 1.0
REMEMBERED_ENDS = 4096
# On a crowded host, a job may run this long before its supervisor has told the recorder of it.
JOIN_WAIT_S = 15


class Follower:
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
        self.news: list[Event] = []  # from the supervisor, for the next look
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
        self._gone: dict[int, Member] = {}
        self._ended_pids: dict[int, None] = {}
        self._unseen_refusals: dict[int, Event] = {}
        self._unseen_root_bytes: dict[int, int] = {}
        self._sandboxed_roots: set[int] = set()
        self._inner_pids: dict[int, Member] = {}
        self._table_names: set[str] = set()
        self._orphan_tables: set[str] = set()
        self._frozen: dict[str, bool] = {}  # by a freezer's file, as of this look

    def _member_known_as(self, pid: int) -> Member | None:
        """A tracer reports the pid that its process has in its own namespace."""
        return self._inner_pids.get(pid) or self.tree.members.get(pid) or self._gone.get(pid)

    def _attach(self, member: Member, path: str) -> None:
        member.drop_image()
        try:
            program = self._program_of(member, table.created_wall_ns(path))
            member.image = Image(
                path, member.handle, program, self._catalog, self._writer.redefine_site
            )
        except OSError as error:
            self._inspector.note_no_table(member, error.errno or 0)
            remove_table(path)
        else:
            member.info.traced = True
            member.raw_memory = None
            member.image.table.set_flag("is_known")

    def _owner_of_table(self, name: str, pid: int) -> Member | None:
        members = (
            [m for m in self.tree.members.values() if m.own_pid == pid] if self._inner_pids else []
        )
        if len(members) < 2:
            return self._member_known_as(pid)
        maps = {member: proc.read(f"{member.handle.folder}/maps") or b"" for member in members}
        return next((member for member in members if name.encode() in maps[member]), None)

    def _is_ownerless(self, name: str, pid: int, created_ns: int) -> bool:
        is_old = name in self._orphan_tables and time.monotonic() - created_ns / 1e9 > JOIN_WAIT_S
        return is_old or not os.path.exists(f"/proc/{pid}")

    def _find_tables(self) -> None:
        try:
            names = set(os.listdir(self._tables)) if self._tables else set()
        except OSError:
            return
        new = {
            name: parsed for name in names - self._table_names if (parsed := table.parse_name(name))
        }
        orphans = set()
        for name, (pid, created_ns) in sorted(new.items(), key=lambda item: item[1][1]):
            path = f"{self._tables}/{name}"
            member = self._owner_of_table(name, pid)
            if member and self._to_ms(created_ns / 1e9) >= member.info.start_ms - 20:
                self._attach(member, path)
            elif self._is_ownerless(name, pid, created_ns):
                remove_table(path)
            else:
                orphans.add(name)  # its process started after this look's search
        self._table_names, self._orphan_tables = names - orphans, orphans

    def identify(self, member: Member) -> None:
        if member.identify():
            self._failures.log("process %d now runs %s", member.handle.pid, member.info.name)
            self._collectors.each(lambda collector: collector.note_exec(member))
            self.footprint.forget(member)
            maps = proc.read(f"{member.handle.folder}/maps") if member.image else None
            if member.image and maps and os.fsencode(member.image.table.path) not in maps:
                member.drop_image()
            self._retention.update(member)

    def _is_stopped(self, member: Member) -> bool:
        """By a signal, or with its cgroup. A frozen process's state is that of one that sleeps."""
        if member.freezer_files is None:
            member.freezer_files = cgroup.freezer_files(member.handle.folder)
        for file in member.freezer_files:
            if file not in self._frozen:
                self._frozen[file] = cgroup.is_frozen(file)
        return member.handle.is_stopped or any(self._frozen[file] for file in member.freezer_files)

    def _read(self, member: Member) -> bool:
        memory = member.read_memory(self._tables_are_shared)
        if memory is None:
            stat = proc.read_stat(member.handle.pid)
            if stat and stat.start_ticks == member.stat.start_ticks:
                if stat.has_ended and member.exit_status is None and stat.exit_status:
                    member.exit_status = stat.exit_status
                return not stat.has_ended
            return False
        now_ms = self._to_ms(time.monotonic())
        name, member.status_name = member.status_name, member.handle.name
        if name and (name != member.status_name or now_ms - member.info.start_ms < BRIEF_MS):
            self.identify(member)
        earlier_cpu_ms, member.cpu_ms = member.cpu_ms, member.handle.cpu_ms()
        is_stopped = member.cpu_ms == earlier_cpu_ms and self._is_stopped(member)
        values = [*memory[:6], member.cpu_ms, int(is_stopped)]
        member.write(partial(self._writer.reading, member.key, "memory", now_ms, values))
        self._retention.consider(member, now_ms)
        return True

    def _leave(self, member: Member) -> None:
        pid = member.handle.pid
        del self.tree.members[pid]
        self.footprint.forget(member)
        member.exit_s = member.exit_s or time.monotonic()
        if earlier := self._gone.get(pid):
            self._end(earlier)
        self._gone[pid] = member

    def _end(self, member: Member) -> None:
        del self._gone[member.handle.pid]
        if self._inner_pids.get(member.own_pid) is member:
            del self._inner_pids[member.own_pid]
        self._remember_end(member.own_pid)
        self._failures.log("process %d ended, status %s", member.handle.pid, member.exit_status)
        with self._failures.counted("ends"):
            self._retention.end(member, self._to_ms(member.exit_s or time.monotonic()))

    def _remember_end(self, pid: int) -> None:
        self._ended_pids[pid] = None
        if len(self._ended_pids) > REMEMBERED_ENDS:
            del self._ended_pids[next(iter(self._ended_pids))]

    def dismiss(self, pid: int) -> None:
        """It is one of memwhy's own."""
        self.tree.ignore(pid)
        if member := self.tree.members.pop(pid, None):
            member.handle.close()

    def _note_reaped(self, pid: int, status: int, time_s: float, family_peak_bytes: int) -> None:
        """`family_peak_bytes` is the kernel's figure for the process or any that it waited for."""
        member = self._member_known_as(pid)
        if member and self._to_ms(time_s) >= member.info.start_ms:
            member.exit_status, member.exit_s = status, member.exit_s or time_s
            is_unknown = not member.has_told_peak and (not member.image or os.WIFSIGNALED(status))
            if is_unknown and not member.has_had_children:
                member.peak_rss_bytes = max(member.peak_rss_bytes, family_peak_bytes)
            return
        refused = self._unseen_refusals.pop(pid, None) if status else None
        is_news = refused or self.tree.is_root(pid) or pid not in self._ended_pids
        if not self.tree.forget(pid) and is_news:
            end_ms = self._to_ms(time_s)
            info = self.tree.describe(pid, 0, 0 if self.tree.is_root(pid) else end_ms)
            info.traced = bool(refused) or pid in self._ended_pids
            if pid in self._sandboxed_roots:
                info.traced, info.gaps = True, ["sandboxed"]
            self._remember_end(pid)
            peak_bytes = self._unseen_root_bytes.pop(pid, 0) or family_peak_bytes
            ended = records.EndedRecord(
                key=info.key, time_ms=end_ms, status=status, peak_rss_bytes=peak_bytes
            )
            self._retention.end_unseen(
                info, ended, self._refusal(info.key, refused) if refused else None
            )

    def _note_event(self, event: Event) -> None:
        member = self._member_known_as(event.pid)
        if event.kind == Kind.REAPED:
            self._note_reaped(event.pid, event.value & 0xFFFF, event.time_s, event.extra)
        elif event.kind == Kind.SEGMENT:
            self.footprint.note_created(event.text, member.key if member else 0)
        elif member is None or self._to_ms(event.time_s) < member.info.start_ms:
            if event.kind == Kind.REFUSED and len(self._unseen_refusals) < REMEMBERED_ENDS:
                self._unseen_refusals[event.pid] = event
            elif event.kind == Kind.SANDBOXED and self.tree.is_root(event.pid):
                self._sandboxed_roots.add(event.pid)
            elif event.kind == Kind.EXIT:
                self._remember_end(event.pid)
                if self.tree.is_root(event.pid):
                    self._unseen_root_bytes[event.pid] = event.extra
                else:
                    self._retention.count_brief(proc.text(event.text), event.extra)
        elif event.kind == Kind.EXIT:
            member.exit_status, member.exit_s = event.value & 0xFFFF, event.time_s
            if not member.is_kept:  # it may have been seen only before its exec
                member.info.name = proc.text(event.text)
            own_bytes = member.image.header.own_bytes if member.image and member.image.header else 0
            member.peak_rss_bytes = max(member.peak_rss_bytes, event.extra - own_bytes)
            member.has_told_peak = event.extra > 0
            member.info.traced = not any(gap.startswith("untraced:") for gap in member.info.gaps)
        elif event.kind == Kind.SANDBOXED:
            member.add_gap("sandboxed")
        elif event.kind == Kind.NO_TABLE:
            self._inspector.note_no_table(member, event.value)
        elif event.kind == Kind.REFUSED:
            member.refusal = self._refusal(member.key, event)
        elif event.kind in (Kind.WINDOW, Kind.PRIVATE_WINDOW):
            self._inspector.note_window(member, event)

    def _refusal(self, key: int, event: Event) -> records.RefusalRecord:
        return records.RefusalRecord(
            key=key,
            time_ms=self._to_ms(event.time_s),
            size_bytes=event.value,
            mappings=event.extra,
            address_limit_bytes=(int(event.text) or None) if event.text.isdigit() else None,
        )

    def look(self, events_fd: int | None) -> None:
        """One quick look at the whole job."""
        # Read first: whoever sent an event is then either found below, or gone.
        news = (events.drain(events_fd) if events_fd is not None else []) + self.news
        self.news, self._frozen = [], {}
        for member in self.tree.discover():
            member.read_memory(self._tables_are_shared)
            member.own_pid = member.handle.own_pid
            if member.own_pid != member.handle.pid:
                self._inner_pids[member.own_pid] = member
            self.footprint.welcome(member)
            self._failures.log("found process %d, %s", member.handle.pid, member.info.name)
        with self._failures.counted("tables"):
            self._find_tables()
        for member in list(self.tree.members.values()):
            try:
                if not self._read(member):
                    self._leave(member)
            except Exception as error:
                self._failures.count("status", error)
        for event in news:
            with self._failures.counted("events"):
                self._note_event(event)

    @property
    def has_news_of_ends(self) -> bool:
        return any(member.is_kept for member in self._gone.values())

    def settle(self, is_last: bool = False) -> None:
        now_s = time.monotonic()
        for member in list(self._gone.values()):
            is_known = member.exit_status is not None and not member.info.is_root
            if is_last or is_known or now_s - (member.exit_s or 0) > STATUS_WAIT_S:
                self._end(member)
