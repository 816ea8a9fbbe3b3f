"""`leak` of `stack`: threads pile up, each with the part of its stack that it has touched."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lines import LEAST_GROWTH_BYTES
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.series.floor import LEAST_STEPS
from memwhy.diagnose.series.trend import Shape
from memwhy.model.recording import Process
from memwhy.model.report import Finding

# A pool that follows its load moves by fewer than this.
LEAST_THREADS = 64


def _with_makers(growth: Growth) -> Growth:
    makers = growth.process.makers
    gains = site_gains(makers, makers.columns("thread"), Stretch.of(growth.trend))
    return replace(growth, sites=gains.sites or gains.passing)


def _by_count(job: Job, process: Process) -> Growth | None:
    """Threads that pile up beside something larger, which hides their stacks in the total."""
    trend = job.work_of(process).trend(process.memory.threads, LEAST_THREADS)
    if trend is None or trend.shape is not Shape.GROWING:
        return None
    gain_bytes = Stretch.of(trend).gain(process.detail.stacks)
    if gain_bytes < LEAST_GROWTH_BYTES:
        return None
    return Growth(process, trend.scaled(gain_bytes / trend.growth), {}, Cause.STACKS)


def _growths(job: Job) -> Iterator[Growth]:
    shown = {growth.process: growth for growth in job.growths(Cause.STACKS)}
    for process in job.processes:
        if growth := shown.get(process) or _by_count(job, process):
            yield _with_makers(growth)


def find(job: Job) -> Iterator[Finding]:
    for growths in by_cause(job, _growths(job)):
        counts = [(g.process.memory.threads, g.trend) for g in growths]
        first = sum(series.at(trend.start_s) for series, trend in counts)
        last = sum(series.at(trend.end_s) for series, trend in counts)
        gain = gain_phrase(job, growths, "stack")
        if last - first >= LEAST_STEPS:
            name = runtimes.thread_name(growths[0].process)
            which = f"`{name}` threads" if name else "threads"
            summary = f"{gain} as {which} pile up, from {first:,.0f} to {last:,.0f}."
            advice = "End and join each thread when its work is done, or use a pool of fixed size."
        else:
            summary = f"{gain}, though no more threads are running."
            advice = (
                "A thread that has ended keeps its stack until it is joined: join or detach "
                "each one, and if none is started, look for recursion that never returns."
            )
        finding = describe(
            job, growths, kind="leak", memory="stack", summary=summary, advice=advice
        )
        per_thread = (finding.growth_bytes or 0) / max(1.0, last - first)
        sites = report_sites(((growth.process, growth.sites) for growth in growths), per_thread)
        yield from judge(job, growths, replace(finding, sites=sites))
