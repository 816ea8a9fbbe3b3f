"""The process that judges the recording as it grows, by the rules of the final report.

Its stdin is a line to the process that started it, and its stdout is that one's stderr.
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
from memwhy.alerts.events import Event, Events
from memwhy.alerts.hook import Hooks
from memwhy.alerts.incidents import Incidents
from memwhy.alerts.no_tls import without_openssl
from memwhy.alerts.standing import Standing, standing_of
from memwhy.alerts.starter import LISTENER_FD
from memwhy.record.launch.environment import original_environment
from memwhy.record.launch.spawn import adopt_orphans
from memwhy.record.launch.trim import give_back_free_memory
from memwhy.render.json import render_json
from memwhy.render.text import printable
from memwhy.store.reader import DETAIL_BYTES, read_recording

# Verdicts grow rarer as the run ages, between these intervals.
FIRST_PAUSE_S, STEADY_PAUSE_S, VERDICTS_PER_AGE = 1, 10, 30
# Their share of a core: while the run is young or a limit approaches, and at all other times.
URGENT_SHARE, STEADY_SHARE = 0.1, 0.01
VERDICTS_BEFORE_LIMIT = 6
# While the recorder has no news they take this share, but come this often in a hold and in the age.
QUIET_SHARE, VERDICTS_PER_HOLD, QUIET_VERDICTS_PER_AGE = 0.002, 5, 4
# For this long after news, or after a change of verdict, the next verdict may well differ.
SETTLING_S = 30
TEND_S = 0.1
# When the job has ended: how long `run` waits for a hook that the last verdict set off, and how
# long any hook may then go on alone.
LAST_HOOK_WAIT_S, ORPHANED_HOOK_S = 2, 30
READ_BYTES = 1 << 16


def _say(text: str) -> None:
    """Never waits for a reader."""
    line = f"memwhy: {printable(text)}".encode(errors="replace")[: select.PIPE_BUF - 1]
    with suppress(OSError):
        if select.select([], [1], [], 0)[1]:
            os.write(1, line + b"\n")


def pause_s(age_s: float, cost_s: float, seconds_to_limit: float | None) -> float:
    wanted_s = min(age_s / VERDICTS_PER_AGE, max(STEADY_PAUSE_S, cost_s / STEADY_SHARE))
    if seconds_to_limit is not None:
        wanted_s = min(wanted_s, seconds_to_limit / VERDICTS_BEFORE_LIMIT)
    return max(wanted_s, FIRST_PAUSE_S, cost_s / URGENT_SHARE)


def quiet_pause_s(
    age_s: float, cost_s: float, seconds_to_limit: float | None, hold_s: float
) -> float:
    """The pause that `pause_s` may be drawn out to."""
    ahead_s = math.inf if seconds_to_limit is None else seconds_to_limit / VERDICTS_BEFORE_LIMIT
    young_s = age_s / QUIET_VERDICTS_PER_AGE
    return min(cost_s / QUIET_SHARE, hold_s / VERDICTS_PER_HOLD, young_s, ahead_s)


class _Sentry:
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
        self._has_news = False
        self._verdict: str | None = None
        self._incidents = Incidents(self._hold_s, pages_again=bool(on_resolved))
        self._events = Events(self._incidents)
        self._has_taken_over = False  # the pending problems of the run before
        self._complaints: set[str] = set()
        self._is_alone = False  # the process that started it has finished, or was killed

    def _complain(self, trouble: str, error: Exception) -> None:
        if trouble not in self._complaints:
            self._complaints.add(trouble)
            _say(f"{trouble}: {getattr(error, 'strerror', None) or error}. The job runs on.")

    def _publish(self, standing: Standing | None) -> None:
        try:
            if self._metrics:
                self._metrics.publish(standing)
        except OSError as error:
            self._complain("cannot write the metrics", error)

    def _announce(self, event: Event, standing: Standing) -> None:
        variables = {"MEMWHY_EVENT": event.name, "MEMWHY_RECORDING": os.path.dirname(self._folder)}
        option, line = "--on-problem", None
        if event.page:
            variables["MEMWHY_PAGE"] = event.page.id
        if event.finding is not None:
            variables["MEMWHY_FINDING"] = str(event.finding)
            line = f"PROBLEM: {standing.report.findings[event.finding].summary}"
        elif event.page:
            option, line = "--on-resolved", f"RESOLVED: {event.page.summary}"
        if line and not self._is_alone:  # or the report is being printed
            _say(line)
        if command := self._commands[option]:
            self._hooks.call(option, command, render_json(standing.report), variables)

    def _judge(self) -> tuple[Standing | None, bool]:
        """Also returns whether there were events."""
        try:
            recording = read_recording([self._folder], DETAIL_BYTES * self._is_alone)
            standing = standing_of(recording)
        except Exception as error:
            # A folder that the job has just removed is about to be named anew.
            if os.path.isdir(self._folder):
                self._complain("cannot give a verdict yet", error)
            return None, False
        # A spike wakes this process, and at its top it looks like the start of a leak.
        verdicts, self._verdict = (self._verdict, standing.report.verdict), standing.report.verdict
        if verdicts != ("healthy", "inconclusive") or not standing.is_live:
            self._publish(standing)
        if not self._has_taken_over:
            self._has_taken_over, self._incidents.known = True, handover.load(recording)
        events = self._events.of(standing, time.monotonic())
        handover.save(self._folder, self._incidents.known)
        for event in events:
            self._announce(event, standing)
        return standing, bool(events)

    def _wait(self, limit_s: float, until: Callable[[], bool] = lambda: False) -> None:
        """Returns early when the job has ended."""
        deadline = time.monotonic() + limit_s
        while (left_s := deadline - time.monotonic()) > 0 and not until():
            left_s = min(left_s, TEND_S) if self._hooks.is_busy else left_s
            if select.select([] if self._is_alone else [0], [], [], left_s)[0]:
                if not (news := os.read(0, READ_BYTES)):
                    self._is_alone = True
                    return
                # Each message is the recorder's new folder, or is empty.
                self._folder = os.fsdecode(news.strip(b"\0").rpartition(b"\0")[2]) or self._folder
                self._has_news = True
            self._hooks.tend()

    def run(self) -> None:
        started = changed = time.monotonic()
        self._publish(None)
        self._wait(FIRST_PAUSE_S)
        while True:
            before_s = time.process_time()
            earlier, had_news, self._has_news = self._verdict, self._has_news, False
            standing, has_events = self._judge()
            if self._is_alone and not (standing and standing.is_live):
                break
            if self._is_alone:  # other ranks go on under the same recorder
                _let_go(0)
            ahead_s = standing.seconds_to_limit if standing else None
            give_back_free_memory()
            cost_s = time.process_time() - before_s
            pacing, was_alone = (time.monotonic() - started, cost_s, ahead_s), self._is_alone
            self._wait(pause_s(*pacing))
            if had_news or self._verdict != earlier:
                changed = time.monotonic()
            if self._is_alone == was_alone and time.monotonic() - changed > SETTLING_S:
                rest_s = quiet_pause_s(*pacing, self._hold_s) - pause_s(*pacing)
                self._wait(rest_s, lambda: self._has_news)
        self._wait(LAST_HOOK_WAIT_S if has_events else 0, lambda: not self._hooks.is_busy)
        self._hooks.tend()
        if self._metrics:
            self._metrics.close()
        _let_go(0, 1)
        self._hooks.hurry(ORPHANED_HOOK_S)
        self._wait(ORPHANED_HOOK_S + 1, lambda: not self._hooks.is_busy)


def _let_go(*descriptors: int) -> None:
    for fd in descriptors:
        os.dup2(2, fd)  # which is /dev/null


def main() -> None:
    # A scheduler signals every process of the job, and the last verdict is still to be given.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    adopt_orphans()  # or a hook's would be taken for the job's
    sentry = _Sentry(*sys.argv[1:])
    gc.freeze()
    sentry.run()
    os._exit(0)
