"""A run too short or too uneven for a trend. A leak and a loader grow alike in it until Python
shuts down: then the loader's data is freed, and the leaked blocks are not."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting import limits
from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import ENOUGH_S, Job
from memwhy.diagnose.accounting.lifetimes import has_finished
from memwhy.diagnose.accounting.peak import held_at_own_peak, scaled_to
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import by_cause, describe, size_phrase
from memwhy.diagnose.findings.growth.leak import is_diffuse
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.series.trend import Shape, Trend, find_trend
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.units import MIB, format_size

LEAST_BLOCKS = 2000
# Libraries keep tables of their own to the end, but not this much for one line of the job.
LEAST_BYTES = 8 * MIB
LEAST_SHARE = 0.2
# A line that had this share of its bytes early on was setting something up. In a short run,
# start-up and shutdown take so much of the time that only the first half counts as early.
SET_UP_SHARE = 0.9


def _pace(process: Process, line: Hashable, size_bytes: float) -> Trend | None:
    """How the line grew. None if it was done early."""
    shares = process.sites
    series = shares.series([c for c, site in enumerate(shares.sites) if line_of(site) == line])
    life_s = process.end_s - process.start_s
    early_s = process.start_s + life_s * (0.5 if life_s < ENOUGH_S else 0.8)
    if len(series) > 2 and series.at(early_s) > SET_UP_SHARE * min(size_bytes, series.peak):
        return None
    if trend := find_trend(process.private, size_bytes / 8):
        return trend
    # With so few readings, the growth began somewhere between two of them.
    has_begun = series.low > 0
    seen_s = float(series.start_s[has_begun][0]) if has_begun.any() else process.end_s
    unseen_s = float(series.start_s[series.start_s < seen_s].max(initial=process.start_s))
    start_s, end_s = (seen_s + unseen_s) / 2, max(process.end_s, seen_s + 0.01)
    rate = size_bytes / (end_s - start_s)
    error = rate * min(1.0, 0.25 + (seen_s - unseen_s) / (end_s - start_s))
    return Trend(Shape.GROWING, start_s, end_s, rate, error, rate, size_bytes, 0, start_s)


def _never_freed(process: Process) -> tuple[Growth, int] | None:
    survivors = {
        site: counts
        for site, counts in (process.survivors or {}).items()
        if site.caller and site.caller.is_python and not site.is_import
    }
    lines = by_line({site: size for site, (size, _) in survivors.items()})
    line = max(lines, key=lines.__getitem__, default=None)
    sizes = {site: float(size) for site, (size, _) in survivors.items() if line_of(site) == line}
    blocks = sum(survivors[site][1] for site in sizes)
    if blocks < LEAST_BLOCKS or is_diffuse(sizes):
        return None
    sizes = scaled_to(sizes, process.peak_rss_bytes - process.memory.file.peak)
    size_bytes = sum(sizes.values())
    if size_bytes < max(LEAST_BYTES, LEAST_SHARE * process.peak_rss_bytes):
        return None
    trend = _pace(process, line, size_bytes)
    return (Growth(process, trend, sizes), blocks) if trend else None


def find_leaks(job: Job, explained: Collection[str]) -> Iterator[Finding]:
    others = [p for p in job.processes if p.id not in explained and not has_finished(job, p)]
    found = {pair[0].process: pair for pair in map(_never_freed, others) if pair}
    for growths in by_cause(job, (growth for growth, _ in found.values())):
        sizes = [sum(growth.sites.values()) for growth in growths]
        blocks = sum(found[growth.process][1] for growth in growths)
        finding = describe(
            job,
            growths,
            kind="leak",
            memory="heap",
            summary=f"{name_processes([growth.process for growth in growths])} gained "
            f"{size_phrase(sizes)} of heap, in about {float(f'{blocks:.2g}'):,.0f} blocks that "
            "not even Python's shutdown freed.",
            advice="A library's native code keeps these blocks or has lost them. Let go of what "
            "this line returns, and close what it opens.",
        )
        finding = replace(finding, severity="problem", growth_bytes=round(sum(sizes)))
        if reached := limits.nearest(job.ceilings, growths, "heap"):
            finding = replace(finding, limit=reached[0].limit.id, seconds_to_limit=reached[1])
        yield finding


def find_growth(job: Job, explained: Collection[str]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for process in job.processes:
        sizes = {s: n for s, n in with_pools(held_at_own_peak(process)).items() if s.kind != "pool"}
        private = process.private
        seen_bytes = float(np.ptp(private.high)) if len(private) else 0
        imported_bytes = sum(size for site, size in sizes.items() if site.is_import)
        size_bytes = max(sum(sizes.values()), seen_bytes) - imported_bytes
        if size_bytes >= LEAST_BYTES and process.id not in explained:
            groups[process.group].append((process, sizes, size_bytes))
    for entries in groups.values():
        processes, _, totals = zip(*entries, strict=True)
        yield Finding(
            severity="note",
            kind=UNSETTLED,
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(totals)),
            summary=f"{name_processes(processes)} grew by {format_size(sum(totals))}.",
            advice=f"In so short a run, loading looks like a leak: {longer_run(job)} to tell.",
            sites=report_sites((process, sizes) for process, sizes, _ in entries),
        )
