"""Finds the variables that held memory at the job's peak, and the `del`s that would lower it.

The evidence is heap snapshots, which the recorder takes as a Python process reaches new highs. A
peak may be over before a snapshot can be taken. So each snapshot is checked against the lines that
held the peak, and a variable counts only for as much as its own lines had then.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line, gains_over, sizes_in_row
from memwhy.diagnose.accounting.holders import sites_by_holder, variable_and_function
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import NEAR_SHARE, own_peak_s, sites_at_host_peak
from memwhy.diagnose.accounting.positions import (
    position_at,
    readings_of,
    users_frames,
    with_waiting_lines,
)
from memwhy.diagnose.accounting.sites import caller_of
from memwhy.diagnose.series.floor import is_majority
from memwhy.holder import LEAST_PEAK_BYTES, SNAPSHOT, Holder, Snapshot, Unneeded
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Process
from memwhy.model.report import Deletion, PeakHolder
from memwhy.model.sites import Frame, Site

LEAST_SHARE = 0.01  # of the job's peak, for a holder to be listed
LEAST_SAVED_SHARE = 0.03  # of a process's peak, for a `del` to be advised
MOST_HOLDERS, MOST_DELETIONS = 20, 3
LARGE_SHARE = 0.25  # of the largest process's peak, for another's line to be given as the peak's


class AtPeak(NamedTuple):
    """The holders at the job's peak, and the deletions that would lower it."""

    holders: tuple[PeakHolder, ...]
    deletions: tuple[Deletion, ...]
    sites: dict[Process, Site]  # the stack that took each process to its peak
    # Whether a snapshot saw the largest process at its peak. None if none was to be expected.
    is_seen: bool | None

    @property
    def caller(self) -> Frame | None:
        """The user's line that took the last of the large processes to its peak."""
        least_bytes = max((each.peak_rss_bytes for each in self.sites), default=0) * LARGE_SHARE
        large = (each for each in self.sites if each.peak_rss_bytes >= least_bytes)
        last = max(large, key=_reached_s, default=None)
        return self.sites[last].caller if last else None


def _reached_s(process: Process) -> float:
    """Return the time at which the process first came near its peak."""
    near_s = process.rss.start_s[process.rss.high >= NEAR_SHARE * process.peak_rss_bytes]
    return min([own_peak_s(process), *near_s[:1]])


def _peak_site(process: Process, held: Mapping[Site, float]) -> Site | None:
    """Return the stack that took the process to its peak. `held` has each site's bytes then.

    That is the last stack to add much since the process was well below the peak. If no line of the
    user's did, it is wherever the main thread was running.
    """
    reached_s, site_table = _reached_s(process), process.sites
    before = sizes_in_row(site_table, int(np.searchsorted(site_table.start_s, reached_s)) - 1)
    gained = with_waiting_lines(process, gains_over(before, held))
    least_bytes = (1 - NEAR_SHARE) * process.peak_rss_bytes / 2
    gains = {
        site: size for site, size in gained.items() if size > least_bytes and not site.is_import
    }
    lines = {site: [each.line or 0 for each in users_frames(site)] for site in gains if site.caller}
    if not lines:
        return position_at(process.positions, reached_s)
    # Several lines may have run between two samples. The one furthest down the file ran last.
    depth = min(map(len, lines.values()))
    return max(lines, key=lambda site: (lines[site][:depth], gains[site]))


def _is_near_peak(process: Process, note: Note[Snapshot]) -> bool:
    """True if the snapshot was taken with the process at about its peak size."""
    return note.body.size_bytes >= NEAR_SHARE * process.peak_rss_bytes


