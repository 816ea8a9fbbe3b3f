"""What to ask a scheduler for. It may be too high, but must never be too low."""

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

# Runs differ, and the kernel's own memory for the job counts against most limits too.
REQUEST_FACTOR = 1.2
# A request is rounded up in steps, and from this factor above the peak it says why.
LEAST_STEP_BYTES, EXPLAINED_FACTOR = 16 * MIB, 1.4
# A peak is noticed up to this long after it came.
NOTICED_WITHIN_S = 3


def _above_readings(process: Process, times_s: Array) -> Array:
    """How much larger than its readings it may have been at each time. A peak that is over before
    the next reading may come again at any moment, and the kernel would not tell."""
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
    """Brief peaks count as simultaneous, unless the processes' lives show that they were not."""
    total, counts = host.job.total, [float(job.peaks[host.name].size_bytes or 0)]
    if len(total) and job.recording.mode == "run":
        marked = (process for process in host.processes if not counts_pages_twice(process))
        unseen = sum(_above_readings(process, total.start_s) for process in marked)
        counts.append(float(np.max(total.low + unseen)))
    own = (each for each in job.ceilings if each.limit.host == host.name)
    return max(counts + [each.use.peak for each in own if each.limit.source == "scheduler"])


def _untouched_bytes(process: Process) -> float:
    """Of the buffers that it holds at the end, what it has yet to fill."""
    shares = process.sites
    columns = [column for column, site in enumerate(shares.sites) if is_programs_buffer(site)]
    return float((shares.reserved - shares.low)[-1, columns].sum()) if len(shares) else 0


def _sharers(job: Job, ids: Sequence[str], ceiling_bytes: int) -> set[str]:
    """All that map the segment which these are filling. It fills only once."""
    return {
        id_
        for host in job.hosts.values()
        for segment in host.segments
        if is_majority(segment.size_bytes, ceiling_bytes) and {*ids} & {*segment.processes}
        for id_ in segment.processes
    }


def _to_come(job: Job, findings: Sequence[Finding], is_whole: bool) -> dict[str, float]:
    """What each process will still take, by the known ceilings."""
    to_come = {p.id: 0 if is_whole else _untouched_bytes(p) for p in job.processes}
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
                to_come[id_] = max(to_come[id_], each_bytes)
    return to_come


def rounded(size_bytes: float) -> int | None:
    wanted_bytes = REQUEST_FACTOR * size_bytes
    step_bytes = max(LEAST_STEP_BYTES, 1 << max(0, int(wanted_bytes).bit_length() - 4))
    return math.ceil(wanted_bytes / step_bytes) * step_bytes or None


def requests(
    job: Job, findings: Sequence[Finding], ending: Ending, verdict: Verdict
) -> tuple[int | None, int | None]:
    """For each host, and for each rank. A run that was cut short has not shown its peak, and
    gets a request only if it has shown a ceiling."""
    is_seen = not any(unseen_parts(job)) and all(host.is_covered for host in job.hosts.values())
    is_whole = ending.how == "success" and is_seen
    has_ceiling = verdict == "healthy" and any(finding.ceiling_bytes for finding in findings)
    is_unsettled = any(each.kind == UNSETTLED for each in findings)
    is_open = job.is_long_enough and (is_unsettled or hidden_heaps(job.while_running, findings))
    if verdict == "problem" or not (has_ceiling or (is_whole and not is_open)):
        return None, None
    to_come = _to_come(job, findings, is_whole)
    by_host = (
        worst_bytes(job, host) + sum(to_come[process.id] for process in host.processes)
        for host in job.hosts.values()
    )
    ranks = (p for p in job.processes if p.label.startswith(("rank ", "spawned rank ")))
    by_rank = (rank.peak_rss_bytes + to_come[rank.id] for rank in ranks)
    return rounded(max(by_host)), rounded(max(by_rank, default=0))


def explanation_of_request(
    job: Job, findings: Sequence[Finding], ending: Ending, request_bytes: int | None
) -> str | None:
    """Why a request is far more than the peak and the usual margin."""
    peak_bytes = max(peak.size_bytes or 0 for peak in job.peaks.values())
    if not request_bytes or request_bytes <= EXPLAINED_FACTOR * peak_bytes + LEAST_STEP_BYTES:
        return None
    worst = max(worst_bytes(job, host) for host in job.hosts.values())
    to_come_bytes = sum(_to_come(job, findings, ending.how == "success").values())
    if to_come_bytes > worst - peak_bytes:
        return f"That allows for {format_size(to_come_bytes)} that it has yet to fill."
    if any(x.limit.source == "scheduler" and x.use.peak >= worst for x in job.ceilings):
        return f"The scheduler counts {format_size(worst)}, with shared pages in every process."
    return f"Its processes' brief peaks add up to {format_size(worst)} if they come together."
