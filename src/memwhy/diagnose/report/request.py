"""Works out how much memory to request from a scheduler such as Slurm or Kubernetes.

The request may be too high, but must never be too low. Where the recording cannot promise that,
none is given.
"""

import math
from collections.abc import Sequence

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import between_readings
from memwhy.diagnose.accounting.lines import is_programs_buffer
from memwhy.diagnose.accounting.peak import PEAK_TOLERANCE, counts_pages_twice
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.findings.unjudged_heaps import hidden_heaps
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.ending import Ending
from memwhy.model.recording import Host, Process
from memwhy.model.report import Finding, Verdict
from memwhy.model.series import Array
from memwhy.units import MIB, format_size

# The margin. Runs differ, and the kernel's own memory for the job counts against most limits too.
REQUEST_FACTOR = 1.2
# A request is rounded up in steps of at least this size.
LEAST_STEP_BYTES = 16 * MIB
# A request that is more than this factor above the peak comes with an explanation.
EXPLAINED_FACTOR = 1.4
# A peak is noticed up to this long after it happened.
NOTICED_WITHIN_S = 3


def _unsampled_excess(process: Process, times_s: Array) -> Array:
    """Return how far above its samples the process's RSS may have been, at each time.

    The kernel's high-water mark (VmHWM) reveals a peak that fell between two samples, but only
    once. Such a peak may have recurred at any later time. The excess is 0 if two samples in a row
    saw the peak.
    """
    rss = process.rss
    is_at_peak = rss.low * PEAK_TOLERANCE >= process.peak_rss_bytes
    if (is_at_peak[1:] & is_at_peak[:-1]).any() or not process.peak_rss_bytes:
        return 0 * times_s
    known_s = [*rss.start_s[rss.high * PEAK_TOLERANCE >= process.peak_rss_bytes], process.end_s]
    known_s += [peak.time_s for peak in process.peaks]
    first_s = max(process.start_s, min(known_s) - NOTICED_WITHIN_S)
    may_peak = (times_s >= first_s) & (times_s <= process.end_s)
    return np.where(may_peak, process.peak_rss_bytes - between_readings(rss, times_s), 0).clip(0)


def worst_bytes(job: Job, host: Host) -> float:
    """Return the most that the job may have used on this host, with no margin.

    Brief peaks of different processes count as simultaneous, unless their lifetimes rule that out.
    A scheduler's own count is used if it is higher.
    """
    total, estimates = host.job.total, [float(job.peaks[host.name].size_bytes or 0)]
    if len(total) and job.recording.mode == "run":
        processes = (process for process in host.processes if not counts_pages_twice(process))
        excess = sum(_unsampled_excess(process, total.start_s) for process in processes)
        estimates.append(float(np.max(total.low + excess)))
    ceilings = (each for each in job.ceilings if each.limit.host == host.name)
    return max(estimates + [each.use.peak for each in ceilings if each.limit.source == "scheduler"])


def _untouched_bytes(process: Process) -> float:
    """Return the bytes of the process's buffers that were allocated, but still untouched at the
    end."""
    site_table = process.sites
    columns = [column for column, site in enumerate(site_table.sites) if is_programs_buffer(site)]
    return float((site_table.reserved[-1:, columns] - site_table.low[-1:, columns]).sum())


def _sharers(job: Job, ids: Sequence[str], ceiling_bytes: int) -> set[str]:
    """Return the ids of all processes that map the segment that `ids` are filling.

    The segment fills only once, however many map it.
    """
    return {
        id_
        for host in job.hosts.values()
        for segment in host.segments
        if is_majority(segment.size_bytes, ceiling_bytes) and {*ids} & {*segment.processes}
        for id_ in segment.processes
    }


def _future_bytes(job: Job, findings: Sequence[Finding], ran_to_end: bool) -> dict[str, float]:
    """Return how much more each process will take, by id: untouched buffers, or room to a
    ceiling."""
    future = {p.id: 0 if ran_to_end else _untouched_bytes(p) for p in job.processes}
    counted: set[str] = set()
    for finding in findings:
        if finding.memory == "shared" and finding.ceiling_bytes:
            if counted.intersection(finding.processes):
                continue
            counted |= _sharers(job, finding.processes, finding.ceiling_bytes)
        if finding.ceiling_bytes and finding.memory != "gpu" and finding.processes:
            peaks = sum(job.recording.processes[id_].peak_rss_bytes for id_ in finding.processes)
            for id_ in finding.processes:
                each_bytes = (finding.ceiling_bytes - peaks) / len(finding.processes)
                future[id_] = max(future[id_], each_bytes)
    return future


def rounded(size_bytes: float) -> int | None:
    """Return the request for a size: with the margin added, and rounded up. It is None for 0."""
    wanted_bytes = REQUEST_FACTOR * size_bytes
    # The step is a power of two, from a sixteenth to an eighth of the request.
    step_bytes = max(LEAST_STEP_BYTES, 1 << max(0, int(wanted_bytes).bit_length() - 4))
    return math.ceil(wanted_bytes / step_bytes) * step_bytes or None


def requests(
    job: Job, findings: Sequence[Finding], ending: Ending, verdict: Verdict
) -> tuple[int | None, int | None]:
    """Return the request for each host and for each rank. Either is None if it cannot be given.

    A job with a problem gets none. A run that was cut short has not shown its peak, so gets one
    only if it has shown a ceiling.
    """
    is_fully_recorded = not any(unseen_parts(job)) and all(
        host.is_covered for host in job.hosts.values()
    )
    ran_to_end = ending.how == "success" and is_fully_recorded
    has_ceiling = verdict == "healthy" and any(finding.ceiling_bytes for finding in findings)
    is_unsettled = any(each.kind == UNSETTLED for each in findings)
    is_in_doubt = job.is_long_enough and (is_unsettled or hidden_heaps(job.while_running, findings))
    if verdict == "problem" or not (has_ceiling or (ran_to_end and not is_in_doubt)):
        return None, None
    future = _future_bytes(job, findings, ran_to_end)
    by_host = (
        worst_bytes(job, host) + sum(future[process.id] for process in host.processes)
        for host in job.hosts.values()
    )
    ranks = (p for p in job.processes if p.label.startswith(("rank ", "spawned rank ")))
    by_rank = (rank.peak_rss_bytes + future[rank.id] for rank in ranks)
    return rounded(max(by_host)), rounded(max(by_rank, default=0))


def explanation_of_request(
    job: Job, findings: Sequence[Finding], ending: Ending, request_bytes: int | None
) -> str | None:
    """Return a sentence on why the request is far above the peak, or None if it is not."""
    peak_bytes = max(peak.size_bytes or 0 for peak in job.peaks.values())
    if not request_bytes or request_bytes <= EXPLAINED_FACTOR * peak_bytes + LEAST_STEP_BYTES:
        return None
    worst = max(worst_bytes(job, host) for host in job.hosts.values())
    future_bytes = sum(_future_bytes(job, findings, ending.how == "success").values())
    if future_bytes > worst - peak_bytes:
        return f"That allows for {format_size(future_bytes)} that it has yet to fill."
    if any(
        ceiling.limit.source == "scheduler" and ceiling.use.peak >= worst
        for ceiling in job.ceilings
    ):
        return f"The scheduler counts {format_size(worst)}, with shared pages in every process."
    return f"Its processes' brief peaks add up to {format_size(worst)} if they come together."