def _holder_bytes_at_peak(
    process: Process, note: Note[Snapshot], held: Mapping[Site, float], peak_site: Site | None
) -> dict[int, float]:
    """Return how many of each holder's bytes existed at the peak, by its index in the snapshot.

    A snapshot near the peak is taken as it is. For any other, holders draw on what their lines held
    at the peak, and one that gets less than half of its size counts as absent.
    """
    line_budget, sites, sizes = by_line(held), sites_by_holder(note), {}
    # A line that runs many times may have made other objects at the peak than in this snapshot.
    is_same_time = abs(note.time_s - own_peak_s(process)) < (process.end_s - process.start_s) / 2
    # No later line rebinds an unneeded variable, so it lives as long as its function runs.
    is_earlier = note.time_s - note.body.ago_s < own_peak_s(process)
    lasting = {
        each.holder for each in note.body.unneeded if is_earlier and _is_past(peak_site, each)
    }
    for index, holder in enumerate(note.body.holders):
        size_bytes, lines = holder.retained_bytes or 0, by_line(sites[index])
        imported_bytes = sum(size for site, size in sites[index].items() if site.is_import)
        # An object of an extension points into that library's own tables, which it does not own.
        if (
            imported_bytes
            and not holder.package
            and is_majority(imported_bytes, sum(lines.values()))
        ):
            sizes[index] = 0.0
        elif _is_near_peak(process, note) or (index in lasting and not lines):
            sizes[index] = float(size_bytes)
        elif lines:
            scale = size_bytes / sum(lines.values())
            taken = {
                line: min(scale * size, line_budget.get(line, 0)) for line, size in lines.items()
            }
            line_budget |= {line: line_budget.get(line, 0) - size for line, size in taken.items()}
            is_same_run = is_same_time or all(each.is_straight_line for each in sites[index])
            existed = is_same_run and is_majority(sum(taken.values()), size_bytes)
            sizes[index] = sum(taken.values()) if existed else 0
    return sizes


def _is_past(site: Site | None, unneeded: Unneeded) -> bool:
    """True if the stack is in the variable's function, past the line after which it could be
    deleted."""
    frames = users_frames(site) if site else []
    own_frames = (
        frame
        for frame in frames
        if (frame.file, frame.function) == (unneeded.file, unneeded.function)
    )
    first, last = unneeded.next_turn_lines or (1, 0)
    return any(
        frame.line and (frame.line > unneeded.after_line or first <= frame.line <= last)
        for frame in own_frames
    )


def _peak_without(
    process: Process,
    held: Mapping[Site, float],
    peak_site: Site | None,
    unneeded: Sequence[Unneeded],
) -> float:
    """Return the peak RSS that the process would have had with these variables deleted.

    Every known moment is checked, as the new peak may lie in another stage of the program.
    """
    # The last sample may pair the stack of the exit with the size from the poll before it.
    moments: list[tuple[Site | None, float]] = [
        (other.site, other.rss_bytes) for other in readings_of(process)[:-1]
    ]
    moments.append((peak_site, process.peak_rss_bytes))
    # Earlier peaks may have come and gone between samples.
    earlier = (
        other for other in process.peaks if other.rss_bytes < NEAR_SHARE * process.peak_rss_bytes
    )
    for peak in earlier:
        is_past = (site for site in peak.sites if any(_is_past(site, other) for other in unneeded))
        moments.append((max(is_past, key=peak.sites.__getitem__, default=None), peak.rss_bytes))
    # Just before each `del`, everything that earlier lines contributed to the peak already existed.
    for each in unneeded if held else ():
        later_bytes = sum(size for site, size in held.items() if _is_past(site, each))
        sooner = (
            other
            for other in unneeded
            if other.function == each.function and other.after_line < each.after_line
        )
        moments.append(
            (
                None,
                process.peak_rss_bytes - later_bytes - sum(other.freed_bytes for other in sooner),
            )
        )
    return max(
        size - sum(each.freed_bytes for each in unneeded if _is_past(site, each))
        for site, size in moments
    )


def _deletions(
    process: Process,
    held: Mapping[Site, float],
    peak_site: Site | None,
    candidates: Sequence[Unneeded],
) -> Iterator[Deletion]:
    """Yield the deletions worth making, largest first.

    Each has the peak that is left once it and those before it are made.
    """
    chosen: list[Unneeded] = []
    peak_bytes = float(process.peak_rss_bytes)
    for each in sorted(candidates, key=lambda each: -each.freed_bytes)[:MOST_DELETIONS]:
        left_bytes = _peak_without(process, held, peak_site, [*chosen, each])
        if peak_bytes - left_bytes >= LEAST_SAVED_SHARE * process.peak_rss_bytes:
            chosen, peak_bytes = [*chosen, each], left_bytes
            yield Deletion(
                process=process.id,
                name=each.name,
                file=each.file,
                after_line=each.after_line,
                is_after_block=each.is_after_block,
                peak_bytes=round(left_bytes),
            )


def _made_at(holder: Holder, sites: Mapping[Site, float]) -> Frame | None:
    """Return the line that allocated most of a variable, in its own function if that is on the
    stack."""
    _, function = variable_and_function(holder)
    sizes: dict[Frame, float] = defaultdict(float)
    for site, size in sites.items():
        own_frames = [
            each for each in users_frames(site) if each.function == (function or "<module>")
        ]
        if frame := own_frames[-1] if own_frames else site.caller:
            sizes[frame] += size
    return max(sizes, key=sizes.__getitem__, default=None)


