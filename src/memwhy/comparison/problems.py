"""Matches the findings of two runs.

The results are the problems that only one run has, and the leaks that both have, whose rates can
then be compared.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memwhy.comparison.side import Side
from memwhy.diagnose.accounting.holders import key_of
from memwhy.model.report import Finding

# Growth in the other run at this share of a problem's rate is that problem, whatever its label.
SAME_RATE_SHARE = 0.5
# Two runs of one leak differ in rate by less than this factor, as the machine's load varies.
CHANGED_RATE_FACTOR = 1.25


def instance_rate(side: Side, finding: Finding) -> float:
    """Return a finding's growth in one process, in bytes per second or, with no times, per step."""
    rate = finding.bytes_per_step if side.recording.in_steps else finding.bytes_per_second
    return (rate or 0) / max(1, len(finding.processes))


def is_like(one: Finding, other: Finding) -> bool:
    """Whether two findings are in the same memory, and are of one kind or both grow."""
    return one.memory == other.memory and (
        one.kind == other.kind or bool(one.bytes_per_second and other.bytes_per_second)
    )


def _has_same_cause(one: Finding, other: Finding) -> bool:
    """Whether two findings have the same holder or, failing that, the same line.

    A line may have been edited or moved, so either its text or its number must match. If a finding
    has no sites, the kinds must match.
    """
    pair = one, other
    holders = [x for each in pair for x in each.holders[:1] if x.state != "unsure"]
    if len(holders) == len(pair):
        if key_of(holders[0]) != key_of(holders[1]):
            return False
        if holders[0].state == "kept":
            return True
    if not (one.sites and other.sites):
        return one.kind == other.kind
    callers = [x.caller for each in pair for x in each.sites[:1] if x.caller]
    if len(callers) < len(pair):
        return not callers and one.sites[0].package == other.sites[0].package
    first, second = callers
    is_same_line = first.source == second.source or first.line == second.line
    return first.function == second.function and is_same_line


def _with_same_cause(finding: Finding, side: Side) -> list[Finding]:
    """Return the findings of `side` that have this finding's cause, and go on growing."""
    return [
        each
        for each in side.report.findings
        if is_like(each, finding) and instance_rate(side, each) and _has_same_cause(each, finding)
        if each.severity == "problem" or each.kind in ("leak", "fragmentation")
    ]


def _is_other_cache(note: Finding, problem: Finding) -> bool:
    """Whether a note is about a bounded container that fills, and is not the problem's holder.

    Such a cache can grow far faster than a leak beside it, so its growth says nothing of the leak.
    """
    are_named = all(each.holders and each.holders[0].state != "unsure" for each in (note, problem))
    return note.kind == "filling-reserve" and are_named and not _has_same_cause(note, problem)


def _could_show(side: Side, finding: Finding) -> bool:
    """Whether `side` could have shown the finding. A short run cannot show a trend."""
    needs_trend = finding.bytes_per_second or finding.bytes_per_step
    return side.job.is_long_enough or not needs_trend


def problems_only_in(side: Side, other: Side) -> Iterator[Finding]:
    """Yield the problems of `side` that `other` does not have, though it could have."""
    for finding in side.report.findings:
        if finding.severity != "problem" or other.job.is_one_look:
            continue
        is_alike_in_time = side.recording.in_steps == other.recording.in_steps
        if is_alike_in_time and instance_rate(side, finding) and _with_same_cause(finding, other):
            continue
        alike = [each for each in other.report.findings if is_like(each, finding)]
        if not is_alike_in_time or not instance_rate(side, finding):
            is_shared = bool(alike)
        else:
            caches = [each for each in alike if _is_other_cache(each, finding)]
            rates = [instance_rate(other, each) for each in alike if each not in caches]
            if finding.memory == "heap" and not caches:
                rates += [role.rate for role in other.roles.values()]
            is_shared = max(rates, default=0) >= SAME_RATE_SHARE * instance_rate(side, finding)
        if not is_shared and (_could_show(other, finding) or not side.job.is_long_enough):
            yield finding


@dataclass(frozen=True)
class Leak:
    """The findings of one run that have one cause."""

    side: Side
    findings: Sequence[Finding]

    @property
    def is_problem(self) -> bool:
        return any(each.severity == "problem" for each in self.findings)

    @property
    def count(self) -> int:
        """The number of processes in the roles that have the leak, whether they leak or not."""
        processes = self.side.recording.processes
        ids = {id_ for each in self.findings for id_ in each.processes}
        roles = (self.side.roles.get(name) for name in {processes[id_].group for id_ in ids})
        return max(1, len(ids), sum(len(role.processes) for role in roles if role))

    @property
    def has_steps(self) -> bool:
        return all(each.bytes_per_step for each in self.findings)

    def rate(self, by_step: bool) -> float:
        """Return the bytes per step or per second of all its processes together."""
        return sum(
            (x.bytes_per_step if by_step else x.bytes_per_second) or 0 for x in self.findings
        )

    @property
    def relative_error(self) -> float:
        """Half the width of the rate's interval, as a share of the rate."""
        widths = (x.rate_interval[1] - x.rate_interval[0] for x in self.findings if x.rate_interval)
        return sum(widths) / 2 / (self.rate(by_step=False) or 1)

    @property
    def gained_bytes(self) -> float:
        return sum(each.growth_bytes or 0 for each in self.findings)


@dataclass(frozen=True)
class SharedLeak:
    """A leak that both runs have."""

    before: Leak
    after: Leak

    @property
    def by_step(self) -> bool:
        """Whether to compare by step.

        Steps, unlike seconds, do not depend on the machine's speed.
        """
        return self.before.has_steps and self.after.has_steps

    @property
    def sign(self) -> int:
        """1 if the mean instance leaks faster beyond doubt, -1 if more slowly, and otherwise 0."""
        leaks = self.before, self.after
        old, new = (each.rate(self.by_step) / each.count for each in leaks)
        error = math.hypot(old * self.before.relative_error, new * self.after.relative_error)
        if abs(new - old) <= max(error, (CHANGED_RATE_FACTOR - 1) * min(old, new)):
            return 0
        sign = 1 if new > old else -1
        if self.by_step or any(each.side.report.ending.how != "success" for each in leaks):
            return sign
        # Both runs did all their work. A faster machine leaks faster but no more, so the total must
        # have changed too.
        less, more = [each.gained_bytes / each.count for each in leaks][::sign]
        return sign if more > CHANGED_RATE_FACTOR * less else 0


def shared_leaks(before: Side, after: Side) -> Iterator[SharedLeak]:
    """Yield the leaks that both runs have, and that are a problem in at least one."""
    if before.recording.in_steps != after.recording.in_steps:
        return
    matched: list[Finding] = []
    for finding in after.report.findings:
        old, new = _with_same_cause(finding, before), _with_same_cause(finding, after)
        if old and finding in new and finding not in matched:
            matched += new
            leak = SharedLeak(Leak(before, old), Leak(after, new))
            if leak.before.is_problem or leak.after.is_problem:
                yield leak
