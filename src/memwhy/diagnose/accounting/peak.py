"""Finds the job's peak on each host, and which allocation sites held the memory then.

A peak can come and go between two polls. The kernel's high-water mark and the tracer's own record
of the peak fill that gap.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from memwhy.diagnose.accounting.ledger import high_at, ledger_of
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.notes import notes_on
from memwhy.model.recording import Host, Peak, Process
from memwhy.model.series import POLL_SKEW_S, Series
from memwhy.model.sites import Site

# The kernel updates its high-water mark and its running count at slightly different moments.
PEAK_TOLERANCE = 1.02
# Peaks that end within this time of each other are assumed to have overlapped, as happens when
# ranks wait for each other. It is about the time that it takes to fill and free a large buffer.
TOGETHER_S = 0.1
# A process at this share of its own peak is as good as at that peak.
NEAR_SHARE = 0.9
# Times are stored in milliseconds. A poll's total for the job follows a process's within a second.
TIME_RESOLUTION_S, TOTAL_DELAY_S = 0.001, 1
# The kinds of site that are sizes in bytes of the process's own allocations.
HELD_KINDS = ("block", "object", "mapping", "reservation", "shared")


@dataclass(frozen=True)
class HostPeak:
    """The size and time of the job's peak on one host."""

    size_bytes: int | None
    time_s: float
    # Set if the peak came between two readings: the process that rose most, and all that rose.
    process: Process | None = None
    together: tuple[Process, ...] = ()


def is_alive(process: Process, time_s: float) -> bool:
    """Whether the process was alive at that time, give or take the length of a poll."""
    return process.start_s - POLL_SKEW_S <= time_s <= process.end_s + TOGETHER_S


def _top_s(series: Series, otherwise_s: float) -> float:
    """Return the time of the highest reading, or `otherwise_s` if there is none."""
    return float(series.end_s[np.argmax(series.high)]) if len(series) else otherwise_s


def counts_pages_twice(process: Process) -> bool:
    """Whether a runtime's heap is in shared memory, which it may map several times over.

    RSS and the kernel's high-water mark then count a page once for each mapping that touched it.
    """
    return any(heap.pages == "shared" for heap in ledger_of(process).heaps)


def unseen_peaks(process: Process) -> Iterator[Peak]:
    """Yield the peaks that the kernel's high-water mark shows and no reading does."""
    rss, before_bytes = process.rss, 0.0
    for peak in () if counts_pages_twice(process) else process.peaks:
        seen_bytes = rss.between(process.start_s, peak.time_s).peak
        if peak.rss_bytes > max(seen_bytes, before_bytes) * PEAK_TOLERANCE:
            yield peak
        before_bytes = max(before_bytes, peak.rss_bytes)


@dataclass(frozen=True)
class _UnseenPeak:
    """A process's peak between readings. `size_bytes` is its height above the reading before."""

    process: Process
    time_s: float
    size_bytes: float


def _rises(host: Host) -> list[_UnseenPeak]:
    found = []
    for process in host.processes:
        for peak in unseen_peaks(process):
            time_s = min(peak.time_s, process.end_s)
            read_bytes = process.rss.between(0, time_s).at(time_s)
            found.append(_UnseenPeak(process, time_s, peak.rss_bytes - read_bytes))
    return sorted(found, key=lambda rise: rise.time_s)


def _between_readings(host: Host) -> Iterator[HostPeak]:
    """Estimate the host's total at each peak that no reading saw."""
    total, rises = host.job.total, _rises(host)
    times_s = np.array([rise.time_s for rise in rises])
    for index, first in enumerate(rises):
        near = rises[index : times_s.searchsorted(first.time_s + TOGETHER_S, "right")]
        # A process that started after this peak cannot have overlapped it.
        together = {r.process: r for r in near if r is first or r.process.start_s < first.time_s}
        # Within each poll, the job's total is read after its processes.
        rss = first.process.rss
        read_s = float(rss.start_s[rss.index_at(first.time_s)]) if len(rss) else first.time_s
        after = total.between(min(read_s, first.time_s) - TIME_RESOLUTION_S, read_s + TOTAL_DELAY_S)
        size_bytes = max(after.low[0] if len(after) else total.at(read_s), rss.at(read_s))
        if read_s > first.time_s:  # the process had no reading yet, so its rise is its whole size
            size_bytes -= rss.at(read_s)
        for rise in together.values():
            # The rise is measured from a reading that may be later than that total.
            later_bytes = rise.process.rss.at(rise.time_s) - rise.process.rss.at(first.time_s)
            size_bytes += rise.size_bytes + later_bytes
        main = max(together.values(), key=lambda rise: rise.size_bytes)
        yield HostPeak(int(size_bytes), main.time_s, main.process, tuple(together))


def peak_of(host: Host, is_ours: bool) -> HostPeak:
    """Return the job's peak on a host. `is_ours` means that memwhy started the job.

    Otherwise only readings count, since a process's own peak may be from long before the recording.
    """
    seen = HostPeak(int(host.job.total.peak) or None, _top_s(host.job.total, 0))
    if not is_ours:
        return seen
    best = max([seen, *_between_readings(host)], key=lambda peak: peak.size_bytes or 0)
    alone = [each.peak_rss_bytes for each in host.processes if not counts_pages_twice(each)]
    largest = max([best.size_bytes or 0, *alone, *(brief.peak_rss_bytes for brief in host.brief)])
    return replace(best, size_bytes=largest or None)


