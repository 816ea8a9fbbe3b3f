"""Who held the memory at the peak, by variable, and what deleting some of them would leave.

A peak may be over before it can be looked at. So each look is set against the lines that held the
peak, and a variable counts only for as much as its own lines had then.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import holders, own_peak_s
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

# A look at this share of the peak has seen the peak itself.
NEAR_SHARE = 0.9
LEAST_SHARE = 0.01  # of the job's peak, for a holder to be listed
LEAST_SAVED_SHARE = 0.03  # of a process's peak, for a `del` to be advised
MOST_HOLDERS, MOST_DELETIONS = 20, 3


class AtPeak(NamedTuple):
    holders: tuple[PeakHolder, ...]
    deletions: tuple[Deletion, ...]
    sites: dict[Process, Site]  # the stack on which each process came to its peak
    is_seen: bool | None  # whether a look saw the largest process at its peak, if it is a Python

    @property
    def caller(self) -> Frame | None:
        """The user's line in the last of the large processes to come to its peak."""
        least_bytes = max((each.peak_rss_bytes for each in self.sites), default=0) / 4
        large = (each for each in self.sites if each.peak_rss_bytes >= least_bytes)
        last = max(large, key=_reached_s, default=None)
        return self.sites[last].caller if last else None


def _reached_s(process: Process) -> float:
    """When it first came near its peak."""
    near_s = process.rss.start_s[process.rss.high >= NEAR_SHARE * process.peak_rss_bytes]
    return min([own_peak_s(process), *near_s[:1]])


def _peak_site(process: Process, held: Mapping[Site, float]) -> Site | None:
    """The last stack that added much since the process was well below its peak."""
    reached_s, shares = _reached_s(process), process.sites
    row = int(np.searchsorted(shares.start_s, reached_s)) - 1
    before = dict(zip(shares.sites, shares.low[row], strict=True)) if row >= 0 else {}
    gained = with_waiting_lines(process, {x: size - before.get(x, 0) for x, size in held.items()})
    least_bytes = (1 - NEAR_SHARE) * process.peak_rss_bytes / 2
    gains = {x: size for x, size in gained.items() if size > least_bytes and not x.is_import}
    if not (lines := {x: [y.line or 0 for y in users_frames(x)] for x in gains if x.caller}):
        return position_at(process.positions, reached_s)
    # Several lines may have run between two readings, and the lowest of them ran last.
    depth = min(map(len, lines.values()))
    return max(lines, key=lambda site: (lines[site][:depth], gains[site]))


def _is_near(process: Process, note: Note[Snapshot]) -> bool:
    return note.body.size_bytes >= NEAR_SHARE * process.peak_rss_bytes


def _sites_of(note: Note[Snapshot]) -> dict[int, dict[Site, float]]:
    sites: dict[int, dict[Site, float]] = defaultdict(dict)
    for each in note.body.allocations:
        if 0 <= each.site < len(note.sites):
            sites[each.holder][note.sites[each.site]] = each.size_bytes
    return sites


def _at_peak(
    process: Process, note: Note[Snapshot], held: Mapping[Site, float], peak_site: Site | None
) -> dict[int, float]:
    """The bytes of each of a look's holders that were there at the peak, by its place."""
    room, sites, sizes = by_line(held), _sites_of(note), {}
    # The first run of a line need not be the one that the peak has.
    is_same_time = abs(note.time_s - own_peak_s(process)) < (process.end_s - process.start_s) / 2
    # No line rebinds these, so they last as long as their function runs.
    is_earlier = note.time_s - note.body.ago_s < own_peak_s(process)
    lasting = {x.holder for x in note.body.unneeded if is_earlier and _is_past(peak_site, x)}
    for place, holder in enumerate(note.body.holders):
        size_bytes, lines = holder.retained_bytes or 0, by_line(sites[place])
        if _is_near(process, note) or (place in lasting and not lines):
            sizes[place] = float(size_bytes)
        elif lines:
            scale = size_bytes / sum(lines.values())
            taken = {line: min(scale * size, room.get(line, 0)) for line, size in lines.items()}
            room |= {line: room.get(line, 0) - size for line, size in taken.items()}
            is_once = is_same_time or all(x.is_straight_line for x in sites[place])
            is_there = is_once and is_majority(sum(taken.values()), size_bytes)
            sizes[place] = sum(taken.values()) if is_there else 0
    return sizes


def _is_past(site: Site | None, unneeded: Unneeded) -> bool:
    """Whether a stack is in the variable's function, beyond the line after which it could go."""
    frames = users_frames(site) if site else []
    own = (x for x in frames if (x.file, x.function) == (unneeded.file, unneeded.function))
    first, last = unneeded.next_turn_lines or (1, 0)
    return any(x.line and (x.line > unneeded.after_line or first <= x.line <= last) for x in own)


