"""Finds the processes to record, by listing /proc whenever a new one may have started."""

import itertools
import time
from abc import ABC, abstractmethod

from memwhy.probes import proc
from memwhy.record.launch.spawn import is_helper
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

# A process has its pid before /proc lists it, so each new pid is followed by this many searches.
SEARCHES_PER_CHANGE = 2


class ProcessTree(ABC):
    """The processes that are being recorded, by pid. A subclass decides which belong.

    `started` is the recording's start, on the clock of time.monotonic().
    """

    def __init__(self, started: float) -> None:
        self.members: dict[int, TrackedProcess] = {}
        self.has_lacked_descriptors = False
        self._keys = itertools.count(1)
        # The kernel dates processes by a clock that also runs while the machine sleeps.
        self._started_boot_s = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() + started
        self._helpers: set[int] = set()  # memwhy's own processes
        # Processes that need no further check: by pid, the inode of their folder in /proc.
        self._unrelated: dict[int, int] = {}
        self._last_pid = b""
        self._searches_left = 0
        self._root_pids: set[int] = set()

    @abstractmethod
    def _belongs(self, pid: int, stat: proc.Stat) -> bool:
        """Whether a process is to be recorded."""

    @abstractmethod
    def _is_unrelated(self, stat: proc.Stat) -> bool:
        """Whether a process that is not to be recorded now never needs checking again."""

    def ignore(self, pid: int) -> None:
        """Never record this process, which is one of memwhy's own."""
        self._helpers.add(pid)

    def forget(self, pid: int) -> bool:
        """Stop ignoring a pid whose process has ended. Return whether it was being ignored."""
        was_helper = pid in self._helpers
        self._helpers.discard(pid)
        return was_helper

    def is_root(self, pid: int) -> bool:
        """Whether this is the command itself, and it has no record yet."""
        return pid in self._root_pids

    def start_ms(self, stat: proc.Stat) -> int:
        """Return when a process started, in milliseconds since the recording's start."""
        return int((stat.start_ticks / proc.TICKS_PER_S - self._started_boot_s) * 1000)

    def _is_older(self, stat: proc.Stat) -> bool:
        """Whether a process started more than a clock tick before the recording."""
        return self.start_ms(stat) < -1000 / proc.TICKS_PER_S

    def describe(self, pid: int, start_ticks: int, start_ms: int) -> records.ProcessRecord:
        """Return a new record for a process, with the next key."""
        is_root = self.is_root(pid)
        self._root_pids.discard(pid)
        return records.ProcessRecord(
            key=next(self._keys),
            pid=pid,
            start_ticks=start_ticks,
            start_ms=max(0, start_ms),
            is_root=is_root,
        )

    def _adopt(self, pid: int, stat: proc.Stat) -> TrackedProcess | None:
        """Start following a process. Return None if it has gone, or cannot be opened."""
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
        process = TrackedProcess(handle, stat, info, parent, was_found_running=self._is_older(stat))
        process.identify(is_first=True)
        self.members[pid] = process
        return process

    def discover(self) -> list[TrackedProcess]:
        """Add the processes that have started since the last call, and return them."""
        last_pid = proc.last_pid()
        is_same = last_pid == self._last_pid
        self._searches_left = self._searches_left - 1 if is_same else SEARCHES_PER_CHANGE
        self._last_pid = last_pid
        if self._searches_left <= 0:
            return []
        pids = proc.list_pids()
        self._unrelated = dict(self._unrelated.items() & pids.items())
        unknown = pids.keys() - self._unrelated.keys() - self.members.keys()
        undecided = {pid: stat for pid in unknown if (stat := proc.read_stat(pid))}
        found = []
        # A child can be decided only after its parent. One whose parent has just exited waits for
        # the next search.
        while True:
            count = len(undecided)
            for pid, stat in sorted(
                undecided.items(), key=lambda item: (item[1].start_ticks, item[0])
            ):
                if pid not in self._helpers and self._belongs(pid, stat):
                    if not stat.has_ended and (process := self._adopt(pid, stat)):
                        found.append(process)
                elif self._is_unrelated(stat):
                    self._unrelated[pid] = pids[pid]
                else:
                    continue
                del undecided[pid]
            if len(undecided) in (0, count):
                break
        if undecided:
            self._searches_left = SEARCHES_PER_CHANGE
        return found


class JobTree(ProcessTree):
    """The processes of the commands that `memwhy run` started. A command's supervisor is its parent
    and adopts its orphans, so each of its processes descends from a supervisor."""

    def __init__(self, started: float) -> None:
        super().__init__(started)
        self._supervisor_pids: set[int] = set()
        self._leaving: set[int] = set()

    def add_job(self, supervisor_pid: int, job_pid: int) -> None:
        """Record the command `job_pid`, and all that descends from its supervisor."""
        self._supervisor_pids.add(supervisor_pid)
        self._root_pids.add(job_pid)
        # The job may already have been taken for unrelated.
        self._unrelated, self._last_pid = {}, b""

    def remove_supervisor(self, supervisor_pid: int) -> None:
        """Stop following a supervisor that has finished, after one more search for processes that
        its job left running."""
        self._leaving.add(supervisor_pid)

    def discover(self) -> list[TrackedProcess]:
        found = super().discover()
        self._supervisor_pids -= self._leaving
        self._leaving.clear()
        return found

    def _belongs(self, pid: int, stat: proc.Stat) -> bool:
        # An older child is not the job's: a shell started it, and then exec'd the supervisor.
        is_orphan = stat.parent_pid in self._supervisor_pids and not self._is_older(stat)
        if is_orphan and not self.is_root(pid) and is_helper(pid, stat.parent_pid):
            return False
        return is_orphan or stat.parent_pid in self.members or self.is_root(pid)

    def _is_unrelated(self, stat: proc.Stat) -> bool:
        if stat.parent_pid in self._supervisor_pids:
            return True  # one of the supervisor's helpers
        return not stat.parent_pid or stat.parent_pid in self._unrelated or self._is_older(stat)
