"""Divides the whole job's memory by kind at one moment: its peak, or its latest reading.

Each process claims bytes of each kind (see `ledger`), and the claims are then fitted to the job's
total.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import (
    FILE,
    SHARED,
    TRACED,
    UNEXPLAINED,
    Kind,
    LedgerPart,
    high_at,
    ledger_of,
    part_of,
    settle,
)
from memwhy.diagnose.accounting.peak import HostPeak, is_alive, sites_at_host_peak
from memwhy.model.recording import Host, Process
from memwhy.model.report import PeakPart
from memwhy.model.series import POLL_SKEW_S
from memwhy.model.sites import Site


def job_peak(job: Job) -> tuple[int | None, float]:
    """Return the size and time of the whole job's peak.

    Hosts need not peak together, and their clocks may differ a little, so their totals are summed
    over time.
    """
    best = max(job.peaks.values(), key=lambda peak: peak.size_bytes or 0)
    totals = [total for host in job.hosts.values() if len(total := host.job.total)]
    if len(totals) < 2:
        return best.size_bytes, best.time_s
    own_s = [peak.time_s for peak in job.peaks.values()]
    times_s = np.unique(np.concatenate([max(totals, key=len).start_s, own_s]))
    together = np.sum(
        [np.interp(times_s, each.start_s, each.high, 0, 0) for each in totals], axis=0
    )
    if together.max() <= (best.size_bytes or 0):
        return best.size_bytes, best.time_s
    return int(together.max()), float(times_s[together.argmax()])


def _claims(
    process: Process, time_s: float, sites: Mapping[Site, float] | None, made_peak: bool = False
) -> Counter[LedgerPart]:
    """Return one process's bytes by kind at a time, with shared pages divided among their users.

    `sites`, if given, replaces the readings of its traced bytes. `made_peak` means that this
    process caused a peak between two readings.
    """
    memory = process.memory
    anonymous, file, shared = (
        high_at(series, time_s + POLL_SKEW_S)
        for series in (memory.anonymous, memory.file, memory.shared)
    )
    if not (sites or len(process.detail) or len(process.sites)):
        return Counter({UNEXPLAINED: int(anonymous), FILE: int(file), SHARED: int(shared)})
    ledger, times_s, known = ledger_of(process), np.array([time_s]), Counter[LedgerPart]()
    if sites is not None:
        known[TRACED] = 0
        for site, size in sites.items():
            if part := part_of(site):
                known[part] += round(size)
        # Its sites may be from a peak that came and went between two readings.
        most_bytes = process.peak_rss_bytes - file - shared
        anonymous = max(anonymous, most_bytes if made_peak else min(most_bytes, known.total()))
    own_anonymous, _, own_shared = ledger.own_shares(times_s)
    sizes = own_anonymous * anonymous, np.array([file]), own_shared * shared
    return Counter({p: int(s[0]) for p, s in ledger.divide(times_s, *sizes, known).items()})


def _claim_segments(claims: Counter[LedgerPart], host: Host, time_s: float) -> None:
    """Raise the claim for shared memory to the size of the job's segments.

    Segments count whether or not they are mapped, except for a runtime's heap that lies in them.
    """
    heaps = (heap for process in host.processes for heap in ledger_of(process).heaps)
    in_segments = {LedgerPart(Kind.RUNTIME, heap.name) for heap in heaps if heap.pages == "shared"}
    left_bytes = round(host.job.segments.at(time_s)) - sum(claims[part] for part in in_segments)
    claims[SHARED] = max(claims[SHARED], left_bytes)


def _at_peak(host: Host, peak: HostPeak) -> Counter[LedgerPart]:
    claims = Counter[LedgerPart]()
    for process, sites in sites_at_host_peak(host, peak):
        if sites or process is peak.process or is_alive(process, peak.time_s):
            claims.update(_claims(process, peak.time_s, sites, process is peak.process))
    _claim_segments(claims, host, peak.time_s)
    return claims


def _parts(claims: Counter[LedgerPart], total_bytes: int) -> tuple[PeakPart, ...]:
    """Fit the claims to a total, and return the parts, largest first.

    Each process claims all of its file pages, which others may map too, so those are met last.
    """
    file_bytes, unexplained_bytes = claims.pop(FILE, 0), claims.pop(UNEXPLAINED, 0)
    parts = {part: int(size) for part, (size,) in settle(np.array([total_bytes]), claims).items()}
    parts[FILE] = min(file_bytes, max(0, parts[UNEXPLAINED] - unexplained_bytes))
    parts[UNEXPLAINED] -= parts[FILE]
    ranked = sorted(parts.items(), key=lambda item: -item[1])
    return tuple(PeakPart(part.kind.value, size, part.name) for part, size in ranked if size)


def parts_at_peak(job: Job, peak_bytes: int) -> tuple[PeakPart, ...]:
    """Return the job's memory by kind at its peak. The parts add up to `peak_bytes`."""
    claims = Counter[LedgerPart]()
    for host in job.hosts.values():
        claims.update(_at_peak(host, job.peaks[host.name]))
    return _parts(claims, peak_bytes)


def parts_now(job: Job) -> tuple[PeakPart, ...]:
    """Return the job's memory by kind now. The parts add up to its last reading."""
    claims, total_bytes = Counter[LedgerPart](), 0
    for host in (host for host in job.hosts.values() if len(host.job.total)):
        time_s, own = float(host.job.end_s[-1]), Counter[LedgerPart]()
        for process in host.processes:
            if is_alive(process, time_s):
                own.update(_claims(process, time_s, None))
        _claim_segments(own, host, time_s)
        claims.update(own)
        total_bytes += int(host.job.total.high[-1])
    return _parts(claims, total_bytes)
