"""The supervisor, which is `memwhy run` itself: a thin parent that passes on signals and the exit
status.

All that can fail or stall, such as recording and reporting, happens in other processes. Once the
job has started, nothing here may keep its status from the caller.
"""

from __future__ import annotations

import math
import os
import resource
import signal
import time

from memwhy import lifecycle
from memwhy.errors import MemwhyError
from memwhy.probes.launchers import find_place
from memwhy.record.launch import report_election, spawn, workspace
from memwhy.record.launch.closing import JobShutdown
from memwhy.record.launch.environment import job_environment
from memwhy.record.launch.job import HANDLED, SupervisedJob
from memwhy.record.launch.link import Link, say
from memwhy.record.launch.rendezvous import RecorderAccess, find_recorder
from memwhy.store import layout, staging

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    class Companion(Protocol):
        """A process that reads the recording as it grows: see `alerts.starter.Alerts`.
        A host has one, beside its recorder."""

        def prepare(self) -> None: ...
        def start(self, folder: str, job_pid: int) -> int: ...
        def move_to(self, folder: str) -> None: ...
        def wake(self) -> None: ...
        def finish(self, limit_s: float) -> None: ...


MAX_COMMAND_CHARS = 4096
# The wait, when all else is done, for a last verdict or for the note on the previous run.
COMPANION_WAIT_S = 5


def _exit_like(status: int) -> int:
    """Die of the job's signal if one killed it, or else return its exit code."""
    if not os.WIFSIGNALED(status):
        return os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or our core would replace the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    return 128 + number  # a container's first process is immune to its own signals


def _shortened(command: list[str]) -> list[str]:
    """Cut the command so that the settings fit in a socket's buffer. Words are dropped whole, so
    that secrets can still be recognised and masked."""
    room = MAX_COMMAND_CHARS
    for count, word in enumerate(command):
        if (room := room - len(word) - 1) < 0:
            return [*command[:count], "..."]
    return command


def _open_recording(
    access: RecorderAccess, command: list[str], job_id: str | None, trace: bool
) -> None:
    """Write the recording's first record. A child does that, since the job's peak RSS starts from
    this process's, and would include the code that it takes."""
    try:
        if pid := os.fork():
            os.waitpid(pid, 0)
            return
    except OSError:
        return  # the recorder writes the same record a moment later
    try:
        from memwhy.record.launch import first_record

        start = first_record.start_record(
            command, "run", job_id, trace, access.started, access.started_wall
        )
        first_record.write(access.folder, start)
    finally:
        os._exit(0)


def _with_profilers(
    environment: dict[bytes, bytes], profilers: tuple[str, ...], run: str
) -> dict[bytes, bytes]:
    """Return the environment with the variables that turn on these runtimes' profilers."""
    from memwhy.probes.runtimes.profilers import with_profilers

    texts = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    texts = with_profilers(texts, profilers, run)
    return {os.fsencode(name): os.fsencode(value) for name, value in texts.items()}


