"""Works out how the job ended, from the wait statuses of its processes.

The command's own status can mislead: a shell script hides its child's crash, and a launcher kills
the other ranks when one fails. `--for` also stops a job with a signal.
"""

import posixpath
from collections.abc import Sequence

from memwhy import runtimes, statuses
from memwhy.diagnose.accounting.job import STOP_SIGNALS
from memwhy.model.ending import Ending, How
from memwhy.model.recording import Process, Recording
from memwhy.model.report import Finding
from memwhy.units import format_time

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# Linux's names. Python knows only those of the system that it runs on, which may differ.
_SIGNAL_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_FIRST_REAL_TIME_SIGNAL = 32


def _signal_behind(status: int) -> int | None:
    """Return the signal that killed the process, or that a shell relayed as 128 + N, or None."""
    relayed = (statuses.exit_code_of(status) or 0) - statuses.RELAYED
    return statuses.signal_of(status) or (
        relayed if 0 < relayed < _FIRST_REAL_TIME_SIGNAL else None
    )


def _status_phrase(status: int) -> str:
    """Return a phrase such as "crashed with SIGSEGV" or "exited with status 1"."""
    signal, code = _signal_behind(status), statuses.exit_code_of(status)
    name = f"signal {signal}"
    if signal and signal < _FIRST_REAL_TIME_SIGNAL:
        name = f"SIG{_SIGNAL_NAMES.split()[signal - 1]}"
    if code is not None:
        return f"exited with status {code}" + (f" (as for {name})" if signal else "")
    if signal in statuses.CRASHES:
        return f"crashed with {name}"
    return f"was {'interrupted' if signal in STOP_SIGNALS else 'killed'} by {name}"


def _ending(how: How, status: int, summary: str | None = None) -> Ending:
    code, signal = statuses.exit_code_of(status), statuses.signal_of(status)
    return Ending(how=how, exit_code=code, signal=signal, summary=summary)


def _failure(
    status: int, summary: str, ran_out_of_memory: bool, crashed: Process | None = None
) -> Ending:
    """Return the ending for a bad status, with what a runtime can say of the `crashed` process."""
    how: How = "interrupted" if _signal_behind(status) in STOP_SIGNALS else "failed"
    if crashed and (hint := runtimes.crash_hint(crashed)):
        summary += f" {hint}"
    return _ending("out-of-memory" if ran_out_of_memory else how, status, summary)


def _first_to_end(processes: Sequence[Process]) -> Process | None:
    """Return the process that ended first.

    A launcher kills the other ranks when one fails, so the first to end is the cause.
    """
    return min(processes, key=lambda process: process.end_s, default=None)


def _main_process_of_script(recording: Recording) -> Process | None:
    """Return the largest process if all its ancestors are shells, or else None.

    A shell exits with the status of its last command, which can hide an earlier failure.
    """
    largest = max(recording.processes.values(), key=lambda p: p.peak_rss_bytes, default=None)
    ancestor = largest
    while ancestor and not ancestor.is_root:
        ancestor = recording.processes.get(ancestor.parent or "")
        if not (
            ancestor and ancestor.command and posixpath.basename(ancestor.command[0]) in _SHELLS
        ):
            return None
    return largest


def _hidden_failure(recording: Recording, stopped_s: float | None) -> Process | None:
    """Return a process whose failure the job's own status does not show, if there is one.

    That is one that crashed after `--for` stopped the job at `stopped_s`, or a script's main
    process.
    """
    main = _main_process_of_script(recording)
    failed = [
        process
        for process in recording.processes.values()
        if stopped_s is not None and process.end_s >= stopped_s
        if process.signal in statuses.CRASHES
    ]
    # A script may kill the server that it started, so only an exit code or a crash counts.
    ended_by_itself = main and (stopped_s is None or main.end_s < stopped_s)
    if (
        main
        and main.status
        and ended_by_itself
        and _signal_behind(main.status) in (None, *statuses.CRASHES)
    ):
        failed.append(main)
    return _first_to_end(failed)


def _without_status(recording: Recording, ran_out_of_memory: bool) -> Ending:
    """Return the ending of a job whose exit status was not recorded."""
    is_cut = recording.period and not recording.period.has_end
    if is_cut or any(host.is_live for host in recording.hosts):
        return Ending(how="running")
    if ran_out_of_memory:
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
        summary = f"{failed.label} {_status_phrase(failed.status)}."
        return _failure(failed.status, summary, ran_out_of_memory)
    return Ending(how="unknown", summary="The job ended while it was watched. How is not known.")


def ending_of(recording: Recording, findings: Sequence[Finding]) -> Ending:
    """Return how the job ended. `findings` say whether it ran out of memory."""
    # A runtime may run out of memory and live on, so that counts only with a victim. Pasted text is
    # exempt, as it need not say who died.
    is_pasted = recording.mode == "pasted"
    ran_out_of_memory = any(
        each.kind == "out-of-memory" and (each.victims or is_pasted) for each in findings
    )
    roots = [process for process in recording.processes.values() if process.is_root]
    stops_s = [host.stopped_s for host in recording.hosts if host.stopped_s is not None]
    stopped_s = min(stops_s, default=None)

    def is_failure(status: int | None) -> bool:
        """True if the status is not 0, and not the expected result of `--for` stopping the job."""
        if stopped_s is None or not status:
            return bool(status)
        # With a wrapper around each rank, the launcher kills the others as soon as one has gone.
        was_killed = len(roots) > 1 or recording.duration_s - stopped_s >= statuses.KILL_AFTER_S
        return not statuses.is_excused(status, recording.command, was_killed)

    root = _first_to_end([process for process in roots if is_failure(process.status)])
    who, status = "The job", recording.status
    if root and len(roots) > 1:
        who, status = root.label, root.status
    is_live = any(host.is_live for host in recording.hosts)
    if recording.mode != "run" or status is None or (is_live and not is_failure(status)):
        return _without_status(recording, ran_out_of_memory)
    when = f"after {format_time(recording.duration_s)}"
    if stopped_s is not None:
        when = f"as --for stopped it, after {format_time(stopped_s)}"
    if is_failure(status):
        summary = f"{who} {_status_phrase(status)} {when}."
        crashed = _first_to_end(
            [p for p in recording.processes.values() if p.signal in statuses.CRASHES]
        )
        if crashed and crashed.status and not crashed.is_root:
            summary += f" Before that, {crashed.label} {_status_phrase(crashed.status)}."
        return _failure(status, summary, ran_out_of_memory, crashed)
    if (hidden := _hidden_failure(recording, stopped_s)) and hidden.status:
        summary = (
            f"{hidden.label} {_status_phrase(hidden.status)}, which the job's status does not show."
        )
        return _failure(hidden.status, summary, ran_out_of_memory, hidden)
    if stopped_s is not None:
        return _ending("stopped", status, f"--for stopped the job after {format_time(stopped_s)}.")
    return _ending("success", status)
