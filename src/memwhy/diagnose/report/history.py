"""A job's memory over time and by stack, for the HTML page and the exports.

These need more detail than a `Report` holds. A "claim" is a series from the process's ledger: the
bytes that one kind of memory, such as traced blocks, accounts for within its anonymous memory.
"""

from collections import defaultdict

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind, LedgerPart, ledger_of, part_of
from memwhy.diagnose.accounting.peak import held_at, sites_at_host_peak
from memwhy.diagnose.judge import growing_accounts
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.recording import Process
from memwhy.model.report import Report
from memwhy.model.series import POLL_SKEW_S, Array, Series
from memwhy.model.sites import Site
from memwhy.runtimes.collections import START_UP_SHARE
from memwhy.runtimes.curves import values_at

# During this last part of a process's life, its blocks are freed before its pages are.
EXIT_S = 1


def latest_highs(series: Series, times_s: Array) -> Array:
    """Return the `high` of the latest sample at each time.

    A time before the first sample gets that sample's, and an empty series gives zeros.
    """
    if not len(series):
        return np.zeros(len(times_s))
    return series.high[series.indexes_at(times_s)]


def _highest_inside(series: Series, edges_s: Array) -> Array:
    """Return the highest sample that starts in each interval between two edges, or else 0."""
    highest = np.zeros(len(edges_s) - 1)
    intervals = np.searchsorted(edges_s, series.start_s, "right") - 1
    is_inside = (intervals >= 0) & (intervals < len(highest))
    np.maximum.at(highest, intervals[is_inside], series.high[is_inside])
    return highest


def highest_in_each(series: Series, edges_s: Array) -> Array:
    """Return the series' maximum in each interval between two edges, so that no spike is lost.

    Intervals before the series starts or after it ends are 0.
    """
    if not (len(series) and len(edges_s)):
        return np.zeros(max(0, len(edges_s) - 1))
    is_covered = (edges_s[1:] >= series.start_s[0]) & (edges_s[:-1] <= series.end_s[-1] + 1)
    at_ends = is_covered * latest_highs(series, edges_s[1:])
    highest: Array = np.maximum(at_ends, _highest_inside(series, edges_s))
    return highest


def _before_exit(process: Process, claim: Series) -> Series:
    """Return the claim without the samples that fall as the process exits, as its pages do not."""
    if not process.has_ended:
        return claim
    exit_s = min(process.shutdown_s or np.inf, process.end_s - EXIT_S)
    first = claim.index_at(exit_s)
    return claim.between(-np.inf, claim.start_s[first + np.argmax(claim.high[first:])])


def _unclaimed_bytes(process: Process, claim: Series) -> Array:
    """Return the anonymous memory beyond the claim, at each of the claim's samples."""
    anonymous = values_at(process.memory.anonymous, claim.start_s + POLL_SKEW_S)
    return np.maximum(0, anonymous - claim.low)


def _without_mid_free_samples(process: Process, claim: Series) -> Series:
    """Return the claim without samples that caught a large free, with blocks gone and pages not
    yet."""
    unclaimed = _unclaimed_bytes(process, claim)
    excess = unclaimed[1:-1] - np.maximum(unclaimed[:-2], unclaimed[2:])
    fall = claim.low[:-2] - claim.low[1:-1]
    kept = np.ones(len(claim), bool)
    kept[1:-1] = np.minimum(excess, fall) <= MINOR_SHARE * claim.low[:-2]
    return Series(claim.start_s[kept], claim.end_s[kept], claim.low[kept], claim.high[kept])


def _claim_per_interval(
    process: Process, part: LedgerPart, edges_s: Array, anonymous: Array
) -> Array:
    """Return the most that one part of the ledger held in each interval. See `site_claims`."""
    claim = _without_mid_free_samples(
        process, _before_exit(process, ledger_of(process).claims[part])
    )
    unclaimed = _unclaimed_bytes(process, claim)
    # Element i of these arrays describes the gap between samples i - 1 and i: the bounds on the
    # claim there, and the memory that it did not account for.
    most = np.maximum(np.append(0, claim.high), np.append(claim.high, claim.high[-1]))
    least = np.minimum(np.append(0, claim.low), np.append(claim.low, 0))
    unclaimed = np.minimum(np.append(unclaimed[0], unclaimed), np.append(unclaimed, unclaimed[-1]))
    for peak in process.peaks:
        # The tracer notices a peak as it ends, and the recorder a little later.
        gap = int(claim.start_s.searchsorted(peak.time_s))
        size = sum(size for site, size in peak.sites.items() if part_of(site) == part)
        most[max(0, gap - 1) : gap + 1] = np.maximum(most[max(0, gap - 1) : gap + 1], size)
    gaps = (claim.start_s.searchsorted(times_s) for times_s in (edges_s[:-1], edges_s[1:]))
    first, last = (
        np.clip(anonymous - unclaimed[index], least[index], most[index]) for index in gaps
    )
    # An interval may span several samples, and the highest may lie in its middle.
    highest: Array = np.max([first, last, _highest_inside(claim, edges_s)], axis=0)
    return highest


def site_claims(process: Process, edges_s: Array, anonymous: Array) -> dict[LedgerPart, Array]:
    """Return what the process's sites hold in each interval between two edges, by ledger part.

    `anonymous` is the process's anonymous memory in each interval. Sites are sampled less often
    than that, so between two samples they follow it, within the bounds of those samples and of the
    tracer's peaks. Linear interpolation would show the end of a plateau as untraced.
    """
    ledger = ledger_of(process)
    parts = (part for part in ledger.site_columns if part in ledger.claims)
    return {part: _claim_per_interval(process, part, edges_s, anonymous) for part in parts}


def sites_at_peak(job: Job) -> dict[Site, float]:
    """Return each site's bytes at the job's peak, summed over processes and hosts."""
    sizes: dict[Site, float] = defaultdict(float)
    for host in job.hosts.values():
        for _, held in sites_at_host_peak(host, job.peaks[host.name]):
            for site, size in held.items():
                sizes[site] += size
    return sizes


def sites_of_growth(job: Job, report: Report) -> dict[Site, float]:
    """Return what each site gained in the processes that the findings name.

    Only problems count if there are any, and otherwise the notes do. Sites in a managed runtime's
    heap are left out.
    """
    problems = [each for each in report.findings if each.severity == "problem"]
    ids = {id_ for each in problems or report.findings if each.sites for id_ in each.processes}
    growths = [each for each in growing_accounts(job) if each.process.id in ids and each.sites]
    gains = [account.sites for account in growths if account.kind is not Kind.STACKS]
    for process in (
        job.recording.processes[id_] for id_ in ids - {account.process.id for account in growths}
    ):
        early = held_at(
            process, process.start_s + START_UP_SHARE * (process.end_s - process.start_s)
        )
        late = held_at(process, process.rss.end_s[process.rss.high.argmax()]) if early else {}
        gains.append({site: size - early.get(site, 0) for site, size in late.items()})
    sizes: dict[Site, float] = defaultdict(float)
    for site, size in (pair for gain in gains for pair in gain.items()):
        if size > 0 and not runtimes.heap_of(site):
            sizes[site] += size
    return sizes
