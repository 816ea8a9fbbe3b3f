"""The page of one report."""

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.report.history import sites_at_peak, sites_of_growth
from memwhy.model.report import Report
from memwhy.render import markdown
from memwhy.render.description import describe, inventory
from memwhy.render.mask import mask_for
from memwhy.render.page.flames import Stacks
from memwhy.render.page.template import page
from memwhy.render.page.timeline import timeline_of


def report_page(job: Job, report: Report, verbose: bool = False, no_mask: bool = False) -> bytes:
    recording = job.recording
    mask = mask_for(no_mask, recording)
    stacks = Stacks(mask)
    graphs = {
        "growth": stacks.flame(sites_of_growth(job, report)),
        "peak": stacks.flame(sites_at_peak(job)),
    }
    if not any(f.kind == "leak" or f.severity == "problem" for f in report.findings):
        graphs = dict(reversed(graphs.items()))  # the first is shown, and here growth is noise
    timeline = timeline_of(job, report, mask)
    description = mask.parts(describe(report, recording, verbose))
    sites = [site for finding in report.findings for site in finding.sites] or report.peak_sites
    versions = markdown.versions(recording, sites, mask)
    return page(
        "report.html",
        {"timelines": [timeline], "flames": graphs, "frames": stacks.frames},
        mask,
        verdict=report.verdict,
        command=mask.command(recording.command),
        description=description,
        tables=mask.parts(list(inventory.tables(report, recording))),
        has_timeline=bool(timeline),
        graphs=[name for name, found in graphs.items() if found],
        markdown=markdown.summary(report.verdict, description.sections(False), versions),
    )
