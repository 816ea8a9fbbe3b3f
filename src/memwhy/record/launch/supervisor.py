"""`memwhy run` itself: a thin parent that passes on signals and the exit status.

All that can fail or stall happens in other processes. Once the job has started, nothing here
may keep its status from the caller.
"""

import os
import resource
import signal
import time

from memwhy.errors import MemwhyError
from memwhy.probes.launchers import find_place
from memwhy.record.launch import report_election, spawn, workspace
from memwhy.record.launch.environment import job_environment
from memwhy.record.launch.link import OTHERS, WRITTEN, Link, say
from memwhy.record.launch.rendezvous import find_seat
from memwhy.record.launch.signal_filter import SignalFilter
from memwhy.statuses import CRASHES, KILL_AFTER_S, is_excused, signal_of
from memwhy.store import layout

PR_SET_CHILD_SUBREAPER = 36
SI_KERNEL = 0x80
# After --for's SIGTERM: when the job's other processes get one too.
TERMINATE_ALL_AFTER_S = 10
LEFTOVERS_WAIT_S = 2
STRAY_CHECK_S = 2
# A recorder on a stalled file system must not hold back the job's status for ever.
RECORDER_WAIT_S = 20
REPORT_WAIT_S = 60
ANSWER_POLL_S = 0.01
MAX_COMMAND_CHARS = 4096

# The terminal stops a background job with these two, and the supervisor has to stop with it.
_HANDLED = set(map(int, signal.valid_signals())) - {signal.SIGTTIN, signal.SIGTTOU}
_IMPATIENT = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


def _adopt_orphans() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


