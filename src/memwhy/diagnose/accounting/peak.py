"""The job at its largest, and what held it then."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from memwhy.model.recording import Host, Peak, Process
from memwhy.model.sites import Site

# The kernel updates its high-water mark and its running count at slightly different moments.
PEAK_TOLERANCE = 1.02
HELD_KINDS = ("block", "object", "mapping", "reservation", "shared")


@dataclass(frozen=True)
class HostPeak:
    size_bytes: int | None
    time_s: float
    # Set if one process made the peak between two readings.
    process: Process | None = None
    unseen: Peak | None = None


def unseen_peaks(process: Process) -> Iterator[Peak]:
    """The peaks that the kernel's high-water mark shows and no reading does."""
    rss, before_bytes = process.rss, 0.0
    for peak in process.peaks:
        seen_bytes = rss.between(process.start_s, peak.time_s).peak
        if peak.rss_bytes > max(seen_bytes, before_bytes) * PEAK_TOLERANCE:
            yield peak
        before_bytes = max(before_bytes, peak.rss_bytes)


def peak_of(host: Host, is_ours: bool) -> HostPeak:
    """Unless the job `is_ours`, a process's own peak may be from long before the recording."""
    total = host.job.total
    top = int(np.argmax(total.high)) if len(total) else 0
    best = HostPeak(int(total.peak), float(total.end_s[top]) if len(total) else 0)
    for process in host.processes if is_ours else ():
        rss = process.rss
        for peak in unseen_peaks(process):
            time_s = float(rss.start_s[rss.index_at(peak.time_s)]) if len(rss) else peak.time_s
            # The job's reading follows its processes' within each look.
            after = total.between(time_s - 0.001, time_s + 1)
            others = max(0.0, (after.low[0] if len(after) else total.at(time_s)) - rss.at(time_s))
            if others + peak.rss_bytes > (best.size_bytes or 0):
                best = HostPeak(int(others + peak.rss_bytes), time_s, process, peak)
    alone = [p.peak_rss_bytes for p in host.processes if not len(p.jvm)]  # ZGC maps pages thrice
    if not is_ours:
        return best if best.size_bytes else HostPeak(None, 0)
    largest = max([best.size_bytes or 0, *alone, *(brief.peak_rss_bytes for brief in host.brief)])
    return HostPeak(largest or None, best.time_s, best.process, best.unseen)


def scaled_to(sizes: Mapping[Site, float], most_bytes: float) -> dict[Site, float]:
    """Samples can add up to more than is there: by chance, or as blocks that were never touched."""
    factor = min(1.0, most_bytes / (sum(sizes.values()) or 1))
    return {site: size * factor for site, size in sizes.items() if size > 0}


def held_at(process: Process, time_s: float) -> dict[Site, float]:
    shares, columns = process.sites, process.sites.columns(*HELD_KINDS)
    if not len(shares) or not process.start_s <= time_s <= process.end_s + 0.1:
        return {}
    # Sites are read less often than sizes, so take the fuller of the readings on either side.
    series = shares.series(columns)
    row = series.index_at(time_s)
    row += int(np.argmax(series.high[row : row + 2]))
    sizes = {shares.sites[column]: float(shares.high[row, column]) for column in columns}
    return scaled_to(sizes, process.peak_rss_bytes)


def held_at_own_peak(process: Process) -> dict[Site, float]:
    """The tracer's view, which misses nothing between readings, or else the nearest reading."""
    rss = process.rss
    nearest = held_at(process, float(rss.end_s[np.argmax(rss.high)])) if len(rss) else {}
    unseen = [*unseen_peaks(process)] or ([] if nearest else process.peaks)
    traced = scaled_to(unseen[-1].sites, unseen[-1].rss_bytes) if unseen else {}
    return max(nearest, traced, key=lambda sizes: sum(sizes.values()))


def _with_its_part_of_shared(
    process: Process, sizes: dict[Site, float], time_s: float
) -> dict[Site, float]:
    """Each shared page is divided among those that map it, so processes can be added up."""
    site_bytes = sum(size for site, size in sizes.items() if site.kind == "shared")
    if not site_bytes or not len(process.detail):
        return sizes
    pss, shared = process.detail.shared_pss, process.memory.shared
    first = pss.index_at(time_s)
    mapped_bytes, row = max(
        (shared.at(pss.end_s[row]), row) for row in range(first, min(first + 2, len(pss)))
    )
    if mapped_bytes < site_bytes / 2:  # neither reading met these mappings
        return sizes
    part = min(1.0, float(pss.high[row]) / mapped_bytes)
    return {site: size * (part if site.kind == "shared" else 1) for site, size in sizes.items()}


def holders(host: Host, peak: HostPeak) -> Iterator[tuple[Process, Mapping[Site, float]]]:
    for process in host.processes:
        is_at_own_peak = process.rss.at(peak.time_s) * 1.1 >= process.peak_rss_bytes
        if process is peak.process or (is_at_own_peak and process.end_s + 0.1 >= peak.time_s):
            sizes = held_at_own_peak(process)
        else:
            sizes = held_at(process, peak.time_s)
        yield process, _with_its_part_of_shared(process, sizes, peak.time_s)
