"""Judges one run of `memwhy try` against the baseline, which is the run without a cure.

A run that used less memory because it did less work must not pass for a cure, so the work is
checked first: by the job's steps if it marks them, and else by its length and CPU time.
"""

import math
from dataclasses import replace

from memwhy.comparison import validity
from memwhy.comparison.cured import growths_like, outcomes, successors
from memwhy.comparison.problems import instance_rate
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.report import Finding
from memwhy.model.trying import CureOutcome, CureTrial
from memwhy.units import format_time

# A run has not done the job's work if it made under this share of the steps or of the run's length.
LEAST_WORK_SHARE = 0.6
# Without steps, a run is taken for idle under this share of the baseline's CPU time. A cure may
# save that much by sparing page faults, so a run counts anyway if the problem's line stays busy.
LEAST_CPU_SHARE = 0.25
# Less CPU time than this is a few clock ticks, which cannot be compared.
LEAST_JUDGED_CPU_MS = 50
# The CPU time of this first share of a run is left out, as even an idle job has to start up.
START_UP_SHARE = 0.25
# Growth has changed if it is this many times as fast, or as slow.
CHANGED_FACTOR = 1.5
# A leak that was under this many times the run's detection floor might only have been missed.
FLOOR_MARGIN = 2


def growth_of(side: Side, problem: Finding) -> float | None:
    """Return the bytes per second of all processes with this problem, or None if it is unknown."""
    rates = [each.bytes_per_second or 0 for each in growths_like(problem, side)]
    return sum(rates) if rates or side.report.verdict != "inconclusive" else None


def _cpu_ms(side: Side, since_share: float = 0) -> float:
    """Return the job's CPU time after the first `since_share` of the run."""
    since_s = since_share * side.recording.duration_s
    used = (process.memory.cpu_ms for process in side.job.processes)
    return sum(
        x.peak - (x.at(since_s) if 0 < x.start_s[0] < since_s else 0) for x in used if len(x)
    )


def _steps(side: Side) -> float:
    return side.job.steps.peak if side.job.steps else 0


def _cpu_ratio(baseline: Side, side: Side) -> float | None:
    """Return the run's CPU time as a multiple of the baseline's.

    That is per step if both have steps, in all if both ended by themselves, and otherwise per
    second.
    """

    def cost(each: Side) -> float:
        if _steps(baseline) and _steps(side):
            return _cpu_ms(each) / _steps(each)
        is_whole = baseline.report.ending.how == side.report.ending.how == "success"
        return _cpu_ms(each) / (1 if is_whole else each.recording.duration_s or 1)

    return round(cost(side) / cost(baseline), 2) if cost(baseline) else None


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


def _less_work(problem: Finding, baseline: Side, side: Side) -> str | None:
    """Return the evidence that a run did less work than the baseline, if there is any."""
    if _steps(baseline):
        is_short = _steps(side) < LEAST_WORK_SHARE * _steps(baseline)
        return (
            f"it made {_steps(side):,.0f} steps, of {_steps(baseline):,.0f}" if is_short else None
        )
    usual_s, own_s = baseline.recording.duration_s, side.recording.duration_s
    if own_s < LEAST_WORK_SHARE * usual_s:
        return f"it ended after {format_time(own_s)}, of {format_time(usual_s)}"
    usual_ms, own_ms = (_cpu_ms(each, START_UP_SHARE) for each in (baseline, side))
    is_idle = usual_ms > LEAST_JUDGED_CPU_MS and own_ms < LEAST_CPU_SHARE * usual_ms
    is_idle = is_idle and not _still_allocates(problem, side)
    return f"it took only {own_ms / usual_ms:.0%} of the CPU time" if is_idle else None


def _outcome(problem: Finding, baseline: Side, side: Side) -> tuple[CureOutcome, str]:
    """Return the outcome of a run that did all its work, and the reason in words."""
    comparison, [own] = compare(baseline, side), outcomes([problem], baseline, side)
    if comparison.new_problems:
        return "worse", comparison.summary
    is_problem = problem.severity == "problem"
    if is_problem and own.outcome == "cannot-tell":
        return "unclear", own.reason
    if is_problem and own.outcome == "cured":
        # An allocator that takes all the memory at once shows no growth, but is no cure.
        return (
            ("worse", comparison.summary)
            if _has_higher_peak(baseline, side)
            else ("cured", own.reason)
        )
    was = instance_rate(baseline, problem)
    now = max((instance_rate(side, each) for each in successors(problem, side)), default=0)
    if was and now and not 1 / CHANGED_FACTOR < now / was < CHANGED_FACTOR:
        return "better" if now < was else "worse", own.reason
    by_verdict: dict[str, CureOutcome] = {
        "improvement": "better",
        "regression": "worse",
        "same": "same",
    }
    outcome = by_verdict.get(comparison.verdict, "unclear")
    return outcome, own.reason if is_problem and outcome == "same" else comparison.summary


def _has_higher_peak(baseline: Side, side: Side) -> bool:
    """Whether the run's peak is far above the baseline's.

    A baseline that ran out of memory had not reached its peak, so nothing counts as higher.
    """
    is_higher = (side.report.peak_bytes or 0) > CHANGED_FACTOR * (baseline.report.peak_bytes or 0)
    return is_higher and baseline.report.ending.how != "out-of-memory"


def judged(
    trial: CureTrial, problem: Finding, baseline: Side, side: Side, output: str
) -> CureTrial:
    """Return `trial` with the outcome and figures of its run, `side`.

    `output` is the end of the job's output.
    """
    trial = replace(
        trial,
        runs=trial.runs + 1,
        peak_bytes=side.report.peak_bytes,
        bytes_per_second=growth_of(side, problem),
        cpu_ratio=_cpu_ratio(baseline, side),
    )
    if why := validity.why_invalid(side):
        return replace(trial, outcome="failed", detail=f"{why} {output}".strip())
    if side.report.ending.how != "out-of-memory" and (why := _less_work(problem, baseline, side)):
        return replace(trial, outcome="failed", detail=f"It did less work: {why}. {output}".strip())
    outcome, detail = _outcome(problem, baseline, side)
    return replace(trial, outcome=outcome, detail=detail)


def is_close_call(trial: CureTrial, problem: Finding, side: Side) -> bool:
    """Whether another run could well come out differently."""
    floor = side.report.detection_floor_bytes_per_second or 0
    rate = (problem.bytes_per_second or 0) / max(1, len(problem.processes))
    is_barely_cured = trial.outcome == "cured" and 0 < rate < FLOOR_MARGIN * floor
    return is_barely_cured or trial.outcome in ("better", "unclear")
