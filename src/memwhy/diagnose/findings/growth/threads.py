"""`leak` of `stack`: threads pile up, each with the part of its stack that it has touched."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase, judge
from memwhy.diagnose.series.trend import LEAST_STEPS, Shape
from memwhy.model.report import Finding


def _with_makers(growth: Growth) -> Growth:
    makers = growth.process.makers
    gains = site_gains(makers, makers.columns("thread"), Stretch.of(growth.trend))
    return replace(growth, sites=gains.sites or gains.passing)


def find(job: Job) -> Iterator[Finding]:
    going_on = [
        _with_makers(growth)
        for growth in job.growths(Cause.STACKS)
        if growth.trend.shape is Shape.GROWING and not is_bounded_by_its_life(job, growth.process)
    ]
    for growths in by_cause(going_on):
        counts = [(g.process.memory.threads, g.trend) for g in growths]
        first = sum(series.at(trend.start_s) for series, trend in counts)
        last = sum(series.at(trend.end_s) for series, trend in counts)
        gain = gain_phrase(growths, "stack")
        if last - first >= LEAST_STEPS:
            summary = f"{gain} as threads pile up, from {first:,.0f} to {last:,.0f}."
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
        yield judge(job, growths, replace(finding, sites=sites))
