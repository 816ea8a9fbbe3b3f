"""Schedules the search for *holders*: the variables and containers that keep growing memory alive.

The search runs in a helper process, one *scan* at a time. A scan takes a census of a heap's live
blocks, and may go on to walk its pointers. This collector chooses which heap or GPU to scan next,
keeps the helper from pushing the job over a limit, and records the results.
"""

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
from memwhy.record.collectors.rising import RiseDetector
from memwhy.record.collectors.schedule import Schedule, count_budget_s
from memwhy.record.collectors.subjects import ALIKE_FACTOR, ScanSubject
from memwhy.record.helpers.walker import (
    ContainerLengths,
    DropRequest,
    ScanOutcome,
    ScanRequest,
    ScanResult,
    Walker,
)
from memwhy.record.processes.tracked_process import TrackedProcess

# The least interval between two runs of the schedule.
CHECK_S = 0.25
# The helper keeps the last census of at most this many subjects.
MAX_FOLLOWED = 8
# Of the processes that run the same command at a like pace, this many stand for the rest.
ALIKE_FOLLOWED = 2
# A smaller process gets no census, and a smaller gain does not bring one forward.
LEAST_COUNTED_BYTES, NOTABLE_BYTES = 2 << 20, 64 << 10
# The helper needs this much before it has any tables, and may take only this share of what is free.
HELPER_BYTES, FREE_SHARE = 32 << 20, 0.5
# The helper is stopped when the job's growth could use up what is free within this time.
LOOKAHEAD_S = 3
# With no rise to explain, the helper runs only while this much is free, plus this share of the
# process's size.
AMPLE_BYTES, AMPLE_SHARE = 128 << 20, 0.25
# The lifetime of a recycled worker is remembered only from this length: a shorter one has no time
# for two walks and some readings of a container's length.
LEAST_REPLACED_LIFE_S, MAX_ROLES = 6, 256
# After these failures, a later scan may succeed.
PASSING_FAILURES = ("too-large", "torn", "failed", "storages")


def _role_of(process: TrackedProcess) -> Hashable:
    """Return what a worker has in common with the one that it replaces. Arguments may differ."""
    return process.parent and process.parent.key, process.info.is_fork, process.info.executable


def with_sites(
    process: TrackedProcess, device: int | None, found: Sequence[Allocation]
) -> tuple[tuple[Allocation, ...], list[int]]:
    """Translate the helper's site hashes for a note. Return the allocations, each with an index in
    place of its hash, and the list of site ids that the indexes refer to."""
    ids = process.image.site_ids({each.site for each in found}, device) if process.image else {}
    sites = list(dict.fromkeys(ids.values()))
    known = (each for each in found if each.site in ids)
    return tuple(replace(each, site=sites.index(ids[each.site])) for each in known), sites


class _PendingScan(NamedTuple):
    """The scan that the helper is working on."""

    subject: int
    began_s: float
    is_counting: bool = False  # whether it is charged to the budget for censuses


