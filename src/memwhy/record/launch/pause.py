"""Stops the supervisor when the job has stopped, since the shell watches only the supervisor."""

import os
import select
import signal
import time
from collections.abc import Callable

POLL_S = 0.05


def is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False


def _wake(supervisor: int, job: int, deadline: float, leash: int) -> None:
    """The job may be continued or killed by its own pid, and a stopped parent cannot see that."""
    os.setsid()
    while not select.select([leash], [], [], POLL_S)[0]:
        if not is_stopped(job) or time.monotonic() > deadline:
            os.kill(supervisor, signal.SIGCONT)


def stop_with(job: int, number: int, deadline: float, name_waker: Callable[[int], None]) -> None:
    """Stop as the job did, until either is continued or the deadline has passed."""
    supervisor = os.getpid()
    try:
        leash, held = os.pipe()
        waker = os.fork()
    except OSError:
        return  # with nothing to wake it, a stop might never end
    if not waker:
        try:
            os.close(held)
            _wake(supervisor, job, deadline, leash)
        finally:
            os._exit(0)
    os.close(leash)
    name_waker(waker)
    # Stopping would discard a SIGCONT that is still to be passed on.
    if is_stopped(job) and signal.SIGCONT not in signal.sigpending():
        if number != signal.SIGSTOP:
            signal.signal(number, signal.SIG_DFL)
        os.kill(supervisor, number)
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(held)
