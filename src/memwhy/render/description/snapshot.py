"""The figures of pasted text, explained."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from memwhy.model.report import Report
from memwhy.render.description import fleet
from memwhy.render.parts import Paragraph, Section, Table
from memwhy.units import count_of, format_size


def sections(report: Report, measure: str, least: int) -> Iterator[Section]:
    """`measure` names a process's size. The table takes at least `least` processes."""
    sizes = defaultdict(list)
    for process in report.processes:
        if process.rss_bytes:
            sizes[process.group].append(process.rss_bytes)
    largest = sorted(sizes.items(), key=lambda group: -sum(group[1]))[: fleet.SHOWN_GROUPS]
    summed = format_size if report.peak_bytes or measure == "rise" else lambda _: "-"
    rows = [
        [name, f"{len(own):,}", summed(sum(own)), *map(format_size, (median(own), max(own)))]
        for name, own in largest
    ]
    if sum(map(len, sizes.values())) >= least:
        section: Section = [
            Table(["group", "count", f"summed {measure}", "median", "largest"], rows)
        ]
        if more := len(sizes) - len(rows):
            section.append(
                Paragraph(f"and {count_of(more, 'smaller group')}; `--json` has them all")
            )
        yield section
    for process in [each for each in report.processes if each.memory][: fleet.DETAILED_GROUPS]:
        cost = f"costs {format_size(process.pss_bytes)} (PSS)" if process.pss_bytes else "holds"
        yield [Paragraph(f"{process.label} {cost}: {fleet.kinds_phrase(process.memory)}.", 0)]
    yield [*fleet.gpu_parts(report, only_ours=False), *fleet.host_parts(report)]
