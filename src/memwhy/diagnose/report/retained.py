"""What each known holder of a process retains at one moment, from its walks and snapshots.

A walk lists only the holders that grow, and a snapshot only the large ones, so a holder that is
missing here is unknown rather than empty.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import TOGETHER_S, held_at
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

WHOLE_SHARE = 0.95


class Sighting(NamedTuple):
    """A holder as one walk or snapshot found it."""

    time_s: float
    holder: Holder
    sites: Mapping[Site, float]
    lengths: Series | None = None  # of its container, where a walk had that watched
    is_snapshot: bool = False


class Growth(NamedTuple):
    """A holder's share of an account."""

    holder: Holder
    account: Account

    @property
    def rate(self) -> float:
        """One that has all but a trace of the growth has the report's own figure."""
        share = self.holder.share
        return (1 if share > WHOLE_SHARE else share) * self.account.rate.mid


@dataclass(frozen=True, kw_only=True)
class Holding:
    process: Process
    holder: Holder
    time_s: float
    size_bytes: float
    bytes_per_second: float  # as the report has it, and so 0 unless its account still grows
    sites: Mapping[Site, float]
    entries: Series
    sizes: Series  # what it retained each time that it was read


def _sightings(process: Process, device: int | None) -> Iterator[Sighting]:
    for walk in walks_of(process, device):
        for holder in walk.holders:
            lengths = walk.entries.get(key_of(holder))
            sites = walk.sites.get(key_of(holder), {})
            yield Sighting(walk.end_s, holder, sites, lengths.entries if lengths else None)
    for note in notes_on(process.notes, topic_on(SNAPSHOT, device), Snapshot):
        by_place: dict[int, dict[Site, float]] = defaultdict(dict)
        for each in note.body.allocations:
            if 0 <= each.site < len(note.sites):
                by_place[each.holder][note.sites[each.site]] = each.size_bytes
        for place, holder in enumerate(note.body.holders):
            yield Sighting(note.time_s - note.body.ago_s, holder, by_place[place], None, True)


def _series(points: Mapping[float, float]) -> Series:
    times_s: Array = np.array(sorted(points), float)
    return Series.of_points(times_s, np.array([points[each] for each in times_s], float))


def _entries(seen: Sequence[Sighting]) -> Series:
    """The readings of its length, and what walks and snapshots counted before and after those."""
    # Successive walks share one series.
    watched = {x.lengths.start_s[0]: x.lengths for x in seen if x.lengths}
    points: dict[float, float] = {}
    for lengths in watched.values():
        points.update(zip(lengths.start_s.tolist(), lengths.low.tolist(), strict=True))
    first_s, last_s = min(points, default=np.inf), max(points, default=np.inf)
    for each in seen:
        if each.holder.entries is not None and not first_s <= each.time_s <= last_s:
            points[each.time_s] = each.holder.entries
    return _series(points)


