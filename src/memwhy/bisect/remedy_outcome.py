"""What one run with a cure shows, beside the run without it."""

import math
from dataclasses import replace

from memwhy.comparison import standing
from memwhy.comparison.cured import growths_like, outcomes, successors
from memwhy.comparison.problems import pace
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.report import Finding
from memwhy.model.trying import CureOutcome, CureTrial
from memwhy.units import format_time

# A run has not done the job's work if it made under this share of the steps or of the run's length.
LEAST_WORK_SHARE = 0.6
# Without steps, CPU time has to show that. A cure may save most of it, by sparing page faults, so
# a run also counts if the problem's line still allocates.
LEAST_CPU_SHARE, LEAST_JUDGED_CPU_MS, START_UP_SHARE = 0.25, 50, 0.25
# Growth has changed if it is this many times as fast, or as slow.
CHANGED_FACTOR = 1.5


def growth_of(side: Side, problem: Finding) -> float | None:
    """Per second, of all the processes that have this problem. None if the run cannot say."""
    rates = [each.bytes_per_second or 0 for each in growths_like(problem, side)]
    return sum(rates) if rates or side.report.verdict != "inconclusive" else None


def _cpu_ms(side: Side, since_share: float = 0) -> float:
    since_s = since_share * side.recording.duration_s
    used = (process.memory.cpu_ms for process in side.job.processes)
    return sum(x.peak - x.at(since_s) * (0 < x.start_s[0] < since_s) for x in used if len(x))


def _steps(side: Side) -> float:
    return side.job.steps.peak if side.job.steps else 0


def _cpu_ratio(first: Side, side: Side) -> float | None:
    """For each step, or for the whole job if both ended by themselves, or else for each second."""

    def cost(each: Side) -> float:
        if _steps(first) and _steps(side):
            return _cpu_ms(each) / _steps(each)
        is_whole = first.report.ending.how == side.report.ending.how == "success"
        return _cpu_ms(each) / (1 if is_whole else each.recording.duration_s or 1)

    return round(cost(side) / cost(first), 2) if cost(first) else None


def _still_allocates(problem: Finding, side: Side) -> bool:
    """Whether the blocks of the problem's line come and go in the later half of the run."""
    lines = {(x.caller.function, x.caller.line) for x in problem.sites[:1] if x.caller}
    for shares in (process.sites for process in side.job.processes):
        own = [
            at
            for at, x in enumerate(shares.sites)
            if x.caller and (x.caller.function, x.caller.line) in lines
        ]
        if len({*shares.series(own).between(side.recording.duration_s / 2, math.inf).low}) > 2:
            return True
    return False


def _less_work(problem: Finding, first: Side, side: Side) -> str | None:
    if _steps(first):
        is_short = _steps(side) < LEAST_WORK_SHARE * _steps(first)
        return f"it made {_steps(side):,.0f} steps, of {_steps(first):,.0f}" if is_short else None
    usual_s, own_s = first.recording.duration_s, side.recording.duration_s
    if own_s < LEAST_WORK_SHARE * usual_s:
        return f"it ended after {format_time(own_s)}, of {format_time(usual_s)}"
    usual_ms, own_ms = (_cpu_ms(each, START_UP_SHARE) for each in (first, side))
    is_idle = usual_ms > LEAST_JUDGED_CPU_MS and own_ms < LEAST_CPU_SHARE * usual_ms
    is_idle = is_idle and not _still_allocates(problem, side)
    return f"it took only {own_ms / usual_ms:.0%} of the CPU time" if is_idle else None


def _outcome(problem: Finding, first: Side, side: Side) -> tuple[CureOutcome, str]:
    comparison, [own] = compare(first, side), outcomes([problem], first, side)
    if comparison.new_problems:
        return "worse", comparison.summary
    is_problem = problem.severity == "problem"
    if is_problem and own.outcome == "cannot-tell":
        return "unclear", own.reason
    if is_problem and own.outcome == "cured":
        # An allocator that takes it all at once has no growth, and is no cure.
        return (
            ("worse", comparison.summary)
            if _has_higher_peak(first, side)
            else ("cured", own.reason)
        )
    was = pace(first, problem)
    now = max((pace(side, each) for each in successors(problem, side)), default=0)
    if was and now and not 1 / CHANGED_FACTOR < now / was < CHANGED_FACTOR:
        return "better" if now < was else "worse", own.reason
    by_verdict: dict[str, CureOutcome] = {
        "improvement": "better",
        "regression": "worse",
        "same": "same",
    }
    outcome = by_verdict.get(comparison.verdict, "unclear")
    return outcome, own.reason if is_problem and outcome == "same" else comparison.summary


def _has_higher_peak(first: Side, side: Side) -> bool:
    """A job that was killed for its size had not reached its peak."""
    is_higher = (side.report.peak_bytes or 0) > CHANGED_FACTOR * (first.report.peak_bytes or 0)
    return is_higher and first.report.ending.how != "out-of-memory"


def judged(trial: CureTrial, problem: Finding, first: Side, side: Side, words: str) -> CureTrial:
    """`words` are the last that the job printed."""
    trial = replace(
        trial,
        runs=trial.runs + 1,
        peak_bytes=side.report.peak_bytes,
        bytes_per_second=growth_of(side, problem),
        cpu_ratio=_cpu_ratio(first, side),
    )
    if why := standing.doubt(side):
        return replace(trial, outcome="failed", detail=f"{why} {words}".strip())
    if side.report.ending.how != "out-of-memory" and (why := _less_work(problem, first, side)):
        return replace(trial, outcome="failed", detail=f"It did less work: {why}. {words}".strip())
    outcome, detail = _outcome(problem, first, side)
    return replace(trial, outcome=outcome, detail=detail)


def is_close_call(trial: CureTrial, problem: Finding, side: Side) -> bool:
    """Whether another run could well come out differently."""
    floor = side.report.detection_floor_bytes_per_second or 0
    each = (problem.bytes_per_second or 0) / len(problem.processes or " ")
    is_barely_cured = trial.outcome == "cured" and 0 < each < 2 * floor
    return is_barely_cured or trial.outcome in ("better", "unclear")
