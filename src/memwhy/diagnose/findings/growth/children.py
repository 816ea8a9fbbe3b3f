"""`leak` of `processes`: children pile up, though none of them grows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.growth import LEAST_GROWTH_BYTES, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import describe, judge
from memwhy.diagnose.series.trend import WINDOWS, Shape, find_trend
from memwhy.model.recording import Host, Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.units import format_rate

# A handful of servers that start one after another is a fleet coming up, not a pile.
LEAST_PROCESSES = 5


def own_cost_bytes(process: Process, time_s: float) -> float:
    """What would be freed if it ended: not its libraries, nor what it shares with its parent."""
    anonymous = process.private.at(time_s)
    if not process.is_fork:
        return anonymous
    inherited = process.detail.inherited
    return max(0.0, anonymous - inherited.at(time_s)) if len(inherited) else 0


def _pile(job: Job, host: Host) -> Finding | None:
    trend = find_trend(host.job.processes, LEAST_PROCESSES, WINDOWS[:2])
    if trend is None or trend.shape is not Shape.GROWING:
        return None
    piled = [p for p in host.processes if trend.onset_s <= p.start_s < trend.end_s <= p.end_s + 0.1]
    if len(piled) < LEAST_PROCESSES:
        return None
    each_bytes = float(np.mean([own_cost_bytes(process, trend.end_s) for process in piled]))
    if each_bytes * trend.growth < LEAST_GROWTH_BYTES:
        return None
    in_bytes = replace(
        trend,
        rate=trend.rate * each_bytes,
        rate_error=trend.rate_error * each_bytes,
        level=trend.level * each_bytes,
    )
    by_id = job.recording.processes
    parents = [by_id[id_] for id_, _ in Counter(p.parent for p in piled if p.parent).most_common()]
    parents = [parent for parent in parents if parent not in piled]
    growths = [Growth(next(iter(parents + piled)), in_bytes, {})]
    name = Counter(process.group for process in piled).most_common(1)[0][0]
    counts: Series = host.job.processes
    finding = describe(
        job,
        growths,
        kind="leak",
        memory="processes",
        summary=f"Processes of {name} pile up and add {format_rate(in_bytes.rate)}: the job went "
        f"from {counts.at(trend.start_s):,.0f} to {counts.at(trend.end_s):,.0f} processes.",
        advice="End each child and wait for it when it is done, or reuse a pool of fixed size.",
    )
    starts = (
        (parent, site_gains(parent.makers, parent.makers.columns("spawn"), Stretch.of(trend)).sites)
        for parent in parents
    )
    ids = tuple(process.id for process in parents + piled)
    return judge(
        job, growths, replace(finding, processes=ids, sites=report_sites(starts, each_bytes))
    )


def find(job: Job) -> Iterator[Finding]:
    yield from filter(None, (_pile(job, host) for host in job.hosts.values()))
