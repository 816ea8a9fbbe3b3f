"""The results of `compare`, `check` and `bisect`, described as parts."""

from collections.abc import Iterator, Sequence

from memwhy.comparison.gate import FAILED, PASSED, Gate
from memwhy.comparison.gpus import is_notable
from memwhy.model.comparison import Bisection, Change, Comparison, GroupChange, SiteChange
from memwhy.model.recording import Recording
from memwhy.render.description.holders import holder_parts
from memwhy.render.description.sites import site_parts
from memwhy.render.parts import Command, Headline, Paragraph, Part, Section, Table
from memwhy.units import MIB, count_of, format_change, format_rate, format_size

SHOWN_GROUPS, SHOWN_SITES, SHOWN_CHANGES, SHOWN_PARTS = 8, 4, 40, 4
_CURE_WORDS = {"cured": "Cured", "not-cured": "Not cured", "cannot-tell": "Cannot tell"}
_COLOURS = {"regression": "red", "improvement": "green", "same": "green"}


def _instances(size_bytes: int | None, count: int) -> str:
    return "-" if size_bytes is None else f"{count:,} x {format_size(size_bytes)}"


def _group_row(group: GroupChange) -> list[str]:
    name = group.name + {"level": "", "peak": " (peak)", "gpu": " (GPU)"}[group.measure]
    change = format_change((group.after_bytes or 0) - (group.before_bytes or 0))
    return [
        name,
        _instances(group.before_bytes, group.before_size),
        _instances(group.after_bytes, group.after_size),
        change if group.change in ("higher", "lower") else group.change,
    ]


def _parts(title: str, changes: dict[str, int]) -> Iterator[Part]:
    least_bytes = max([MIB / 2, *(abs(size) / 100 for size in changes.values())])
    parts = [
        f"{name} {format_change(size)}"
        for name, size in changes.items()
        if abs(size) >= least_bytes
    ]
    yield from [Paragraph(f"{title}: {', '.join(parts[:SHOWN_PARTS])}")] * bool(parts)


def _figures(comparison: Comparison) -> Iterator[Part]:
    groups = comparison.groups[:SHOWN_GROUPS]
    if groups:
        yield from (Table(["group", "before", "after", "each"], list(map(_group_row, groups))), "")
    yield from _parts("By kind", comparison.memory)
    for group in groups[:1]:
        yield from _parts("By mapped file", group.libraries)
        rates = group.before_bytes_per_second, group.after_bytes_per_second
        if any(rates):
            each = ", each" * (group.after_size > 1)
            before, after = (format_rate(rate) if rate else "none" for rate in rates)
            yield Paragraph(f"Growth of {group.name}{each}: from {before} to {after}")
    old, new = comparison.host.before_available_bytes, comparison.host.after_available_bytes
    if old and new and abs(new - old) > old / 10:
        yield Paragraph(f"Available on the host: from {format_size(old)} to {format_size(new)}")


def _sites(sites: Sequence[SiteChange]) -> Section:
    return site_parts(sites, SHOWN_SITES, format_change)


def _peak(comparison: Comparison) -> Section:
    """Only what the figures and the lines above have not told."""
    peak = comparison.peak
    if not (peak and is_notable(peak)):
        return []
    told = {
        (site.caller, site.bytes > 0)
        for site in comparison.sites[:SHOWN_SITES]
        if comparison.verdict != "same"
    }
    sites = [site for site in peak.sites if (site.caller, site.bytes > 0) not in told]
    title = (
        f"The job's peak: from {format_size(peak.before_bytes)} to {format_size(peak.after_bytes)}"
    )
    return [Paragraph(title, 0, "bold"), *_parts("By part", peak.parts), *_sites(sites)]


