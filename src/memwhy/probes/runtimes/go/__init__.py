"""Reads a Go program's GC state, goroutines and heap profile from its memory, with no symbols."""

import time
from typing import Self

from memwhy.probes import proc
from memwhy.probes.elf import Elf
from memwhy.probes.runtimes.go.collector import MAX_SEARCHES, GcController, GoHeapStats
from memwhy.probes.runtimes.go.goroutines import Goroutines
from memwhy.probes.runtimes.go.heap_profile import HeapProfile
from memwhy.probes.runtimes.go.program import GoProgram
from memwhy.probes.runtimes.probe import MemoryReader, Probe, Target, largest

# Profiling takes at most CPU_SHARE of a core, except that the wait between profiles never exceeds
# the process's age divided by PROFILES_PER_AGE.
CPU_SHARE, PROFILES_PER_AGE = 0.001, 12
# A program that ends sooner, as most of Go's own tools do, is not worth the search.
MIN_AGE_S = 1


class GoRuntime(Probe):
    """The probe for Go. `bias` is the offset at which the executable is loaded."""

    gauge, columns = "go", GoHeapStats._fields

    def __init__(self, elf: Elf, bias: int) -> None:
        super().__init__()
        self.facts["runtime"] = "go"
        self._elf, self._bias = elf, bias
        section = elf.sections[b".noptrbss"]
        start = bias + section.address
        self._collector = GcController(range(start, start + section.size_bytes))
        self._goroutines: Goroutines | None = None
        self._heap_profile: HeapProfile | None = None
        self._program: GoProgram | None = None
        self._searches_left = MAX_SEARCHES
        self._due_s: float = MIN_AGE_S

    @classmethod
    def find(cls, target: Target) -> Self | None:
        elf = Elf(path := f"{target.folder}/exe")
        if b".noptrbss" not in elf.sections:
            return None
        bias = elf.bias_in(target.folder, proc.read_link(path) or "")
        return None if bias is None else cls(elf, bias)

    def _search(self, target: Target, memory: MemoryReader) -> None:
        """Try once more to locate the runtime's tables, which may not be initialised at first."""
        self._searches_left -= 1
        self._program = self._program or GoProgram.find(self._elf, self._bias, target, memory)
        if self._program:
            self._goroutines = Goroutines.find(self._program, memory)
            self._heap_profile = self._heap_profile or HeapProfile(self._program)
        if not (self._goroutines or self._searches_left):
            self.facts["go-goroutines"] = "unknown"

    def _take_profile(self, target: Target, memory: MemoryReader, collections: int) -> None:
        memory.refresh()  # the mappings locate file pages that the program has not touched
        if not self._goroutines and self._searches_left:
            self._search(target, memory)
        before_s = time.process_time()
        found = largest(self._goroutines.read(memory)) if self._goroutines else {}
        if self._heap_profile:
            found |= largest(self._heap_profile.read(memory, collections))
        self.profile = found or None
        wait_s = (time.process_time() - before_s) / CPU_SHARE
        self._due_s = target.age_s + min(wait_s, target.age_s / PROFILES_PER_AGE)

    def read(self, target: Target) -> GoHeapStats | None:
        if not (memory := target.open_memory()):
            return None
        heap = self._collector.read(memory)
        if self._collector.is_unknown:
            self.facts["go-collector"] = "unknown"
        if target.age_s >= self._due_s:
            self._take_profile(target, memory, heap.collections if heap else -1)
        return heap
