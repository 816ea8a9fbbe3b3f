"""The rule of `memwhy check`."""

from dataclasses import dataclass

from memwhy.comparison import standing
from memwhy.comparison.peaks import cause_of
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.comparison import Comparison, PeakChange
from memwhy.model.report import Finding, Report, ReportedSite
from memwhy.units import format_size

PASSED, FAILED, UNDECIDED = 0, 1, 2


@dataclass(frozen=True)
class Reason:
    word: str
    text: str
    sites: tuple[ReportedSite, ...] = ()


@dataclass(frozen=True)
class Gate:
    status: int
    reasons: tuple[Reason, ...]


def _problem(finding: Finding) -> Reason:
    return Reason(finding.kind, finding.summary, finding.sites)


def _regression(comparison: Comparison) -> Reason:
    return Reason("regression", comparison.summary, comparison.sites)


def _over(text: str, report: Report, peak: PeakChange | None) -> Reason:
    """With a baseline, the lines that rose tell more than those that are largest."""
    if peak and (cause := cause_of(peak)):
        text += f" The baseline's was {format_size(peak.before_bytes)}.{cause}"
        return Reason("peak", text, peak.sites)
    return Reason("peak", text, report.peak_sites)


def _undecided(word: str, text: str, way_out: str) -> Gate:
    return Gate(UNDECIDED, (Reason(word, text), Reason("next", way_out)))


def check(side: Side, max_peak_bytes: int | None, baseline: Side | None) -> Gate:
    """What was seen can fail a run however it ended. Only a whole run can pass."""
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
            failures.append(_over(text, report, comparison.peak if comparison else None))
        else:
            passes.append(Reason("peak", text))
    if comparison and comparison.verdict == "regression":
        failures.append(_regression(comparison))
    if failures:
        return Gate(FAILED, tuple(failures))
    if why := standing.doubt(side):
        return _undecided("run", f"{why} Its figures may be too low.", standing.way_out(side))
    if comparison and comparison.verdict == "inconclusive":
        way_out = "Compare two whole runs of the same job."
        return _undecided("baseline", comparison.summary, way_out)
    if max_peak_bytes and not report.peak_bytes:
        way_out = "Give a recording, or text with the job's sizes."
        return _undecided("peak", "There is no peak to hold to --max-peak.", way_out)
    if max_peak_bytes and (why := standing.peak_to_come(side, max_peak_bytes)):
        text = f"{why} Its peak of {format_size(report.peak_bytes or 0)} is only a lower bound."
        return _undecided("peak", text, "Record the whole job, until it ends or levels off.")
    if report.verdict == "inconclusive" and not (max_peak_bytes or baseline):
        way_out = "Record for longer, or give --max-peak or --baseline."
        return _undecided(report.verdict, report.summary, way_out)
    if comparison:
        passes.append(Reason(comparison.verdict, comparison.summary))
    if report.ending.how == "running":
        passes.append(Reason("so far", "The job was still running at the last reading."))
    return Gate(PASSED, tuple(passes))
