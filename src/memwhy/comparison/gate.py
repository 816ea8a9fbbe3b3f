"""The rule of `memwhy check`."""

from dataclasses import dataclass

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.comparison import Comparison
from memwhy.model.report import Finding, ReportedSite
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


def check(side: Side, max_peak_bytes: int | None, baseline: Side | None) -> Gate:
    report = side.report
    failures = [_problem(each) for each in report.findings if each.severity == "problem"]
    passes = [Reason(report.verdict, report.summary)]
    if max_peak_bytes and report.peak_bytes:
        is_over = report.peak_bytes > max_peak_bytes
        text = (
            f"The peak of {format_size(report.peak_bytes)} is {'over' if is_over else 'within'} "
            f"the limit of {format_size(max_peak_bytes)}."
        )
        (failures if is_over else passes).append(Reason("peak", text, report.peak_sites * is_over))
    if baseline:
        comparison = compare(baseline, side)
        if comparison.verdict == "regression":
            failures.append(_regression(comparison))
        passes.append(Reason(comparison.verdict, comparison.summary))
    if failures:
        return Gate(FAILED, tuple(failures))
    if max_peak_bytes and not report.peak_bytes:
        return Gate(UNDECIDED, (Reason("peak", "There is no peak to hold to --max-peak."),))
    if report.verdict == "inconclusive" and not (max_peak_bytes or baseline):
        way_out = Reason("next", "Record for longer, or give --max-peak or --baseline.")
        return Gate(UNDECIDED, (*passes, way_out))
    return Gate(PASSED, tuple(passes))
