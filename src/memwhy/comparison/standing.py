"""Whether a run's figures count: the one rule of `compare`, `check`, `bisect` and the plugin.

A run that did not do all its work, or was not recorded throughout, took at least what was seen.
So it can be shown to be too large, but never to be small enough.
"""

from memwhy.comparison.groups import SAME_LENGTH_FACTOR
from memwhy.comparison.side import Side
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.units import format_time

_GAPS = {
    "damaged": "Part of the recording is damaged or cut off.",
    "empty-recorder": "One of the run's recorders wrote nothing.",
    "write-failed": "Some writes to the recording failed, as on a full disk.",
    "few-descriptors": "Some processes were missed, as the recorder ran out of descriptors.",
}
_ENDS_BY_ITSELF = ("success", "failed", "out-of-memory")


def _not_covered(side: Side) -> str | None:
    for host in side.recording.hosts:
        if not host.is_covered:
            return (
                f"The recording stops after {format_time(host.end_s)}, before the job did: its "
                "recorder was killed, or its disk was full."
            )
        if gap := next((gap for gap in host.gaps if gap in _GAPS), None):
            return _GAPS[gap]
    return next((part.summary for part in unseen_parts(side.job)), None)


def doubt(side: Side) -> str | None:
    """Why its figures may be too low, if they may. Running out of memory is a result."""
    ending = side.report.ending
    return ending.summary if ending.how in ("failed", "interrupted") else _not_covered(side)


def doubt_beside(side: Side, other: Side) -> str | None:
    """As `doubt`, where both may be of a server, which never ends unless it is told to."""
    how, other_how = side.report.ending.how, other.report.ending.how
    own_s, other_s = side.recording.duration_s, other.recording.duration_s
    is_shorter = SAME_LENGTH_FACTOR * own_s < other_s
    if other_how not in _ENDS_BY_ITSELF:
        is_alike = how == "interrupted" and (side.job.is_long_enough or not is_shorter)
        return _not_covered(side) if is_alike else doubt(side)
    is_whole_run = side.recording.mode == "run" and side.recording.period is None
    if how in ("stopped", "running") and is_whole_run and is_shorter:
        return (
            f"It covers only the first {format_time(own_s)} of a job that took "
            f"{format_time(other_s)} in the other run."
        )
    return doubt(side)


def way_out(side: Side) -> str:
    ending = side.report.ending
    if ending.how == "interrupted":
        return "Let the job finish, or end it with `memwhy run --for TIME`."
    if ending.how != "failed":
        return "Record the job again: `memwhy report` says what was missed."
    if ending.exit_code and any(host.stopped_s is not None for host in side.recording.hosts):
        return "Make the job exit with status 0 when it gets SIGTERM, and record it again."
    return "Mend the job, and record it again."
