"""Describes the figures in pasted text, such as the output of `ps` or `free`."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from memwhy.model.report import Report
from memwhy.render.description import fleet
from memwhy.render.parts import Paragraph, Section, Table
from memwhy.units import format_size


def sections(report: Report, measure: str, least_processes: int) -> Iterator[Section]:
    """Yield a table of the processes by group, and then their details, the GPUs and the hosts.

    `measure` names the kind of size, such as "RSS". The table needs at least `least_processes`.
    """
    sizes = defaultdict(list)
    for process in report.processes:
        if process.rss_bytes:
            sizes[process.group].append(process.rss_bytes)
    largest = sorted(sizes.items(), key=lambda group: -sum(group[1]))[: fleet.SHOWN_GROUPS]
    # With no peak, the sizes were found not to add up, so their sums are withheld.
    summed = format_size if report.peak_bytes or measure == "rise" else lambda _: "-"
    rows = [
        [
            name,
            f"{len(group_sizes):,}",
            summed(sum(group_sizes)),
            *map(format_size, (median(group_sizes), max(group_sizes))),
        ]
        for name, group_sizes in largest
    ]
    if sum(map(len, sizes.values())) >= least_processes:
        headings = ["group", "count", f"summed {measure}", "median", "largest"]
        yield [Table(headings, rows), *fleet.omitted_groups(len(sizes))]
    for process in [each for each in report.processes if each.memory][: fleet.DETAILED_GROUPS]:
        cost = f"costs {format_size(process.pss_bytes)} (PSS)" if process.pss_bytes else "holds"
        yield [Paragraph(f"{process.label} {cost}: {fleet.kinds_phrase(process.memory)}.", 0)]
    yield [*fleet.gpu_parts(report, only_ours=False), *fleet.host_parts(report)]
