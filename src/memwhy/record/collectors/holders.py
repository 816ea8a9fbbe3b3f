"""Chooses the processes whose heaps the helper looks at, and records what it finds."""

import itertools
import math
import os
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from memwhy.holder import (
    CENSUS_GAUGE,
    ENTRIES_GAUGE,
    WALKED,
    Allocation,
    Walked,
    topic_on,
)
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import open_memory
from memwhy.probes.tracer.devices import MAX_DEVICES
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.collectors.rising import Rising
from memwhy.record.collectors.schedule import Schedule, count_budget_s
from memwhy.record.collectors.subjects import ALIKE_FACTOR, Subject
from memwhy.record.helpers.walker import Drop, Lengths, Look, Looked, Outcome, Walker
from memwhy.record.processes.member import Member

CHECK_S = 0.25
MAX_FOLLOWED = 8
# Of the processes that run the same command at a like pace, this many stand for the rest.
ALIKE_FOLLOWED = 2
LEAST_COUNTED_BYTES, NOTABLE_BYTES = 2 << 20, 64 << 10
# The helper needs this much before it has any tables, and may take only this share of what is free.
HELPER_BYTES, FREE_SHARE = 32 << 20, 0.5
# It is stopped when the job could use up what is left before the next readings.
LAST_SECONDS = 3
# With no fast rise to explain, it runs only while this much is free, and this share of the process.
AMPLE_BYTES, AMPLE_SHARE = 128 << 20, 0.25
# A shorter life has no room for two walks and some readings of a length.
LEAST_REPLACED_LIFE_S, MAX_ROLES = 6, 256
PASSING_FAILURES = ("too-large", "torn", "failed", "storages")


def _role_of(member: Member) -> Hashable:
    """What a worker has in common with the one that it replaces. Arguments may differ."""
    return member.parent and member.parent.key, member.info.is_fork, member.info.executable


def with_sites(
    member: Member, device: int | None, found: Sequence[Allocation]
) -> tuple[tuple[Allocation, ...], list[int]]:
    """The helper knows a site by its hash, and a note by its place in the note's own list."""
    ids = member.image.site_ids({each.site for each in found}, device) if member.image else {}
    sites = list(dict.fromkeys(ids.values()))
    known = (each for each in found if each.site in ids)
    return tuple(replace(each, site=sites.index(ids[each.site])) for each in known), sites


class _OpenLook(NamedTuple):
    subject: int
    began_s: float
    is_counting: bool = False  # it is charged to the budget for counts


