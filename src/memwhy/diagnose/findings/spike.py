"""Builds the `spike` note: a brief peak far above the usual level, which sets the job's memory
need.

The note names the lines that allocated the spike, and says if it looks like a copy of other data.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from memwhy.diagnose.accounting.attribution import by_line, gains_over, line_of, sizes_in_row
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import held_at_own_peak
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import ALIKE_SHARE, name_line, report_sites
from memwhy.diagnose.accounting.spikes import Spike, spike_of
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Frame, Site
from memwhy.units import format_size

# Two lines look like data and its copy if they are alike in size, and each has this share of the
# peak.
COPY_SHARE = 0.25
# A copy that joins its pieces has at most this many blocks: about one for each column of a table.
FEW_BLOCKS = 64


def _added_sites(process: Process, spike: Spike) -> dict[Site, float]:
    """Return the bytes that each site added during the spike.

    If most of the spike was freed afterwards, only the bytes that were both added and freed count.
    """
    site_table, held = process.sites, with_pools(held_at_own_peak(process))
    next_row = min(site_table.index_at(spike.end_s) + 1, len(site_table) - 1)
    added, freed = (
        gains_over(with_pools(sizes_in_row(site_table, row)), held)
        for row in (site_table.index_at(spike.start_s), next_row)
    )
    passing = {site: min(size, freed[site]) for site, size in added.items() if site in freed}
    is_freed = is_majority(sum(passing.values()), process.peak_rss_bytes - spike.usual_bytes)
    return passing if is_freed else added


class _Line(NamedTuple):
    """A source line's total bytes, with the frame and the block size of its largest stack."""

    size_bytes: float
    place: Frame
    block_bytes: int


def _largest_lines(sizes: Mapping[Site, float]) -> list[_Line]:
    """Return the lines by size, largest first.

    Small Python objects are left out: if their total matches another line's, that is chance.
    """
    held = {each: size for each, size in with_pools(sizes).items() if each.kind != "object"}
    totals, lines = by_line(held), {}
    for site in sorted(held, key=held.__getitem__):  # each line's largest stack comes last
        if site.place:
            lines[line_of(site)] = _Line(totals[line_of(site)], site.place, site.block_bytes or 0)
    return sorted(lines.values(), key=lambda line: -line.size_bytes)


def _could_be_copies(one: _Line, other: _Line) -> bool:
    """True if both lines have blocks of about one size, or one holds the data in a few large
    blocks."""
    is_alike = math.isclose(one.block_bytes, other.block_bytes, rel_tol=ALIKE_SHARE)
    return is_alike or FEW_BLOCKS * max(one.block_bytes, other.block_bytes) >= other.size_bytes


def _place_name(frame: Frame) -> str:
    file_name = (frame.file or frame.library or "").rpartition("/")[2]
    return name_line(frame) or frame.function or file_name


def _copy_sentence(process: Process) -> str | None:
    """Return a sentence on the two largest lines at the peak, if they look like data and its
    copy."""
    lines = _largest_lines(held_at_own_peak(process))[:2]
    if len(lines) < 2 or not _could_be_copies(*lines):
        return None
    first_bytes, second_bytes = (line.size_bytes for line in lines)
    if second_bytes < max((1 - ALIKE_SHARE) * first_bytes, COPY_SHARE * process.peak_rss_bytes):
        return None
    one, other = sorted(
        (each.place for each in lines), key=lambda each: (each.file or "", each.line or 0)
    )
    return (
        f"{_place_name(one)} and {_place_name(other)} each held about {format_size(second_bytes)} "
        "then, so it is probably two copies of the same data."
    )


def find(job: Job) -> Iterator[Finding]:
    """Yield a note for each role whose processes spiked."""
    by_role = defaultdict(list)
    for process in job.processes:
        # For a process that was already running, the kernel's high-water mark (VmHWM) may date from
        # before the recording.
        if job.saw_start_of(process) and (spike := spike_of(process)):
            by_role[process.group].append((process, spike))
    for entries in by_role.values():
        processes, levels = [each for each, _ in entries], [each.usual_bytes for _, each in entries]
        peaks = [process.peak_rss_bytes for process in processes]
        summary = (
            f"{name_processes(processes)} briefly took {size_phrase(peaks)}, against "
            f"{size_phrase(levels)} otherwise."
        )
        advice = "A limit must allow for the peak: to lower it, do that step in smaller pieces."
        if copies := _copy_sentence(max(processes, key=lambda process: process.peak_rss_bytes)):
            summary += f" {copies}"
            advice = (
                "To halve the peak, make the result once and fill it piece by piece, or change the "
                "data in place."
            )
        yield Finding(
            severity=severity_of("spike"),
            kind="spike",
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(peaks) - sum(levels)),
            summary=summary,
            advice=advice,
            sites=report_sites((each, _added_sites(each, spike)) for each, spike in entries),
        )
