"""Decides which of a job's supervisors prints the report, so that it is printed once.

A launcher such as mpiexec starts one supervisor for each *part* of the job. The election reads the
recording's folder, which may stall, so it runs in a helper that can be given up on.
"""

import os
import signal
import sys
import time

from memwhy.record.launch import spawn
from memwhy.store import layout

LIMIT_S = 55  # the helper's life, with the report
# After its supervisor was killed, the other recorders get this long to write their ends.
ENDS_WAIT_S, POLL_S = 4, 0.1
# A recorder writes every second, so one that has been silent this long was killed.
SILENT_S = 90
# A part that has not started within this time is recorded elsewhere, or not at all.
LATE_S = 10
# How this supervisor's part ended.
ENDED, FAILED, KILLED = "ended", "failed", "killed"


def _is_done(folder: str) -> bool:
    """Whether the recorder that writes into this folder has finished, or was killed."""
    names = os.listdir(folder)
    if layout.DONE in names:
        return True
    times = [os.stat(f"{folder}/{n}").st_mtime for n in names if os.path.exists(f"{folder}/{n}")]
    return time.time() - max(times, default=time.time()) > SILENT_S


def _is_my_turn(run: str, parts: int, how: str, lasted_s: float) -> bool:
    """Whether this supervisor prints the report: the last part to end does, or the first to fail.
    `parts` is their number, or 0 if that is not known."""

    def has_ended() -> bool:
        return all(map(_is_done, layout.recorder_folders(run)))

    def explain(message: str) -> None:
        if layout.claim(run, layout.EXPLAINED):
            print(f"memwhy: {message} `memwhy report {run}`.", file=sys.stderr)

    if not parts:  # with --job-id, nobody knows how many more will come
        if has_ended():
            return layout.claim(run, f"{layout.REPORTED}-{len(layout.recorder_folders(run))}")
        print(f"memwhy: others go on with this job id. See `memwhy report {run}`.", file=sys.stderr)
        return False
    if how != ENDED:  # the launcher may be about to kill all the others
        deadline = time.monotonic() + (ENDS_WAIT_S if how == KILLED else 0)
        while not has_ended() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return layout.claim(run, layout.REPORTED)
    if not has_ended():
        return False
    count = len(os.listdir(os.path.join(run, layout.PARTS)))
    if count < parts and lasted_s < LATE_S:
        explain(f"{count} of {parts} parts have run. The last one prints the report, as does")
    elif layout.claim(run, layout.REPORTED):
        return True
    elif time.time() - os.stat(os.path.join(run, layout.REPORTED)).st_mtime > LATE_S:
        explain("the job went on after its report. For all of it, run")
    return False


def main() -> None:
    """Hold the election, and become `memwhy report` if this supervisor wins it."""
    # If its supervisor is gone, nothing else would stop this from holding the job's stderr open.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LIMIT_S)
    run, parts, how, lasted_s = sys.argv[1:]
    try:
        if not _is_my_turn(run, int(parts), how, float(lasted_s)):
            return
    except OSError:
        return
    command = spawn.helper_command("memwhy.cli", "report", run)
    os.execv(command[0], command)
