"""Says whether each problem of the first run is cured in the second.

A problem's absence is not enough. It is cured only if the second run was long and quiet enough to
have shown it. Otherwise the answer is "cannot-tell".
"""

from collections.abc import Iterator, Sequence

from memwhy.comparison.problems import instance_rate, is_like
from memwhy.comparison.side import Side
from memwhy.comparison.validity import why_invalid_beside
from memwhy.diagnose.detection import detection_floor
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.comparison import CureState, ProblemOutcome
from memwhy.model.report import Finding
from memwhy.units import format_time

# The answer for one problem, and its reason in words.
_CureAnswer = tuple[CureState, str]


def _origin_of(finding: Finding) -> object:
    """Return a finding's holder or else its line's text, which outlast edits as numbers do not."""
    holder = next((each for each in finding.holders[:1] if each.state == "kept"), None)
    caller = finding.sites[0].caller if finding.sites else None
    return holder.path[0] if holder else caller and (caller.function, caller.source)


def _is_another(problem: Finding, later: Finding) -> bool:
    """Whether a finding of the second run is a different problem.

    It is if it has another holder or, where holders are not known, is far slower and is not the
    same line's leak.
    """
    names = [
        ["".join(x.path[:1]) for x in each.holders if x.state == "kept"]
        for each in (problem, later)
    ]
    if all(names):
        return names[0][0] not in names[1]
    is_slight = (later.bytes_per_second or 0) < MINOR_SHARE * (problem.bytes_per_second or 0)
    return is_slight and (problem.kind != "leak" or _origin_of(later) != _origin_of(problem))


def growths_like(problem: Finding, after: Side) -> list[Finding]:
    """Return the second run's findings of the problem's kind, or of growth in the same memory."""
    alike = (each for each in after.report.findings if is_like(each, problem))
    return [each for each in alike if each.kind not in ("levelled-off", "filling-reserve")]


def successors(problem: Finding, after: Side) -> list[Finding]:
    """Return the findings of the second run that may be this problem."""
    return [each for each in growths_like(problem, after) if not _is_another(problem, each)]


def _rate_text(side: Side, rate: float) -> str:
    return pace_phrase(side.job, rate, "")


def _finding_rate_text(side: Side, finding: Finding) -> str:
    text, count = _rate_text(side, instance_rate(side, finding)), len(finding.processes)
    return f"a mean of {text} in each of {count:,} processes" if count > 1 else text


def _answer_for_growth(problem: Finding, before: Side, after: Side) -> _CureAnswer:
    """Answer for a problem of growth that the second run does not show."""
    if before.recording.in_steps != after.recording.in_steps:
        return "cannot-tell", "One side is counted in steps, and the other in seconds."
    if not after.job.is_long_enough:
        return "cannot-tell", "The second run is too short to show growth."
    was, floor = instance_rate(before, problem), detection_floor(after.job.while_running).rate
    if floor >= was:
        return "cannot-tell", (
            f"It grew by {_finding_rate_text(before, problem)}, and the second run would have "
            f"shown only {_rate_text(after, floor)} or more. Record that for longer."
        )
    rest = max((instance_rate(after, each) for each in growths_like(problem, after)), default=0)
    now = (
        f"Other growth of {_rate_text(after, rest)} remains."
        if rest
        else f"Now any steady leak above {_rate_text(after, floor)} would have shown."
    )
    return "cured", f"It grew by {_finding_rate_text(before, problem)}. {now}"


def _answer_for_event(before: Side, after: Side) -> _CureAnswer:
    """Answer for a death, or memory taken at once, that the second run does not show."""
    length_s = before.recording.duration_s
    if after.report.ending.how == "success" or after.recording.duration_s >= length_s:
        return "cured", "It does not happen in the second run."
    return "cannot-tell", f"The second run ended before the {format_time(length_s)} of the first."


def _answer(problem: Finding, before: Side, after: Side) -> _CureAnswer:
    left = successors(problem, after)
    still = [x for x in left if x.severity == "problem" or x.kind != UNSETTLED]
    if same := [
        x for x in still if x.severity == "problem" or _origin_of(x) == _origin_of(problem)
    ]:
        fastest = max(same, key=lambda each: instance_rate(after, each))
        if not instance_rate(after, fastest):
            return "not-cured", "It is still there."
        return "not-cured", f"It still grows, by {_finding_rate_text(after, fastest)}."
    if any(each.kind == UNSETTLED for each in left):
        return (
            "cannot-tell",
            "The second run has growth that has not settled. Record it for longer.",
        )
    if after.report.ending.how == "out-of-memory":
        return "cannot-tell", "The second run ran out of memory."
    if why := why_invalid_beside(after, before):
        return "cannot-tell", why
    return (
        _answer_for_growth(problem, before, after)
        if instance_rate(before, problem)
        else _answer_for_event(before, after)
    )


def outcomes(problems: Sequence[Finding], before: Side, after: Side) -> Iterator[ProblemOutcome]:
    """Yield what became of each of `problems`, which are findings of the first run."""
    for problem in problems:
        state, reason = _answer(problem, before, after)
        yield ProblemOutcome(summary=problem.summary, outcome=state, reason=reason)
