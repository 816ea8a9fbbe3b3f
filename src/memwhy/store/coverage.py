"""Tells whether a recorder is still running, and which intervals of a run have no readings."""

import fcntl
import os
import time
from contextlib import suppress

from memwhy.store import records

# A recorder polls at least every 1.4 s. A busy machine stretches that, but not to this.
LONGEST_PAUSE_S = 5
# NFS may show another host's writes a minute late.
REMOTE_SILENCE_S = 75
# A pause is a gap only if it is this many times the usual one, which is the lower quartile.
GAP_FACTOR = 3


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def hold(folder: str) -> int | None:
    """Lock a recorder's folder to show that it is being written. Returns the descriptor, or None.

    The lock lasts until the descriptor is closed or this process ends. Unlike a pid, it means the
    same in every container. A flock on a directory stays within this kernel, so it never waits for
    a file server.
    """
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd
    return None


def is_held(folder: os.PathLike[str] | str) -> bool | None:
    """Whether a recorder has the folder locked. None if the file system has no locks."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    finally:
        os.close(fd)
    return False


class Presence:
    """The state of a recorder's lock, and the clocks, at one moment.

    Create it before reading the files, since the recorder may write more or finish meanwhile.
    """

    def __init__(self, folder: os.PathLike[str]) -> None:
        self._is_held = is_held(folder)
        self._monotonic_s, self._wall_s = time.monotonic(), time.time()

    def is_at_work(self, start: records.StartRecord, last_ms: int) -> bool:
        """Whether the recorder is alive and wrote recently. `last_ms` is its latest reading.

        A recorder that lives but has stopped writing, as on a full disk, does not count.
        """
        # gVisor has no boot id, so the host's name must match there.
        is_here = start.boot_id == boot_id() and (
            start.boot_id or start.host == os.uname().nodename
        )
        if not is_here or start.monotonic_s is None:
            return abs(self._wall_s - start.wall_s - last_ms / 1000) < REMOTE_SILENCE_S
        silence_s = self._monotonic_s - start.monotonic_s - last_ms / 1000
        return self._is_held is not False and silence_s < 2 * LONGEST_PAUSE_S


def unread(
    starts_s: list[float], ends_s: list[float], last_s: float
) -> tuple[tuple[float, float], ...]:
    """Return the gaps, as (from, to), between or after the given spans and up to `last_s`.

    A gap counts only if it is longer than `LONGEST_PAUSE_S` and far above the usual spacing.
    """
    pauses = [
        (a, min(b, last_s)) for a, b in zip(ends_s, [*starts_s[1:], last_s], strict=False) if a < b
    ]
    lengths_s = sorted(b - a for a, b in pauses[:-1])
    usual_s = lengths_s[len(lengths_s) // 4] if len(lengths_s) > 4 else 0
    return tuple((a, b) for a, b in pauses if b - a > max(LONGEST_PAUSE_S, GAP_FACTOR * usual_s))
