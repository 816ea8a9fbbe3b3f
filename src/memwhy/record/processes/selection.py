"""Keeps the set of chosen processes that already run, or of those in a cgroup."""

import os
import time
from collections.abc import Mapping, Sequence

from memwhy.errors import MemwhyError
from memwhy.probes import cgroup, proc
from memwhy.record.processes.choice import Choice, can_be_chosen, hidden_hint
from memwhy.record.processes.member import Member
from memwhy.record.processes.tree import Tree

# A young process may still call exec, and any may change its title or be moved to the cgroup.
SETTLED_MS = 2000
LOOK_AGAIN_S = 5
CGROUP_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/memory", "/sys/fs/cgroup/unified")


def _cgroup_folder(path: str) -> str:
    for folder in (path, *(f"{mount}/{path}" for mount in CGROUP_MOUNTS)):
        if os.path.isfile(f"{folder}/cgroup.procs"):
            return os.path.abspath(folder)
    raise MemwhyError(
        f"there is no cgroup {path!r}. Give its folder, or its path as in /proc/PID/cgroup."
    )


class Selection(Tree):
    """`among` is the result of a `Choice` that has been made already."""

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
        self._choice = Choice(pids, name)
        self._among = among
        self._folder = None if cgroup_path is None else _cgroup_folder(cgroup_path)
        self._in_cgroup: set[int] = set()
        self._with_children = with_children
        self._look_again_s = 0.0
        self._prepare()
        self._found = super().discover()
        if not self._found:
            raise MemwhyError(self._why_empty())

    @property
    def takes_newcomers(self) -> bool:
        return bool(self._choice.pattern or self._folder)

    def _why_empty(self) -> str:
        if self._choice.pattern:
            hint = hidden_hint() or " Try the pattern with `pgrep -af`."
            return f"no process matches --name {self._choice.pattern.pattern!r}.{hint}"
        if self._folder:
            hint = hidden_hint() or " Start the job first."
            return f"the cgroup {self._folder} holds no process.{hint}"
        return "there is no process to look at. Give a pid that is running, or --name."

    def limited_by(self) -> cgroup.Cgroup | None:
        """The cgroup limit that all the processes share, if they do."""
        if self._folder:
            return cgroup.tightest(self._folder)
        homes = {proc.read(f"/proc/{pid}/cgroup"): pid for pid in self.members}
        found = {cgroup.find(f"/proc/{pid}") for pid in homes.values()}
        return found.pop() if len(found) == 1 else None

    def _matches(self, pid: int, stat: proc.Stat) -> bool:
        if self._among is not None:
            return self._among.get(pid) == stat.start_ticks
        return pid in self._in_cgroup if self._folder else self._choice.takes(pid, stat)

    def _is_ours(self, pid: int, stat: proc.Stat) -> bool:
        # An older child was left to us by a shell's exec.
        is_helper = stat.parent_pid == os.getpid() and not self._is_older(stat)
        if is_helper or not can_be_chosen(pid, stat):
            return False
        return (self._with_children and stat.parent_pid in self.members) or self._matches(pid, stat)

    def _is_stranger(self, stat: proc.Stat) -> bool:
        return (time.monotonic() - self.started) * 1000 - self.start_ms(stat) > SETTLED_MS

    def _prepare(self) -> None:
        in_cgroup = cgroup.members(self._folder) if self._folder else set()
        is_due = self.takes_newcomers and time.monotonic() > self._look_again_s
        if is_due or in_cgroup & self._strangers.keys():
            self._strangers, self._last_pid = {}, b""
            self._look_again_s = time.monotonic() + LOOK_AGAIN_S
        self._in_cgroup = in_cgroup

    def discover(self) -> list[Member]:
        if self._found:
            found, self._found = self._found, []
            return found
        self._prepare()
        return super().discover() if self._with_children else []
