"""Stops the supervisor when the job is stopped, as by Ctrl-Z, since the shell's job control watches
only the supervisor."""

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


def _wake(supervisor: int, job: int, deadline: float, lifeline: int) -> None:
    """In a forked helper: continue the supervisor once the job runs or ends, or the deadline
    passes. The job may be signalled by its own pid, and a stopped parent cannot see that. Return
    when the supervisor closes `lifeline`."""
    os.setsid()
    while not select.select([lifeline], [], [], POLL_S)[0]:
        if not is_stopped(job) or time.monotonic() > deadline:
            os.kill(supervisor, signal.SIGCONT)


def stop_with(
    job: int, number: int, deadline: float, register_waker: Callable[[int], None]
) -> None:
    """Stop this process with the signal that stopped the job, until either is continued or the
    deadline has passed. `register_waker` is given the pid of the helper that watches for that."""
    supervisor = os.getpid()
    try:
        lifeline, lifeline_writer = os.pipe()
        waker = os.fork()
    except OSError:
        return  # with no helper to wake the supervisor, a stop might never end
    if not waker:
        try:
            os.close(lifeline_writer)
            _wake(supervisor, job, deadline, lifeline)
        finally:
            os._exit(0)
    os.close(lifeline)
    register_waker(waker)
    # Stopping would discard a SIGCONT that is still to be passed on.
    if is_stopped(job) and signal.SIGCONT not in signal.sigpending():
        if number != signal.SIGSTOP:
            signal.signal(number, signal.SIG_DFL)
        os.kill(supervisor, number)
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(lifeline_writer)
