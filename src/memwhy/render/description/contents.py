"""What `ps --holders` says of a process."""

from memwhy.holder import Holder
from memwhy.model.contents import ProcessContents
from memwhy.render.parts import Headline, Paragraph, Section, Table
from memwhy.units import format_size


def _name(holder: Holder) -> str:
    if holder.state == "kept":
        return holder.path[0] + f" (in {holder.package})" * bool(holder.package)
    what = "nothing: lost" if holder.state == "lost" else "cycles that nothing else points to"
    return what + f", mostly {holder.object_type}" * bool(holder.object_type)


def _container(holder: Holder) -> str:
    entries = "" if holder.entries is None else f" of {holder.entries:,}"
    limit = "" if holder.capacity is None else f", at most {holder.capacity:,}"
    return f"{holder.container_type or ''}{entries}{limit}"


def contents_section(contents: ProcessContents) -> Section:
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