def _gpu_peak(comparison: Comparison) -> Section:
    peak = comparison.gpu_peak
    if not (peak and is_notable(peak)):
        return []
    before, after = format_size(peak.before_bytes), format_size(peak.after_bytes)
    title = Paragraph(f"GPU memory at its peak: from {before} to {after}", 0, "bold")
    return [title, *_parts("By part", peak.parts), *_sites(peak.sites)]


def _changes(title: str, changes: Sequence[Change]) -> Section:
    lines = [
        f"{each.kind} {each.name}: ".replace("command command", "command")
        + (f"{each.before} -> {each.after}" if None not in (each.before, each.after) else "")
        + (f"added, {each.after}" if each.before is None else "")
        + (f"removed, was {each.before}" if each.after is None else "")
        + "  (on a changed stack)" * each.on_changed_stack
        for each in changes[:SHOWN_CHANGES]
    ]
    if len(changes) > len(lines):
        lines.append(f"and {len(changes) - len(lines):,} more; --json has them all")
    return [Paragraph(title, 0, "bold"), *map(Paragraph, lines)] if lines else []


def comparison_sections(comparison: Comparison, job: tuple[str, ...] = ()) -> Iterator[Section]:
    """`job` is the command that was run after the change."""
    verdict = comparison.verdict
    yield [Headline(verdict.upper(), _COLOURS.get(verdict, "yellow"), comparison.summary)]
    yield [
        Paragraph(f"{each.summary} {each.reason}", label=_CURE_WORDS[each.outcome])
        for each in comparison.problems[:SHOWN_GROUPS]
    ]
    yield list(_figures(comparison))
    yield _sites(comparison.sites if verdict != "same" else ())
    yield _peak(comparison)
    yield _gpu_peak(comparison)
    for problem in comparison.new_problems[:1]:
        yield [*holder_parts(problem.holders), Paragraph(problem.advice)]
    yield _changes("What else changed", comparison.changes)
    suspect = next((each for each in comparison.changes if each.on_changed_stack), None)
    if (
        verdict == "regression"
        and suspect
        and suspect.kind == "package"
        and suspect.before
        and suspect.after
    ):
        bounds = "--good", suspect.before, "--bad", suspect.after
        yield [
            Paragraph("To find the release:", 0),
            Command(("memwhy", "bisect", "package", suspect.name, *bounds), job or ("COMMAND",)),
        ]


def _which_run(recording: Recording) -> str:
    count = len(recording.other_runs) + 1
    return f"{recording.path}, the latest of {count:,} runs" if count > 1 else recording.path


def gate_sections(gate: Gate, checked: Recording, baseline: Recording | None) -> Iterator[Section]:
    word, colour = {PASSED: ("PASSED", "green"), FAILED: ("FAILED", "red")}.get(
        gate.status, ("UNDECIDED", "yellow")
    )
    for reason in gate.reasons:
        is_change = any(isinstance(site, SiteChange) for site in reason.sites)
        yield [
            Headline(word, colour, f"{reason.word}: {reason.text}"),
            *site_parts(reason.sites, 3, format_change if is_change else format_size),
        ]
    against = f", against {_which_run(baseline)}" if baseline else ""
    yield [Paragraph(f"Checked {_which_run(checked)}{against}.", 0, "dim")]


def bisection_sections(bisection: Bisection) -> Iterator[Section]:
    word = "RANGE" if bisection.is_range else "CULPRIT" if bisection.culprits else "NO CULPRIT"
    yield [Headline(word, "red" if bisection.culprits else "yellow", bisection.summary)]
    yield [
        Paragraph(f"{each.name} {each.value or 'removed'}  {each.detail or ''}")
        for each in bisection.culprits[:SHOWN_CHANGES]
    ]
    yield _sites(bisection.sites)
    yield _changes("Differences that could not be swapped, and were not tested", bisection.untested)
    bad = f" Bad meant {bisection.criterion}." if bisection.criterion else ""
    yield [Paragraph(f"{count_of(len(bisection.trials), 'trial')}.{bad}", 0, "dim")]
