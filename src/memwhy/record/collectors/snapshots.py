"""Records which variables hold a process's memory, or its tensors on a GPU, at each new high.

Such a *snapshot* is taken by a helper process that walks the heap. A high may be over in seconds,
and the walks that look for a leak (see `holders.py`) can take as long. So snapshots have a second
helper of their own, which runs only around them.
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
from memwhy.record.collectors.high_water import HighWaterMark, snapshot_budget_s
from memwhy.record.collectors.holders import (
    AMPLE_BYTES,
    AMPLE_SHARE,
    CHECK_S,
    HELPER_BYTES,
    PASSING_FAILURES,
    with_sites,
)
from memwhy.record.helpers.walker import ScanOutcome, ScanRequest, ScanResult, Walker
from memwhy.record.processes.tracked_process import TrackedProcess

# The share of free memory that this helper may take. The helper for leaks may take half.
FREE_SHARE = 0.25
IDLE_S = 10  # the helper is stopped after this long without work


@dataclass(eq=False)
class _SnapshotSubject:
    """A process's heap, or with `device` its tensors on one GPU."""

    process: TrackedProcess
    device: int | None
    high_water: HighWaterMark
    number: int | None = None  # its id in the helper, once that has opened it
    is_unreadable: bool = False

    @property
    def size_bytes(self) -> int:
        """The size of the process, which the cost of a snapshot goes by."""
        memory = self.process.memory
        return memory.anonymous + memory.swapped if memory else 0


class Snapshots(Collector):
    """Drives the helper that takes snapshots, one at a time."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[tuple[TrackedProcess, int | None], _SnapshotSubject] = {}
        self._numbers = itertools.count()
        self._walker: Walker | None = None
        self._pending: _SnapshotSubject | None = None
        self._checked_s = self._busy_s = self._cost_s = 0.0

    def _stop(self) -> None:
        """Kill the helper."""
        if self._walker:
            self._walker.stop()
        self._walker = self._pending = None
        for subject in self._subjects.values():
            subject.number = None

    def _update(self, now_s: float) -> None:
        """Feed the latest sizes of the Python processes and of their GPUs to their high-water
        marks."""
        for process in self.context.tree.members.values():
            if not ((process.interpreter or process.devices_with_storages) and process.is_kept):
                continue
            on_host = [None] if process.interpreter else []
            for device in (*on_host, *process.devices_with_storages):
                if not (subject := self._subjects.get((process, device))):
                    high_water = HighWaterMark(
                        LEAST_PEAK_BYTES if device is None else LEAST_TENSOR_BYTES
                    )
                    subject = self._subjects[process, device] = _SnapshotSubject(
                        process, device, high_water
                    )
                if device is None:
                    subject.high_water.add(subject.size_bytes, now_s)
                else:
                    subject.high_water.add(
                        process.devices[device].most_bytes, process.devices_read_s
                    )

    def _note_result(self, subject: _SnapshotSubject, result: ScanResult) -> None:
        """Record a snapshot, or note that it failed or was postponed."""
        self._cost_s += result.cpu_s
        if result.outcome == ScanOutcome.FAILED:
            subject.number, subject.is_unreadable = None, result.failure not in PASSING_FAILURES
            # Only a GPU gets a gap. On the host the scans for leaks report their own, and a peak
            # still has its allocation sites.
            if subject.device is not None and result.failure == "storages":
                gap, info = f"{topic_on(WALKED, subject.device)}:storages", subject.process.info
                info.gaps = [*(each for each in info.gaps if each != gap), gap]
        elif not result.snapshot:
            subject.high_water.note_postponed()
        else:
            process, device = subject.process, subject.device
            allocations, sites = with_sites(process, device, result.snapshot.allocations)
            ago_s = time.monotonic() - result.span_s[1]
            body = replace(result.snapshot, ago_s=ago_s, allocations=allocations)
            self.context.note(process, topic_on(SNAPSHOT, device), body, sites)

    def _read_replies(self) -> None:
        """Handle the helper's replies, and its death."""
        for reply in self._walker.replies() if self._walker else ():
            if isinstance(reply, ScanResult) and (subject := self._pending):
                self._pending = None
                self._note_result(subject, reply)
        if self._walker and self._walker.has_ended:
            self._stop()

    def _request_snapshot(self, subject: _SnapshotSubject) -> None:
        """Ask the helper for a snapshot, starting it if need be. Raises `Unreadable` or OSError."""
        process, fd = subject.process, None
        if subject.number is None:
            fd = open_memory(process.handle.pid, process.handle.folder, self.context.open_memory)
            subject.number = next(self._numbers)
        try:
            request = ScanRequest(
                subject=subject.number,
                pid=process.handle.pid,
                folder=process.handle.folder,
                table=process.image.table.path if process.image else None,
                room_bytes=int(FREE_SHARE * (self.context.free_bytes() - HELPER_BYTES)),
                device=subject.device,
                is_snapshot=True,
                started_ns=self.context.program_of(process).started_ns,
            )
            self._walker = self._walker or Walker()
            self._walker.send(request, fd)
            self._pending = subject
        finally:
            if fd is not None:
                os.close(fd)

    def _next_due(self, now_s: float) -> _SnapshotSubject | None:
        """Return the subject to take a snapshot of now, if any. GPUs come first, as their memory is
        the scarcer, and then the largest process."""
        spent_share = self._cost_s / max(snapshot_budget_s(now_s), CHECK_S)
        due = (
            each
            for each in self._subjects.values()
            if spent_share < 1 and each.high_water.is_due(spent_share) and not each.is_unreadable
            if self.context.free_bytes() > AMPLE_BYTES + AMPLE_SHARE * each.size_bytes
        )
        return max(due, key=lambda each: (each.device is not None, each.size_bytes), default=None)

    def advance(self, now_s: float) -> float:
        if not self.context.holders or now_s - self._checked_s < CHECK_S:
            return 0
        self._checked_s = now_s
        self._read_replies()
        self._update(now_s)
        if not self._pending and (subject := self._next_due(now_s)):
            subject.high_water.note_snapshot()
            try:
                self._request_snapshot(subject)
            except (Unreadable, OSError):
                subject.number, subject.is_unreadable = None, True
        self._busy_s = now_s if self._pending else self._busy_s
        is_idle = now_s - self._busy_s > IDLE_S
        if self._walker and (is_idle or self.context.free_bytes() < AMPLE_BYTES - HELPER_BYTES):
            self._stop()
        return 0

    def note_exec(self, process: TrackedProcess) -> None:
        if self._pending and self._pending.process is process:
            self._read_replies()
        for device in (None, *process.devices):
            subject = self._subjects.pop((process, device), None)
            if subject and subject is self._pending:
                self._stop()

    note_end = note_exec

    def close(self) -> Iterable[str]:
        self._read_replies()
        self._stop()
        return ()
