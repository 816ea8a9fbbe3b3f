"""Decides `memwhy check`: whether a run passes, fails, or cannot be decided.

Whatever was seen can fail a run, however the run ended. But a run passes only if it was recorded
whole, and could have shown each thing that was asked about.
"""

from dataclasses import dataclass

from memwhy.comparison import validity
from memwhy.comparison.gpus import most_on_one_gpu
from memwhy.comparison.peaks import cause_of
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.decide import State
from memwhy.diagnose.detection import detection_floor
from memwhy.diagnose.findings.next_steps import longer_run
from memwhy.diagnose.judge import causes_of
from memwhy.model.comparison import Comparison, PeakChange
from memwhy.model.report import Finding, Report, ReportedSite
from memwhy.units import HOUR_S, format_size, format_time

PASSED, FAILED, UNDECIDED = 0, 1, 2  # the command's exit statuses
# The length of run that is advised has this margin. The detection floor is only found roughly, and
# the next run may be a little noisier.
LENGTH_MARGIN = 1.5


@dataclass(frozen=True)
class Reason:
    """One line of the answer: a label, a sentence, and the sites to show under it."""

    word: str
    text: str
    sites: tuple[ReportedSite, ...] = ()


@dataclass(frozen=True)
class Gate:
    """The exit status of `check`, and the reasons for it."""

    status: int
    reasons: tuple[Reason, ...]


def _problem(finding: Finding) -> Reason:
    return Reason(finding.kind, finding.summary, finding.sites)


def _regression(comparison: Comparison) -> Reason:
    sites = comparison.breakdown.sites if comparison.breakdown else ()
    return Reason("regression", comparison.summary, sites)


def _peak_over_limit(text: str, report: Report, peak: PeakChange | None) -> Reason:
    """Return the reason for a peak that is over its limit.

    With a baseline, the lines that rose are shown, since they tell more than those that are
    largest.
    """
    if peak and (cause := cause_of(peak)):
        text += f" The baseline's was {format_size(peak.before_bytes)}.{cause}"
        return Reason("peak", text, peak.sites)
    return Reason("peak", text, report.peak_sites)


def _undecided(word: str, text: str, way_out: str) -> Gate:
    return Gate(UNDECIDED, (Reason(word, text), Reason("next", way_out)))


def _hourly(bytes_per_second: float) -> str:
    """Format a rate per hour, so that rates that are compared have one unit."""
    return f"{format_size(bytes_per_second * HOUR_S)} an hour"


def _slow_growth(side: Side) -> tuple[float, tuple[ReportedSite, ...]]:
    """Return the rate and sites of steady, unbounded growth that is too slow to be a problem."""
    accounts = [
        account
        for cause in causes_of(side.job.while_running)
        for account, decision in cause.decisions.items()
        if decision.state in (State.SLIGHT, State.HARMLESS)
        if account.rate.is_steady and account.is_repeated
    ]
    sites = report_sites((account.process, account.sites) for account in accounts)
    return sum(account.rate.mid for account in accounts), sites


def _growth_unknown(side: Side, max_growth: float) -> Gate | None:
    """Return an undecided gate if the run could not have shown growth at `max_growth`."""
    job, report = side.job.while_running, side.report
    if job.recording.in_steps:
        text = "The text has steps and no times, so it has no rate to hold to --max-growth."
        return _undecided("growth", text, "Give a recording, or a series with times.")
    if report.verdict != "healthy":
        return _undecided(report.verdict, report.summary, f"To settle that, {longer_run(job)}.")
    floor = detection_floor(job)
    if floor.rate <= max_growth:
        return None
    text = (
        f"A leak of {_hourly(max_growth)} would not have shown: the slowest that would is "
        f"{_hourly(floor.rate)}."
    )
    length = format_time(LENGTH_MARGIN * floor.span_s * floor.rate / max_growth)
    verb = "Give it enough work to run" if job.ends_by_itself else "Record"
    return _undecided("growth", text, f"{verb} for {length} or more.")


