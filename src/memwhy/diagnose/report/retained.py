"""Estimates what each known holder of a process retains at a given time, for the page and
`compare`.

A holder is a variable or a container that keeps memory alive. There are two sources: heap walks,
which list only the holders that grow, and snapshots, which list only the large ones. So a holder
that is missing here is unknown rather than empty.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.holders import key_of, sites_by_holder, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import held_at, is_alive
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.decide import State
from memwhy.diagnose.judge import causes_of
from memwhy.diagnose.series.floor import is_majority
from memwhy.diagnose.series.phases import working_life
from memwhy.holder import SAME_OBJECTS, SNAPSHOT, Holder, Snapshot, topic_on
from memwhy.model.notes import notes_on
from memwhy.model.recording import Process
from memwhy.model.report import Report
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site

# A holder with more than this share of a growth is credited with all of it, to match the report.
WHOLE_SHARE = 0.95


class Sighting(NamedTuple):
    """A holder as one walk or snapshot found it, with the sites that allocated its objects."""

    time_s: float
    holder: Holder
    sites: Mapping[Site, float]
    lengths: Series | None = None  # its container's length over time, if that was polled
    is_snapshot: bool = False


class _HolderGrowth(NamedTuple):
    """A holder, and the growing account of which it has a share."""

    holder: Holder
    account: Account

    @property
    def rate(self) -> float:
        """The holder's part of the account's growth, in bytes per second."""
        share = self.holder.share
        return (1 if share > WHOLE_SHARE else share) * self.account.rate.mid


@dataclass(frozen=True, kw_only=True)
class Holding:
    """What one holder of one process retains at `time_s`, with its history."""

    process: Process
    holder: Holder
    time_s: float
    size_bytes: float
    bytes_per_second: float  # as in the report, so 0 unless its account still grows
    sites: Mapping[Site, float]
    entries: Series  # its container's length over time
    sizes: Series  # its retained bytes at each sighting


def _sightings(process: Process, device: int | None) -> Iterator[Sighting]:
    """Yield every holder in every walk and snapshot of the heap, or of the CUDA `device`."""
    for walk in walks_of(process, device):
        for holder in walk.holders:
            lengths = walk.entries.get(key_of(holder))
            sites = walk.sites.get(key_of(holder), {})
            yield Sighting(walk.end_s, holder, sites, lengths.entries if lengths else None)
    for note in notes_on(process.notes, topic_on(SNAPSHOT, device), Snapshot):
        sites_by_index = sites_by_holder(note)
        for index, holder in enumerate(note.body.holders):
            yield Sighting(note.time_s - note.body.ago_s, holder, sites_by_index[index], None, True)


def _series(points: Mapping[float, float]) -> Series:
    times_s: Array = np.array(sorted(points), float)
    return Series.of_points(times_s, np.array([points[each] for each in times_s], float))


def _entries(sightings: Sequence[Sighting]) -> Series:
    """Return a container's length over time: its polled lengths, and sightings outside their
    span."""
    # Successive walks share one series.
    watched = {each.lengths.start_s[0]: each.lengths for each in sightings if each.lengths}
    points: dict[float, float] = {}
    for lengths in watched.values():
        points.update(zip(lengths.start_s.tolist(), lengths.low.tolist(), strict=True))
    first_s, last_s = min(points, default=np.inf), max(points, default=np.inf)
    for each in sightings:
        if each.holder.entries is not None and not first_s <= each.time_s <= last_s:
            points[each.time_s] = each.holder.entries
    return _series(points)


class Retained:
    """The holders of one process's heap, or of its tensors on a CUDA `device`.

    An instance is false if no holder was ever seen.
    """

    def __init__(self, job: Job, process: Process, device: int | None = None) -> None:
        self.process, self._device = process, device
        self._sightings_by_key: dict[Hashable, list[Sighting]] = defaultdict(list)
        for each in sorted(_sightings(process, device), key=lambda each: each.time_s):
            # A recording cut by `--since` or `--until` still has the notes of the whole run.
            if each.holder.state != "unsure" and process.start_s <= each.time_s <= process.end_s:
                self._sightings_by_key[key_of(each.holder)].append(each)
        causes = causes_of(job.while_running) if self._sightings_by_key else []
        self._growths = {
            key_of(holder): _HolderGrowth(holder, account)
            for cause in causes
            for account, decision in cause.decisions.items()
            if account.process.id == process.id and account.device == device
            if decision.state > State.SETTLED
            for holder in account.holders
            if SAME_OBJECTS not in holder.traits and key_of(holder) in self._sightings_by_key
        }
        life = working_life(job.work_of(process).in_service(process.private))
        self._end_s = float(life.start_s.max(initial=process.start_s))

    def __bool__(self) -> bool:
        return bool(self._sightings_by_key)

    @property
    def latest_s(self) -> float:
        """The time of the walk that the report quotes, or else the end of the process's work."""
        for key, growth in sorted(self._growths.items(), key=lambda item: -item[1].rate):
            figures = growth.holder.retained_bytes, growth.holder.entries
            for each in reversed(self._sightings_by_key[key]):
                is_same = (each.holder.retained_bytes, each.holder.entries) == figures
                if is_same and not each.is_snapshot:
                    return each.time_s
        if self._device is None:
            return self._end_s
        return max(sightings[-1].time_s for sightings in self._sightings_by_key.values())

    def _growing_bytes(self, key: Hashable, time_s: float) -> float:
        """Return the size of a growing holder at `time_s`.

        The size is interpolated between sightings, and extrapolated at the account's rate outside
        them. Lost blocks have no retained size, so theirs is what their account has gained.
        """
        growth, sizes = self._growths[key], self._sizes(key)
        rate = growth.account.rate
        if not sizes:
            return growth.rate * (min(time_s, rate.end_s) - rate.onset_s)
        nearest_s = float(np.clip(time_s, sizes.start_s[0], sizes.start_s[-1]))
        beyond_s = float(np.diff(np.clip([nearest_s, time_s], rate.onset_s, rate.end_s))[0])
        return float(np.interp(time_s, sizes.start_s, sizes.low)) + growth.rate * beyond_s

    def _sizes(self, key: Hashable) -> Series:
        """Return a holder's retained bytes over time.

        For a growing holder, walks are preferred, as they measure more exactly than snapshots.
        """
        sightings = self._sightings_by_key.get(key, [])
        walked = [each for each in sightings if each.holder.retained_bytes and not each.is_snapshot]
        sightings = walked if walked and key in self._growths else sightings
        return _series(
            {each.time_s: size for each in sightings if (size := each.holder.retained_bytes)}
        )

    def _remaining_bytes(
        self, sighting: Sighting, time_s: float, line_budget: dict[Hashable, float]
    ) -> float:
        """Return the sighted holder's size at `time_s`, or 0 if it probably did not exist then.

        A variable may have been freed since it was seen, or not yet made. It counts only if its
        lines hold enough bytes at `time_s`. Those are then subtracted from `line_budget`.
        """
        size_bytes, lines = sighting.holder.retained_bytes or 0, by_line(sighting.sites)
        if self._device is not None:
            return size_bytes
        if not (lines and self.process.sites):
            private = self.process.private
            fallen_bytes = private.at(sighting.time_s) - private.at(time_s)
            return 0 if is_majority(fallen_bytes, size_bytes) else size_bytes
        found_bytes = sum(min(size, line_budget.get(line, 0)) for line, size in lines.items())
        if not is_majority(found_bytes, sum(lines.values())):
            return 0
        line_budget |= {
            line: max(0, line_budget.get(line, 0) - size) for line, size in lines.items()
        }
        return size_bytes

    def named(self, path: tuple[str, ...]) -> Holder:
        """Return the latest sighting's holder with this path, or a bare one if there is none."""
        holders = (
            each.holder
            for sightings in self._sightings_by_key.values()
            for each in reversed(sightings)
        )
        return next(
            (each for each in holders if each.path == path), Holder(state="kept", path=path)
        )

    def holding(self, holder: Holder, time_s: float, size_bytes: float) -> Holding:
        """Return a `Holding` of this size, with the holder's sites and history from all
        sightings."""
        key = key_of(holder)
        sightings = self._sightings_by_key.get(key, [])
        return Holding(
            process=self.process,
            holder=holder,
            time_s=time_s,
            size_bytes=size_bytes,
            bytes_per_second=self._growths[key].rate if key in self._growths else 0,
            sites=next((each.sites for each in reversed(sightings) if each.sites), {}),
            entries=_entries(sightings),
            sizes=self._sizes(key),
        )

    def at(self, time_s: float) -> list[Holding]:
        """Return what each holder retains at `time_s`, largest first."""

        def distance(sighting: Sighting) -> tuple[bool, float]:
            """Order sightings by nearness, with any before `time_s` ahead of any after it."""
            return sighting.time_s > time_s, abs(sighting.time_s - time_s)

        snapshots = (
            each for group in self._sightings_by_key.values() for each in group if each.is_snapshot
        )
        snapshot = min(snapshots, key=distance, default=None)
        line_budget, holdings = by_line(held_at(self.process, time_s)), []
        for key in sorted(self._sightings_by_key, key=lambda key: key not in self._growths):
            # An earlier snapshot may have the same bytes under another name.
            current = [
                each
                for each in self._sightings_by_key[key]
                if not each.is_snapshot or (snapshot and each.time_s == snapshot.time_s)
            ]
            if not current:
                continue
            sighting = min(current, key=distance)
            size_bytes = self._remaining_bytes(sighting, time_s, line_budget)
            if key in self._growths:
                size_bytes = self._growing_bytes(key, time_s)
            if size_bytes > 0:
                holdings.append(self.holding(sighting.holder, time_s, size_bytes))
        return sorted(holdings, key=lambda each: -each.size_bytes)


def holdings_at_peak(job: Job, report: Report) -> list[Holding]:
    """Return the report's `peak_holders` as holdings, largest first.

    A process that was too small or rose too slowly to get a snapshot has none of those. It
    contributes the holders that its walks found.
    """
    holdings: list[Holding] = []
    for process in job.processes:
        if not (retained := Retained(job, process)):
            continue
        listed = [each for each in report.peak_holders if each.process == process.id]
        time_s = job.peaks[process.host].time_s
        if listed:
            holdings += [
                retained.holding(retained.named(each.path), time_s, each.bytes) for each in listed
            ]
        elif is_alive(process, time_s):
            holdings += retained.at(time_s)
    return sorted(holdings, key=lambda each: -each.size_bytes)