def run(
    command: list[str],
    *,
    output: str | None,
    for_s: float | None = None,
    limit_bytes: int | None = None,
    allowed: dict[str, int] | None = None,
    job_id: str | None = None,
    trace: bool = True,
    holders: bool = True,
    profilers: tuple[str, ...] = (),
    max_size_bytes: int | None = None,
    follows: bool = False,
    companion: Companion | None = None,
    reports: bool = True,
    before_exec: Callable[[], None] | None = None,
) -> int:
    """Run and record a command, and return the exit code for memwhy. If a signal kills the job,
    this process dies of it too.

    The options are those of `memwhy run`. `companion` gives verdicts meanwhile, `reports` prints
    the report at the end, and `before_exec` is called in the job's process.
    """
    blocked = set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)))
    spawn.reserve_closed_streams()
    place = find_place(command) if job_id is None and reports else None
    job_id = place.job if place else job_id
    parts = place.parts if place else None if job_id is None else 0
    recording = layout.default_name(command, job_id) if output is None else output
    # The parts of a job meet in its recording, so that must be where all their hosts can see it.
    staged = staging.place_for(recording) if output is None and job_id is None else None
    home = os.getcwd() if staged else None
    recording = staged or recording
    is_new = not os.path.exists(recording)
    run = layout.create_run(
        recording, job_id, place.part if place else None, bool(place and place.ends_together)
    )
    shown_run = os.path.join(recording, os.path.basename(run))
    access = find_recorder(run, job_id is not None, trace, limit_bytes)
    tables = access.workspace if trace else None
    companion, relay = companion if access.leads else None, None
    try:
        environment = job_environment(command, os.path.join(access.folder, layout.MARKS), tables)
        environment = _with_profilers(environment, profilers, run) if profilers else environment
        if b"NOTIFY_SOCKET" in environment:
            from memwhy.record.launch.notify import relay_for

            relay = relay_for(environment)
        if companion:
            companion.prepare()
        if access.leads:
            _open_recording(access, _shortened(command), job_id, trace)
        spawn.adopt_orphans()
        started = time.monotonic()
        pid = spawn.start_job(command, environment, blocked, before_exec)
    except MemwhyError:
        if access.leads:
            layout.note_failed_start(access.folder, is_new)
        if staged:
            staging.remove_if_empty(staged)
        if access.workspace and access.line is None:
            workspace.remove(access.workspace)
        raise
    spawn.release_inherited_descriptors()
    job = SupervisedJob(pid, link := Link(access), follows)
    if relay:
        relay.start(pid, link.add_helper, lambda: link.send(f"{lifecycle.TOPIC} {lifecycle.READY}"))
        job.wake_callbacks.append(relay.pass_on)
    settings: dict[str, object] = {
        "folder": access.folder,
        "home": home,
        "has_companion": bool(companion),
        "notifies": bool(relay),
        "workspace": access.workspace,
        "tables": tables,
        "trace": trace,
        "holders": holders,
        "profilers": profilers,
        "max_size_bytes": max_size_bytes,
        "command": _shortened(command),
        "job_id": job_id,
        "limit_bytes": limit_bytes,
        "allowed": allowed or {},
        "started": access.started,
        "started_wall": access.started_wall,
    }
    last_run_pid = None
    try:
        link.start(settings, pid)
        job.register_signal_filter()
        if place:
            arguments = shown_run, str(parts), report_election.KILLED, "0"
            link.start_fallback_reporter(spawn.helper_command(report_election.__name__, *arguments))
        if companion:
            # A daemon's pid is not known, but signals to this one reach it.
            link.add_helper(companion.start(access.folder, os.getpid() if follows else pid))
            link.on_moved, link.on_verdict_wanted = companion.move_to, companion.wake
        if reports and (previous_run := layout.cut_short_before(shown_run)):
            last_run_pid = spawn.start_helper(
                "memwhy.alerts.last_run", previous_run, descriptors={1: 2}
            )
            link.add_helper(last_run_pid)
    except Exception as error:
        say(f"cannot start a helper: {error}. The job runs on without it.")
    status = job.wait(command, math.inf if for_s is None else started + for_s)
    shutdown = JobShutdown(job, link, shown_run, parts, reports, home)
    try:
        if relay:
            relay.pass_on()
        shutdown.finish(bool(status), time.monotonic() - started)
        shutdown.dismiss_reporter()
        if last_run_pid:
            shutdown.wait_for_helper(last_run_pid, COMPANION_WAIT_S)
        if companion:
            companion.finish(shutdown.left_s(COMPANION_WAIT_S))
    except Exception as error:
        say(f"cannot make the report: {error}. Try `memwhy report {link.final_run or recording}`.")
    link.dismiss_fallback_reporter()
    if access.workspace and access.line is None and link.answer is not None:
        workspace.remove(access.workspace)
    return _exit_like(status)
