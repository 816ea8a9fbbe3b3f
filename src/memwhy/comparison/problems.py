"""Problems that one side has and the other lacks."""

from collections.abc import Iterator

from memwhy.comparison.side import Side
from memwhy.model.report import Finding

# Growth on the other side at this share of the pace is the same growth, whatever it was called.
SAME_PACE_SHARE = 0.5


def pace(side: Side, finding: Finding) -> float:
    """Per instance, and per second or step."""
    rate = finding.bytes_per_step if side.recording.in_steps else finding.bytes_per_second
    return (rate or 0) / max(1, len(finding.processes))


def is_like(one: Finding, other: Finding) -> bool:
    return one.memory == other.memory and (
        one.kind == other.kind or bool(one.bytes_per_second and other.bytes_per_second)
    )


def _could_show(side: Side, finding: Finding) -> bool:
    """A run too short for a trend does not show that there is none."""
    needs_trend = finding.bytes_per_second or finding.bytes_per_step
    return side.job.is_long_enough or not needs_trend


def problems_only_in(side: Side, other: Side) -> Iterator[Finding]:
    for finding in side.report.findings:
        if finding.severity != "problem" or other.job.is_one_look:
            continue
        alike = [each for each in other.report.findings if is_like(each, finding)]
        if side.recording.in_steps != other.recording.in_steps or not pace(side, finding):
            is_shared = bool(alike)
        else:
            paces = [pace(other, each) for each in alike]
            if finding.memory == "heap":
                paces += [role.rate for role in other.roles.values()]
            is_shared = max(paces, default=0) >= SAME_PACE_SHARE * pace(side, finding)
        if not is_shared and (_could_show(other, finding) or not side.job.is_long_enough):
            yield finding