class Holders(Collector):
    """Drives the helper that finds holders."""

    gauges = {CENSUS_GAUGE: ("live", "conclusive", "free")}  # noqa: RUF012

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._subjects: dict[tuple[TrackedProcess, int | None], ScanSubject] = {}
        self._followed: dict[int, ScanSubject] = {}  # those that the helper has open, by number
        self._numbers = itertools.count()
        self._walker: Walker | None = None
        self._pending: _PendingScan | None = None
        # Each growing container's length is a numbered time series.
        self._next_series: dict[TrackedProcess, int] = {}
        self._series: set[int] = set()  # the numbers that have been declared
        self._lifetimes_s: dict[Hashable, float] = {}  # the last lifetime, by `_role_of`
        self._checked_s = self._counting_cost_s = 0.0

    def _drop(self, subject: ScanSubject) -> None:
        """Have the helper forget a subject."""
        if subject.number is not None:
            del self._followed[subject.number]
            if self._walker:
                self._walker.send(DropRequest(subject.number))
        subject.number = None

    def _stop(self) -> None:
        """Kill the helper, and with it all that it remembers."""
        if self._walker:
            self._walker.stop()
        self._walker = self._pending = None
        for subject in list(self._followed.values()):
            self._drop(subject)

    def _note_failure(self, subject: ScanSubject, cause: str, now_s: float) -> None:
        """Drop a subject whose scan failed, and record why unless it has simply ended."""
        self.context.failures.log("no scan of pid %s: %s", subject.process.handle.pid, cause)
        self._drop(subject)
        subject.schedule.note(ScanOutcome.FAILED, now_s, subject.schedule.cost_s, has_named=False)
        subject.is_unreadable = cause not in (*PASSING_FAILURES, "gone")
        if cause != "gone":
            subject.set_gap(cause)

    def _note_answer(self, subject: ScanSubject, result: ScanResult) -> None:
        """Record the holders that a scan has found."""
        found = [
            Allocation(holder=holder, site=site, size_bytes=size_bytes)
            for holder, site, size_bytes in result.allocations
        ]
        allocations, sites = with_sites(subject.process, subject.device, found)
        before_s, after_s = (time.monotonic() - each for each in result.span_s)
        body = Walked(
            began_ago_s=before_s,
            ended_ago_s=after_s,
            holders=tuple(result.holders),
            series=tuple(result.series),
            allocations=allocations,
            types=tuple(result.types),
        )
        self.context.note(subject.process, topic_on(WALKED, subject.device), body, sites)
        numbers = (each + 1 for each in result.series if each is not None)
        self._next_series[subject.process] = max(
            [self._next_series.get(subject.process, 0), *numbers]
        )
        subject.has_answer = self.context.wants_verdict = True
        subject.set_gap(None)

    def _note_result(self, result: ScanResult, now_s: float) -> None:
        """Record the result of a scan, and schedule the subject's next."""
        scan, self._pending = self._pending or _PendingScan(0, now_s), None
        self._counting_cost_s += result.cpu_s if scan.is_counting else 0
        if not (subject := self._followed.get(result.subject)):
            return
        has_named = any(each.state != "unsure" for each in result.holders)
        if result.outcome == ScanOutcome.FAILED:
            self._note_failure(subject, result.failure, now_s)
            return
        subject.process.device_counters |= {each.device: each for each in result.counters}
        subject.schedule.note(result.outcome, scan.began_s, result.cpu_s, has_named)
        if result.live_bytes and subject.device is None:
            counted = result.live_bytes, int(result.is_conclusive), result.free_bytes
            self.context.reading(subject.process, CENSUS_GAUGE, counted)
        if result.live_bytes and result.has_other_malloc:
            self.context.reading(subject.process, "malloc", (result.free_bytes, result.live_bytes))
        if result.outcome == ScanOutcome.ANSWERED:
            self._note_answer(subject, result)
        elif result.outcome == ScanOutcome.MANAGED:
            self._drop(subject)

    def _note_lengths(self, lengths: ContainerLengths) -> None:
        """Record the lengths of a subject's growing containers."""
        subject = self._followed.get(lengths.subject)
        for series, reading in lengths.readings.items():
            gauge = ENTRIES_GAUGE.format(series)
            if series not in self._series:
                self._series.add(series)
                self.context.writer.declare(gauge, ("entries", "removed", "gone"))
            if subject:
                self.context.reading(subject.process, gauge, map(int, reading))

    def _read_replies(self, now_s: float) -> None:
        """Handle the helper's replies, and its death."""
        for reply in self._walker.replies() if self._walker else ():
            if isinstance(reply, ScanResult):
                self._note_result(reply, now_s)
            else:
                self._note_lengths(reply)
        if self._walker and self._walker.has_ended:
            scanned = self._followed.get(self._pending.subject) if self._pending else None
            self._stop()
            if scanned:
                self._note_failure(scanned, "failed", now_s)

    def _free_bytes(self) -> float:
        """Return the memory that will still be free in LAST_SECONDS, at the job's present
        growth."""
        rises = (each.rise for each in self._followed.values() if each.rise and each.device is None)
        return self.context.free_bytes() - LOOKAHEAD_S * sum(x.bytes_per_second for x in rises)

    def _stop_if_unwanted(self, now_s: float) -> None:
        """Stop the helper if memory is short, or if it has nothing to follow."""
        followed = list(self._followed.values())
        has_rise = any(each.rise for each in followed)
        if self._free_bytes() < (HELPER_BYTES if has_rise else AMPLE_BYTES - HELPER_BYTES):
            self._stop()
            for subject in followed:
                self._note_failure(subject, "too-large", now_s)
        elif not followed:
            self._stop()

    def _subject(self, process: TrackedProcess, device: int | None, now_s: float) -> ScanSubject:
        """Return the subject for a process's heap or one of its GPUs, creating it if it is new."""
        if (process, device) not in self._subjects:
            schedule = Schedule(now_s, self._lifetimes_s.get(_role_of(process), math.inf))
            self._subjects[process, device] = ScanSubject(
                process, device, RiseDetector(now_s), schedule
            )
        return self._subjects[process, device]

    def _update(self, now_s: float) -> None:
        """Feed the latest sizes to every subject."""
        for process in self.context.tree.members.values():
            if process.is_kept and process.memory:
                size_bytes = process.memory.anonymous + process.memory.swapped
                for device in (None, *process.devices_with_storages):
                    self._subject(process, device, now_s).update(now_s, size_bytes)

    def _is_due(self, subject: ScanSubject, now_s: float, free_bytes: float) -> bool:
        """Whether a subject should be scanned now, and its scan can be afforded."""
        schedule, size_bytes = subject.schedule, subject.size_bytes
        if subject.is_unreadable:
            return False
        if subject.rise and subject.is_fast:
            return now_s >= schedule.fast_due_s(subject.rise, now_s, len(self._followed) or 1)
        if subject.device is not None and not subject.rise:
            return False  # the heap's own census shows a container that gains tensors
        is_larger = size_bytes > subject.activity[1] + NOTABLE_BYTES
        if now_s < schedule.count_due_s(is_larger) or size_bytes < LEAST_COUNTED_BYTES:
            return False
        if schedule.is_too_late(now_s):
            return False
        if subject.activity == (subject.process.cpu_ms, size_bytes):
            return False  # it has been idle since its last census
        cost_s = self._counting_cost_s + schedule.expected_cost_s(size_bytes)
        if cost_s > count_budget_s(now_s, schedule.is_hurried):
            return False
        return bool(subject.rise) or free_bytes > AMPLE_BYTES + AMPLE_SHARE * size_bytes

    def _has_place(self, subject: ScanSubject) -> bool:
        """Whether the helper can follow this subject. A less urgent one may be dropped for it."""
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

    def _request_scan(self, subject: ScanSubject, now_s: float) -> None:
        """Ask the helper for a scan, starting it if need be. Raises `Unreadable` or OSError."""
        process, fd = subject.process, None
        is_new_rise = subject.number is None and subject.device is None
        pace = subject.rise.bytes_per_second if subject.rise and is_new_rise else 0
        room_bytes = FREE_SHARE * (self._free_bytes() - LOOKAHEAD_S * pace) - HELPER_BYTES
        if room_bytes <= 0:
            raise Unreadable("too-large")
        if subject.number is None:
            fd = open_memory(process.handle.pid, process.handle.folder, self.context.open_memory)
            subject.number = next(self._numbers)
            self._followed[subject.number] = subject
        try:
            self._walker = self._walker or Walker()
            request = ScanRequest(
                subject=subject.number,
                pid=process.handle.pid,
                folder=process.handle.folder,
                table=process.image.table.path if process.image else None,
                room_bytes=int(room_bytes),
                must_walk=subject.rise is not None or subject.schedule.has_no_time_to_count,
                device=subject.device,
                next_series=self._next_series.get(process, 0),
            )
            self._walker.send(request, fd)
        finally:
            if fd is not None:
                os.close(fd)
        self._pending = _PendingScan(subject.number, now_s, is_counting=not subject.is_fast)
        if not subject.schedule.outcome:
            subject.set_gap("waiting")
        subject.activity = process.cpu_ms, subject.size_bytes

    def _scan_next(self, now_s: float) -> None:
        """Start a scan of the most urgent subject that is due."""

        def precedence(subject: ScanSubject) -> tuple[int, bool, bool, int]:
            """A GPU comes before its process's heap, which leaking tensors also grow a little."""
            is_followed = subject.number is not None
            return subject.urgency, subject.device is not None, is_followed, subject.size_bytes

        free_bytes = self._free_bytes()
        due = (each for each in self._subjects.values() if self._is_due(each, now_s, free_bytes))
        if subject := next(filter(self._has_place, sorted(due, key=precedence)[::-1]), None):
            try:
                self._request_scan(subject, now_s)
            except Unreadable as error:
                self._note_failure(subject, error.cause, now_s)
            except OSError:
                self._note_failure(subject, "failed", now_s)

    def advance(self, now_s: float) -> float:
        if not self.context.holders or now_s - self._checked_s < CHECK_S:
            return 0
        self._checked_s = now_s
        self._read_replies(now_s)
        self._update(now_s)
        self._stop_if_unwanted(now_s)
        if not self._pending:
            self._scan_next(now_s)
        return 0

    def note_end(self, process: TrackedProcess) -> None:
        life_s = self._checked_s - process.info.start_ms / 1000
        if life_s >= LEAST_REPLACED_LIFE_S:
            self._lifetimes_s[_role_of(process)] = life_s
            if len(self._lifetimes_s) > MAX_ROLES:
                del self._lifetimes_s[next(iter(self._lifetimes_s))]
        self.note_exec(process)

    def note_exec(self, process: TrackedProcess) -> None:
        for device in (None, *range(MAX_DEVICES)):
            subject = self._subjects.pop((process, device), None)
            if subject and subject.number is not None:
                self._read_replies(self._checked_s)
                self._drop(subject)
        self._next_series.pop(process, None)

    def close(self) -> Iterable[str]:
        self._read_replies(self._checked_s)
        self._stop()
        return ()
