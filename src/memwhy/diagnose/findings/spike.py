"""`spike`: a brief peak far above the usual level. It decides how much memory the job needs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import held_at_own_peak
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounting.spikes import Spike, spike_of
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Frame, Site
from memwhy.units import format_size

# Two lines look like one thing and its copy if they are this alike, and each is this much of the
# peak.
ALIKE_SHARE, COPY_SHARE = 0.9, 0.25
FEW_BLOCKS = 64  # a table has about one for each column


def _beyond(sizes: Mapping[Site, float], process: Process, row: int) -> dict[Site, float]:
    """What each site has beyond its size in that reading of the sites."""
    shares = process.sites
    usual = with_pools(dict(zip(shares.sites, shares.low[row].tolist(), strict=True)))
    return {site: size - usual.get(site, 0) for site, size in sizes.items()}


def _added_sites(process: Process, spike: Spike) -> dict[Site, float]:
    """What came with the spike. Where most of that went again with it, only that part."""
    shares, added = process.sites, with_pools(held_at_own_peak(process))
    if len(shares):
        went = _beyond(added, process, min(shares.index_at(spike.end_s) + 1, len(shares) - 1))
        added = _beyond(added, process, shares.index_at(spike.start_s))
        passing = {site: min(size, went[site]) for site, size in added.items()}
        passing_bytes = sum(max(0, size) for size in passing.values())
        if is_majority(passing_bytes, process.peak_rss_bytes - spike.usual_bytes):
            added = passing
    return {site: size for site, size in added.items() if size > 0}


class _Line(NamedTuple):
    size_bytes: float
    place: Frame
    block_bytes: int


def _largest_lines(sizes: Mapping[Site, float]) -> list[_Line]:
    """Large blocks only: as many small objects as there are bytes elsewhere is mere chance."""
    held = {x: size for x, size in with_pools(sizes).items() if x.kind != "object"}
    totals, lines = by_line(held), {}
    for site in sorted(held, key=held.__getitem__):  # each line's largest stack comes last
        if site.place:
            lines[line_of(site)] = _Line(totals[line_of(site)], site.place, site.block_bytes or 0)
    return sorted(lines.values(), key=lambda line: -line.size_bytes)


def _could_be_copies(one: _Line, other: _Line) -> bool:
    """A copy has the same blocks, or joins them into a few."""
    least_bytes, most_bytes = sorted((one.block_bytes, other.block_bytes))
    return least_bytes >= ALIKE_SHARE * most_bytes or FEW_BLOCKS * most_bytes >= other.size_bytes


def _place_name(frame: Frame) -> str:
    name = (frame.file or frame.library or "").rpartition("/")[2]
    return f"{name}:{frame.line}" if frame.line else frame.function or name


def _copies(process: Process) -> str | None:
    """Two lines that held as much as each other at the peak."""
    lines = _largest_lines(held_at_own_peak(process))[:2]
    if len(lines) < 2 or not _could_be_copies(*lines):
        return None
    first_bytes, second_bytes = (line.size_bytes for line in lines)
    if second_bytes < max(ALIKE_SHARE * first_bytes, COPY_SHARE * process.peak_rss_bytes):
        return None
    one, other = sorted((x.place for x in lines), key=lambda x: (x.file or "", x.line or 0))
    return (
        f"{_place_name(one)} and {_place_name(other)} each held about {format_size(second_bytes)} "
        "then, so it is probably two copies of the same data."
    )


def find(job: Job) -> Iterator[Finding]:
    found = defaultdict(list)
    for process in job.processes:
        # The kernel's mark of a watched process may be from before the recording began.
        is_known = job.recording.mode == "run" or process.start_s > 0
        if is_known and (spike := spike_of(process)):
            found[process.group].append((process, spike))
    for entries in found.values():
        processes, levels = [each for each, _ in entries], [x.usual_bytes for _, x in entries]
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
            sites=report_sites((each, _added_sites(each, spike)) for each, spike in entries),
        )
