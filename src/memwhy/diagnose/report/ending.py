"""How the job ended."""

import posixpath
from collections.abc import Sequence

from memwhy import runtimes, statuses
from memwhy.model.ending import Ending, How
from memwhy.model.recording import Process, Recording
from memwhy.model.report import Finding
from memwhy.units import format_time

# SIGHUP, SIGINT and SIGTERM: someone asked the job to end.
_REQUESTS = (1, 2, statuses.SIGTERM)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# Linux's names. Python knows only those of the system that it runs on, which may differ.
_SIGNAL_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)


def _cause(status: int) -> int | None:
    """The signal behind a status, whether it was this process's or is passed on by a shell."""
    relayed = (statuses.exit_code_of(status) or 0) - statuses.RELAYED
    return statuses.signal_of(status) or (relayed if 0 < relayed < 32 else None)


def _words(status: int) -> str:
    cause, code = _cause(status), statuses.exit_code_of(status)
    name = f"SIG{_SIGNAL_NAMES.split()[cause - 1]}" if cause and cause < 32 else f"signal {cause}"
    if code is not None:
        return f"exited with status {code}" + f" (as for {name})" * bool(cause)
    if cause in statuses.CRASHES:
        return f"crashed with {name}"
    return f"was {'interrupted' if cause in _REQUESTS else 'killed'} by {name}"


def _ending(how: How, status: int, summary: str | None = None) -> Ending:
    code, signal = statuses.exit_code_of(status), statuses.signal_of(status)
    return Ending(how=how, exit_code=code, signal=signal, summary=summary)


def _hint(process: Process | None) -> str:
    hint = runtimes.crash_hint(process) if process else None
    return f" {hint}" if hint else ""


def _first_to_end(processes: Sequence[Process]) -> Process | None:
    """A launcher ends the other ranks when one fails, so the first is the cause."""
    return min(processes, key=lambda process: process.end_s, default=None)


def _scripts_work(recording: Recording) -> Process | None:
    """The largest process, if only shells stand above it. They exit as their last command did."""
    largest = max(recording.processes.values(), key=lambda p: p.peak_rss_bytes, default=None)
    above = largest
    while above and not above.is_root:
        above = recording.processes.get(above.parent or "")
        if not (above and above.command and posixpath.basename(above.command[0]) in _SHELLS):
            return None
    return largest


def _hidden_failure(recording: Recording, stopped_s: float | None) -> Process | None:
    """A process whose failure the job's own status does not show."""
    work = _scripts_work(recording)
    failed = [
        process
        for process in recording.processes.values()
        if stopped_s is not None and process.end_s >= stopped_s
        if process.signal in statuses.CRASHES
    ]
    # A script may well kill the server that it started.
    is_own_end = work and (stopped_s is None or work.end_s < stopped_s)
    if work and work.status and is_own_end and _cause(work.status) in (None, *statuses.CRASHES):
        failed.append(work)
    return _first_to_end(failed)


def _without_status(recording: Recording, ran_out: bool) -> Ending:
    is_cut = recording.period and not recording.period.has_end
    if is_cut or any(host.is_live for host in recording.hosts):
        return Ending(how="running")
    if ran_out:
        return Ending(how="out-of-memory")
    if recording.mode == "run":
        summary = "How the job ended is not known: its recording stops before that."
        return Ending(how="unknown", summary=summary)
    processes = recording.processes.values()
    if recording.mode == "pasted" or not processes:
        return Ending(how="unknown")
    if not all(process.has_ended for process in processes):
        return Ending(how="running")
    # Only a parent is sure to learn a status, but one is sometimes seen from outside.
    failed = _first_to_end([process for process in processes if process.is_root and process.status])
    if failed and failed.status:
        how: How = "interrupted" if _cause(failed.status) in _REQUESTS else "failed"
        return _ending(how, failed.status, f"{failed.label} {_words(failed.status)}.")
    return Ending(how="unknown", summary="The job ended while it was watched. How is not known.")


def ending_of(recording: Recording, findings: Sequence[Finding]) -> Ending:
    # A runtime may run out and live on. Pasted text need not say who died.
    is_pasted = recording.mode == "pasted"
    ran_out = any(each.kind == "out-of-memory" and (each.victims or is_pasted) for each in findings)
    roots = [process for process in recording.processes.values() if process.is_root]
    stops_s = [host.stopped_s for host in recording.hosts if host.stopped_s is not None]
    stopped_s = min(stops_s, default=None)

    def is_failure(status: int | None) -> bool:
        if stopped_s is None or not status:
            return bool(status)
        # With a wrapper around each rank, the launcher kills the others as soon as one has gone.
        was_killed = len(roots) > 1 or recording.duration_s - stopped_s >= statuses.KILL_AFTER_S
        return not statuses.is_excused(status, recording.command, was_killed)

    root = _first_to_end([process for process in roots if is_failure(process.status)])
    status = root.status if root and len(roots) > 1 else recording.status
    is_live = any(host.is_live for host in recording.hosts)
    if recording.mode != "run" or status is None or (is_live and not is_failure(status)):
        return _without_status(recording, ran_out)
    who = root.label if root and len(roots) > 1 else "The job"
    length = format_time(recording.duration_s if stopped_s is None else stopped_s)
    when = f"after {length}" if stopped_s is None else f"as --for stopped it, after {length}"
    if is_failure(status):
        summary = f"{who} {_words(status)} {when}."
        crashed = _first_to_end(
            [p for p in recording.processes.values() if p.signal in statuses.CRASHES]
        )
        if crashed and crashed.status and not crashed.is_root:
            summary += f" Before that, {crashed.label} {_words(crashed.status)}."
        summary += _hint(crashed)
        how: How = "interrupted" if _cause(status) in _REQUESTS else "failed"
        return _ending("out-of-memory" if ran_out else how, status, summary)
    if (hidden := _hidden_failure(recording, stopped_s)) and hidden.status:
        summary = f"{hidden.label} {_words(hidden.status)}, which the job's status does not show."
        summary += _hint(hidden)
        return _ending("out-of-memory" if ran_out else "failed", hidden.status, summary)
    if stopped_s is not None:
        return _ending("stopped", status, f"--for stopped the job after {length}.")
    return _ending("success", status)
