"""`leak` of `processes`: children pile up, though none of them grows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.composition import own_cost_bytes
from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lines import LEAST_GROWTH_BYTES
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import describe, pace_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.series.trend import find_trend
from memwhy.model.recording import Host
from memwhy.model.report import Finding
from memwhy.model.series import Series

# A handful of servers that start one after another is a fleet coming up, not a pile.
LEAST_PROCESSES = 5


def _pile(job: Job, host: Host) -> Iterator[Finding]:
    trend = find_trend(host.job.processes, LEAST_PROCESSES)
    if trend is None:
        return
    piled = [p for p in host.processes if trend.onset_s <= p.start_s < trend.end_s <= p.end_s + 0.1]
    # A system that starts one each of many programs is coming up too.
    names = Counter(process.group for process in piled)
    if max(names.values(), default=0) < LEAST_PROCESSES and len(piled) < LEAST_PROCESSES**2:
        return
    name = names.most_common(1)[0][0]
    each_bytes = float(np.mean([own_cost_bytes(process, trend.end_s) for process in piled]))
    if each_bytes * trend.growth < LEAST_GROWTH_BYTES:
        return
    in_bytes = replace(trend.scaled(each_bytes), level=trend.level * each_bytes)
    by_id = job.recording.processes
    parents = [by_id[id_] for id_, _ in Counter(p.parent for p in piled if p.parent).most_common()]
    parents = [parent for parent in parents if parent not in piled]
    growths = [Growth(next(iter(parents + piled)), in_bytes, {})]
    counts: Series = host.job.processes
    finding = describe(
        job,
        growths,
        kind="leak",
        memory="processes",
        summary=f"Processes of {name} pile up and add {pace_phrase(job, in_bytes.rate, 'memory')}: "
        "the job went "
        f"from {counts.at(trend.start_s):,.0f} to {counts.at(trend.end_s):,.0f} processes.",
        advice="End each child and wait for it when it is done, or reuse a pool of fixed size.",
    )
    starts = (
        (parent, site_gains(parent.makers, parent.makers.columns("spawn"), Stretch.of(trend)).sites)
        for parent in parents
    )
    ids = tuple(process.id for process in parents + piled)
    yield from judge(
        job, growths, replace(finding, processes=ids, sites=report_sites(starts, each_bytes))
    )


def find(job: Job) -> Iterator[Finding]:
    for host in job.hosts.values():
        yield from _pile(job, host)
