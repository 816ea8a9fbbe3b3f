"""`spike`: a brief peak far above the usual level. It decides how much memory the job needs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from memwhy.diagnose.accounting.attribution import line_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import (
    counts_pages_twice,
    held_at,
    held_at_own_peak,
    own_peak_s,
)
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Frame, Site
from memwhy.units import MIB, format_size

# A peak is a spike if it stands this far above the level that is exceeded only briefly.
LEAST_SPIKE_BYTES = 16 * MIB
# That must also be this share of its range otherwise, or it is only the tip of a slope or tooth.
LEAST_SHARE_OF_RANGE = 0.25
BRIEF_SHARE = 0.1
LEAST_READINGS = 20
# Two lines look like one thing and its copy if they are this alike, and each is this much of the
# peak.
ALIKE_SHARE, COPY_SHARE = 0.9, 0.25


def _usual_top(process: Process) -> tuple[float, float]:
    """That level, and a time at which the process was at it."""
    rss = process.rss
    order = np.argsort(rss.low)
    elapsed_s = np.cumsum(np.gradient(rss.start_s)[order])
    index = order[np.searchsorted(elapsed_s, (1 - BRIEF_SHARE) * elapsed_s[-1])]
    return float(rss.low[index]), float(rss.start_s[index])


def _fell_again(process: Process, level_bytes: float) -> bool:
    """A process that ends at its largest may have been growing. Its own exit does not count."""
    rss = process.rss
    after = rss.between(min(own_peak_s(process), rss.end_s[np.argmax(rss.high)]), process.end_s)
    is_lower = after.low < (process.peak_rss_bytes + level_bytes) / 2
    return bool(is_lower.sum() > 1) or rss.peak < level_bytes + LEAST_SPIKE_BYTES


def _added_sites(process: Process, usual_s: float) -> dict[Site, float]:
    usual, at_peak = with_pools(held_at(process, usual_s)), with_pools(held_at_own_peak(process))
    added = {site: size - usual.get(site, 0) for site, size in at_peak.items()}
    return {site: size for site, size in added.items() if size > 0}


def _by_place(sizes: Mapping[Site, float]) -> dict[Hashable, tuple[float, Frame]]:
    """Large blocks only: as many small objects as there are bytes elsewhere is mere chance."""
    places: dict[Hashable, tuple[float, Frame]] = {}
    for site, size in with_pools(sizes).items():
        if site.place and site.kind != "object":
            places[line_of(site)] = places.get(line_of(site), (0, None))[0] + size, site.place
    return places


def _place_name(frame: Frame) -> str:
    name = (frame.file or frame.library or "").rpartition("/")[2]
    return f"{name}:{frame.line}" if frame.line else frame.function or name


def _copies(process: Process) -> str | None:
    """Two lines that held as much as each other at the peak."""
    places = _by_place(held_at_own_peak(process))
    largest = sorted(places, key=lambda key: -places[key][0])[:2]
    if len(largest) < 2:
        return None
    (first_bytes, first), (second_bytes, second) = (places[key] for key in largest)
    if second_bytes < max(ALIKE_SHARE * first_bytes, COPY_SHARE * process.peak_rss_bytes):
        return None
    one, other = sorted((first, second), key=lambda frame: (frame.file or "", frame.line or 0))
    return (
        f"{_place_name(one)} and {_place_name(other)} each held about {format_size(second_bytes)} "
        "then, so it is probably two copies of the same data."
    )


def find(job: Job) -> Iterator[Finding]:
    found = defaultdict(list)
    for process in job.processes:
        # The kernel's mark of a watched process may be from before the recording began.
        is_known = job.recording.mode == "run" or process.start_s > 0
        if len(process.rss) >= LEAST_READINGS and is_known and not counts_pages_twice(process):
            level, usual_s = _usual_top(process)
            range_bytes = level - float(np.percentile(process.rss.low, 100 * BRIEF_SHARE))
            least_bytes = max(LEAST_SPIKE_BYTES, LEAST_SHARE_OF_RANGE * range_bytes)
            if process.peak_rss_bytes > level + least_bytes and _fell_again(process, level):
                found[process.group].append((process, level, usual_s))
    for entries in found.values():
        processes, levels, _ = zip(*entries, strict=True)
        peaks = [process.peak_rss_bytes for process in processes]
        summary = (
            f"{name_processes(processes)} briefly took {size_phrase(peaks)}, against "
            f"{size_phrase(levels)} otherwise."
        )
        copies = _copies(max(processes, key=lambda process: process.peak_rss_bytes))
        yield Finding(
            severity="note",
            kind="spike",
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(peaks) - sum(levels)),
            summary=f"{summary} {copies}" if copies else summary,
            advice="To halve the peak, make the result once and fill it piece by piece, or change "
            "the data in place."
            if copies
            else "A limit must allow for the peak: to lower it, do that step in smaller pieces.",
            sites=report_sites((each, _added_sites(each, usual_s)) for each, _, usual_s in entries),
        )
