"""Describes the results of `compare`, `check` and `bisect` as `parts`, ready to be drawn.

A comparison's "breakdown" explains its main change by kind of memory, line and holder. Its
"subject" is what changed: some groups of processes, or the job's peak.
"""

from collections.abc import Iterator, Sequence

from memwhy.comparison.gate import FAILED, PASSED, Gate
from memwhy.comparison.gpus import is_notable
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.comparison import (
    Bisection,
    Breakdown,
    Change,
    Comparison,
    GroupChange,
    HolderChange,
    HolderSide,
    PeakChange,
    SiteChange,
)
from memwhy.model.recording import Recording
from memwhy.model.report import Finding
from memwhy.render.description.holders import holder_name, holder_parts
from memwhy.render.description.peak import part_words
from memwhy.render.description.sites import leading, place_name, site_parts, source_lines_of
from memwhy.render.parts import Command, Headline, Paragraph, Part, Section, SourceLines, Table
from memwhy.units import (
    count_of,
    format_change,
    format_rate,
    format_rate_range,
    format_size,
    format_time,
)

SHOWN_GROUPS, SHOWN_SITES, SHOWN_CHANGES, SHOWN_PARTS, SHOWN_HOLDERS = 8, 4, 40, 4, 4
LEAST_PART_SHARE = 0.02  # of the largest part, for another to be named
LEAST_HOST_CHANGE_SHARE = 0.1  # of the host's available memory, for a change in it to be shown
SHOWN_GATE_SITES = 3
_MEASURE_SUFFIXES = {"level": "", "peak": ", at its peak", "gpu": ", on GPUs"}
_SUBJECTS = {
    "peak": "the job's peak",
    "gpu-peak": "the peak on GPUs",
    "host": "the host's memory in use",
}
_CURE_WORDS = {"cured": "Cured", "not-cured": "Not cured", "cannot-tell": "Cannot tell"}
_COLOURS = {"regression": "red", "improvement": "green", "same": "green"}


def _row(name: str, before: int | None, after: int | None, word: str = "") -> list[str]:
    """Return a row of the table. `word`, if given, stands in place of the change."""
    sizes = ["-" if each is None else format_size(each) for each in (before, after)]
    return [name, *sizes, word or format_change((after or 0) - (before or 0))]


def _instances_suffix(group: GroupChange) -> str:
    """Return a suffix such as " (all 8)" or " (4, then 8)", or "" for a single process."""
    old, new = group.before_size, group.after_size
    if old and new and old != new:
        return f" ({old:,}, then {new:,})"
    return f" (all {max(old, new):,})" if max(old, new) > 1 else ""


def _group_rows(group: GroupChange, is_subject: bool) -> Iterator[list[str]]:
    """Yield the group's total, and its median and largest instances if it has changed."""
    is_same = group.change == "same" and not is_subject and group.before_size == group.after_size
    word = group.change if is_same or group.change in ("added", "removed") else ""
    name = group.name + _instances_suffix(group) + _MEASURE_SUFFIXES[group.measure]
    yield _row(name, group.before_total_bytes, group.after_total_bytes, word)
    if max(group.before_size, group.after_size) > 1 and not word:
        yield _row("  median instance", group.before_bytes, group.after_bytes)
        yield _row("  largest instance", group.before_largest_bytes, group.after_largest_bytes)


def _common_age_s(comparison: Comparison) -> float | None:
    """Return the age at which groups were compared, if the runs differ in length."""
    return next((each.age_seconds for each in comparison.groups if each.age_seconds), None)


def _table(comparison: Comparison) -> Iterator[Part]:
    """Yield the before-and-after table of groups and peaks."""
    subjects = comparison.breakdown.groups if comparison.breakdown else ()
    groups = sorted(comparison.groups, key=lambda each: each.name not in subjects)[:SHOWN_GROUPS]
    peak, gpu_peak = comparison.peak, comparison.gpu_peak
    peaks = (peak.before_bytes, peak.after_bytes) if peak else None
    # The peak of a job of one process is that process's, and needs no second row.
    shown = [
        each
        for each in groups
        if (each.measure, (each.before_total_bytes, each.after_total_bytes)) != ("peak", peaks)
    ]
    rows = [row for group in shown for row in _group_rows(group, group.name in subjects)]
    if peak and (comparison.duration_seconds or len(shown) < len(groups)):
        rows.append(_row("the job's peak", peak.before_bytes, peak.after_bytes))
    if gpu_peak:
        rows.append(_row("its peak on GPUs", gpu_peak.before_bytes, gpu_peak.after_bytes))
    if rows:
        yield Table(["group", "before", "after", "change"], rows)
    if age_s := _common_age_s(comparison):
        text = f"The runs differ in length, so groups are compared {format_time(age_s)} in."
        yield Paragraph(f"{text} Peaks are of the whole runs.", style="dim")
    yield ""