class _Supervisor:
    def __init__(self, job: int, link: Link) -> None:
        self.job = job
        self.status: int | None = None
        self.was_stopped = self.was_killed = False
        self.crash: int | None = None  # the status of an orphan that crashed after the stop
        self._link = link
        self._stop_with_job = self._is_job_stopped = False
        self._signal_filter = SignalFilter()

    def name_signal_filter(self) -> None:
        self._link.tell(f"helper {self._signal_filter.pid or 0}")

    def _reap(self) -> dict[int, int]:
        ended: dict[int, int] = {}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                pid = 0
            if not pid:
                return ended
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                if pid == self.job:
                    self._is_job_stopped = os.WIFSTOPPED(status)
                continue
            ended[pid] = status
            if pid == self._link.recorder:
                self._link.recorder = None
                continue
            word = "reaped"
            if pid == self.job and self.status is None:
                self.status, word = status, "ended"
            elif self.was_stopped and signal_of(status) in CRASHES:
                self.crash = status
            # A child's peak starts from that of the process that forked it.
            is_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak_bytes = is_own * usage.ru_maxrss << 10
            self._link.tell(f"{word} {pid} {status} {time.monotonic()} {peak_bytes}")

    def _stop(self) -> None:
        """The shell watches this process, so it stops when Ctrl-Z has stopped the job."""
        self._stop_with_job = False
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})

    def _pass_on(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        if info.si_pid == os.getpid():
            return  # SIGPIPE, from a write to a dead recorder
        if self._signal_filter.pid:
            is_shared = self._signal_filter.saw(number)
        else:
            is_shared = info.si_code == SI_KERNEL and number != signal.SIGHUP
        # `kill $PPID` in the job is meant for its parent, and must not come back to it.
        is_from_job = info.si_pid == self.job
        try:
            if not is_from_job and not (is_shared and os.getpgid(self.job) == os.getpgrp()):
                os.kill(self.job, number)
        except OSError:
            pass
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._stop_with_job = number == signal.SIGTSTP

    def _signal_all(self, number: int) -> list[int]:
        from memwhy.probes.proc import descendants

        helpers = {self._link.recorder, self._link.fallback_reporter, self._signal_filter.pid}
        pids = descendants(self.job, ignoring=helpers)
        for pid in pids:
            try:
                os.kill(pid, number)
            except OSError:
                pass
        return pids

    def _wait_until(self, deadline: float | None) -> bool:
        while self.status is None:
            left_s = STRAY_CHECK_S if deadline is None else deadline - time.monotonic()
            if left_s <= 0:
                return False
            signal_filter = self._signal_filter.pid
            info = signal.sigtimedwait(_HANDLED, min(left_s, STRAY_CHECK_S))
            if info is None:
                self._signal_filter.forget_strays()
            elif info.si_signo != signal.SIGCHLD:
                self._pass_on(info)
            if self._signal_filter.pid != signal_filter:
                self.name_signal_filter()
            self._link.listen()
            self._reap()
            # The news that the job has stopped may come before our own SIGTSTP, or after it.
            if self._stop_with_job and self._is_job_stopped and self.status is None:
                self._stop()
        return True

    def wait_for_job(self, deadline: float | None) -> None:
        if self._wait_until(deadline):
            return
        self.was_stopped = True
        self._link.tell(f"stopped {time.monotonic()}")
        stopped = time.monotonic()
        os.kill(self.job, signal.SIGTERM)
        if self._wait_until(stopped + TERMINATE_ALL_AFTER_S):
            # A shell dies of SIGTERM without passing it on to the server that it started.
            leftovers = set(self._signal_all(signal.SIGTERM))
            deadline = time.monotonic() + LEFTOVERS_WAIT_S
            while leftovers and signal.sigtimedwait(
                {signal.SIGCHLD}, max(0, deadline - time.monotonic())
            ):
                self._reap()
                leftovers = set(self._signal_all(0))
            return
        self._signal_all(signal.SIGTERM)
        if not self._wait_until(stopped + KILL_AFTER_S):
            say(f"the job ignored SIGTERM for {KILL_AFTER_S} s, so --for is killing it.")
            self.was_killed = True
            self._signal_all(signal.SIGKILL)
            self._wait_until(None)

    def _wait_for_helper(self, pid: int, limit_s: float) -> int | None:
        """Returns its status, or None if it took too long or the user has had enough."""
        deadline = time.monotonic() + limit_s
        while (status := self._reap().get(pid)) is None:
            info = signal.sigtimedwait(_HANDLED, max(0, deadline - time.monotonic()))
            if not info or info.si_signo in _IMPATIENT:
                return None
        return status

    def _wait_for_recorder(self) -> None:
        deadline = time.monotonic() + RECORDER_WAIT_S
        while self._link.answer is None and time.monotonic() < deadline:
            info = signal.sigtimedwait(_HANDLED, ANSWER_POLL_S)
            if info and info.si_signo in _IMPATIENT:
                return
            self._link.listen()
            self._reap()

    def outcome(self, command: list[str]) -> int:
        status = self.status or 0
        if self.was_stopped and is_excused(status, command, self.was_killed):
            return self.crash or 0
        return status

    def finish(
        self, run: str, parts: int | None, lasted_s: float, reports: bool, status: int
    ) -> None:
        """`parts` is None for a job with one wrapper, and 0 if their number is not known."""
        link, has_failed = self._link, bool(status)
        link.tell("finish")
        self._signal_filter.dismiss()
        # A signal that arrived as the job ended was meant for the job.
        while signal.sigtimedwait(_IMPATIENT, 0):
            pass
        later = f"Try `memwhy report {run}`."
        self._wait_for_recorder()
        if link.answer is None:
            say(f"the recorder is still writing. {later}")
            return
        if link.answer not in (OTHERS, WRITTEN):
            say("the recorder ended early or could not write, so the recording is incomplete.")
        if not reports or (link.answer == OTHERS and parts and not has_failed):
            return
        command = ["memwhy.cli", "report", run]
        if parts is not None:
            how = report_election.FAILED if has_failed or not link.answer else report_election.ENDED
            command = [report_election.__name__, run, str(parts), how, str(lasted_s)]
        report = spawn.start_helper(*command, descriptors={1: 2, 2: 2})
        link.tell(f"helper {report}")
        if self._wait_for_helper(report, REPORT_WAIT_S) is None:
            os.kill(report, signal.SIGKILL)
            say(f"gave up waiting for the report. {later}")


def _exit_like(status: int) -> int:
    if not os.WIFSIGNALED(status):
        return os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or our core would replace the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    return 128 + number  # a container's first process is immune to its own signals


def run(
    command: list[str],
    *,
    output: str | None,
    for_s: float | None = None,
    limit_bytes: int | None = None,
    job_id: str | None = None,
    trace: bool = True,
    holders: bool = True,
    jfr: bool = False,
    max_size_bytes: int | None = None,
    reports: bool = True,
) -> int:
    blocked = set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)))
    place = find_place(command) if job_id is None and reports else None
    job_id = place.job if place else job_id
    parts = place.parts if place else None if job_id is None else 0
    recording = layout.default_name(command, job_id) if output is None else output
    is_new = not os.path.exists(recording)
    run = layout.create_run(
        recording, job_id, place.part if place else None, bool(place and place.ends_together)
    )
    shown_run = os.path.join(recording, os.path.basename(run))
    seat = find_seat(run, job_id is not None, trace, limit_bytes)
    tables = seat.workspace if trace else None
    try:
        environment = job_environment(command, os.path.join(seat.folder, layout.MARKS), tables)
        if jfr:
            from memwhy.probes.jfr_options import with_jfr

            texts = with_jfr({os.fsdecode(k): os.fsdecode(v) for k, v in environment.items()}, run)
            environment = {os.fsencode(k): os.fsencode(v) for k, v in texts.items()}
        _adopt_orphans()
        started = time.monotonic()
        job = spawn.start_job(command, environment, blocked)
    except MemwhyError:
        if seat.leads:
            layout.remove_unused(seat.folder, with_recording=is_new)
        if seat.workspace and seat.line is None:
            workspace.remove(seat.workspace)
        raise
    spawn.release_inherited_descriptors()
    supervisor = _Supervisor(job, link := Link(seat))
    settings: dict[str, object] = {
        "folder": seat.folder,
        "workspace": seat.workspace,
        "tables": tables,
        "trace": trace,
        "holders": holders,
        "max_size_bytes": max_size_bytes,
        "command": _shortened(command),
        "job_id": job_id,
        "limit_bytes": limit_bytes,
        "started": seat.started,
        "started_wall": seat.started_wall,
    }
    try:
        link.start(settings, job)
        supervisor.name_signal_filter()
        if place:
            arguments = shown_run, str(parts), report_election.KILLED, "0"
            link.start_fallback_reporter(spawn.helper_command(report_election.__name__, *arguments))
    except Exception as error:
        say(f"cannot start the recorder: {error}. The job runs on without it.")
    supervisor.wait_for_job(None if for_s is None else started + for_s)
    status = supervisor.outcome(command)
    try:
        supervisor.finish(shown_run, parts, time.monotonic() - started, reports, status)
    except Exception as error:
        say(f"cannot make the report: {error}. Try `memwhy report {recording}`.")
    link.dismiss_fallback_reporter()
    if seat.workspace and seat.line is None and link.answer is not None:
        workspace.remove(seat.workspace)
    return _exit_like(status)


def _shortened(command: list[str]) -> list[str]:
    """The settings must fit in a pipe. Words are dropped whole, so that secrets stay maskable."""
    room = MAX_COMMAND_CHARS
    for count, word in enumerate(command):
        if (room := room - len(word) - 1) < 0:
            return [*command[:count], "..."]
    return command