def scaled_to(sizes: Mapping[Site, float], most_bytes: float) -> dict[Site, float]:
    """Keep the positive sizes, scaled down if they add up to more than `most_bytes`.

    Samples can exceed what is really there by chance, or because each is the maximum over a span.
    """
    held = {site: size for site, size in sizes.items() if size > 0}
    factor = min(1.0, max(0.0, most_bytes) / (sum(held.values()) or 1))
    return {site: size * factor for site, size in held.items()}


def held_at(process: Process, time_s: float) -> dict[Site, float]:
    """Return a process's bytes by site at about that time, or nothing if it was not alive."""
    shares, columns = process.sites, process.sites.columns(*HELD_KINDS)
    if not len(shares) or not is_alive(process, time_s):
        return {}
    # Sites are read less often than sizes, so take the fuller of the readings on either side.
    series = shares.series(columns)
    row = series.index_at(time_s)
    row += int(np.argmax(series.high[row : row + 2]))
    sizes = {shares.sites[column]: float(shares.high[row, column]) for column in columns}
    rss = process.rss
    near = rss.high[rss.index_at(time_s) :][:2]
    return scaled_to(sizes, float(near.max()) if len(near) else process.peak_rss_bytes)


def held_between_readings(process: Process, time_s: float) -> dict[Site, float]:
    """Return bytes by site, interpolated to that time, where `held_at` would run ahead of growth.

    The sites are taken to be as far from one of their readings to the next as the process's size
    is.
    """
    shares, private = process.sites, process.private
    if not (len(shares) and len(private)):
        return {}
    first = shares.index_at(time_s)
    last = min(first + 1, len(shares) - 1)
    before, after = (private.at(shares.start_s[row] + POLL_SKEW_S) for row in (first, last))
    progress = float(np.clip((private.at(time_s) - before) / (after - before or np.inf), 0, 1))
    row = (1 - progress) * shares.low[first].astype(float) + progress * shares.low[last].astype(
        float
    )
    sizes = {shares.sites[column]: float(row[column]) for column in shares.columns(*HELD_KINDS)}
    return scaled_to(sizes, process.rss.at(time_s))


def _own_peak(process: Process) -> Peak | None:
    """Return the tracer's record of the process's highest peak, if it has one with sites."""
    last = process.peaks[-1] if process.peaks else None
    is_highest = last and last.sites and last.rss_bytes * PEAK_TOLERANCE >= process.peak_rss_bytes
    return last if is_highest else None


def own_peak_s(process: Process) -> float:
    """Return the time of a process's own peak."""
    if peak := _own_peak(process):
        return min(peak.time_s, process.end_s)
    return _top_s(process.rss, process.end_s)


def held_at_own_peak(process: Process) -> dict[Site, float]:
    """Return a process's bytes by site at its own peak."""
    if not (peak := _own_peak(process)):
        return held_at(process, own_peak_s(process))
    held, exit_s = scaled_to(peak.sites, peak.rss_bytes), process.shutdown_s
    # Python's shutdown frees blocks but keeps their pages, and touches a few more. The peak in RSS
    # then comes just after the blocks that caused it were freed, so the moment before is used.
    if exit_s and peak.time_s >= exit_s and process.rss.at(exit_s) >= NEAR_SHARE * peak.rss_bytes:
        before = held_at(process, exit_s)
        if sum(held.values()) < NEAR_SHARE * sum(before.values()):
            return before
    return held


def held_at_end(process: Process) -> dict[Site, float]:
    """Return bytes by site at a process's failed allocation, its kill or its last reading."""
    for note in notes_on(reversed(process.notes), "last-moment", list[int]):
        sizes: dict[Site, float] = defaultdict(float)
        for site, size in zip(note.sites, note.body, strict=False):
            sizes[site] += size
        return with_pools(scaled_to(sizes, process.peak_rss_bytes))
    return with_pools(held_at(process, process.end_s))


def _with_shared_divided(
    process: Process, sizes: dict[Site, float], time_s: float
) -> dict[Site, float]:
    """Scale shared sites down to the process's PSS, so that processes can be added up."""
    site_bytes = sum(size for site, size in sizes.items() if site.kind == "shared")
    if not site_bytes or not len(process.detail):
        return sizes
    pss, shared = process.detail.shared_pss, process.memory.shared
    first = pss.index_at(time_s)
    mapped_bytes, row = max(
        (shared.at(pss.end_s[row]), row) for row in range(first, min(first + 2, len(pss)))
    )
    if not is_majority(mapped_bytes, site_bytes):  # neither reading saw these mappings
        return sizes
    part = min(1.0, float(pss.high[row]) / mapped_bytes)
    return {site: size * (part if site.kind == "shared" else 1) for site, size in sizes.items()}


def _held_at_host_peak(process: Process, peak: HostPeak) -> dict[Site, float]:
    """Return a process's bytes by site at the host's peak, from the best record of that moment."""
    if process in peak.together:
        near = (each for each in process.peaks if abs(each.time_s - peak.time_s) <= TOGETHER_S)
        if found := max(near, key=lambda each: each.rss_bytes, default=None):
            return scaled_to(found.sites, found.rss_bytes)
        return held_at_own_peak(process)
    is_near = high_at(process.rss, peak.time_s) >= NEAR_SHARE * process.peak_rss_bytes
    if is_near and is_alive(process, peak.time_s):
        return held_at_own_peak(process)
    return held_at(process, peak.time_s)


def sites_at_host_peak(
    host: Host, peak: HostPeak
) -> Iterator[tuple[Process, Mapping[Site, float]]]:
    """Yield each process with its resident bytes by site at the host's peak."""
    for process in host.processes:
        sizes = with_pools(_held_at_host_peak(process, peak))
        yield process, _with_shared_divided(process, sizes, peak.time_s)
