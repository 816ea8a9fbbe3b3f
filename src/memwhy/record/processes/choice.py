"""Which processes the user means, by pid or by command line. `ps` needs this before all else, so it
imports little."""

import os
import re
from collections.abc import Sequence

from memwhy.errors import MemwhyError
from memwhy.probes import proc

# The pattern is in our own command line, and in that of a shell or sudo that started us.
_OURSELVES = re.compile(r"(^|[ /])memwhy(\.\w+)* (watch|ps)\b|from memwhy\.")
_AS_OWNER = "Run as that user, or with sudo."


def hidden_hint() -> str:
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


def _checked(pid: int) -> tuple[int, int]:
    """The process's pid, given that of any of its threads, and its start time."""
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


def _compiled(name: str) -> re.Pattern[str]:
    try:
        return re.compile(name)
    except re.error as error:
        raise MemwhyError(
            f"--name {name!r} is not a regular expression: {error}. Put a backslash before "
            "characters such as ( [ + and *."
        ) from None


class Choice:
    """With nothing to choose by, it takes the user's own processes."""

    def __init__(self, pids: Sequence[int], name: str | None) -> None:
        self.pids = dict(map(_checked, pids))
        self.pattern = None if name is None else _compiled(name)

    def takes(self, pid: int, stat: proc.Stat) -> bool:
        if self.pattern:
            data = proc.read(f"/proc/{pid}/cmdline") or b""
            line = os.fsdecode(data.rstrip(b"\0").replace(b"\0", b" ")) or stat.name
            return bool(self.pattern.search(line)) and not _OURSELVES.search(line)
        if self.pids:
            return self.pids.get(pid) == stat.start_ticks
        return proc.owner_of(pid) == os.geteuid()

    def running(self) -> dict[int, int]:
        """The start time of each, by its pid."""
        stats = {pid: proc.read_stat(pid) for pid in self.pids or proc.list_pids()}
        return {
            pid: stat.start_ticks
            for pid, stat in stats.items()
            if stat and can_be_chosen(pid, stat) and self.takes(pid, stat)
        }


def can_be_chosen(pid: int, stat: proc.Stat) -> bool:
    return pid != os.getpid() and not stat.is_kernel_thread
