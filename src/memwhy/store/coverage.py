"""Whether a recorder is still at work, and which stretches of the run it has no readings of."""

import fcntl
import os
import time
from contextlib import suppress

from memwhy.store import records

# A recorder reads at least every 1.4 s. A busy machine stretches that, but not so far.
LONGEST_PAUSE_S = 5
# NFS may show another host's writes a minute late.
FAR_SILENCE_S = 75


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def hold(folder: str) -> int | None:
    """Mark the folder as being written, until the descriptor is closed or this process ends.

    Unlike a pid, the lock means the same in every container. As it is on a folder, it stays
    within this kernel, and waits for no file server.
    """
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd
    return None


def is_held(folder: os.PathLike[str] | str) -> bool | None:
    """None where the file system has no locks."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    finally:
        os.close(fd)
    return False


class Presence:
    """Made before the files are read, as the recorder may write on or finish meanwhile."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        self._is_held = is_held(folder)
        self._monotonic_s, self._wall_s = time.monotonic(), time.time()

    def is_at_work(self, start: records.StartRecord, last_ms: int) -> bool:
        """One that lives but no longer writes, as on a full disk, is not."""
        # gVisor has no boot id.
        is_here = start.boot_id == boot_id() and (
            start.boot_id or start.host == os.uname().nodename
        )
        if not is_here or start.monotonic_s is None:
            return abs(self._wall_s - start.wall_s - last_ms / 1000) < FAR_SILENCE_S
        silence_s = self._monotonic_s - start.monotonic_s - last_ms / 1000
        return self._is_held is not False and silence_s < 2 * LONGEST_PAUSE_S


def unread(
    starts_s: list[float], ends_s: list[float], last_s: float
) -> tuple[tuple[float, float], ...]:
    """The stretches up to `last_s` that lie between or after the given spans."""
    pauses = [
        (a, min(b, last_s)) for a, b in zip(ends_s, [*starts_s[1:], last_s], strict=False) if a < b
    ]
    lengths_s = sorted(b - a for a, b in pauses[:-1])
    usual_s = lengths_s[len(lengths_s) // 4] if len(lengths_s) > 4 else 0
    return tuple((a, b) for a, b in pauses if b - a > max(LONGEST_PAUSE_S, 3 * usual_s))
