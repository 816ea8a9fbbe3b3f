"""A job's memory over time and by stack, in more detail than a report holds."""

from collections import defaultdict

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.peak import held_at, holders
from memwhy.diagnose.judge import growing_accounts
from memwhy.model.report import Report
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site

# Where no trend was found, growth is counted from this share of a process's life on.
WARM_UP_SHARE = 0.25


def values_at(series: Series, times_s: Array) -> Array:
    """The latest reading at each time, or else the first."""
    if not len(series):
        return np.zeros(len(times_s))
    return series.high[np.maximum(0, np.searchsorted(series.start_s, times_s, "right") - 1)]


def highest_in_each(series: Series, edges_s: Array) -> Array:
    """For each interval between two edges, so that no spike falls between them."""
    highest = np.zeros(max(0, len(edges_s) - 1))
    if len(series) and len(highest):
        is_on = (edges_s[1:] >= series.start_s[0]) & (edges_s[:-1] <= series.end_s[-1] + 1)
        highest = is_on * values_at(series, edges_s[1:])
        places = np.searchsorted(edges_s, series.start_s, "right") - 1
        is_inside = (places >= 0) & (places < len(highest))
        np.maximum.at(highest, places[is_inside], series.high[is_inside])
    return highest


def sites_at_peak(job: Job) -> dict[Site, float]:
    sizes: dict[Site, float] = defaultdict(float)
    for host in job.hosts.values():
        for _, held in holders(host, job.peaks[host.name]):
            for site, size in held.items():
                sizes[site] += size
    return sizes


def sites_of_growth(job: Job, report: Report) -> dict[Site, float]:
    """What the findings are about: the problems if there are any, and else the notes."""
    problems = [each for each in report.findings if each.severity == "problem"]
    ids = {id_ for each in problems or report.findings if each.sites for id_ in each.processes}
    growths = [each for each in growing_accounts(job) if each.process.id in ids and each.sites]
    gains = [account.sites for account in growths if account.kind is not Kind.STACKS]
    for process in (job.recording.processes[id_] for id_ in ids - {g.process.id for g in growths}):
        early = held_at(
            process, process.start_s + WARM_UP_SHARE * (process.end_s - process.start_s)
        )
        late = held_at(process, process.rss.end_s[process.rss.high.argmax()]) if early else {}
        gains.append({site: size - early.get(site, 0) for site, size in late.items()})
    sizes: dict[Site, float] = defaultdict(float)
    for site, size in (pair for gain in gains for pair in gain.items()):
        if size > 0 and not runtimes.heap_of(site):
            sizes[site] += size
    return sizes
