"""Records who holds a process's memory, or its tensors on a device, at each new high.

A high may be over in seconds, and a walk for a leak can take as long. So these looks have a helper
of their own, which runs only around them.
"""

import itertools
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from memwhy.holder import LEAST_PEAK_BYTES, LEAST_TENSOR_BYTES, SNAPSHOT, WALKED, topic_on
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.sources.process import open_memory
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.collectors.holders import (
    AMPLE_BYTES,
    AMPLE_SHARE,
    CHECK_S,
    HELPER_BYTES,
    PASSING_FAILURES,
    with_sites,
)
from memwhy.record.collectors.summits import Summit, snapshot_budget_s
from memwhy.record.helpers.walker import Look, Looked, Outcome, Walker
from memwhy.record.processes.member import Member

# The other helper may take half of what is free.
FREE_SHARE = 0.25
IDLE_S = 10  # after which the helper is stopped


@dataclass(eq=False)
class _Subject:
    member: Member
    device: int | None
    summit: Summit
    number: int | None = None  # by which the helper knows it
    is_unreadable: bool = False

    @property
    def size_bytes(self) -> int:
        memory = self.member.memory
        return memory.anonymous + memory.swapped if memory else 0


class Snapshots(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[tuple[Member, int | None], _Subject] = {}
        self._numbers = itertools.count()
        self._walker: Walker | None = None
        self._looked_at: _Subject | None = None
        self._checked_s = self._busy_s = self._cost_s = 0.0

    def _stop(self) -> None:
        if self._walker:
            self._walker.stop()
        self._walker = self._looked_at = None
        for subject in self._subjects.values():
            subject.number = None

    def _update(self, now_s: float) -> None:
        for member in self.context.tree.members.values():
            if not ((member.interpreter or member.devices_with_storages) and member.is_kept):
                continue
            on_host = [None] if member.interpreter else []
            for device in (*on_host, *member.devices_with_storages):
                if not (subject := self._subjects.get((member, device))):
                    summit = Summit(LEAST_PEAK_BYTES if device is None else LEAST_TENSOR_BYTES)
                    subject = self._subjects[member, device] = _Subject(member, device, summit)
                if device is None:
                    subject.summit.add(subject.size_bytes, now_s)
                else:
                    subject.summit.add(member.devices[device].most_bytes, member.devices_read_s)

    def _note(self, subject: _Subject, looked: Looked) -> None:
        self._cost_s += looked.cpu_s
        if looked.outcome == Outcome.FAILED:
            subject.number, subject.is_unreadable = None, looked.failure not in PASSING_FAILURES
            # Growth on the host has its own blind spots, and a peak has its lines.
            if subject.device is not None and looked.failure == "storages":
                gap, info = f"{topic_on(WALKED, subject.device)}:storages", subject.member.info
                info.gaps = [*(each for each in info.gaps if each != gap), gap]
        elif not looked.snapshot:
            subject.summit.note_postponed()
        else:
            member, device = subject.member, subject.device
            allocations, sites = with_sites(member, device, looked.snapshot.allocations)
            ago_s = time.monotonic() - looked.span_s[1]
            body = replace(looked.snapshot, ago_s=ago_s, allocations=allocations)
            self.context.note(member, topic_on(SNAPSHOT, device), body, sites)

    def _listen(self) -> None:
        for reply in self._walker.replies() if self._walker else ():
            if isinstance(reply, Looked) and (subject := self._looked_at):
                self._looked_at = None
                self._note(subject, reply)
        if self._walker and self._walker.has_ended:
            self._stop()

    def _order(self, subject: _Subject) -> None:
        member, fd = subject.member, None
        if subject.number is None:
            fd = open_memory(member.handle.pid, member.handle.folder, self.context.open_memory)
            subject.number = next(self._numbers)
        try:
            order = Look(
                subject=subject.number,
                pid=member.handle.pid,
                folder=member.handle.folder,
                table=member.image.table.path if member.image else None,
                room_bytes=int(FREE_SHARE * (self.context.free_bytes() - HELPER_BYTES)),
                device=subject.device,
                is_snapshot=True,
                started_ns=self.context.program_of(member).started_ns,
            )
            self._walker = self._walker or Walker()
            self._walker.send(order, fd)
            self._looked_at = subject
        finally:
            if fd is not None:
                os.close(fd)

    def _next(self, now_s: float) -> _Subject | None:
        """Tensors come first, as a GPU is the scarcer."""
        spent_share = self._cost_s / max(snapshot_budget_s(now_s), CHECK_S)
        due = (
            each
            for each in self._subjects.values()
            if spent_share < 1 and each.summit.is_due(spent_share) and not each.is_unreadable
            if self.context.free_bytes() > AMPLE_BYTES + AMPLE_SHARE * each.size_bytes
        )
        return max(due, key=lambda each: (each.device is not None, each.size_bytes), default=None)

    def advance(self, now_s: float) -> float:
        if not self.context.holders or now_s - self._checked_s < CHECK_S:
            return 0
        self._checked_s = now_s
        self._listen()
        self._update(now_s)
        if not self._looked_at and (subject := self._next(now_s)):
            subject.summit.note_look()
            try:
                self._order(subject)
            except (Unreadable, OSError):
                subject.number, subject.is_unreadable = None, True
        self._busy_s = now_s if self._looked_at else self._busy_s
        is_idle = now_s - self._busy_s > IDLE_S
        if self._walker and (is_idle or self.context.free_bytes() < AMPLE_BYTES - HELPER_BYTES):
            self._stop()
        return 0

    def note_exec(self, member: Member) -> None:
        if self._looked_at and self._looked_at.member is member:
            self._listen()
        for device in (None, *member.devices):
            subject = self._subjects.pop((member, device), None)
            if subject and subject is self._looked_at:
                self._stop()

    note_end = note_exec

    def close(self) -> Iterable[str]:
        self._listen()
        self._stop()
        return ()
