"""Tells a signal sent to the supervisor alone from one that the job has received too.

Ctrl-C, `kill -- -PGID`, systemd and Slurm signal the supervisor and the job together. Passing that
on would deliver it twice, and a second SIGINT often means "abort without saving". The kernel
does not say how a signal was addressed. So an idle `cat` sits in the same process group with
every signal blocked: what is pending there was not meant for the supervisor alone.
"""

import os
import signal
import time

# A scheduler signals a job's processes one by one, well within this time.
GRACE_S = 0.03
POLL_S = 0.002
ENVIRONMENT = {"MEMWHY_WITNESS": "1"}


def is_signal_filter(pid: int) -> bool:
    """Whether this process is a signal filter, by the variable that marks one."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return file.read(64) == b"MEMWHY_WITNESS=1\0"
    except OSError:
        return False


class SignalFilter:
    """The idle `cat`. `pid` is None if it could not be started."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._lifeline: int | None = None  # its stdin: it exits when this is closed
        self._seen_by_former = 0  # a mask of the signals that replaced filters had pending
        self._start()

    def _start(self) -> None:
        try:
            reading, self._lifeline = os.pipe()
        except OSError:
            return
        actions = [
            (os.POSIX_SPAWN_DUP2, reading, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        try:
            self.pid = os.posix_spawnp("cat", ["cat"], ENVIRONMENT, file_actions=actions)
        except OSError:
            try:
                self.pid = os.posix_spawn("/bin/cat", ["cat"], ENVIRONMENT, file_actions=actions)
            except OSError:
                self.pid = None
        os.close(reading)

    def dismiss(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
        self.pid = self._lifeline = None

    @staticmethod
    def _pending(pid: int | None) -> int:
        """Return the mask of a process's pending signals."""
        try:
            with open(f"/proc/{pid}/status", "rb") as status:
                return int(status.read().partition(b"\nShdPnd:")[2].split()[0], 16)
        except (OSError, IndexError):
            return 0

    def _replace(self) -> None:
        """Start a new filter in place of this one, as a pending signal cannot be cleared from
        outside."""
        former, lifeline = self.pid, self._lifeline
        self._start()
        self._seen_by_former |= self._pending(former)
        if lifeline is not None:
            os.close(lifeline)

    def forget_strays(self) -> None:
        """Discard signals that reached the filter alone. They must not cancel a later one that is
        sent to the supervisor."""
        if self._pending(self.pid) and not signal.sigpending():
            self._replace()
        if not signal.sigpending():
            self._seen_by_former = 0

    def saw(self, number: int) -> bool:
        """Whether the filter has received this signal too, waiting GRACE_S for it. The signal is
        then cleared."""
        bit = 1 << number - 1
        deadline = time.monotonic() + GRACE_S
        while not (self._seen_by_former | self._pending(self.pid)) & bit:
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_S)
        while self._pending(self.pid) & bit:
            self._replace()
            # Repeats that came meanwhile left no further trace in the filter, so they are discarded
            # here too.
            while signal.sigtimedwait({number}, 0):
                pass
        self._seen_by_former &= ~bit
        return True
