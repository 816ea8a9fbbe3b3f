"""Compares the runs within one pasted text, such as an issue thread with several listings.

Each run is diagnosed by itself, and compared with an earlier run of the same program or host. The
report leads with the worst run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.recording import Recording
from memwhy.model.thread import Difference, Thread, ThreadComparison, ThreadRun
from memwhy.units import format_size

_VERDICTS = ("healthy", "inconclusive", "problem")  # from best to worst
# A category that changes by less than this share of the largest change is not worth a line.
LEAST_CHANGE_SHARE = 0.05


def _has_packages(side: Side) -> bool:
    return bool(side.recording.hosts[0].environments)


def _has_figures(side: Side) -> bool:
    return bool(side.job.processes or side.job.gpus or len(side.recording.hosts[0].usage))


def _badness(side: Side) -> tuple[bool, int, bool, bool, float]:
    """Return a key that is greatest for the run that the report should lead with.

    A run that is too short to judge may be the one that leaks, so it outranks a healthy one.
    """
    report, host = side.report, side.recording.hosts[0]
    used_bytes = host.usage.total.peak - (host.usage.available or host.usage.free).peak
    return (
        _has_figures(side),
        _VERDICTS.index(report.verdict),
        report.ending.how == "out-of-memory",
        bool(report.findings),
        report.peak_bytes or used_bytes,
    )


def _figures(side: Side) -> str:
    """Return a sentence on a snapshot's sizes. Its verdict would say only that it is a snapshot."""
    groups = {
        name: [process.peak_rss_bytes for process in role.processes]
        for name, role in side.roles.items()
    }
    name = max(groups, key=lambda each: sum(groups[each]), default="")
    if sizes := [*filter(None, groups.get(name, ()))]:
        if len(sizes) == 1:
            return f"{name} holds {format_size(sizes[0])}."
        return f"{len(sizes):,} of {name} hold a median of {format_size(median(sizes))}."
    host = side.report.hosts[0]
    if host.total_bytes and host.available_bytes is not None:
        available, total = format_size(host.available_bytes), format_size(host.total_bytes)
        return f"{available} of the host's {total} is available."
    if host.total_bytes and host.free_bytes is not None:
        return (
            f"{format_size(host.free_bytes)} of the host's {format_size(host.total_bytes)} is free."
        )
    return side.report.summary.removesuffix(" Use `memwhy compare`.")


def _run(side: Side) -> ThreadRun:
    report, pasted = side.report, side.recording.pasted
    is_problem = report.verdict == "problem"
    return ThreadRun(
        label=pasted.label or None,
        lines=pasted.lines,
        verdict=report.verdict,
        summary=_figures(side) if side.job.is_one_look and not report.findings else report.summary,
        advice=report.findings[0].advice if is_problem else None,
        peak_bytes=report.peak_bytes,
    )


def _are_alike(before: Side, after: Side) -> bool:
    """Whether two runs share a role or, if one lists no processes, both give a host's totals."""
    if before.roles and after.roles:
        return not before.roles.keys().isdisjoint(after.roles)
    return all(len(side.recording.hosts[0].usage) for side in (before, after))


def _categories(before: Recording, after: Recording) -> Iterator[Difference]:
    """Yield the changes in the categories that the pasted tool itself gave, the largest first."""
    old, new = before.pasted.categories, after.pasted.categories
    changes = {name: abs(new[name] - old[name]) for name in old.keys() & new.keys()}
    for name in sorted(changes, key=lambda each: (-changes[each], each)):
        if changes[name] > LEAST_CHANGE_SHARE * max(changes.values()):
            yield Difference(name, format_size(old[name]), format_size(new[name]))


def _comparisons(sides: Sequence[Side]) -> Iterator[ThreadComparison]:
    """Compare each run with the latest earlier one of the same program or host.

    A run that lists packages is also compared with the latest earlier list. Those are mostly the
    same run.
    """
    for at, side in enumerate(sides):
        earlier = range(at - 1, -1, -1)
        alike = next((i for i in earlier if _are_alike(sides[i], side)), None)
        listed = next((i for i in earlier if _has_packages(sides[i]) and _has_packages(side)), None)
        for before in sorted({each for each in (alike, listed) if each is not None}):
            found = compare(sides[before], side)
            yield ThreadComparison(
                before=before,
                after=at,
                verdict=found.verdict,
                summary=found.summary,
                packages=tuple(
                    Difference(each.name, each.before, each.after)
                    for each in found.changes
                    if each.kind == "package"
                ),
                categories=tuple(_categories(sides[before].recording, side.recording)),
            )


def relate(first: Recording) -> Recording:
    """Return the worst run of a text, with `pasted.thread` set to describe all of its runs.

    `first` is the text's first run as it was read, with the rest in `pasted.others`. A recording
    that was not pasted is returned as it is.
    """
    pasted = first.pasted
    if not pasted.lines:
        return first
    recordings = [replace(first, pasted=replace(pasted, others=(), unread=())), *pasted.others]
    if pasted.others:
        sides = [*map(Side, recordings)]
        lead = max(range(len(sides)), key=lambda at: _badness(sides[at]))
        runs, comparisons = tuple(map(_run, sides)), tuple(_comparisons(sides))
    else:  # a lone run's verdict is the report's own, and is filled in by the report
        lead, comparisons = 0, ()
        runs = (ThreadRun(label=pasted.label or None, lines=pasted.lines),)
    thread = Thread(runs=runs, lead=lead, comparisons=comparisons, unread=pasted.unread)
    worst = recordings.pop(lead)
    own = replace(worst.pasted, thread=thread, others=tuple(recordings), unread=pasted.unread)
    return replace(worst, pasted=own)
