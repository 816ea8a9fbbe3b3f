"""Reads how much of each large heap is free, which tells fragmentation from a leak."""

import time
from contextlib import closing
from typing import ClassVar

from memwhy.holders.sources.memory import Unreadable
from memwhy.probes import smaps
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member

CPU_SHARE = 0.002
LEAST_HEAP_BYTES = 4 << 20
LEAST_PAUSE_S = 0.7
# A heap is read again when the process has changed by this much, or after this share of its age.
NOTABLE_BYTES, NOTABLE_SHARE, QUIET_AGE_SHARE = 1 << 20, 0.02, 0.25


class FreeHeap(Collector):
    gauges: ClassVar = {"malloc": ("free", "live")}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        self._read: dict[Member, tuple[float, int]] = {}  # when, and at what size

    def _is_due(self, member: Member, now_s: float) -> bool:
        if not (member.smaps and member.memory and member.is_kept):
            return False
        regions, size = member.smaps.anonymous_regions, member.memory.anonymous
        if regions[smaps.MAIN_HEAP] + regions[smaps.THREAD_HEAPS] < LEAST_HEAP_BYTES:
            return False
        last_s, last_size = self._read.get(member, (-LEAST_PAUSE_S, 0))
        has_changed = abs(size - last_size) > max(NOTABLE_BYTES, NOTABLE_SHARE * size)
        quiet_s = QUIET_AGE_SHARE * (now_s - max(0, member.info.start_ms / 1000))
        return now_s - last_s >= max(LEAST_PAUSE_S, 0 if has_changed else quiet_s)

    def _measure(self, member: Member, now_s: float) -> None:
        from memwhy.holders.allocators.glibc_usage import usage_of

        self._read[member] = now_s, member.memory.anonymous if member.memory else 0
        try:
            with closing(self.context.memory_of(member)) as memory:
                if usage := usage_of(memory):
                    self.context.reading(member, "malloc", usage)
        except Unreadable:
            self._read[member] = float("inf"), 0  # a walk says why, if it comes to matter

    def advance(self, now_s: float) -> float:
        members = self.context.tree.members.values()
        if not self.context.holders or self._budget.wait_s(now_s, len(members)):
            return 0
        before_s = time.process_time()
        due = (member for member in members if self._is_due(member, now_s))
        if member := min(due, key=lambda each: self._read.get(each, (-1, 0)), default=None):
            self._measure(member, now_s)
        cpu_s = time.process_time() - before_s
        self._budget.spend(cpu_s)
        return cpu_s

    def note_exec(self, member: Member) -> None:
        self._read.pop(member, None)

    note_end = note_exec
