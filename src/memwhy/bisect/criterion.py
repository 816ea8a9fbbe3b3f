"""What "bad" means, learnt from the two ends of a search."""

from abc import ABC, abstractmethod

from memwhy.comparison.groups import WHOLE_JOB, Pair, pairs_of
from memwhy.comparison.problems import is_like, pace
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare, counted_pairs
from memwhy.model.report import Finding
from memwhy.units import format_change, format_rate, format_size

# A trial's place is 0 at the good end and 1 at the bad one. Between these it is too close to call.
GOOD_BELOW, BAD_ABOVE = 0.35, 0.65


class Criterion(ABC):
    text: str

    @abstractmethod
    def place(self, side: Side) -> tuple[float, str]:
        """Where a trial lies between the ends, and what was seen in it."""

    def is_shown_by(self, side: Side) -> bool:
        """Whether even a trial that failed has shown the fault."""
        return False


def _line(finding: Finding) -> object:
    caller = finding.sites[0].caller if finding.sites else None
    return caller and (caller.function, caller.source)


class Problem(Criterion):
    def __init__(self, good: Side, bad: Side, findings: tuple[Finding, ...]) -> None:
        self._findings = findings
        self._lead = next((each for each in findings if pace(bad, each)), findings[0])
        self._paces = self._pace(good), pace(bad, self._lead)
        self._is_new_kind = not self._like(good)
        self.text = f"a finding of {findings[0].kind} in {findings[0].memory} memory"

    def _like(self, side: Side) -> list[Finding]:
        problems = [each for each in side.report.findings if each.severity == "problem"]
        return [each for each in problems if any(is_like(each, one) for one in self._findings)]

    def _pace(self, side: Side) -> float:
        paces = [pace(side, each) for each in side.report.findings if is_like(each, self._lead)]
        return max(paces, default=0)

    def place(self, side: Side) -> tuple[float, str]:
        (low, high), like, own = self._paces, self._like(side), self._pace(side)
        place = (own - low) / (high - low) if high > low else 0
        for finding in like if self._is_new_kind else ():
            # Another release may run the same faulty line far more slowly.
            if not pace(side, finding) or (_line(finding) and _line(finding) == _line(self._lead)):
                place = max(place, 1)
        seen = like[0].kind if like else f"no {self._findings[0].kind}"
        return place, seen + f", {format_rate(own)}" * bool(own)

    def is_shown_by(self, side: Side) -> bool:
        return bool(self._like(side)) and self.place(side)[0] > BAD_ABOVE


class Level(Criterion):
    def __init__(self, good: Side, bad: Side) -> None:
        self._good, self._bad = good, bad
        risen = [pair for pair in counted_pairs(pairs_of(good, bad)) if pair.total_bytes > 0]
        self._names = {name for pair in risen for name in self._names_of(pair)}
        lead, shift = risen[0].change, risen[0].shift
        sizes = lead.after_bytes or 0, lead.before_bytes or 0
        after, before = sizes if shift.statistic == "median" else (shift.after, shift.before)
        self.text = f"{lead.name} nearer to {format_size(after)} than to {format_size(before)}"

    @staticmethod
    def _names_of(pair: Pair) -> set[str]:
        return {pair.change.name, pair.change.before_name or pair.change.name}

    def rise_bytes(self, before: Side, after: Side) -> float:
        if WHOLE_JOB in self._names:
            return (after.report.peak_bytes or 0) - (before.report.peak_bytes or 0)
        pairs, names = pairs_of(before, after), {*self._names, WHOLE_JOB}
        return sum(pair.total_bytes for pair in pairs if names & self._names_of(pair))

    def place(self, side: Side) -> tuple[float, str]:
        above, below = self.rise_bytes(self._good, side), self.rise_bytes(side, self._bad)
        span = max(0, above) + max(0, below)
        return max(0, above) / span if span else 0.5, f"{format_change(above)} from the good end"


def learn(good: Side, bad: Side) -> Criterion | None:
    """None if the bad end is no worse."""
    comparison = compare(good, bad)
    if problems := comparison.new_problems or comparison.worse_problems:
        return Problem(good, bad, problems)
    has_risen = any(pair.total_bytes > 0 for pair in counted_pairs(pairs_of(good, bad)))
    return Level(good, bad) if comparison.verdict == "regression" and has_risen else None
