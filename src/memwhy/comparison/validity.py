"""Says whether a run's figures count, by one rule for every command that judges a run.

A run that did not do all its work, or was not recorded throughout, took at least what was seen. So
it can be shown to be too large, but never to be small enough.
"""

from memwhy.comparison.groups import SAME_LENGTH_FACTOR
from memwhy.comparison.side import Side
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.model.recording import Host
from memwhy.units import format_size, format_time

# The gaps in a recording that may hide memory, and how each is explained.
_GAPS = {
    "damaged": "Part of the recording is damaged or cut off.",
    "empty-recorder": "One of the run's recorders wrote nothing.",
    "write-failed": "Some writes to the recording failed, as on a full disk.",
    "few-descriptors": "Some processes were missed, as the recorder ran out of descriptors.",
}
_ENDS_BY_ITSELF = ("success", "failed", "out-of-memory")


def _not_covered(side: Side) -> str | None:
    """Return why the recording misses part of the job, or None if it misses nothing."""
    for host in side.recording.hosts:
        if not host.is_covered:
            return (
                f"The recording stops after {format_time(host.end_s)}, before the job did: its "
                "recorder was killed, or its disk was full."
            )
        if gap := next((gap for gap in host.gaps if gap in _GAPS), None):
            return _GAPS[gap]
    return next((part.summary for part in unseen_parts(side.job)), None)


def why_invalid(side: Side) -> str | None:
    """Return why the run's figures may be too low, or None if they count.

    They count if the job ran out of memory, since that is a result.
    """
    ending = side.report.ending
    return ending.summary if ending.how in ("failed", "interrupted") else _not_covered(side)


def _was_rising(host: Host) -> bool:
    """Whether the job's size reached a new height in the last third of the time that it ran."""
    end_s = host.end_s if host.stopped_s is None else host.stopped_s
    total = host.job.total
    earlier, late = total.between(0, 2 / 3 * end_s), total.between(2 / 3 * end_s, end_s)
    return bool(len(total) > 1 and late.peak - earlier.peak > NOISE_BYTES)


def peak_to_come(side: Side, max_peak_bytes: int) -> str | None:
    """Return why the job's true peak may be over the limit, though the recorded one is not."""
    report, period = side.report, side.recording.period
    if any(tasks.count is None for tasks in side.recording.pasted.tasks.values()):
        return "The text gives the peak of one task, and not the number of tasks."
    if report.ending.how in _ENDS_BY_ITSELF or (period and not period.has_end):
        return None
    if report.verdict != "healthy":
        running = side.job.while_running
        is_growing = any(f.kind == UNSETTLED and f.bytes_per_second for f in report.findings)
        if is_growing or any(map(_was_rising, running.hosts.values())):
            return "The job was still growing when the recording ended."
    processes = side.recording.processes
    filling = [f for f in report.findings if f.ceiling_bytes and f.bytes_per_second]
    to_come_bytes = sum(
        max(0, (f.ceiling_bytes or 0) - sum(processes[id_].peak_rss_bytes for id_ in f.processes))
        for f in filling
        if f.memory != "gpu"
    )
    if (ceiling_bytes := (report.peak_bytes or 0) + to_come_bytes) > max_peak_bytes:
        return f"The job was still on its way to about {format_size(ceiling_bytes)}."
    return None


def why_invalid_beside(side: Side, other: Side) -> str | None:
    """As `why_invalid`, for a run that is compared with `other`.

    Both may be of a server, which never ends unless it is told to, so an interruption is excused if
    the other run was cut short too. A run that was stopped does not count beside a longer one that
    ended by itself.
    """
    how, other_how = side.report.ending.how, other.report.ending.how
    own_s, other_s = side.recording.duration_s, other.recording.duration_s
    is_shorter = SAME_LENGTH_FACTOR * own_s < other_s
    if other_how not in _ENDS_BY_ITSELF:
        is_alike = how == "interrupted" and (side.job.is_long_enough or not is_shorter)
        return _not_covered(side) if is_alike else why_invalid(side)
    is_whole_run = side.recording.mode == "run" and side.recording.period is None
    if how in ("stopped", "running") and is_whole_run and is_shorter:
        return (
            f"It covers only the first {format_time(own_s)} of a job that took "
            f"{format_time(other_s)} in the other run."
        )
    return why_invalid(side)


def way_out(side: Side) -> str:
    """Return advice on how to get a run whose figures count."""
    ending = side.report.ending
    if ending.how == "interrupted":
        return "Let the job finish, or end it with `memwhy run --for TIME`."
    if ending.how != "failed":
        return "Record the job again: `memwhy report` says what was missed."
    if ending.exit_code and any(host.stopped_s is not None for host in side.recording.hosts):
        return "Make the job exit with status 0 when it gets SIGTERM, and record it again."
    return "Mend the job, and record it again."
