"""Describes the tables of groups, segments, GPUs and limits, for which only the page has room."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from memwhy.model.naming import name_limit, name_processes
from memwhy.model.recording import Recording
from memwhy.model.report import Report, ReportedSegment
from memwhy.render.description.fleet import by_cost, kinds_phrase, size_if_known
from memwhy.render.parts import Paragraph, Section, Table

SHOWN_ROWS = 40


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Section:
    if not rows:
        return []
    section: Section = [Table(headings, rows[:SHOWN_ROWS], text_columns=2)]
    if (more := len(rows) - SHOWN_ROWS) > 0:
        section.append(Paragraph(f"And {more:,} more: `--json` has them all.", style="dim"))
    return section


def _alike_segments(report: Report) -> list[list[ReportedSegment]]:
    """Group segments with the same users whose names differ only by a number or an id, largest
    first."""
    alike = defaultdict(list)
    for each in report.segments:
        alike[each.host, re.sub(r"[0-9a-f]*\d\w*", "", each.name), each.processes].append(each)
    return sorted(alike.values(), key=lambda group: -sum(each.resident_bytes for each in group))


def tables(report: Report, recording: Recording) -> Iterator[tuple[str, Section]]:
    """Yield each table with its title. The section of a table with no rows is empty."""

    def names(ids: Iterable[str]) -> str:
        processes = [recording.processes[id_] for id_ in ids]
        return name_processes(processes) if processes else "no process"

    groups = [
        [
            each.name,
            kinds_phrase(each.memory),
            f"{each.size:,}",
            size_if_known(each.pss_bytes),
            size_if_known(each.marginal_bytes),
            "?" if each.more_that_fit is None else f"{each.more_that_fit:,}",
        ]
        for each in by_cost(report.groups)
        if each.pss_bytes is not None
    ]
    headings = ["group", "made of", "count", "true cost", "one more", "more fit"]
    yield "Groups of processes", _table(headings, groups)
    segments = [
        [
            alike[0].name + (f" on {alike[0].host}" if len(report.hosts) > 1 else ""),
            names(alike[0].processes),
            f"{len(alike):,}",
            size_if_known(sum(each.size_bytes for each in alike)),
            size_if_known(sum(each.resident_bytes for each in alike)),
        ]
        for alike in _alike_segments(report)
    ]
    yield "Shared segments", _table(["segment", "mapped by", "count", "size", "resident"], segments)
    gpus = [
        [
            f"{each.label} on {each.host}, {each.name}",
            names(each.processes),
            size_if_known(each.peak_bytes),
            size_if_known(each.total_bytes),
        ]
        for each in report.gpus
    ]
    yield "GPUs", _table(["GPU", "used by", "peak", "size"], gpus)
    limits = [
        [
            f"The {name_limit(each)}",
            names([each.process]) if each.process else each.host,
            size_if_known(each.peak),
        ]
        for each in report.limits
        if each.unit == "bytes"
    ]
    yield "Limits", _table(["limit", "on", "peak, as it counts"], limits)
