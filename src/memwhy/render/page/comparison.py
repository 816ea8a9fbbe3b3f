"""The page of a comparison."""

from collections import defaultdict

from memwhy.comparison.groups import library_name, pairs_of
from memwhy.comparison.side import Side
from memwhy.model.comparison import Comparison
from memwhy.model.sites import Site
from memwhy.render import markdown
from memwhy.render.comparison import comparison_sections
from memwhy.render.mask import mask_for
from memwhy.render.page.flames import Stacks
from memwhy.render.page.template import page
from memwhy.render.page.timeline import timeline_of


def _bytes_per_instance(before: Side, after: Side) -> list[dict[Site, float]]:
    columns: list[dict[Site, float]] = [defaultdict(float), defaultdict(float)]
    for pair in pairs_of(before, after):
        for column, role in zip(columns, (pair.before, pair.after), strict=True):
            for process in role.processes if role else ():
                assert role
                held = role.held(process, pair.change.measure == "peak", pair.age_s)
                for site, size in held.items():
                    column[site] += size / len(role.processes)
    return columns


def comparison_page(
    comparison: Comparison, before: Side, after: Side, no_mask: bool = False
) -> bytes:
    mask, sides = mask_for(no_mask, before.recording, after.recording), (before, after)
    stacks, columns = Stacks(mask, across_versions=library_name), _bytes_per_instance(*sides)
    graphs = {"change": stacks.flame(*columns)} if all(columns) else {}
    timelines = [timeline_of(side.job, side.report, mask, parts=2) for side in sides]
    sections = mask.parts(list(comparison_sections(comparison, after.recording.command)))
    titles = {"Before": before, "After": after}
    versions = [
        f"{x}:\n{markdown.versions(side.recording, (), mask)}" for x, side in titles.items()
    ]
    return page(
        "comparison.html",
        {"timelines": timelines, "flames": graphs, "frames": stacks.frames},
        mask,
        verdict=comparison.verdict,
        command=mask.command(after.recording.command),
        sections=sections,
        sides=[
            (x, side.recording.path, mask.text(side.report.summary)) for x, side in titles.items()
        ],
        has_timeline=list(map(bool, timelines)),
        graphs=[name for name, found in graphs.items() if found],
        markdown=markdown.summary(comparison.verdict, sections, "\n\n".join(versions)),
    )
