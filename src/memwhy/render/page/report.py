"""Builds the page of one report: its text, the timeline, the holder map and the flame graphs."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.report import explanation
from memwhy.diagnose.report.history import sites_at_peak, sites_of_growth
from memwhy.model.report import Report
from memwhy.render import markdown
from memwhy.render.description import accounts, describe, inventory
from memwhy.render.mask import mask_for
from memwhy.render.page.flames import FlameBuilder, IcicleData
from memwhy.render.page.holders import HolderMaps
from memwhy.render.page.template import page
from memwhy.render.page.timeline import timeline_of
from memwhy.render.parts import Paragraph, Section
from memwhy.units import format_size

EXPLAINED_PROCESSES = 24


def _detection_floor(job: Job, report: Report) -> Paragraph:
    """Return a line on the slowest steady leak that would have shown."""
    rate = report.detection_floor_bytes_per_second or report.detection_floor_bytes_per_step
    if not rate:
        text = "None: only a healthy job has a slowest leak that would have shown."
    else:
        text = f"{pace_phrase(job, rate, '')}: any faster steady leak would have shown."
    return Paragraph(text, label="Detection floor")


def _reasons(job: Job, report: Report) -> list[Section]:
    """Return what `--explain` prints, for the processes that findings name and the largest
    others."""
    if job.is_one_look:
        return []
    named = {id_ for finding in report.findings for id_ in finding.processes}
    ranked = sorted(job.processes, key=lambda each: (each.id not in named, -each.peak_rss_bytes))
    ids = {each.id for each in ranked[:EXPLAINED_PROCESSES]}
    explained = replace(report, accounts=tuple(explanation.accounts_of(job.while_running, ids)))
    sections: list[Section] = [[_detection_floor(job, report)]]
    sections += accounts.sections(explained, job.recording)
    if more := len(ranked) - len(ids):
        text = f"`memwhy report --explain` has the other {more:,} too."
        sections.append([Paragraph(text, style="dim")])
    return sections


def report_page(job: Job, report: Report, verbose: bool = False, no_mask: bool = False) -> bytes:
    """Return the page's HTML. Possible secrets are masked unless `no_mask` is set."""
    recording = job.recording
    mask = mask_for(no_mask, recording)
    stacks = FlameBuilder(mask)
    growth, at_peak = stacks.flame(sites_of_growth(job, report)), stacks.flame(sites_at_peak(job))
    peak = f"the {format_size(report.peak_bytes or 0)} peak"
    graphs = {
        "growth": IcicleData(stacks=growth, whole=None, of="the traced growth"),
        "peak": IcicleData(stacks=at_peak, whole=report.peak_bytes, of=peak),
    }
    if not any(
        finding.kind == "leak" or finding.severity == "problem" for finding in report.findings
    ):
        # The first graph opens first. With no leak, growth is only noise, so the peak leads.
        graphs = dict(reversed(graphs.items()))
    timeline, maps = timeline_of(job, report, mask), HolderMaps(job, report, mask)
    description = mask.parts(describe(report, recording, verbose))
    sites = [site for finding in report.findings for site in finding.sites] or report.peak_sites
    versions = markdown.versions(recording, sites, mask)
    return page(
        "report.html",
        {
            "timelines": [timeline],
            "flames": {"graphs": graphs, "frames": stacks.frames},
            "holders": {"graphs": maps.graphs, "frames": maps.frames, "first": maps.first},
        },
        mask,
        verdict=report.verdict,
        command=mask.command(recording.command),
        description=description,
        tables=mask.parts(list(inventory.tables(report, recording))),
        has_timeline=bool(timeline),
        graphs=[name for name, graph in graphs.items() if graph["stacks"]],
        maps=maps,
        reasons=mask.parts(_reasons(job, report)),
        markdown=markdown.summary(report.verdict, description.sections(False), versions),
    )