def check(
    side: Side,
    max_peak_bytes: int | None,
    baseline: Side | None,
    max_growth: float | None = None,
    max_gpu_bytes: int | None = None,
) -> Gate:
    """Judge a run by its own report, and by each limit that is not None.

    `max_growth` is in bytes per second. A regression from `baseline` fails too.
    """
    report = side.report
    failures = [_problem(each) for each in report.findings if each.severity == "problem"]
    passes = [Reason(report.verdict, report.summary)]
    comparison = compare(baseline, side) if baseline else None
    if max_peak_bytes and report.peak_bytes:
        is_over = report.peak_bytes > max_peak_bytes
        text = (
            f"The peak of {format_size(report.peak_bytes)} is {'over' if is_over else 'within'} "
            f"the limit of {format_size(max_peak_bytes)}."
        )
        if is_over:
            failures.append(_peak_over_limit(text, report, comparison.peak if comparison else None))
        else:
            passes.append(Reason("peak", text))
    if max_gpu_bytes and (gpu_bytes := most_on_one_gpu(report)):
        is_over = gpu_bytes > max_gpu_bytes
        text = (
            f"The job took {format_size(gpu_bytes)} of one GPU, which is "
            f"{'over' if is_over else 'within'} the limit of {format_size(max_gpu_bytes)}."
        )
        largest = max(report.gpu_shares, key=lambda share: share.known_bytes, default=None)
        sites = largest.sites if largest and is_over else ()
        (failures if is_over else passes).append(Reason("gpu", text, sites))
    if max_growth and not side.recording.in_steps:
        rate, sites = _slow_growth(side)
        limit = f"the limit of {_hourly(max_growth)}"
        if rate > max_growth:
            text = f"The job gains {_hourly(rate)}, which is over {limit}."
            failures.append(Reason("growth", text, sites))
        else:
            passes.append(Reason("growth", f"Its growth is within {limit}."))
    if comparison and comparison.verdict == "regression":
        failures.append(_regression(comparison))
    if failures:
        return Gate(FAILED, tuple(failures))
    if why := validity.why_invalid(side):
        return _undecided("run", f"{why} Its figures may be too low.", validity.way_out(side))
    if comparison and comparison.verdict == "inconclusive":
        way_out = "Compare two whole runs of the same job."
        return _undecided("baseline", comparison.summary, way_out)
    if max_peak_bytes and not report.peak_bytes:
        way_out = "Give a recording, or text with the job's sizes."
        return _undecided("peak", "There is no peak to hold to --max-peak.", way_out)
    if max_peak_bytes and (why := validity.peak_to_come(side, max_peak_bytes)):
        text = f"{why} Its peak of {format_size(report.peak_bytes or 0)} is only a lower bound."
        return _undecided("peak", text, "Record the whole job, until it ends or levels off.")
    if max_gpu_bytes and not most_on_one_gpu(report):
        way_out = "Record it on a GPU whose driver shows each process, or with PyTorch."
        return _undecided("gpu", "There is no GPU memory to hold to --max-gpu.", way_out)
    if max_gpu_bytes and report.verdict != "healthy" and report.ending.how != "success":
        return _undecided("gpu", report.summary, f"To settle that, {longer_run(side.job)}.")
    if max_growth and (unknown := _growth_unknown(side, max_growth)):
        return unknown
    if report.verdict == "inconclusive" and not (max_peak_bytes or max_gpu_bytes or baseline):
        way_out = f"Give --max-peak or --baseline, or {longer_run(side.job)}."
        return _undecided(report.verdict, report.summary, way_out)
    if comparison:
        passes.append(Reason(comparison.verdict, comparison.summary))
    if report.ending.how == "running":
        passes.append(Reason("so far", "The job was still running at the last reading."))
    return Gate(PASSED, tuple(passes))
