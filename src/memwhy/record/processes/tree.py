"""Keeps the set of processes that are being recorded."""

import itertools
import time
from abc import ABC, abstractmethod

from memwhy.probes import proc
from memwhy.record.launch.spawn import is_helper
from memwhy.record.processes.member import Member
from memwhy.store import records


class Tree(ABC):
    def __init__(self, started: float) -> None:
        self.members: dict[int, Member] = {}
        self.has_lacked_descriptors = False
        self._keys = itertools.count(1)
        # The kernel dates processes by a clock that also runs while the machine sleeps.
        self._started_boot_s = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() + started
        self._helpers: set[int] = set()
        self._strangers: dict[int, int] = {}
        self._last_pid = b""
        self._looks_left = 0
        self._root_pids: set[int] = set()

    @abstractmethod
    def _is_ours(self, pid: int, stat: proc.Stat) -> bool: ...

    @abstractmethod
    def _is_stranger(self, stat: proc.Stat) -> bool:
        """Whether a process that is not ours can be left alone from now on."""

    def ignore(self, pid: int) -> None:
        self._helpers.add(pid)

    def forget(self, pid: int) -> bool:
        """Returns whether the pid, which has ended, was a helper's."""
        was_helper = pid in self._helpers
        self._helpers.discard(pid)
        return was_helper

    def is_root(self, pid: int) -> bool:
        """Whether this is the command itself, and it has no record yet."""
        return pid in self._root_pids

    def start_ms(self, stat: proc.Stat) -> int:
        return int((stat.start_ticks / proc.TICKS_PER_S - self._started_boot_s) * 1000)

    def _is_older(self, stat: proc.Stat) -> bool:
        return self.start_ms(stat) < -1000 / proc.TICKS_PER_S

    def describe(self, pid: int, start_ticks: int, start_ms: int) -> records.ProcessRecord:
        is_root = self.is_root(pid)
        self._root_pids.discard(pid)
        return records.ProcessRecord(
            key=next(self._keys),
            pid=pid,
            start_ticks=start_ticks,
            start_ms=max(0, start_ms),
            is_root=is_root,
        )

    def _adopt(self, pid: int, stat: proc.Stat) -> Member | None:
        try:
            handle = proc.Handle(pid)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return None
        except OSError:
            self.has_lacked_descriptors = True
            return None
        parent = self.members.get(stat.parent_pid)
        if parent:
            parent.has_had_children = True
        info = self.describe(pid, stat.start_ticks, self.start_ms(stat))
        info.name = stat.name
        member = Member(handle, stat, info, parent, was_found_running=self._is_older(stat))
        member.identify(is_first=True)
        self.members[pid] = member
        return member

    def discover(self) -> list[Member]:
        last_pid = proc.last_pid()
        # A process has its pid before it is listed, so each change is looked into twice.
        self._looks_left = self._looks_left - 1 if last_pid == self._last_pid else 2
        self._last_pid = last_pid
        if self._looks_left <= 0:
            return []
        pids = proc.list_pids()
        self._strangers = dict(self._strangers.items() & pids.items())
        unknown = pids.keys() - self._strangers.keys() - self.members.keys()
        waiting = {pid: stat for pid in unknown if (stat := proc.read_stat(pid))}
        found = []
        # A child is settled after its parent. One whose parent has just gone waits for next time.
        while True:
            count = len(waiting)
            for pid, stat in sorted(
                waiting.items(), key=lambda item: (item[1].start_ticks, item[0])
            ):
                if pid not in self._helpers and self._is_ours(pid, stat):
                    if not stat.has_ended and (member := self._adopt(pid, stat)):
                        found.append(member)
                elif self._is_stranger(stat):
                    self._strangers[pid] = pids[pid]
                else:
                    continue
                del waiting[pid]
            if len(waiting) in (0, count):
                break
        if waiting:
            self._looks_left = 2
        return found


class JobTree(Tree):
    """The processes of commands. Supervisors adopt orphans, so all of them descend from one."""

    def __init__(self, started: float) -> None:
        super().__init__(started)
        self._supervisor_pids: set[int] = set()
        self._leaving: set[int] = set()

    def add_job(self, supervisor_pid: int, job_pid: int) -> None:
        self._supervisor_pids.add(supervisor_pid)
        self._root_pids.add(job_pid)
        self._strangers, self._last_pid = {}, b""  # it may have been taken for one already

    def remove_supervisor(self, supervisor_pid: int) -> None:
        self._leaving.add(supervisor_pid)

    def discover(self) -> list[Member]:
        """A supervisor that has finished is searched under once more, for what was left running."""
        found = super().discover()
        self._supervisor_pids -= self._leaving
        self._leaving.clear()
        return found

    def _is_ours(self, pid: int, stat: proc.Stat) -> bool:
        # The shell may have left children of its own to the supervisor, by exec.
        is_orphan = stat.parent_pid in self._supervisor_pids and not self._is_older(stat)
        if is_orphan and not self.is_root(pid) and is_helper(pid, stat.parent_pid):
            return False
        return is_orphan or stat.parent_pid in self.members or self.is_root(pid)

    def _is_stranger(self, stat: proc.Stat) -> bool:
        if stat.parent_pid in self._supervisor_pids:
            return True  # one of its helpers
        return not stat.parent_pid or stat.parent_pid in self._strangers or self._is_older(stat)
