"""The set of running processes that `memwhy watch` and `memwhy ps` record."""

import os
import time
from collections.abc import Mapping, Sequence

from memwhy.errors import MemwhyError
from memwhy.probes import cgroup, proc
from memwhy.record.processes.process_filter import ProcessFilter, can_be_chosen, hidden_hint
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.record.processes.tree import ProcessTree

# A process that does not match is checked at every poll until it is this old, as it may still call
# exec.
SETTLED_MS = 2000
# All processes are checked again this often, as any may change its title or be moved to the cgroup.
RECHECK_S = 5
CGROUP_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/memory", "/sys/fs/cgroup/unified")


def _cgroup_folder(path: str) -> str:
    """Return the folder of a cgroup that is given by folder, or by its path in /proc/PID/cgroup."""
    for folder in (path, *(f"{mount}/{path}" for mount in CGROUP_MOUNTS)):
        if os.path.isfile(f"{folder}/cgroup.procs"):
            return os.path.abspath(folder)
    raise MemwhyError(
        f"there is no cgroup {path!r}. Give its folder, or its path as in /proc/PID/cgroup."
    )


class Selection(ProcessTree):
    """The processes with the given pids, a command line that matches `name`, or a place in the
    cgroup. Raises MemwhyError if there are none.

    `among` has the start times, by pid, of processes that are already known to match.
    """

    def __init__(
        self,
        pids: Sequence[int],
        name: str | None,
        cgroup_path: str | None,
        with_children: bool,
        among: Mapping[int, int] | None = None,
    ) -> None:
        self.started = time.monotonic()
        super().__init__(self.started)
        self._filter = ProcessFilter(pids, name)
        self._among = among
        self._folder = None if cgroup_path is None else _cgroup_folder(cgroup_path)
        self._in_cgroup: set[int] = set()
        self._with_children = with_children
        self._recheck_s = 0.0
        self._prepare_search()
        self._initial = super().discover()
        if not self._initial:
            raise MemwhyError(self._why_empty())

    @property
    def accepts_new_processes(self) -> bool:
        """Whether a process that starts later can be selected in its own right."""
        return bool(self._filter.pattern or self._folder)

    def _why_empty(self) -> str:
        if self._folder and not self._filter.pattern:
            hint = hidden_hint() or " Start the job first."
            return f"the cgroup {self._folder} holds no process.{hint}"
        return self._filter.why_none()

    def limited_by(self) -> cgroup.Cgroup | None:
        """Return the memory cgroup that limits all the processes, if they share one."""
        if self._folder:
            return cgroup.tightest(self._folder)
        homes = {proc.read(f"/proc/{pid}/cgroup"): pid for pid in self.members}
        found = {cgroup.find(f"/proc/{pid}") for pid in homes.values()}
        return found.pop() if len(found) == 1 else None

    def _matches(self, pid: int, stat: proc.Stat) -> bool:
        if self._among is not None:
            return self._among.get(pid) == stat.start_ticks
        return pid in self._in_cgroup if self._folder else self._filter.matches(pid, stat)

    def _belongs(self, pid: int, stat: proc.Stat) -> bool:
        # A child that is older than the recording is no helper: a shell started it, and then exec'd
        # memwhy.
        is_helper = stat.parent_pid == os.getpid() and not self._is_older(stat)
        if is_helper or not can_be_chosen(pid, stat):
            return False
        return (self._with_children and stat.parent_pid in self.members) or self._matches(pid, stat)

    def _is_unrelated(self, stat: proc.Stat) -> bool:
        return (time.monotonic() - self.started) * 1000 - self.start_ms(stat) > SETTLED_MS

    def _prepare_search(self) -> None:
        """Read the cgroup's pids, and have rejected processes checked again if that is due."""
        in_cgroup = cgroup.members(self._folder) if self._folder else set()
        is_due = self.accepts_new_processes and time.monotonic() > self._recheck_s
        if is_due or in_cgroup & self._unrelated.keys():
            self._unrelated, self._last_pid = {}, b""
            self._recheck_s = time.monotonic() + RECHECK_S
        self._in_cgroup = in_cgroup

    def discover(self) -> list[TrackedProcess]:
        """Return the processes that are new. The first call returns those of the initial search."""
        if self._initial:
            found, self._initial = self._initial, []
            return found
        self._prepare_search()
        return super().discover() if self._with_children else []