def _peak_without(
    process: Process, held: Mapping[Site, float], peak_site: Site, unneeded: Sequence[Unneeded]
) -> float:
    """The highest that the process would have been at any moment, which may be in another stage."""
    moments: list[tuple[Site | None, float]] = [(x.site, x.rss_bytes) for x in readings_of(process)]
    moments.append((peak_site, process.peak_rss_bytes))
    # Earlier peaks may have come and gone between readings.
    earlier = (x for x in process.peaks if x.rss_bytes < NEAR_SHARE * process.peak_rss_bytes)
    for peak in earlier:
        is_past = (site for site in peak.sites if any(_is_past(site, x) for x in unneeded))
        moments.append((max(is_past, key=peak.sites.__getitem__, default=None), peak.rss_bytes))
    # Just before each `del`, all that the peak has from earlier lines was there already.
    for each in unneeded if held else ():
        later_bytes = sum(size for site, size in held.items() if _is_past(site, each))
        sooner = (
            x for x in unneeded if x.function == each.function and x.after_line < each.after_line
        )
        moments.append(
            (None, process.peak_rss_bytes - later_bytes - sum(x.freed_bytes for x in sooner))
        )
    return max(
        size - sum(each.freed_bytes for each in unneeded if _is_past(site, each))
        for site, size in moments
    )


def _deletions(
    process: Process, held: Mapping[Site, float], peak_site: Site, found: Sequence[Unneeded]
) -> Iterator[Deletion]:
    """The largest first, each with the peak that is left once it and those before it are done."""
    chosen: list[Unneeded] = []
    peak_bytes = float(process.peak_rss_bytes)
    for each in sorted(found, key=lambda each: -each.freed_bytes)[:MOST_DELETIONS]:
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
    """The line that made most of it, in the variable's own function if that is on the stack."""
    function = holder.path[0].partition(" in ")[2].removesuffix("()").rpartition(".")[2]
    sizes: dict[Frame, float] = defaultdict(float)
    for site, size in sites.items():
        own = [x for x in users_frames(site) if x.function == (function or "<module>")]
        if frame := own[-1] if own else site.caller:
            sizes[frame] += size
    return max(sizes, key=sizes.__getitem__, default=None)


def _of_process(
    process: Process, held: Mapping[Site, float], peak_site: Site | None
) -> tuple[list[PeakHolder], list[Deletion]]:
    notes = (x for x in notes_on(process.notes, SNAPSHOT, Snapshot) if x.time_s >= process.start_s)
    looks = [(note, _at_peak(process, note, held, peak_site)) for note in notes]
    if not looks:
        return [], []
    note, sizes = max(looks, key=lambda pair: (_is_near(process, pair[0]), sum(pair[1].values())))
    unneeded = {
        x.holder: x for x in note.body.unneeded if sizes.get(x.holder) and _is_past(peak_site, x)
    }
    sites, found = _sites_of(note), []
    for place, size in sizes.items():
        holder = note.body.holders[place]
        made = _made_at(holder, sites[place])
        found.append(
            PeakHolder(
                path=holder.path,
                bytes=round(size),
                process=process.id,
                last_used_line=unneeded[place].last_used_line if place in unneeded else None,
                made_at=caller_of(made) if made else None,
                object_type=holder.container_type or holder.object_type,
            )
        )
    return found, [*_deletions(process, held, peak_site, [*unneeded.values()])] if peak_site else []


def _is_large(process: Process) -> bool:
    """Whether its peak is one that the recorder would look at, given the time."""
    return process.peak_rss_bytes - process.memory.file.peak > LEAST_PEAK_BYTES / NEAR_SHARE


def at_peak(job: Job, peak_bytes: int) -> AtPeak:
    found: list[PeakHolder] = []
    deletions: list[Deletion] = []
    sites: dict[Process, Site] = {}
    for host in job.hosts.values():
        time_s = job.peaks[host.name].time_s
        for process, held in holders(host, job.peaks[host.name]):
            # What it had at its own peak says nothing of the job's, unless those were together.
            is_high = is_majority(
                max(sum(held.values()), process.rss.at(time_s)), process.peak_rss_bytes
            )
            if not (is_high and process.start_s <= time_s and (process.positions or process.notes)):
                continue
            if site := _peak_site(process, held):
                sites[process] = site
            own, advised = _of_process(process, held, site)
            found, deletions = found + own, deletions or advised
    largest = max(job.processes, key=lambda each: each.peak_rss_bytes, default=None)
    listed = sorted(
        (x for x in found if x.bytes >= LEAST_SHARE * peak_bytes), key=lambda x: -x.bytes
    )
    is_seen = None
    if largest and _is_large(largest):
        looks = [*notes_on(largest.notes, SNAPSHOT, Snapshot)]
        is_seen = any(_is_near(largest, x) for x in looks) if looks or largest.positions else None
    return AtPeak(tuple(listed[:MOST_HOLDERS]), tuple(deletions), sites, is_seen)