def _unneeded_by(note: Note[Snapshot], notes: Sequence[Note[Snapshot]]) -> Iterator[Unneeded]:
    """Yield a snapshot's unneeded variables, or else those of the last one before it to have any.

    A snapshot that races with the process's exit still finds the holders, but not their last use.
    """
    earlier = [each for each in notes if each.time_s <= note.time_s and each.body.unneeded]
    indexes = {holder.path: index for index, holder in enumerate(note.body.holders)}
    for source in earlier[-1:]:
        for each in source.body.unneeded:
            if (path := source.body.holders[each.holder].path) in indexes:
                yield replace(each, holder=indexes[path])


def _holders_and_deletions(
    process: Process, held: Mapping[Site, float], peak_site: Site | None
) -> tuple[list[PeakHolder], list[Deletion]]:
    """Return one process's holders and deletions, from the snapshot that best shows its peak."""
    notes = [x for x in notes_on(process.notes, SNAPSHOT, Snapshot) if x.time_s >= process.start_s]
    snapshots = [(note, _holder_bytes_at_peak(process, note, held, peak_site)) for note in notes]
    if not snapshots:
        return [], []
    snapshots = [pair for pair in snapshots if _is_near_peak(process, pair[0])] or snapshots
    enough_bytes = (1 - LEAST_SHARE) * max(sum(sizes.values()) for _, sizes in snapshots)
    note, sizes = max(
        (pair for pair in snapshots if sum(pair[1].values()) >= enough_bytes),
        key=lambda pair: (len(pair[0].body.unneeded), sum(pair[1].values())),
    )
    unneeded = {
        each.holder: each
        for each in _unneeded_by(note, notes)
        if sizes.get(each.holder) and _is_past(peak_site, each)
    }
    sites, peak_holders = sites_by_holder(note), []
    for index, size in sizes.items():
        holder = note.body.holders[index]
        made = _made_at(holder, sites[index])
        peak_holders.append(
            PeakHolder(
                path=holder.path,
                bytes=round(size),
                process=process.id,
                last_used_line=unneeded[index].last_used_line if index in unneeded else None,
                made_at=caller_of(made) if made else None,
                object_type=holder.container_type or holder.object_type,
            )
        )
    return peak_holders, [*_deletions(process, held, peak_site, [*unneeded.values()])]


def _is_peak_seen(process: Process) -> bool | None:
    """Whether a snapshot saw the process at its peak, or None if none was to be expected.

    The recorder takes them only of a large Python process.
    """
    snapshots = [*notes_on(process.notes, SNAPSHOT, Snapshot)]
    is_large = process.peak_rss_bytes - process.memory.file.peak > LEAST_PEAK_BYTES / NEAR_SHARE
    if not (is_large and (snapshots or process.positions)):
        return None
    return any(_is_near_peak(process, each) for each in snapshots)


def at_peak(job: Job, peak_bytes: int) -> AtPeak:
    """Return the holders at the job's peak of `peak_bytes`, over all its processes."""
    all_holders: list[PeakHolder] = []
    deletions: list[Deletion] = []
    sites: dict[Process, Site] = {}
    for host in job.hosts.values():
        time_s = job.peaks[host.name].time_s
        for process, held in sites_at_host_peak(host, job.peaks[host.name]):
            # A process's own peak explains the job's only if it was near that size at the job's
            # peak.
            is_high = is_majority(
                max(sum(held.values()), process.rss.at(time_s)), process.peak_rss_bytes
            )
            if not (is_high and process.start_s <= time_s and (process.positions or process.notes)):
                continue
            if site := _peak_site(process, held):
                sites[process] = site
            process_holders, advised = _holders_and_deletions(process, held, site)
            all_holders, deletions = all_holders + process_holders, deletions or advised
    largest = max(job.processes, key=lambda each: each.peak_rss_bytes, default=None)
    listed = sorted(
        (each for each in all_holders if each.bytes >= LEAST_SHARE * peak_bytes),
        key=lambda each: -each.bytes,
    )
    is_seen = _is_peak_seen(largest) if largest else None
    return AtPeak(tuple(listed[:MOST_HOLDERS]), tuple(deletions), sites, is_seen)
