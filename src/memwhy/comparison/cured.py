"""Whether each problem of the first run is cured in the second."""

from collections.abc import Iterator, Sequence

from memwhy.comparison.problems import is_like, pace
from memwhy.comparison.side import Side
from memwhy.comparison.standing import doubt_beside
from memwhy.diagnose.detection import detection_floor
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.comparison import CureState, ProblemOutcome
from memwhy.model.report import Finding
from memwhy.units import format_time

Answer = tuple[CureState, str]


def _place_of(finding: Finding) -> object:
    """What an edit leaves as it was, unlike a line's number."""
    holder = next((each for each in finding.holders[:1] if each.state == "kept"), None)
    caller = finding.sites[0].caller if finding.sites else None
    return holder.path[0] if holder else caller and (caller.function, caller.source)


def _is_another(problem: Finding, later: Finding) -> bool:
    """Whether it has another holder, or is far slower and is not the same line's leak."""
    names = [
        ["".join(x.path[:1]) for x in each.holders if x.state == "kept"]
        for each in (problem, later)
    ]
    if all(names):
        return names[0][0] not in names[1]
    is_slight = (later.bytes_per_second or 0) < MINOR_SHARE * (problem.bytes_per_second or 0)
    return is_slight and (problem.kind != "leak" or _place_of(later) != _place_of(problem))


def growths_like(problem: Finding, after: Side) -> list[Finding]:
    """The second run's findings of that kind, or of any growth in that memory."""
    alike = (each for each in after.report.findings if is_like(each, problem))
    return [each for each in alike if each.kind not in ("levelled-off", "filling-reserve")]


def successors(problem: Finding, after: Side) -> list[Finding]:
    """The findings of the second run that may be this problem."""
    return [each for each in growths_like(problem, after) if not _is_another(problem, each)]


def _rate_text(side: Side, rate: float) -> str:
    return pace_phrase(side.job, rate, "")


def _pace_text(side: Side, finding: Finding) -> str:
    text, count = _rate_text(side, pace(side, finding)), len(finding.processes)
    return f"a mean of {text} in each of {count:,} processes" if count > 1 else text


def _of_growth(problem: Finding, before: Side, after: Side) -> Answer:
    if before.recording.in_steps != after.recording.in_steps:
        return "cannot-tell", "One side is counted in steps, and the other in seconds."
    if not after.job.is_long_enough:
        return "cannot-tell", "The second run is too short to show growth."
    was, floor = pace(before, problem), detection_floor(after.job.while_running).rate
    if floor >= was:
        return "cannot-tell", (
            f"It grew by {_pace_text(before, problem)}, and the second run would have shown only "
            f"{_rate_text(after, floor)} or more. Record that for longer."
        )
    rest = max((pace(after, each) for each in growths_like(problem, after)), default=0)
    now = (
        f"Other growth of {_rate_text(after, rest)} remains."
        if rest
        else f"Now any steady leak above {_rate_text(after, floor)} would have shown."
    )
    return "cured", f"It grew by {_pace_text(before, problem)}. {now}"


def _of_event(before: Side, after: Side) -> Answer:
    """A death, or memory that was taken at once."""
    length_s = before.recording.duration_s
    if after.report.ending.how == "success" or after.recording.duration_s >= length_s:
        return "cured", "It does not happen in the second run."
    return "cannot-tell", f"The second run ended before the {format_time(length_s)} of the first."


def _answer(problem: Finding, before: Side, after: Side) -> Answer:
    left = successors(problem, after)
    still = [x for x in left if x.severity == "problem" or x.kind != UNSETTLED]
    if same := [x for x in still if x.severity == "problem" or _place_of(x) == _place_of(problem)]:
        fastest = max(same, key=lambda each: pace(after, each))
        if not pace(after, fastest):
            return "not-cured", "It is still there."
        return "not-cured", f"It still grows, by {_pace_text(after, fastest)}."
    if any(each.kind == UNSETTLED for each in left):
        return (
            "cannot-tell",
            "The second run has growth that has not settled. Record it for longer.",
        )
    if after.report.ending.how == "out-of-memory":
        return "cannot-tell", "The second run ran out of memory."
    if why := doubt_beside(after, before):
        return "cannot-tell", why
    return _of_growth(problem, before, after) if pace(before, problem) else _of_event(before, after)


def outcomes(problems: Sequence[Finding], before: Side, after: Side) -> Iterator[ProblemOutcome]:
    """`problems` are findings of the first run."""
    for problem in problems:
        state, reason = _answer(problem, before, after)
        yield ProblemOutcome(summary=problem.summary, outcome=state, reason=reason)