class Retained:
    """The holders of one process's heap, or of its tensors on a CUDA `device`."""

    def __init__(self, job: Job, process: Process, device: int | None = None) -> None:
        self.process, self._device = process, device
        self._seen: dict[Hashable, list[Sighting]] = defaultdict(list)
        for each in sorted(_sightings(process, device), key=lambda each: each.time_s):
            # A part of a run has the notes of the whole.
            if each.holder.state != "unsure" and process.start_s <= each.time_s <= process.end_s:
                self._seen[key_of(each.holder)].append(each)
        causes = causes_of(job.while_running) if self._seen else []
        self._growths = {
            key_of(holder): Growth(holder, account)
            for cause in causes
            for account, decision in cause.decisions.items()
            if account.process.id == process.id and account.device == device
            if decision.state > State.SETTLED
            for holder in account.holders
            if SAME_OBJECTS not in holder.traits and key_of(holder) in self._seen
        }
        life = working_life(job.work_of(process).in_service(process.private))
        self._end_s = float(life.start_s.max(initial=process.start_s))

    def __bool__(self) -> bool:
        return bool(self._seen)

    @property
    def latest_s(self) -> float:
        """The time of the walk that the report quotes, or else the end of the process's work."""
        for key, growth in sorted(self._growths.items(), key=lambda item: -item[1].rate):
            figures = growth.holder.retained_bytes, growth.holder.entries
            for each in reversed(self._seen[key]):
                is_same = (each.holder.retained_bytes, each.holder.entries) == figures
                if is_same and not each.is_snapshot:
                    return each.time_s
        if self._device is None:
            return self._end_s
        return max(seen[-1].time_s for seen in self._seen.values())

    def _growing_bytes(self, key: Hashable, time_s: float) -> float:
        """Between two readings it is interpolated, and beyond them it goes at its account's rate.
        Lost blocks have no retained size, so theirs is what their account has gained."""
        growth, sizes = self._growths[key], self._sizes(key)
        rate = growth.account.rate
        if not sizes:
            return growth.rate * (min(time_s, rate.end_s) - rate.onset_s)
        nearest_s = float(np.clip(time_s, sizes.start_s[0], sizes.start_s[-1]))
        beyond_s = float(np.diff(np.clip([nearest_s, time_s], rate.onset_s, rate.end_s))[0])
        return float(np.interp(time_s, sizes.start_s, sizes.low)) + growth.rate * beyond_s

    def _sizes(self, key: Hashable) -> Series:
        """Walks weigh a holder more exactly than snapshots do."""
        walked = [x for x in self._seen[key] if x.holder.retained_bytes and not x.is_snapshot]
        seen = walked if walked and key in self._growths else self._seen[key]
        return _series({x.time_s: size for x in seen if (size := x.holder.retained_bytes)})

    def _remaining_bytes(self, seen: Sighting, time_s: float, room: dict[Hashable, float]) -> float:
        """A variable may have gone since it was read, or may not exist yet. It counts only if its
        lines still have its bytes then, which it takes from `room`."""
        size_bytes, lines = seen.holder.retained_bytes or 0, by_line(seen.sites)
        if self._device is not None:
            return size_bytes
        if not (lines and self.process.sites):
            private = self.process.private
            fallen_bytes = private.at(seen.time_s) - private.at(time_s)
            return 0 if is_majority(fallen_bytes, size_bytes) else size_bytes
        found_bytes = sum(min(size, room.get(line, 0)) for line, size in lines.items())
        if not is_majority(found_bytes, sum(lines.values())):
            return 0
        room |= {line: max(0, room.get(line, 0) - size) for line, size in lines.items()}
        return size_bytes

    def named(self, path: tuple[str, ...]) -> Holder:
        """The holder that was last read with this path."""
        holders = (each.holder for seen in self._seen.values() for each in reversed(seen))
        return next((x for x in holders if x.path == path), Holder(state="kept", path=path))

    def holding(self, holder: Holder, time_s: float, size_bytes: float) -> Holding:
        """With all that was read of that holder at any time."""
        key = key_of(holder)
        seen = self._seen.get(key, [])
        return Holding(
            process=self.process,
            holder=holder,
            time_s=time_s,
            size_bytes=size_bytes,
            bytes_per_second=self._growths[key].rate if key in self._growths else 0,
            sites=next((each.sites for each in reversed(seen) if each.sites), {}),
            entries=_entries(seen),
            sizes=self._sizes(key) if seen else Series(),
        )

    def at(self, time_s: float) -> list[Holding]:
        """The largest first."""

        def distance(seen: Sighting) -> tuple[bool, float]:
            return seen.time_s > time_s, abs(seen.time_s - time_s)

        snapshots = (x for seen in self._seen.values() for x in seen if x.is_snapshot)
        snapshot = min(snapshots, key=distance, default=None)
        room, found = by_line(held_at(self.process, time_s)), []
        for key in sorted(self._seen, key=lambda key: key not in self._growths):
            # An earlier snapshot may have the same bytes under another name.
            current = [
                each
                for each in self._seen[key]
                if not each.is_snapshot or (snapshot and each.time_s == snapshot.time_s)
            ]
            if not current:
                continue
            seen = min(current, key=distance)
            size_bytes = self._remaining_bytes(seen, time_s, room)
            if key in self._growths:
                size_bytes = self._growing_bytes(key, time_s)
            if size_bytes > 0:
                found.append(self.holding(seen.holder, time_s, size_bytes))
        return sorted(found, key=lambda each: -each.size_bytes)


def holdings_at_peak(job: Job, report: Report) -> list[Holding]:
    """The report's `peak_holders`. A process that has none, as it was small or rose too slowly to
    get a snapshot, has the holders that its walks found."""
    found: list[Holding] = []
    for process in job.processes:
        if not (retained := Retained(job, process)):
            continue
        listed = [each for each in report.peak_holders if each.process == process.id]
        time_s = job.peaks[process.host].time_s
        if listed:
            found += [retained.holding(retained.named(x.path), time_s, x.bytes) for x in listed]
        elif process.start_s <= time_s <= process.end_s + TOGETHER_S:
            found += retained.at(time_s)
    return sorted(found, key=lambda each: -each.size_bytes)
