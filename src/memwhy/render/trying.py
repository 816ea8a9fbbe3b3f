"""Describes the result of `memwhy try` as `parts`, ready to be drawn."""

from collections.abc import Iterator

from memwhy.model.trying import CureTrial, Trials
from memwhy.render.description.holders import holder_parts
from memwhy.render.description.sites import site_parts
from memwhy.render.parts import Command, Headline, Paragraph, Section, Table
from memwhy.units import format_rate, format_size

SHOWN_SITES = 2


def _figures(peak_bytes: int | None, rate: float | None) -> list[str]:
    """Return the table's cells for a peak and a growth rate."""
    growth = "unknown" if rate is None else format_rate(rate) if rate else "none"
    return [format_size(peak_bytes) if peak_bytes else "unknown", growth]


def _row(trial: CureTrial) -> list[str]:
    if trial.outcome == "failed":
        return [trial.cure, trial.outcome, "-", "-", "-"]
    cpu = "unknown" if trial.cpu_ratio is None else f"{trial.cpu_ratio:.2f}"
    return [trial.cure, trial.outcome, *_figures(trial.peak_bytes, trial.bytes_per_second), cpu]


def _headline(result: Trials) -> Headline:
    if result.best is not None:
        return Headline("CURED", "green", result.summary)
    return Headline("INTERRUPTED" if result.is_interrupted else "NO CURE", "yellow", result.summary)


def trial_sections(result: Trials) -> Iterator[Section]:
    """Yield the outcome and the table of trials, and then the best command or the finding's
    advice."""
    yield [_headline(result)]
    if result.trials:
        first = ["as it is", "", *_figures(result.peak_bytes, result.bytes_per_second), "1.00"]
        headings = ["cure", "outcome", "peak", "growth", "CPU"]
        yield [Table(headings, [first, *map(_row, result.trials)], text_columns=2)]
    unsure = (each for each in result.trials if each.outcome in ("unclear", "failed"))
    yield [
        *(Paragraph(f"{each.cure}: {each.detail}") for each in unsure),
        *(Paragraph(f"Not tried: {each}") for each in result.skipped),
    ]
    finding = result.finding
    if result.best is None and finding and finding.severity == "problem":
        yield [*holder_parts(finding.holders), *site_parts(finding.sites, SHOWN_SITES)]
        yield [Paragraph(finding.advice)]
    for trial in result.trials[:1]:
        if trial.outcome in ("cured", "better"):
            words = "To apply it:" if trial.outcome == "cured" else f"This helps. {trial.detail}"
            yield [Paragraph(words, 0), Command(trial.command)]
