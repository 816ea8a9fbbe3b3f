"""Describes the heap snapshot files that a runtime writes itself: one, or a pair."""

import posixpath

from memwhy.holder import Holder
from memwhy.model.snapshots import SnapshotContents
from memwhy.render.parts import Headline, Paragraph, Section, Table
from memwhy.units import format_size


def _row(holder: Holder) -> tuple[str, ...]:
    name, *scripts = holder.path
    place = holder.package or next(map(posixpath.basename, scripts), None)
    entries = "" if holder.entries is None else f" of {holder.entries:,}"
    return (
        f"{name} (in {place})" if place else name,
        f"{holder.container_type}{entries}",
        format_size(holder.retained_bytes or 0),
        f"{holder.share:.0%}",
    )


def section_of(contents: SnapshotContents) -> Section:
    """Return the holders and the types: their sizes for one snapshot, and their growth for two."""
    names = [posixpath.basename(name) for name in contents.files]
    live, gained_bytes = format_size(contents.live_bytes), contents.gained_bytes
    if gained_bytes is None:
        headline = f"{names[0]} has {live} of {contents.heap} in use."
        titles, counts = ("Retained", "Own size"), "Objects"
        advice = "To see what grows, take a second snapshot some minutes later, and give both."
    else:
        change = f"{'gave back' if gained_bytes < 0 else 'gained'} {format_size(abs(gained_bytes))}"
        headline = f"The {contents.heap} {change} from {names[0]} to {names[1]}, and has {live}."
        titles, counts = ("Net growth", "Own growth"), "Added"
        advice = (
            "Two snapshots cannot tell a leak from a cache that is filling. Remove each entry when "
            "its work is done, or check that its container has a limit."
        )
    section: Section = [Headline("HEAP", "blue", headline), ""]
    if contents.holders:
        headings = ("Kept by", "Container", titles[0], "Share")
        section += [Table(headings, [*map(_row, contents.holders)], text_columns=2), ""]
    else:
        advice = "No holder in the program's own objects stands out."
    types = [(each.name, f"{each.count:,}", format_size(each.bytes)) for each in contents.types]
    section += [Table(("Type", counts, titles[1]), types), ""] if types else []
    return [*section, Paragraph(advice)]
