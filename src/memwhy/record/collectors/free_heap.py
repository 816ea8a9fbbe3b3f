"""Reads how much of each large glibc heap is free, which tells fragmentation from a leak."""

import time
from contextlib import closing
from typing import ClassVar

from memwhy.holders.sources.memory import Unreadable
from memwhy.probes import smaps
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess

CPU_SHARE = 0.002
LEAST_HEAP_BYTES = 4 << 20
LEAST_PAUSE_S = 0.7
# A heap is read again when the process has changed by this much, or after this share of its age.
NOTABLE_BYTES, NOTABLE_SHARE, QUIET_AGE_SHARE = 1 << 20, 0.02, 0.25


class FreeHeap(Collector):
    """Measures at most one process at each poll: of those that are due, the one that has waited
    longest."""

    gauges: ClassVar = {"malloc": ("free", "live")}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        # The time and anonymous size at the last reading.
        self._last_read: dict[TrackedProcess, tuple[float, int]] = {}

    def _is_due(self, process: TrackedProcess, now_s: float) -> bool:
        if not (process.smaps and process.memory and process.is_kept):
            return False
        regions, size = process.smaps.anonymous_regions, process.memory.anonymous
        if regions[smaps.MAIN_HEAP] + regions[smaps.THREAD_HEAPS] < LEAST_HEAP_BYTES:
            return False
        last_s, last_size = self._last_read.get(process, (-LEAST_PAUSE_S, 0))
        has_changed = abs(size - last_size) > max(NOTABLE_BYTES, NOTABLE_SHARE * size)
        quiet_s = QUIET_AGE_SHARE * (now_s - max(0, process.info.start_ms / 1000))
        return now_s - last_s >= max(LEAST_PAUSE_S, 0 if has_changed else quiet_s)

    def _measure(self, process: TrackedProcess, now_s: float) -> None:
        from memwhy.holders.allocators.glibc_usage import usage_of

        self._last_read[process] = now_s, process.memory.anonymous if process.memory else 0
        try:
            with closing(self.context.memory_of(process)) as memory:
                if usage := usage_of(memory):
                    self.context.reading(process, "malloc", usage)
        except Unreadable:
            # Never again: a walk reports the cause, if it comes to matter.
            self._last_read[process] = float("inf"), 0

    def advance(self, now_s: float) -> float:
        processes = self.context.tree.members.values()
        if not self.context.holders or self._budget.wait_s(now_s, len(processes)):
            return 0
        before_s = time.process_time()
        due = (process for process in processes if self._is_due(process, now_s))
        if process := min(due, key=lambda each: self._last_read.get(each, (-1, 0)), default=None):
            self._measure(process, now_s)
        cpu_s = time.process_time() - before_s
        self._budget.spend(cpu_s)
        return cpu_s

    def note_exec(self, process: TrackedProcess) -> None:
        self._last_read.pop(process, None)

    note_end = note_exec