def _growth(group: GroupChange, comparison: Comparison) -> Iterator[Part]:
    """Yield the group's growth rate before and after, summed over its instances, if it has one."""
    run_s = comparison.duration_seconds or 0

    def words(rate: float | None, size: int) -> str:
        if rate is None and size:
            return "unknown"
        return format_rate(rate * size, run_s) if rate else "none"

    old, new = group.before_bytes_per_second, group.after_bytes_per_second
    if old and new:
        rates = format_rate_range(old * group.before_size, new * group.after_size, run_s)
    else:
        rates = f"{words(old, group.before_size)} to {words(new, group.after_size)}"
    where = ", off the GPU" if comparison.gpu_peak else ""
    if old or new:
        yield Paragraph(
            f"{group.name}{_instances_suffix(group)}{where}: from {rates}", label="Growth"
        )


def _figures(comparison: Comparison) -> Iterator[Part]:
    yield from _table(comparison)
    for group in comparison.groups[:SHOWN_GROUPS]:
        yield from _growth(group, comparison)
    old, new = comparison.host.before_available_bytes, comparison.host.after_available_bytes
    if old and new and abs(new - old) > LEAST_HOST_CHANGE_SHARE * old:
        yield Paragraph(f"Available on the host: from {format_size(old)} to {format_size(new)}")


def _made_by(sites: Sequence[SiteChange]) -> Iterator[Part]:
    if sites:
        yield SourceLines("Made by", source_lines_of(leading(sites, SHOWN_SITES), format_change))


def _made_of(breakdown: Breakdown) -> Iterator[Part]:
    """Yield the change by kind of memory. Small parts are summed, so that the figures add up."""
    parts = breakdown.parts
    least_bytes = LEAST_PART_SHARE * max((abs(part.bytes) for part in parts), default=0)
    shown = [part for part in parts[:SHOWN_PARTS] if abs(part.bytes) >= least_bytes]
    heaps = {part.name: part.name.replace("-", " ") for part in parts if part.name}
    words = [f"{format_change(part.bytes)} {part_words(part, heaps)}" for part in shown]
    rest_bytes = sum(part.bytes for part in parts[len(shown) :])
    if abs(rest_bytes) >= least_bytes / 4 > 0:
        words.append(f"{format_change(rest_bytes)} of the rest")
    if any(part.kind != "resident" for part in shown):
        yield Paragraph(", ".join(words), label="Made of")


def _mapped_files(groups: Sequence[GroupChange], change_bytes: int) -> Iterator[Part]:
    """Yield the mapped files that changed most in the first group."""
    for group in groups[:1]:
        least_bytes = LEAST_PART_SHARE * abs(change_bytes) / max(1, group.after_size)
        files = [each for each in group.libraries.items() if abs(each[1]) >= least_bytes][
            :SHOWN_PARTS
        ]
        words = ", ".join(f"{name} {format_change(size)}" for name, size in files)
        scope = ", as the mean instance maps them" if group.after_size > 1 else ""
        if files:
            yield Paragraph(words + scope, label="Files")


def _retained(side: HolderSide | None) -> str:
    """Return a holder's size on one side, such as "4 x 20 MiB" for four processes."""
    if side is None:
        return "not seen"
    size, count = format_size(side.retained_bytes), len(side.processes)
    return f"{count:,} x {size}" if count > 1 else size


def _holders(holders: Sequence[HolderChange]) -> Iterator[Part]:
    """Yield the table of what each holder retains, before and after."""
    rows, counts = [], set()
    for holder in holders[:SHOWN_HOLDERS]:
        old, new = holder.before, holder.after
        change = format_change(new.retained_bytes - old.retained_bytes) if old and new else ""
        rows.append(
            [holder_name(holder.state, holder.path), _retained(old), _retained(new), change]
        )
        counts |= {len(side.processes) for side in (old, new) if side}
    if rows:
        yield from ("", Table(["Holder", "before", "after", "change"], rows))
    if max(counts, default=0) > 1:
        yield Paragraph("Each size is a mean over the processes that were read.", style="dim")


def _subjects(comparison: Comparison) -> list[GroupChange]:
    """Return the groups that the breakdown is about."""
    names = comparison.breakdown.groups if comparison.breakdown else ()
    return [each for each in comparison.groups if each.name in names]


def subject_of(comparison: Comparison) -> str:
    """Return a name for what the comparison's breakdown is about."""
    if comparison.breakdown and comparison.breakdown.subject in _SUBJECTS:
        return _SUBJECTS[comparison.breakdown.subject]
    names = [
        each.name + _instances_suffix(each) + _MEASURE_SUFFIXES[each.measure]
        for each in _subjects(comparison)
    ]
    return " and ".join(names) if len(names) <= 2 else f"{len(names):,} groups together"


def _breakdown(comparison: Comparison) -> Section:
    """Return the main change by kind of memory, mapped file, line and holder."""
    if not (breakdown := comparison.breakdown):
        return []
    groups, subject = _subjects(comparison), subject_of(comparison)
    change_bytes = breakdown.after_bytes - breakdown.before_bytes
    details = [
        *_made_of(breakdown),
        *_mapped_files(groups, change_bytes),
        *_made_by(breakdown.sites),
        *_holders(comparison.holders),
    ]
    title = Paragraph(f"The {format_change(change_bytes)} in {subject}", 0, "bold")
    return [title, *details] if details else []


