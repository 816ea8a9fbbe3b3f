"""Describes the report of `memwhy ps`: what each group of processes costs, and the host's memory.

The other reports reuse its tables and phrases. "True cost" is PSS.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from memwhy.model.report import Group, Report, ReportedProcess
from memwhy.render.parts import Paragraph, Part, Section, Table
from memwhy.units import count_of, format_size

SHOWN_GROUPS, DETAILED_GROUPS, SHOWN_MEMBERS, SHOWN_LIBRARIES, SHOWN_SEGMENTS = 12, 3, 16, 3, 5
SHOWN_KINDS, SHOWN_GPUS = 4, 8
# A kind of memory under this share of its group is not shown.
LEAST_SHARE = 0.01


def size_if_known(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else format_size(size_bytes)


def kinds_phrase(memory: Mapping[str, int]) -> str:
    """Return the kinds of memory, largest first, such as "40 MiB heap, 12 MiB file"."""
    least_bytes = LEAST_SHARE * sum(memory.values())
    kinds = sorted(memory.items(), key=lambda item: -item[1])
    return ", ".join(f"{format_size(size)} {kind}" for kind, size in kinds if size > least_bytes)


def by_cost(groups: Iterable[Group]) -> list[Group]:
    """Return the groups by PSS, largest first."""
    return sorted(groups, key=lambda group: -(group.pss_bytes or 0))


def group_table(groups: list[Group]) -> Table:
    """Return a row for each group: its PSS, the cost of one more member, and how many more fit."""
    rows = [
        [
            group.name,
            f"{group.size:,}",
            size_if_known(group.pss_bytes),
            size_if_known(group.marginal_bytes),
            "?" if group.more_that_fit is None else f"{group.more_that_fit:,}",
        ]
        for group in groups
    ]
    return Table(["group", "count", "true cost", "one more", "more fit"], rows)


def omitted_groups(count: int) -> Section:
    """Return a line on the groups that a table leaves out, if `count` is more than it shows."""
    more = count - SHOWN_GROUPS
    if more <= 0:
        return []
    return [Paragraph(f"and {count_of(more, 'smaller group')}; `--json` has them all")]


def _members(group: Group, processes: list[ReportedProcess]) -> Iterator[Part]:
    """Yield a group's make-up and largest files, and a table of its largest processes."""
    yield Paragraph(f"{group.name}: {kinds_phrase(group.memory)}", 0, "bold")
    files = [
        f"{posixpath.basename(each.path)} {format_size(each.shared_bytes + each.private_bytes)}"
        for each in group.libraries[:SHOWN_LIBRARIES]
    ]
    if group.marginal_gpu_bytes:
        yield Paragraph(f"Each also takes {size_if_known(group.marginal_gpu_bytes)} of a GPU.")
    if files:
        yield Paragraph(f"Largest files, counted once: {', '.join(files)}")
    kinds = [
        kind for kind in group.memory if group.memory[kind] > LEAST_SHARE * (group.pss_bytes or 0)
    ][:SHOWN_KINDS]
    rows = [
        [str(each.pid), size_if_known(each.rss_bytes), size_if_known(each.pss_bytes)]
        + [size_if_known(each.memory.get(kind)) for kind in kinds]
        for each in sorted(processes, key=lambda each: -(each.pss_bytes or 0))[:SHOWN_MEMBERS]
    ]
    yield Table(["pid", "RSS", "true cost", *kinds], rows)
    if len(processes) > len(rows):
        yield Paragraph(f"and {len(processes) - len(rows):,} more")


def host_parts(report: Report) -> Iterator[Part]:
    """Yield a paragraph on each host's free, available and cached memory."""
    for host in report.hosts:
        if None in (host.total_bytes, host.free_bytes):
            continue
        sizes = host.total_bytes, host.free_bytes, host.available_bytes, host.cached_bytes
        total, free, available, cached = map(size_if_known, sizes)
        text = f"This host has {total}, of which {free} is free."
        if host.available_bytes is not None:
            text += (
                f" {available} is available to new work: what is free, and most of the {cached} "
                "of cached files, which the kernel gives up when asked."
            )
        if host.shared_bytes is not None:
            text += (
                f" `free` counts {format_size(host.shared_bytes)} of shared memory as cache too, "
                "but that cannot be given up."
            )
        yield Paragraph(text, 0)


def gpu_parts(report: Report, only_ours: bool) -> Iterator[Part]:
    """Yield a line for each GPU and its users.

    `only_ours` leaves out GPUs that the job did not use.
    """
    labels = {process.id: process.label for process in report.processes}
    for gpu in [gpu for gpu in report.gpus if gpu.processes or not only_ours][:SHOWN_GPUS]:
        sizes = [(labels[id_], size) for id_, size in gpu.processes.items()]
        sizes += [(f"{each.name} (not in the job)", each.peak_bytes) for each in gpu.outsiders]
        sizes.sort(key=lambda pair: -(pair[1] or 0))
        users = ", ".join(f"{label} {size_if_known(size)}" for label, size in sizes[:SHOWN_KINDS])
        where = f" on {gpu.host}" if len(report.hosts) > 1 else ""
        use = f"{size_if_known(gpu.peak_bytes)} of {size_if_known(gpu.total_bytes)}"
        by_user = f": {users}" if users else ""
        yield Paragraph(f"{gpu.label}{where} ({gpu.name}): {use}{by_user}.", 0)


def sections(report: Report) -> Iterator[Section]:
    """Yield the whole report of `memwhy ps`, apart from its findings."""
    groups = by_cost(report.groups)
    yield [
        Paragraph(report.summary, 0, "bold"),
        "",
        group_table(groups[:SHOWN_GROUPS]),
        *omitted_groups(len(groups)),
    ]
    for group in groups[:DETAILED_GROUPS]:
        yield list(_members(group, [each for each in report.processes if each.group == group.name]))
    rows = [
        [
            each.name,
            size_if_known(each.size_bytes),
            size_if_known(each.resident_bytes),
            f"{len(each.processes):,}",
        ]
        for each in report.segments[:SHOWN_SEGMENTS]
    ]
    if rows:
        yield [Table(["shared segment", "size", "resident", "mapped by"], rows)]
    yield [*gpu_parts(report, only_ours=False), *host_parts(report)]
