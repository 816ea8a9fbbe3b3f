"""The alerts process: judges the growing recording by the rules of the final report, and then runs
hooks and publishes metrics.

Its stdin is a socket to the process that started it, which sends wake-ups and closes it when the
job has ended. Its stdout is that process's stderr.
"""

import gc
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from memwhy.alerts import handover
from memwhy.alerts.events import AlertEvent, Events
from memwhy.alerts.hook import Hooks
from memwhy.alerts.incidents import Incidents
from memwhy.alerts.live_status import LiveStatus, live_status_of
from memwhy.alerts.no_tls import without_openssl
from memwhy.alerts.starter import LISTENER_FD
from memwhy.record.launch.environment import original_environment
from memwhy.record.launch.spawn import adopt_orphans
from memwhy.record.launch.trim import give_back_free_memory
from memwhy.render.json import render_json
from memwhy.render.text import printable
from memwhy.store.reader import DETAIL_BYTES, read_recording

# Verdicts grow rarer as the run ages, between these intervals.
FIRST_PAUSE_S, STEADY_PAUSE_S, VERDICTS_PER_AGE = 1, 10, 30
# The verdicts' share of a core: while the run is young or a limit approaches, and at other times.
URGENT_SHARE, STEADY_SHARE = 0.1, 0.01
VERDICTS_BEFORE_LIMIT = 6
# While the recorder asks for none, verdicts take this share. There are still this many in each hold
# time, and in a time as long as the run's age.
QUIET_SHARE, VERDICTS_PER_HOLD, QUIET_VERDICTS_PER_AGE = 0.002, 5, 4
# For this long after a wake-up or a change of verdict, the next verdict may well differ.
SETTLING_S = 30
TEND_S = 0.1  # how often running hooks are checked
# When the job has ended: how long `run` waits for a hook that the last verdict set off, and how
# long any hook may then go on alone.
LAST_HOOK_WAIT_S, ORPHANED_HOOK_S = 2, 30
READ_BYTES = 1 << 16


def _say(text: str) -> None:
    """Print a line for the user, or drop it if that would block."""
    line = f"memwhy: {printable(text)}".encode(errors="replace")[: select.PIPE_BUF - 1]
    with suppress(OSError):
        if select.select([], [1], [], 0)[1]:
            os.write(1, line + b"\n")


def pause_s(age_s: float, cost_s: float, seconds_to_limit: float | None) -> float:
    """Return the pause before the next verdict, given the run's age and the last one's CPU time."""
    wanted_s = min(age_s / VERDICTS_PER_AGE, max(STEADY_PAUSE_S, cost_s / STEADY_SHARE))
    if seconds_to_limit is not None:
        wanted_s = min(wanted_s, seconds_to_limit / VERDICTS_BEFORE_LIMIT)
    return max(wanted_s, FIRST_PAUSE_S, cost_s / URGENT_SHARE)


def quiet_pause_s(
    age_s: float, cost_s: float, seconds_to_limit: float | None, hold_s: float
) -> float:
    """Return how far `pause_s` may be lengthened while nothing happens in the job."""
    ahead_s = math.inf if seconds_to_limit is None else seconds_to_limit / VERDICTS_BEFORE_LIMIT
    young_s = age_s / QUIET_VERDICTS_PER_AGE
    return min(cost_s / QUIET_SHARE, hold_s / VERDICTS_PER_HOLD, young_s, ahead_s)