def _other_peak(comparison: Comparison, peak: PeakChange | None, name: str) -> Section:
    """Return the lines that changed a peak, leaving out those that the breakdown has explained."""
    if not (peak and is_notable(peak)) or comparison.verdict == "same":
        return []
    shown = leading(comparison.breakdown.sites, SHOWN_SITES) if comparison.breakdown else []
    listed = {site.caller: site.bytes for site in shown}
    least_bytes = LEAST_PART_SHARE * abs(peak.after_bytes - peak.before_bytes)
    sites = [
        site
        for site in peak.sites
        if site in leading(peak.sites, SHOWN_SITES) and abs(site.bytes) >= least_bytes
        if not is_majority(listed.get(site.caller, 0) / site.bytes, 1)
        if not (site.caller in listed and _common_age_s(comparison))  # it just had longer to grow
    ]
    return [Paragraph(f"Also in {name}", 0, "bold"), *_made_by(sites)] if sites else []


def _cure(problem: Finding, breakdown: Breakdown | None) -> Section:
    """Return a new or worse problem's holders and advice, and its line unless that is already
    listed.

    A slow leak's line may vanish in the sampling error of two runs, but its finding still has it.
    """
    listed = {site.caller for site in leading(breakdown.sites, SHOWN_SITES)} if breakdown else set()
    callers = [
        each.caller for each in problem.sites[:1] if each.caller and each.caller not in listed
    ]
    lines = [Paragraph(place_name(each), label="Allocated") for each in callers]
    return [*holder_parts(problem.holders), *lines, Paragraph(problem.advice)]


def _changes(title: str, changes: Sequence[Change]) -> Section:
    """Return a titled list of differences between two environments, or nothing if there are
    none."""
    lines = [
        f"{each.kind} {each.name}: ".replace("command command", "command")
        + (f"{each.before} -> {each.after}" if None not in (each.before, each.after) else "")
        + (f"added, {each.after}" if each.before is None else "")
        + (f"removed, was {each.before}" if each.after is None else "")
        + ("  (on a changed stack)" if each.on_changed_stack else "")
        for each in changes[:SHOWN_CHANGES]
    ]
    if len(changes) > len(lines):
        lines.append(f"and {len(changes) - len(lines):,} more; --json has them all")
    return [Paragraph(title, 0, "bold"), *map(Paragraph, lines)] if lines else []


def comparison_sections(comparison: Comparison, job: tuple[str, ...] = ()) -> Iterator[Section]:
    """Yield the output of `compare`. `job` is the command that was run after the change."""
    verdict = comparison.verdict
    yield [Headline(verdict.upper(), _COLOURS.get(verdict, "yellow"), comparison.summary)]
    yield [
        Paragraph(f"{each.summary} {each.reason}", label=_CURE_WORDS[each.outcome])
        for each in comparison.problems[:SHOWN_GROUPS]
    ]
    yield list(_figures(comparison))
    yield _breakdown(comparison)
    yield _other_peak(comparison, comparison.peak, _SUBJECTS["peak"])
    yield _other_peak(comparison, comparison.gpu_peak, _SUBJECTS["gpu-peak"])
    for problem in (*comparison.new_problems, *comparison.worse_problems)[:1]:
        yield _cure(problem, comparison.breakdown)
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
    """Yield the output of `check`: each reason for its status, and which runs were checked."""
    word, colour = {PASSED: ("PASSED", "green"), FAILED: ("FAILED", "red")}.get(
        gate.status, ("UNDECIDED", "yellow")
    )
    for reason in gate.reasons:
        is_change = any(isinstance(site, SiteChange) for site in reason.sites)
        yield [
            Headline(word, colour, f"{reason.word}: {reason.text}"),
            *site_parts(
                reason.sites, SHOWN_GATE_SITES, format_change if is_change else format_size
            ),
        ]
    against = f", against {_which_run(baseline)}" if baseline else ""
    yield [Paragraph(f"Checked {_which_run(checked)}{against}.", 0, "dim")]


def bisection_sections(bisection: Bisection) -> Iterator[Section]:
    """Yield the output of `bisect`: the culprits, the lines that they changed, and the trial
    count."""
    word = "RANGE" if bisection.is_range else "CULPRIT" if bisection.culprits else "NO CULPRIT"
    yield [Headline(word, "red" if bisection.culprits else "yellow", bisection.summary)]
    yield [
        Paragraph(f"{each.name} {each.value or 'removed'}  {each.detail or ''}")
        for each in bisection.culprits[:SHOWN_CHANGES]
    ]
    is_mean = any(len(site.processes) > 1 for site in bisection.sites)
    mean = [Paragraph("Each change is the mean per instance.", style="dim")] if is_mean else []
    yield [*site_parts(bisection.sites, SHOWN_SITES, format_change), *mean]
    yield _changes("Differences that could not be swapped, and were not tested", bisection.untested)
    bad = f" Bad meant {bisection.criterion}." if bisection.criterion else ""
    yield [Paragraph(f"{count_of(len(bisection.trials), 'trial')}.{bad}", 0, "dim")]