class Holders(Collector):
    gauges = {CENSUS_GAUGE: ("live", "conclusive")}  # noqa: RUF012

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[tuple[Member, int | None], Subject] = {}
        self._followed: dict[int, Subject] = {}
        self._numbers = itertools.count()
        self._walker: Walker | None = None
        self._open_look: _OpenLook | None = None
        self._next_series: dict[Member, int] = {}
        self._series: set[int] = set()  # that have been declared
        self._lives_s: dict[Hashable, float] = {}  # of the last that ended, by `_role_of`
        self._checked_s = self._counting_cost_s = 0.0

    def _drop(self, subject: Subject) -> None:
        if subject.number is not None:
            del self._followed[subject.number]
            if self._walker:
                self._walker.send(Drop(subject.number))
        subject.number = None

    def _stop(self) -> None:
        if self._walker:
            self._walker.stop()
        self._walker = self._open_look = None
        for subject in list(self._followed.values()):
            self._drop(subject)

    def _note_failure(self, subject: Subject, cause: str, now_s: float) -> None:
        self.context.failures.log("no look at pid %s: %s", subject.member.handle.pid, cause)
        self._drop(subject)
        subject.schedule.note(Outcome.FAILED, now_s, subject.schedule.cost_s, has_named=False)
        subject.is_unreadable = cause not in (*PASSING_FAILURES, "gone")
        if cause != "gone":
            subject.set_gap(cause)

    def _note_answer(self, subject: Subject, looked: Looked) -> None:
        found = [Allocation(holder=a, site=b, size_bytes=c) for a, b, c in looked.allocations]
        allocations, sites = with_sites(subject.member, subject.device, found)
        before_s, after_s = (time.monotonic() - each for each in looked.span_s)
        body = Walked(
            began_ago_s=before_s,
            ended_ago_s=after_s,
            holders=tuple(looked.holders),
            series=tuple(looked.series),
            allocations=allocations,
            types=tuple(looked.types),
        )
        self.context.note(subject.member, topic_on(WALKED, subject.device), body, sites)
        numbers = (each + 1 for each in looked.series if each is not None)
        self._next_series[subject.member] = max(
            [self._next_series.get(subject.member, 0), *numbers]
        )
        subject.has_answer = self.context.has_news = True
        subject.set_gap(None)

    def _note_look(self, looked: Looked, now_s: float) -> None:
        look, self._open_look = self._open_look or _OpenLook(0, now_s), None
        self._counting_cost_s += looked.cpu_s if look.is_counting else 0
        if not (subject := self._followed.get(looked.subject)):
            return
        has_named = any(each.state != "unsure" for each in looked.holders)
        if looked.outcome == Outcome.FAILED:
            self._note_failure(subject, looked.failure, now_s)
            return
        subject.member.device_counters |= {each.device: each for each in looked.counters}
        subject.schedule.note(looked.outcome, look.began_s, looked.cpu_s, has_named)
        if looked.live_bytes and subject.device is None:
            counted = looked.live_bytes, int(looked.is_conclusive)
            self.context.reading(subject.member, CENSUS_GAUGE, counted)
        if looked.live_bytes and looked.free_bytes is not None:
            self.context.reading(subject.member, "malloc", (looked.free_bytes, looked.live_bytes))
        if looked.outcome == Outcome.ANSWERED:
            self._note_answer(subject, looked)
        elif looked.outcome == Outcome.MANAGED:
            self._drop(subject)

    def _note_lengths(self, lengths: Lengths) -> None:
        subject = self._followed.get(lengths.subject)
        for series, entries, has_removals in lengths.readings:
            gauge = ENTRIES_GAUGE.format(series)
            if series not in self._series:
                self._series.add(series)
                self.context.writer.declare(gauge, ("entries", "removed"))
            if subject:
                self.context.reading(subject.member, gauge, (entries, int(has_removals)))

    def _listen(self, now_s: float) -> None:
        for reply in self._walker.replies() if self._walker else ():
            if isinstance(reply, Looked):
                self._note_look(reply, now_s)
            else:
                self._note_lengths(reply)
        if self._walker and self._walker.has_ended:
            looked_at = self._followed.get(self._open_look.subject) if self._open_look else None
            self._stop()
            if looked_at:
                self._note_failure(looked_at, "failed", now_s)

    def _free_bytes(self) -> float:
        """What will be left by the next readings."""
        rises = (each.rise for each in self._followed.values() if each.rise and each.device is None)
        return self.context.free_bytes() - LAST_SECONDS * sum(x.bytes_per_second for x in rises)

    def _make_room(self, now_s: float) -> None:
        followed = list(self._followed.values())
        has_rise = any(each.rise for each in followed)
        if self._free_bytes() < (HELPER_BYTES if has_rise else AMPLE_BYTES - HELPER_BYTES):
            self._stop()
            for subject in followed:
                self._note_failure(subject, "too-large", now_s)
        elif not followed:
            self._stop()

    def _subject(self, member: Member, device: int | None, now_s: float) -> Subject:
        if (member, device) not in self._subjects:
            schedule = Schedule(now_s, self._lives_s.get(_role_of(member), math.inf))
            self._subjects[member, device] = Subject(member, device, Rising(now_s), schedule)
        return self._subjects[member, device]

    def _update(self, now_s: float) -> None:
        for member in self.context.tree.members.values():
            if member.is_kept and member.memory:
                size_bytes = member.memory.anonymous + member.memory.swapped
                for device in (None, *member.devices_with_storages):
                    self._subject(member, device, now_s).update(now_s, size_bytes)

    def _is_due(self, subject: Subject, now_s: float, free_bytes: float) -> bool:
        schedule, size_bytes = subject.schedule, subject.size_bytes
        if subject.is_unreadable:
            return False
        if subject.rise and subject.is_fast:
            return now_s >= schedule.fast_due_s(subject.rise, now_s, len(self._followed) or 1)
        if subject.device is not None and not subject.rise:
            return False  # the heap's own counts show a container that gains tensors
        is_larger = size_bytes > subject.activity[1] + NOTABLE_BYTES
        if now_s < schedule.count_due_s(is_larger) or size_bytes < LEAST_COUNTED_BYTES:
            return False
        if subject.activity == (subject.member.cpu_ms, size_bytes):
            return False  # it has been idle since its last census
        cost_s = self._counting_cost_s + schedule.expected_cost_s(size_bytes)
        if cost_s > count_budget_s(now_s, schedule.is_hurried):
            return False
        return bool(subject.rise) or free_bytes > AMPLE_BYTES + AMPLE_SHARE * size_bytes

    def _has_place(self, subject: Subject) -> bool:
        """It may take that of a process that needs it less."""
        if subject.number is not None:
            return True
        followed = self._followed.values()
        if sum(map(subject.is_like, followed)) >= ALIKE_FOLLOWED:
            return False
        if len(followed) < MAX_FOLLOWED:
            return True
        least = min(followed, key=lambda each: (each.urgency, each.size_bytes))
        if (subject.urgency, subject.size_bytes) <= (
            least.urgency,
            ALIKE_FACTOR * least.size_bytes,
        ):
            return False
        self._drop(least)
        return True

    def _order(self, subject: Subject, now_s: float) -> None:
        member, fd = subject.member, None
        is_new_rise = subject.number is None and subject.device is None
        pace = subject.rise.bytes_per_second if subject.rise and is_new_rise else 0
        room_bytes = FREE_SHARE * (self._free_bytes() - LAST_SECONDS * pace) - HELPER_BYTES
        if room_bytes <= 0:
            raise Unreadable("too-large")
        if subject.number is None:
            fd = open_memory(member.handle.pid, member.handle.folder, self.context.open_memory)
            subject.number = next(self._numbers)
            self._followed[subject.number] = subject
        try:
            self._walker = self._walker or Walker()
            order = Look(
                subject=subject.number,
                pid=member.handle.pid,
                folder=member.handle.folder,
                table=member.image.table.path if member.image else None,
                room_bytes=int(room_bytes),
                must_walk=subject.rise is not None or subject.schedule.has_no_time_to_count,
                device=subject.device,
                next_series=self._next_series.get(member, 0),
            )
            self._walker.send(order, fd)
        finally:
            if fd is not None:
                os.close(fd)
        self._open_look = _OpenLook(subject.number, now_s, is_counting=not subject.is_fast)
        if not subject.schedule.outcome:
            subject.set_gap("waiting")
        subject.activity = member.cpu_ms, subject.size_bytes

    def _look_at_next(self, now_s: float) -> None:
        def precedence(subject: Subject) -> tuple[int, bool, bool, int]:
            """Tensors that pile up on a device take a little of the heap too."""
            is_followed = subject.number is not None
            return subject.urgency, subject.device is not None, is_followed, subject.size_bytes

        free_bytes = self._free_bytes()
        due = (each for each in self._subjects.values() if self._is_due(each, now_s, free_bytes))
        if subject := next(filter(self._has_place, sorted(due, key=precedence)[::-1]), None):
            try:
                self._order(subject, now_s)
            except Unreadable as error:
                self._note_failure(subject, error.cause, now_s)
            except OSError:
                self._note_failure(subject, "failed", now_s)

    def advance(self, now_s: float) -> float:
        if not self.context.holders or now_s - self._checked_s < CHECK_S:
            return 0
        self._checked_s = now_s
        self._listen(now_s)
        self._update(now_s)
        self._make_room(now_s)
        if not self._open_look:
            self._look_at_next(now_s)
        return 0

    def note_end(self, member: Member) -> None:
        life_s = self._checked_s - member.info.start_ms / 1000
        if life_s >= LEAST_REPLACED_LIFE_S:
            self._lives_s[_role_of(member)] = life_s
            if len(self._lives_s) > MAX_ROLES:
                del self._lives_s[next(iter(self._lives_s))]
        self.note_exec(member)

    def note_exec(self, member: Member) -> None:
        for device in (None, *range(MAX_DEVICES)):
            if (
                subject := self._subjects.pop((member, device), None)
            ) and subject.number is not None:
                self._listen(self._checked_s)
                self._drop(subject)
        self._next_series.pop(member, None)

    def close(self) -> Iterable[str]:
        self._listen(self._checked_s)
        self._stop()
        return ()
