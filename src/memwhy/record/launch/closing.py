"""What the supervisor does once the job has ended: wait for the recorder, then have the report
printed.

The caller is waiting for the job's exit status, so every wait here has a limit.
"""

import os
import resource
import signal
import time

from memwhy.record.launch import report_election, spawn
from memwhy.record.launch.job import HANDLED, SupervisedJob
from memwhy.record.launch.link import OTHERS, WRITTEN, Link, say
from memwhy.record.launch.signal_wait import wait_for_signal
from memwhy.store import staging

# A recorder on a stalled file system must not hold back the job's status for ever.
RECORDER_WAIT_S = 20
REPORT_WAIT_S = 60
POLL_S = 0.01
# After a SIGTERM from outside: the wait for native symbols, which is what the report takes to load
# anyway, and the total wait that a service manager is kept.
STOPPING_SYMBOLS_S, STOPPING_S = 0.4, 0.85
# numpy cannot load in less address space, and some of its builds try for ever.
LEAST_REPORT_ADDRESS_BYTES = 192 << 20

# One of these signals ends every wait.
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


def _is_service() -> bool:
    """Whether systemd or a container's runtime started this process."""
    is_unit = os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    return is_unit or "NOTIFY_SOCKET" in os.environ or 1 in (os.getpid(), os.getppid())


def _address_limit_bytes() -> int | None:
    """Return the lower of `ulimit -v` and `ulimit -d`, if either is set."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


class JobShutdown:
    """Finishes the recording of `run`, and prints its report if `reports` is set.

    `parts` is the number of supervisors that the job has on all hosts: None if this is the only
    one, and 0 if the number is not known. `home` is the folder that a staged run is moved to.
    """

    def __init__(
        self,
        job: SupervisedJob,
        link: Link,
        run: str,
        parts: int | None,
        reports: bool,
        home: str | None,
    ) -> None:
        self._home = home
        self._job = job
        self._link = link
        self._run = run
        self._parts = parts
        self._reports = reports
        self._limit_bytes = _address_limit_bytes()
        self._lacks_address_space = (self._limit_bytes or 1 << 62) < LEAST_REPORT_ADDRESS_BYTES
        # Its pid, and the pipe that tells it to start.
        self._reporter: tuple[int, int] | None = None
        self._statuses: dict[int, int] = {}
        self._ended_s = time.monotonic()
        self._was_interrupted = False

    def _start(self, *command: str, stdin: int | None = None) -> int:
        """Start a helper that prints to stderr, and return its pid."""
        # Under an address-space limit Python fails in many ways, with long tracebacks, so the
        # helper's own errors are hidden.
        descriptors = {1: 2} if self._limit_bytes else {1: 2, 2: 2}
        descriptors |= {} if stdin is None else {0: stdin}
        self._link.add_helper(pid := spawn.start_helper(*command, descriptors=descriptors))
        return pid

    def _prepare_report(self) -> None:
        """Start the report's process early, so that it loads its code while the recorder
        finishes."""
        if self._reports and self._parts is None and not self._lacks_address_space:
            reading, writing = os.pipe()
            self._reporter = self._start("memwhy.cli.after_run", stdin=reading), writing
            os.close(reading)

    def left_s(self, limit_s: float) -> float:
        """Return `limit_s`, or less if a service manager or the user is waiting for the job to
        stop."""
        if self._job.was_terminated and _is_service():
            return max(0, min(limit_s, self._ended_s + STOPPING_S - time.monotonic()))
        return 0 if self._was_interrupted else limit_s

    def _keep_waiting(self, deadline: float) -> bool:
        """Wait a moment, handle messages and exited children, and return whether to keep
        waiting."""
        info = wait_for_signal(HANDLED, POLL_S)
        self._was_interrupted |= info is not None and info.number in _INTERRUPTS
        self._link.listen()
        self._statuses |= self._job.reap()
        return time.monotonic() < deadline and not self._was_interrupted

    def wait_for_helper(self, pid: int, limit_s: float) -> int | None:
        """Return a helper's wait status, or None if it had to be killed for taking too long or on
        the user's interrupt."""
        deadline = time.monotonic() + self.left_s(limit_s)
        while pid in self._link.helpers and self._keep_waiting(deadline):
            pass
        if pid in self._link.helpers:
            os.kill(pid, signal.SIGKILL)
        return self._statuses.get(pid)

    def _wait_for_recorder(self) -> None:
        link, deadline = self._link, time.monotonic() + self.left_s(RECORDER_WAIT_S)
        while link.answer is None and self._keep_waiting(deadline):
            is_late = time.monotonic() > self._ended_s + STOPPING_SYMBOLS_S
            if self._job.was_terminated and link.is_closed and is_late and self._parts is None:
                return

    def _report(self, has_failed: bool, lasted_s: float) -> int | None:
        """Have the report printed, and return its process's wait status. A job with several parts
        first elects the one that prints."""
        if self._reporter:
            pid, pipe = self._reporter
            try:
                os.write(pipe, os.fsencode(self._run))
            except BrokenPipeError:
                pass  # the reporter has died, as its status will show
            os.close(pipe)
        else:
            is_whole = self._link.answer and not has_failed
            how = report_election.ENDED if is_whole else report_election.FAILED
            words = self._run, str(self._parts), how, str(lasted_s)
            pid = self._start(report_election.__name__, *words)
        return self.wait_for_helper(pid, REPORT_WAIT_S)

    def _final_run(self) -> str:
        """Return the run's path as it is to be shown, after any move."""
        link, home = self._link, self._home
        if home is None:
            return link.final_run or self._run
        if link.final_run is None and link.answer is None:
            # The recorder has yet to move the run. The recording's name finds it both before and
            # after.
            return os.path.basename(os.path.dirname(self._run))
        run = link.final_run or staging.move_run(self._run, home)  # the recorder may have died
        return run.removeprefix(os.path.join(home, ""))

    def finish(self, has_failed: bool, lasted_s: float) -> None:
        """Have the recorder finish, and print the report, or else a line that says why not."""
        link, self._ended_s = self._link, time.monotonic()
        try:
            self._prepare_report()
        finally:
            link.send("finish")
        # A signal that arrived as the job ended was meant for the job.
        while signal.sigtimedwait(_INTERRUPTS, 0):
            pass
        self._wait_for_recorder()
        self._run = self._final_run()
        report_command = f"`memwhy report {self._run}`"
        no_room = (
            f"`ulimit -v` or `-d` leaves no room for the report. Run {report_command} without it."
        )
        if link.answer is None and not link.is_closed:
            say(f"the recorder is still writing. Try {report_command}.")
            return
        if self._lacks_address_space:
            say(no_room)
            return
        if link.answer not in (None, OTHERS, WRITTEN):
            say("the recorder ended early or could not write, so the recording is incomplete.")
        if not self._reports or (link.answer == OTHERS and self._parts and not has_failed):
            return
        status = self._report(has_failed, lasted_s)
        if status is None:
            say(f"not waiting for the report. Run {report_command}.")
        elif status and self._limit_bytes:
            say(no_room)
        elif link.answer is None:
            say(f"some native code was not yet named. {report_command} may show more.")

    def dismiss_reporter(self) -> None:
        """Kill the report's process if it was started and never needed."""
        if self._reporter and self._reporter[0] in self._link.helpers:
            os.kill(self._reporter[0], signal.SIGKILL)
