"""Learns what "bad" means from the two ends of a search, and measures a trial by that.

Bad is a problem that the bad end's report has, a higher peak, or a higher level of memory.
"""

from abc import ABC, abstractmethod

from memwhy.comparison.groups import WHOLE_JOB, RolePair, pairs_of
from memwhy.comparison.problems import instance_rate, is_like
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare, counted_pairs
from memwhy.model.report import Finding
from memwhy.units import format_change, format_rate, format_size

# A trial's position is 0 at the good end and 1 at the bad end. Between these two positions, a trial
# is too close to call.
GOOD_BELOW, BAD_ABOVE = 0.35, 0.65


class Criterion(ABC):
    """The difference between the good and the bad end. `text` describes it to the user."""

    text: str

    @abstractmethod
    def position(self, side: Side) -> tuple[float, str]:
        """Return a trial's position between the ends, and a few words on what it showed."""

    def is_shown_by(self, side: Side) -> bool:
        """Whether even a trial that failed has shown the fault."""
        return False


def _source_line(finding: Finding) -> object:
    """Return the function and source text of a finding's top site, which outlast edits nearby."""
    caller = finding.sites[0].caller if finding.sites else None
    return caller and (caller.function, caller.source)


class ProblemCriterion(Criterion):
    """Bad means having these findings of the bad end, at a rate nearer to its own."""

    def __init__(self, good: Side, bad: Side, findings: tuple[Finding, ...]) -> None:
        self._findings = findings
        self._lead = next((each for each in findings if instance_rate(bad, each)), findings[0])
        self._rates = self._rate(good), instance_rate(bad, self._lead)
        self._is_new_kind = not self._matching_problems(good)
        self.text = f"a finding of {findings[0].kind} in {findings[0].memory} memory"

    def _matching_problems(self, side: Side) -> list[Finding]:
        """Return the problems of `side` that are of the same sort as the bad end's."""
        problems = [each for each in side.report.findings if each.severity == "problem"]
        return [each for each in problems if any(is_like(each, one) for one in self._findings)]

    def _rate(self, side: Side) -> float:
        rates = [
            instance_rate(side, each) for each in side.report.findings if is_like(each, self._lead)
        ]
        return max(rates, default=0)

    def position(self, side: Side) -> tuple[float, str]:
        (low, high), matching, rate = self._rates, self._matching_problems(side), self._rate(side)
        position = (rate - low) / (high - low) if high > low else 0
        for finding in matching if self._is_new_kind else ():
            # Another release may run the same faulty line far more slowly.
            line = _source_line(finding)
            if not instance_rate(side, finding) or (line and line == _source_line(self._lead)):
                position = max(position, 1)
        detail = matching[0].kind if matching else f"no {self._findings[0].kind}"
        return position, f"{detail}, {format_rate(rate)}" if rate else detail

    def is_shown_by(self, side: Side) -> bool:
        return bool(self._matching_problems(side)) and self.position(side)[0] > BAD_ABOVE


class LevelCriterion(Criterion):
    """Bad means that the groups of processes that grew are nearer to their size at the bad end."""

    def __init__(self, good: Side, bad: Side) -> None:
        self._good, self._bad = good, bad
        risen = [pair for pair in counted_pairs(pairs_of(good, bad)) if pair.total_bytes > 0]
        self._names = {name for pair in risen for name in self._names_of(pair)}
        lead, shift = risen[0].change, risen[0].shift
        sizes = lead.after_bytes or 0, lead.before_bytes or 0
        after, before = sizes if shift.statistic == "median" else (shift.after, shift.before)
        self.text = f"{lead.name} nearer to {format_size(after)} than to {format_size(before)}"

    @staticmethod
    def _names_of(pair: RolePair) -> set[str]:
        return {pair.change.name, pair.change.before_name or pair.change.name}

    def rise_bytes(self, before: Side, after: Side) -> float:
        """Return how much those groups, or the job's peak, gained between two runs."""
        if WHOLE_JOB in self._names:
            return (after.report.peak_bytes or 0) - (before.report.peak_bytes or 0)
        pairs, names = pairs_of(before, after), {*self._names, WHOLE_JOB}
        return sum(pair.total_bytes for pair in pairs if names & self._names_of(pair))

    def position(self, side: Side) -> tuple[float, str]:
        above, below = self.rise_bytes(self._good, side), self.rise_bytes(side, self._bad)
        span = max(0, above) + max(0, below)
        return max(0, above) / span if span else 0.5, f"{format_change(above)} from the good end"


class PeakCriterion(LevelCriterion):
    """Bad means that the job's peak is nearer to the bad end's."""

    def __init__(self, good: Side, bad: Side) -> None:
        self._good, self._bad, self._names = good, bad, {WHOLE_JOB}
        before, after = (format_size(each.report.peak_bytes or 0) for each in (good, bad))
        self.text = f"the job's peak nearer to {after} than to {before}"


def learn(good: Side, bad: Side) -> Criterion | None:
    """Return what makes `bad` worse than `good`, or None if it is no worse."""
    comparison = compare(good, bad)
    if problems := comparison.new_problems or comparison.worse_problems:
        return ProblemCriterion(good, bad, problems)
    if comparison.verdict != "regression":
        return None
    if comparison.breakdown and comparison.breakdown.subject == "peak":
        return PeakCriterion(good, bad)
    has_risen = any(pair.total_bytes > 0 for pair in counted_pairs(pairs_of(good, bad)))
    return LevelCriterion(good, bad) if has_risen else None