class _Monitor:
    """The main loop. Its arguments are the words of the command line, from `starter.py`."""

    def __init__(
        self,
        folder: str,
        job_pid: str,
        on_problem: str,
        on_resolved: str,
        hold_s: str,
        file: str,
        serves: str,
    ) -> None:
        self._folder = folder
        self._commands = {"--on-problem": on_problem, "--on-resolved": on_resolved}
        environment = {os.fsdecode(k): os.fsdecode(v) for k, v in original_environment().items()}
        self._hooks = Hooks(environment | {"MEMWHY_PID": job_pid}, _say)
        listener = socket.socket(fileno=LISTENER_FD) if serves else None
        if listener:
            listener.set_inheritable(False)
        self._metrics = None
        if file or listener:
            with without_openssl():
                from memwhy.alerts.metrics import Metrics  # only here, as it takes 4 MiB

            self._metrics = Metrics(file, listener)
        self._hold_s = float(hold_s)
        self._was_woken = False
        self._verdict: str | None = None
        self._incidents = Incidents(self._hold_s, pages_again=bool(on_resolved))
        self._events = Events(self._incidents)
        self._has_loaded_pending = False  # whether the previous run's pending incidents are loaded
        self._complaints: set[str] = set()
        self._is_detached = False  # the process that started it has finished, or was killed

    def _complain(self, trouble: str, error: Exception) -> None:
        """Tell the user of an error, once for each kind."""
        if trouble not in self._complaints:
            self._complaints.add(trouble)
            _say(f"{trouble}: {getattr(error, 'strerror', None) or error}. The job runs on.")

    def _publish(self, status: LiveStatus | None) -> None:
        try:
            if self._metrics:
                self._metrics.publish(status)
        except OSError as error:
            self._complain("cannot write the metrics", error)

    def _announce(self, event: AlertEvent, status: LiveStatus) -> None:
        """Print an event, and call its hook."""
        variables = {"MEMWHY_EVENT": event.name, "MEMWHY_RECORDING": os.path.dirname(self._folder)}
        option, line = "--on-problem", None
        if event.page:
            variables["MEMWHY_PAGE"] = event.page.id
        if event.finding is not None:
            variables["MEMWHY_FINDING"] = str(event.finding)
            line = f"PROBLEM: {status.report.findings[event.finding].summary}"
        elif event.page:
            option, line = "--on-resolved", f"RESOLVED: {event.page.summary}"
        if line and not self._is_detached:  # otherwise the final report is being printed
            _say(line)
        if command := self._commands[option]:
            self._hooks.call(option, command, render_json(status.report), variables)

    def _judge(self) -> tuple[LiveStatus | None, bool]:
        """Give one verdict and act on it. Return it, or None if that failed, and whether it set off
        any events."""
        try:
            recording = read_recording([self._folder], DETAIL_BYTES if self._is_detached else 0)
            status = live_status_of(recording)
        except Exception as error:
            # If the job has just deleted the folder, the recorder is about to send the new one.
            if os.path.isdir(self._folder):
                self._complain("cannot give a verdict yet", error)
            return None, False
        # A spike wakes this process, and at its top it looks like the start of a leak. So the
        # metrics go from healthy to inconclusive only if a second verdict agrees.
        verdicts, self._verdict = (self._verdict, status.report.verdict), status.report.verdict
        if verdicts != ("healthy", "inconclusive") or not status.is_live:
            self._publish(status)
        if not self._has_loaded_pending:
            self._has_loaded_pending, self._incidents.known = True, handover.load(recording)
        events = self._events.of(status, time.monotonic())
        handover.save(self._folder, self._incidents.known)
        for event in events:
            self._announce(event, status)
        return status, bool(events)

    def _wait(self, limit_s: float, until: Callable[[], bool] = lambda: False) -> None:
        """Tend the hooks and read messages for `limit_s`. Return early when `until` is true, or
        when the job ends."""
        deadline = time.monotonic() + limit_s
        while (left_s := deadline - time.monotonic()) > 0 and not until():
            left_s = min(left_s, TEND_S) if self._hooks.is_busy else left_s
            if select.select([] if self._is_detached else [0], [], [], left_s)[0]:
                if not (messages := os.read(0, READ_BYTES)):
                    self._is_detached = True
                    return
                # Each message is the recorder's new folder, or is empty.
                self._folder = (
                    os.fsdecode(messages.strip(b"\0").rpartition(b"\0")[2]) or self._folder
                )
                self._was_woken = True
            self._hooks.tend()

    def run(self) -> None:
        """Give verdicts until the job has ended, then wait for the last hooks."""
        started = changed = time.monotonic()
        self._publish(None)
        self._wait(FIRST_PAUSE_S)
        while True:
            before_s = time.process_time()
            earlier, was_woken, self._was_woken = self._verdict, self._was_woken, False
            status, has_events = self._judge()
            if self._is_detached and not (status and status.is_live):
                break
            if self._is_detached:  # other ranks go on under the same recorder
                _release(0)
            ahead_s = status.seconds_to_limit if status else None
            give_back_free_memory()
            cost_s = time.process_time() - before_s
            pacing, was_detached = (time.monotonic() - started, cost_s, ahead_s), self._is_detached
            self._wait(pause_s(*pacing))
            if was_woken or self._verdict != earlier:
                changed = time.monotonic()
            if self._is_detached == was_detached and time.monotonic() - changed > SETTLING_S:
                rest_s = quiet_pause_s(*pacing, self._hold_s) - pause_s(*pacing)
                self._wait(rest_s, lambda: self._was_woken)
        self._wait(LAST_HOOK_WAIT_S if has_events else 0, lambda: not self._hooks.is_busy)
        self._hooks.tend()
        if self._metrics:
            self._metrics.close()
        _release(0, 1)
        self._hooks.hurry(ORPHANED_HOOK_S)
        self._wait(ORPHANED_HOOK_S + 1, lambda: not self._hooks.is_busy)


def _release(*descriptors: int) -> None:
    """Close these descriptors in effect, so that whoever waits on their other ends goes on."""
    for fd in descriptors:
        os.dup2(2, fd)  # which is /dev/null


def main() -> None:
    # A scheduler signals every process of the job, and the last verdict is still to be given.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    adopt_orphans()  # or a hook's orphans would be taken for the job's
    monitor = _Monitor(*sys.argv[1:])
    gc.freeze()
    monitor.run()
    os._exit(0)
