"""Finds the processes that the user means, by pid or by a pattern over the command line.

`memwhy ps` needs this before it reads smaps, so the module imports little.
"""

import os
import re
from collections.abc import Sequence

from memwhy.errors import MemwhyError
from memwhy.probes import proc

# Matches memwhy's own command line, and that of a shell or sudo that started it. Those contain the
# user's pattern, and must not be selected for it.
_OURSELVES = re.compile(r"(^|[ /])memwhy(\.\w+)* (watch|ps)\b|from memwhy\.")
_AS_OWNER = "Run as that user, or with sudo."


def hidden_hint() -> str:
    """Return a sentence for an error message if /proc is mounted with hidepid, or else nothing."""
    is_hidden = re.search(rb" /proc proc \S*hidepid=[^0o]", proc.read("/proc/mounts") or b"")
    return f" /proc hides other users' processes here. {_AS_OWNER}" if is_hidden else ""


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True


def _check_readable(pid: int) -> tuple[int, int]:
    """Return the pid and start time of a process, given the id of any of its threads. Raise
    MemwhyError, with the way out, if its memory cannot be read."""
    cannot = f"cannot read the memory of pid {pid}"
    leader = proc.leader_of(pid)
    stat = proc.read_stat(leader) if leader else None
    if not leader or stat is None:
        if _exists(pid):
            raise MemwhyError(f"{cannot}: /proc hides other users' processes here. {_AS_OWNER}")
        raise MemwhyError(f"{cannot}: there is no such process. It may have ended; look with `ps`.")
    if stat.has_ended:
        raise MemwhyError(
            f"{cannot}: it is a zombie, which has ended and holds none. Look at its parent, "
            f"pid {stat.parent_pid}."
        )
    if stat.is_kernel_thread:
        raise MemwhyError(f"{cannot}: it is a kernel thread, and has none. Give a program's pid.")
    try:
        os.close(os.open(f"/proc/{pid}/smaps", os.O_RDONLY))
    except PermissionError:
        raise MemwhyError(f"{cannot}: it belongs to another user. {_AS_OWNER}") from None
    except OSError:
        pass  # it has just ended
    return leader, stat.start_ticks


def _compile_pattern(name: str) -> re.Pattern[str]:
    try:
        return re.compile(name)
    except re.error as error:
        raise MemwhyError(
            f"--name {name!r} is not a regular expression: {error}. Put a backslash before "
            "characters such as ( [ + and *."
        ) from None


class ProcessFilter:
    """Selects the given pids, or the processes whose command line matches `name`. With neither, it
    selects the user's own processes."""

    def __init__(self, pids: Sequence[int], name: str | None) -> None:
        self.pids = dict(map(_check_readable, pids))  # each with its start time
        self.pattern = None if name is None else _compile_pattern(name)

    def matches(self, pid: int, stat: proc.Stat) -> bool:
        if self.pattern:
            data = proc.read(f"/proc/{pid}/cmdline") or b""
            line = os.fsdecode(data.rstrip(b"\0").replace(b"\0", b" ")) or stat.name
            return bool(self.pattern.search(line)) and not _OURSELVES.search(line)
        if self.pids:
            return self.pids.get(pid) == stat.start_ticks
        return proc.owner_of(pid) == os.geteuid()

    def running(self) -> dict[int, int]:
        """Return the start time of each running process that matches, by pid, oldest first."""
        stats = {pid: proc.read_stat(pid) for pid in self.pids or proc.list_pids()}
        found = sorted(
            (stat.start_ticks, pid)
            for pid, stat in stats.items()
            if stat and not stat.has_ended and can_be_chosen(pid, stat) and self.matches(pid, stat)
        )
        return {pid: start_ticks for start_ticks, pid in found}

    def why_none(self) -> str:
        """Return the error message for a search that found no process."""
        if self.pattern:
            hint = hidden_hint() or " Try the pattern with `pgrep -af`."
            return f"no process matches --name {self.pattern.pattern!r}.{hint}"
        return "there is no process to look at. Give a pid that is running, or --name."


def can_be_chosen(pid: int, stat: proc.Stat) -> bool:
    """Whether a process may be recorded at all: it is neither this one nor a kernel thread."""
    return pid != os.getpid() and not stat.is_kernel_thread
