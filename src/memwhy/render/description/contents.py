"""What `ps --holders` says of a process."""

from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.contents import ProcessContents, ProcessGains
from memwhy.render.parts import Headline, Paragraph, Section, Table
from memwhy.units import format_rate, format_size, format_time

_RUNTIMES = {"jvm": "a JVM", "node": "Node", "go": "a Go program"}


def _managed(process: ProcessContents | ProcessGains) -> Section:
    runtime = _RUNTIMES[process.managed_heap or ""]
    text = (
        f"{process.name} (pid {process.pid}) is {runtime}. Its objects are in the runtime's own "
        "heap, which memwhy cannot read, so what keeps them is not known."
    )
    advice = f"To see whether that heap grows: `memwhy watch {process.pid}`."
    return [Headline("UNKNOWN", "yellow", text), "", Paragraph(advice)]


def _name(holder: Holder) -> str:
    if holder.state == "kept":
        return holder.path[0] + f" (in {holder.package})" * bool(holder.package)
    if holder.state == "unsure":
        return "could not be placed"
    what = "nothing: lost" if holder.state == "lost" else "cycles that nothing else points to"
    return what + f", mostly {holder.object_type}" * bool(holder.object_type)


def _container(holder: Holder) -> str:
    entries = "" if holder.entries is None else f" of {holder.entries:,}"
    limit = "" if holder.capacity is None else f", at most {holder.capacity:,}"
    limit += " (inferred)" * holder.is_capacity_inferred
    return f"{holder.container_type or ''}{entries}{limit}"


def _contents(contents: ProcessContents) -> Section:
    if contents.managed_heap:
        return _managed(contents)
    rows = [(_name(each), _container(each), each.retained_bytes or 0) for each in contents.holders]
    rows += [("smaller holders", "", contents.other_bytes)]
    rows += [("could not be placed", "", contents.unplaced_bytes)]
    whole_bytes = max(1, contents.live_bytes)
    holders = [
        (a, b, format_size(size), f"{size / whole_bytes:.0%}") for a, b, size in rows if size
    ]
    types = [(each.name, f"{each.count:,}", format_size(each.bytes)) for each in contents.types]
    headline = (
        f"{contents.name} (pid {contents.pid}) has {format_size(contents.live_bytes)} of heap in "
        f"use and {format_size(contents.free_bytes)} free, of {format_size(contents.rss_bytes)} "
        "resident."
    )
    section: Section = [Headline("HEAP", "blue", headline), ""]
    section += [Table(("Kept by", "Container", "Retained", "Share"), holders, text_columns=2), ""]
    if types:
        section += [Table(("Type", "Objects", "Own size"), types), ""]
    return [*section, Paragraph(f"To see what grows: `memwhy watch {contents.pid}`.", style="dim")]


def _gain_row(holder: Holder, seconds: float) -> tuple[str, ...]:
    entries = round((holder.entries_per_second or 0) * seconds)
    removed = {None: "", False: "none seen", True: "some"}[holder.has_removals]
    is_second = SAME_OBJECTS in holder.traits
    rate = "the same objects" if is_second else format_rate(holder.rate, seconds)
    return _name(holder), _container(holder), removed, f"+{entries:,}" * bool(entries), rate


def _gains(gains: ProcessGains) -> Section:
    seconds, size = gains.seconds, format_size(abs(gains.gained_bytes))
    change = f"{'gave back' if gains.gained_bytes < 0 else 'gained'} {size}"
    heap = "native heap" if gains.managed_heap else "heap"
    headline = f"{gains.name} (pid {gains.pid}) {change} of {heap} in {format_time(seconds)}."
    section: Section = [*_managed(gains), ""] if gains.managed_heap else []
    section += [Headline("HEAP", "blue", headline), ""]
    if gains.holders:
        rows = [_gain_row(holder, seconds) for holder in gains.holders]
        titles = ("Kept by", "Container", "Removed", "Entries", "Net growth")
        section += [Table(titles, rows, text_columns=3), ""]
    else:
        section += [Paragraph("No holder gained in both halves of that time."), ""]
    types = [
        (
            each.name,
            f"{each.count:,}",
            f"+{round(each.objects_per_second * seconds):,}",
            format_rate(max(0, each.bytes_per_second), seconds),
        )
        for each in gains.types
    ]
    if types:
        section += [Table(("Type", "Objects", "Added", "Own growth"), types), ""]
    return [*section, Paragraph(f"For a verdict: `memwhy watch {gains.pid}`.", style="dim")]


def section_of(process: ProcessContents | ProcessGains) -> Section:
    return _gains(process) if isinstance(process, ProcessGains) else _contents(process)
