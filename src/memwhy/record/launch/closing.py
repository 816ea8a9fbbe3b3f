"""What follows the job's end: the recorder's last words, and the report. All of it is bounded."""

import os
import resource
import signal
import time

from memwhy.record.launch import report_election, spawn
from memwhy.record.launch.job import HANDLED, Job
from memwhy.record.launch.link import OTHERS, WRITTEN, Link, say
from memwhy.record.launch.signal_wait import wait_for_signal
from memwhy.store import staging

# A recorder on a stalled file system must not hold back the job's status for ever.
RECORDER_WAIT_S = 20
REPORT_WAIT_S = 60
POLL_S = 0.01
# After SIGTERM from outside, names of native code get the time that the report takes to load
# anyway. A service manager is then kept waiting for under a second in all.
STOPPING_SYMBOLS_S, STOPPING_S = 0.4, 0.85
# numpy cannot load in less address space, and some of its builds try for ever.
LEAST_REPORT_ADDRESS_BYTES = 192 << 20

_IMPATIENT = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


def _is_service() -> bool:
    """Whether systemd or a container's runtime started this process."""
    is_unit = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    return is_unit or "NOTIFY_SOCKET" in os.environ or 1 in (os.getpid(), os.getppid())


def _address_limit_bytes() -> int | None:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


class Closing:
    """`parts` is None for a job with one wrapper, and 0 if their number is not known. `home` is
    the folder that a staged run goes to."""

    def __init__(
        self, job: Job, link: Link, run: str, parts: int | None, reports: bool, home: str | None
    ) -> None:
        self._home = home
        self._job = job
        self._link = link
        self._run = run
        self._parts = parts
        self._reports = reports
        self._limit_bytes = _address_limit_bytes()
        self._is_cramped = (self._limit_bytes or 1 << 62) < LEAST_REPORT_ADDRESS_BYTES
        self._reporter: tuple[int, int] | None = None  # its pid, and the pipe that sets it going
        self._statuses: dict[int, int] = {}
        self._ended = time.monotonic()
        self._is_impatient = False

    def _start(self, *command: str, stdin: int | None = None) -> int:
        # For want of address space Python fails at length, and in many ways.
        descriptors = {1: 2} if self._limit_bytes else {1: 2, 2: 2}
        descriptors |= {} if stdin is None else {0: stdin}
        self._link.add_helper(pid := spawn.start_helper(*command, descriptors=descriptors))
        return pid

    def _prepare_report(self) -> None:
        """It loads its code while the recorder finishes."""
        if self._reports and self._parts is None and not self._is_cramped:
            reading, writing = os.pipe()
            self._reporter = self._start("memwhy.cli.after_run", stdin=reading), writing
            os.close(reading)

    def left_s(self, limit_s: float) -> float:
        """That long, unless somebody is waiting for the job to stop."""
        if self._job.was_terminated and _is_service():
            return max(0, min(limit_s, self._ended + STOPPING_S - time.monotonic()))
        return 0 if self._is_impatient else limit_s

    def _goes_on(self, deadline: float) -> bool:
        info = wait_for_signal(HANDLED, POLL_S)
        self._is_impatient |= info is not None and info.number in _IMPATIENT
        self._link.listen()
        self._statuses |= self._job.reap()
        return time.monotonic() < deadline and not self._is_impatient

    def wait_for_helper(self, pid: int, limit_s: float) -> int | None:
        """Returns its status. It is killed if it takes too long or the user has had enough."""
        deadline = time.monotonic() + self.left_s(limit_s)
        while pid in self._link.helpers and self._goes_on(deadline):
            pass
        if pid in self._link.helpers:
            os.kill(pid, signal.SIGKILL)
        return self._statuses.get(pid)

    def _wait_for_recorder(self) -> None:
        link, deadline = self._link, time.monotonic() + self.left_s(RECORDER_WAIT_S)
        while link.answer is None and self._goes_on(deadline):
            is_late = time.monotonic() > self._ended + STOPPING_SYMBOLS_S
            if self._job.was_terminated and link.is_closed and is_late and self._parts is None:
                return

    def _report(self, has_failed: bool, lasted_s: float) -> int | None:
        if self._reporter:
            pid, pipe = self._reporter
            try:
                os.write(pipe, os.fsencode(self._run))
            except BrokenPipeError:
                pass  # its status tells
            os.close(pipe)
        else:
            is_whole = self._link.answer and not has_failed
            how = report_election.ENDED if is_whole else report_election.FAILED
            words = self._run, str(self._parts), how, str(lasted_s)
            pid = self._start(report_election.__name__, *words)
        return self.wait_for_helper(pid, REPORT_WAIT_S)

    def _final_run(self) -> str:
        link, home = self._link, self._home
        if home is None:
            return link.final_run or self._run
        if link.final_run is None and link.answer is None:
            # The recorder has yet to move it. Its name finds it before and after.
            return os.path.basename(os.path.dirname(self._run))
        run = link.final_run or staging.move_run(self._run, home)  # the recorder may have died
        return run.removeprefix(os.path.join(home, ""))

    def finish(self, has_failed: bool, lasted_s: float) -> None:
        link, self._ended = self._link, time.monotonic()
        try:
            self._prepare_report()
        finally:
            link.tell("finish")
        # A signal that arrived as the job ended was meant for the job.
        while signal.sigtimedwait(_IMPATIENT, 0):
            pass
        self._wait_for_recorder()
        self._run = self._final_run()
        later = f"`memwhy report {self._run}`"
        cramped = f"`ulimit -v` or `-d` leaves no room for the report. Run {later} without it."
        if link.answer is None and not link.is_closed:
            say(f"the recorder is still writing. Try {later}.")
            return
        if self._is_cramped:
            say(cramped)
            return
        if link.answer not in (None, OTHERS, WRITTEN):
            say("the recorder ended early or could not write, so the recording is incomplete.")
        if not self._reports or (link.answer == OTHERS and self._parts and not has_failed):
            return
        status = self._report(has_failed, lasted_s)
        if status is None:
            say(f"not waiting for the report. Run {later}.")
        elif status and self._limit_bytes:
            say(cramped)
        elif link.answer is None:
            say(f"some native code was not yet named. {later} may show more.")

    def dismiss_reporter(self) -> None:
        if self._reporter and self._reporter[0] in self._link.helpers:
            os.kill(self._reporter[0], signal.SIGKILL)
