"""Builds the page of a comparison: its text, the two timelines, and a differential flame graph."""

from collections import defaultdict

from memwhy.comparison.breakdown import held_for, held_in
from memwhy.comparison.groups import library_name, pairs_of
from memwhy.comparison.side import Side
from memwhy.model.comparison import Comparison
from memwhy.model.sites import Site
from memwhy.render import markdown
from memwhy.render.comparison import comparison_sections, subject_of
from memwhy.render.mask import mask_for
from memwhy.render.page.flames import FlameBuilder, IcicleData
from memwhy.render.page.template import page
from memwhy.render.page.timeline import timeline_of


def _columns(comparison: Comparison, before: Side, after: Side) -> list[dict[Site, float]]:
    """Return each side's bytes by site, as the breakdown counts them, or else over all groups."""
    pairs, breakdown = pairs_of(before, after), comparison.breakdown
    held = held_for(breakdown, pairs, before, after) if breakdown else held_in(pairs)
    columns: list[dict[Site, float]] = [defaultdict(float), defaultdict(float)]
    for each in held:
        for site, size in each.sizes.items():
            columns[each.side][site] += size * each.weight
    return columns


def comparison_page(
    comparison: Comparison, before: Side, after: Side, no_mask: bool = False
) -> bytes:
    """Return the page's HTML. Possible secrets are masked unless `no_mask` is set."""
    mask, sides = mask_for(no_mask, before.recording, after.recording), (before, after)
    stacks, columns = FlameBuilder(mask, across_versions=library_name), _columns(comparison, *sides)
    subject = subject_of(comparison) if comparison.breakdown else "all the groups"
    flame = stacks.flame(*columns) if any(columns) else []
    graphs = {"change": IcicleData(stacks=flame, whole=None, of="the larger side's traced bytes")}
    timelines = [timeline_of(side.job, side.report, mask, parts=2) for side in sides]
    sections = mask.parts(list(comparison_sections(comparison, after.recording.command)))
    titles = {"Before": before, "After": after}
    versions = [
        f"{title}:\n{markdown.versions(side.recording, (), mask)}" for title, side in titles.items()
    ]
    return page(
        "comparison.html",
        {"timelines": timelines, "flames": {"graphs": graphs, "frames": stacks.frames}},
        mask,
        verdict=comparison.verdict,
        command=mask.command(after.recording.command),
        sections=sections,
        sides=[
            (title, side.recording.path, mask.text(side.report.summary))
            for title, side in titles.items()
        ],
        has_timeline=list(map(bool, timelines)),
        graphs=[*graphs] if flame else [],
        subject=mask.text(subject),
        markdown=markdown.summary(comparison.verdict, sections, "\n\n".join(versions)),
    )
