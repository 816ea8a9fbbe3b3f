"""`leak` of `shared`: ever more shared memory is made, mapped or not."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.lines import LEAST_GROWTH_BYTES, MAIN_SHARE
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import (
    by_cause,
    describe,
    gain_phrase,
    largest_sites,
    pace_phrase,
)
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.findings.growth.leak import growing_region
from memwhy.diagnose.series.floor import LEAST_STEPS
from memwhy.diagnose.series.trend import Trend, find_trend
from memwhy.model.recording import Host, Process
from memwhy.model.report import Finding


def mapped_growth(job: Job, process: Process) -> Growth | None:
    """The growth of its shared pages: in new mappings, or, as a reserve, in the same ones."""
    series = process.memory.shared
    if any(heap.pages == "shared" for heap in ledger_of(process).heaps):
        series = process.detail.shared_resident  # which leaves that heap out
    trend = job.work_of(process).trend(series, LEAST_GROWTH_BYTES)
    if trend is None:
        return None
    stretch = Stretch.of(trend)
    sites = site_gains(process.sites, process.sites.columns("shared"), stretch).all_sites
    sizes = process.detail.shared_size
    if stretch.steady_gain(sizes) >= MAIN_SHARE * trend.growth:
        return Growth(
            process, trend, sites, Cause.SITES, max(0.0, trend.growth - sum(sites.values()))
        )
    untouched = sizes.at(trend.end_s) - process.detail.shared_resident.at(trend.end_s)
    if not len(sizes) or untouched < 0:
        return None
    return Growth(
        process, trend, sites, Cause.RESERVE, None, process.rss.at(trend.end_s) + untouched
    )


def _files(job: Job, host: Host, trend: Trend) -> list[Finding]:
    """Files and System V segments that the job made, and that nobody removes."""
    stretch = Stretch.of(trend)
    made = stretch.gain(host.job.segment_count)
    makers = [
        (process, sites)
        for process in host.processes
        if (sites := site_gains(process.makers, process.makers.columns("segment"), stretch).sites)
    ]
    users = {id_ for segment in host.segments for id_ in segment.processes}
    processes = [p for p, _ in makers] or [p for p in host.processes if p.id in users or p.is_root]
    if not processes or stretch.steady_gain(host.job.segment_size) < MAIN_SHARE * trend.growth:
        return []  # a segment of fixed size is being filled
    newest = host.segments[-1].name if host.segments else "in /dev/shm"
    what = f"{made:,.0f} more segments, such as {newest}" if made >= LEAST_STEPS else newest
    growths = [Growth(processes[0], trend, {})]
    finding = describe(
        job,
        growths,
        kind="leak",
        memory="shared",
        summary=f"The job leaves {pace_phrase(job, trend.rate, 'shared memory')}: {what}.",
        advice="Closing or unmapping a segment does not free it: have its last user unlink it "
        "(`shm_unlink`, `SharedMemory.unlink` or `IPC_RMID`) and close its descriptor.",
    )
    reported = report_sites(makers, trend.growth / max(1.0, made))
    ids = tuple(process.id for process in processes)
    return list(judge(job, growths, replace(finding, processes=ids, sites=reported)))


def _mappings(job: Job, growths: list[Growth], host_growth_bytes: float) -> Iterator[Finding]:
    region = growing_region(growths[0], "shared-region")
    name = "anonymous shared mappings" if region == "/dev/zero (deleted)" else region
    # Several processes that map the same new segments do not each add them to the job.
    total = sum(growth.trend.growth for growth in growths)
    share = min(1.0, max(host_growth_bytes, *(growth.trend.growth for growth in growths)) / total)
    summary = f"{gain_phrase(job, growths, 'shared memory')}{f', in {name}' if name else ''}."
    counted = [replace(growth, trend=growth.trend.scaled(share)) for growth in growths]
    advice = (
        "New shared mappings are made and none is unmapped: find what should call munmap, or "
        "free the pinned buffers that a GPU library keeps in them."
    )
    if any(site.cuda_call for site in growths[0].sites):
        advice = (
            "This is pinned host memory, which cannot be swapped out: free it with cudaFreeHost, "
            "or drop the tensors that `pin_memory()` made, or reuse one buffer."
        )
    advice = runtimes.advice_for(growths[0].process, largest_sites(growths[0])) or advice
    finding = describe(job, counted, kind="leak", memory="shared", summary=summary, advice=advice)
    return judge(job, counted, finding)


def find(job: Job) -> Iterator[Finding]:
    mapped = []
    for host in job.hosts.values():
        trend = find_trend(host.job.segments, LEAST_GROWTH_BYTES)
        if trend and (findings := _files(job, host, trend)):
            yield from findings
            continue
        growths_here = (mapped_growth(job, process) for process in host.processes)
        mapped += [growth for growth in growths_here if growth and growth.cause is Cause.SITES]
    for growths in by_cause(job, mapped):
        hosts = {job.host_of(growth.process) for growth in growths}
        stretch = Stretch.of(growths[0].trend)
        yield from _mappings(job, growths, sum(stretch.gain(host.job.total) for host in hosts))
