"""Decides which growing processes to walk, and when, and records what the walks find."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from memwhy.holder import Walked
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import open_memory
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.collectors.rising import Rise, Rising
from memwhy.record.helpers.walker import Order, Walker
from memwhy.record.processes.member import Member

TOPIC, GAP = "holders", "holders:"
CHECK_S = 0.25
WALKERS = 2
# Of the processes that run the same command at a like pace, this many stand for the rest.
ALIKE_WALKED, ALIKE_FACTOR = 2, 2
# Looks are this share of the growth's age apart, within these bounds.
GAP_AGE_SHARE, LEAST_GAP_S, MOST_GAP_S = 1 / 8, 1.5, 30
# A process rests for this share of its growth's age, so walks grow rarer. Once the run is under
# way, all of them together take the smaller share of a core.
REST_AGE_SHARE, CPU_SHARE, EARLY_PAUSE_SHARE = 0.5, 0.005, 0.2
# The helper needs this much before it has any tables, and may take only this share of what is free.
HELPER_BYTES, FREE_SHARE = 32 << 20, 0.5
# It is stopped when the job could use up what is left before the next readings.
LAST_SECONDS = 3


@dataclass
class _Subject:
    rising: Rising
    rise: Rise | None = None  # when it was last walked
    due_s: float = 0
    has_answer: bool = False


class Holders(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[Member, _Subject] = {}
        self._walkers: dict[Member, Walker] = {}
        self._checked_s = self._due_s = 0.0

    def _note_failure(self, member: Member, cause: str) -> None:
        subject = self._subjects.get(member)
        if subject and cause != "gone" and not subject.has_answer:
            member.add_gap(GAP + cause)
            if cause not in ("too-large", "torn", "failed"):
                subject.due_s = float("inf")

    def _listen(self, member: Member, now_s: float) -> None:
        walker, subject = self._walkers[member], self._subjects[member]
        for answer in walker.answers():
            if answer.failure:
                self._note_failure(member, answer.failure)
                continue
            before_s, after_s = (time.monotonic() - each for each in answer.span_s)
            body = Walked(began_ago_s=before_s, ended_ago_s=after_s, holders=(*answer.holders,))
            self.context.note(member, TOPIC, body)
            subject.has_answer = True
            member.info.gaps = [gap for gap in member.info.gaps if not gap.startswith(GAP)]
        if walker.cpu_s is not None:
            del self._walkers[member]
            if walker.has_crashed:
                self._note_failure(member, "failed")
            age_s = now_s - subject.rise.since_s if subject.rise else 0
            subject.due_s = max(subject.due_s, now_s + REST_AGE_SHARE * age_s)
            self._due_s = now_s + min(walker.cpu_s / CPU_SHARE, EARLY_PAUSE_SHARE * now_s)

    def _is_stood_for(self, member: Member, rise: Rise, now_s: float) -> bool:
        alike = (
            subject.rise.bytes_per_second / rise.bytes_per_second
            for other, subject in self._subjects.items()
            if subject.rise and other.info.command == member.info.command
            if other in self._walkers or (subject.has_answer and now_s < subject.due_s)
        )
        return sum(1 / ALIKE_FACTOR < ratio < ALIKE_FACTOR for ratio in alike) >= ALIKE_WALKED

    def _start(self, member: Member, rise: Rise, now_s: float) -> None:
        subject, handle = self._subjects[member], member.handle
        age_s = now_s - rise.since_s
        subject.rise, subject.due_s = rise, now_s + REST_AGE_SHARE * age_s
        free_bytes = self.context.free_bytes() - LAST_SECONDS * rise.bytes_per_second
        room_bytes = int(FREE_SHARE * free_bytes / (1 + len(self._walkers))) - HELPER_BYTES
        gap_s = max(rise.span_s, min(max(LEAST_GAP_S, GAP_AGE_SHARE * age_s), MOST_GAP_S))
        order = Order(
            pid=handle.pid,
            folder=handle.folder,
            table=member.image.table.path if member.image else None,
            since_s=time.monotonic() - min(age_s, 2 * gap_s),
            gap_s=gap_s,
            room_bytes=room_bytes,
        )
        try:
            if room_bytes <= 0:
                raise Unreadable("too-large")
            fd = open_memory(handle.pid, handle.folder, self.context.open_memory)
            self._walkers[member] = Walker(order, fd)
        except Unreadable as error:
            self._note_failure(member, error.cause)
        except OSError:
            self._note_failure(member, "failed")

    def _make_room(self) -> None:
        rises = filter(None, (self._subjects[member].rise for member in self._walkers))
        pace = sum(rise.bytes_per_second for rise in rises)
        if self.context.free_bytes() < HELPER_BYTES + LAST_SECONDS * pace:
            for member, walker in self._walkers.items():
                walker.stop()
                self._note_failure(member, "too-large")

    def advance(self, now_s: float) -> float:
        if not self.context.holders or now_s - self._checked_s < CHECK_S:
            return 0
        self._checked_s = now_s
        self._make_room()
        for member in list(self._walkers):
            self._listen(member, now_s)
        due: dict[Member, Rise] = {}
        for member in self.context.tree.members.values():
            if member.is_kept and member.memory:
                if member not in self._subjects:
                    self._subjects[member] = _Subject(Rising(now_s))
                subject = self._subjects[member]
                subject.rising.add(now_s, member.memory.anonymous + member.memory.swapped)
                is_due = now_s >= max(self._due_s, subject.due_s) and member not in self._walkers
                if is_due and (rise := subject.rising.rise(now_s)):
                    due[member] = rise
        for member in sorted(due, key=lambda each: -due[each].bytes_per_second):
            if len(self._walkers) < WALKERS and not self._is_stood_for(member, due[member], now_s):
                self._start(member, due[member], now_s)
        return 0

    def note_end(self, member: Member) -> None:
        if member in self._walkers:
            self._walkers[member].stop()
            self._listen(member, self._checked_s)
        self._subjects.pop(member, None)

    note_exec = note_end

    def close(self) -> Iterable[str]:
        for member in list(self._walkers):
            self.note_end(member)
        return ()
