"""The probe for a HotSpot JVM: its perf counters, its OutOfMemoryErrors and its jars. These need no
change to the job. `flight_recorder` adds more, with `--jfr`."""

import json
import struct
from functools import partial
from typing import Self

from memwhy.probes.elf import Elf
from memwhy.probes.runtimes.identity import memory_options
from memwhy.probes.runtimes.jvm.counters import (
    CounterFile,
    JvmHeapStats,
    heap_of,
    jars_of,
    library_of,
)
from memwhy.probes.runtimes.probe import UNKNOWN, Errand, Probe, Target

# The JVM counts the OutOfMemoryErrors that it throws, for its crash report.
_ERROR_COUNTS = [
    b"_ZN10Exceptions%d%sE" % (len(name), name)
    for kind in (b"java_heap", b"metaspace", b"class_metaspace")
    for name in [b"_out_of_memory_error_%s_errors" % kind]
]
_ERRORS = struct.Struct("<3i")
# Non-generational ZGC updates its counters before it frees anything. The live size is only in its
# statistics, after the heap's capacity, free and used bytes.
_AT_MARK_END = [b"_ZN9ZStatHeap12_at_mark_endE", b"_ZN9XStatHeap12_at_mark_endE"]
_MARK = struct.Struct("<8x3Q")


def _addresses(folder: str, library: str) -> tuple[int | None, list[int]]:
    """Return the address of the three error counts, if they are adjacent, and the addresses of
    ZGC's statistics. `folder` is /proc/PID, and `library` is libjvm.so."""
    elf = Elf(f"{folder}/root{library}")
    found, bias = elf.addresses_of(*_ERROR_COUNTS, *_AT_MARK_END), elf.bias_in(folder, library)
    if bias is None:
        return None, []
    counts = [bias + found[name] for name in _ERROR_COUNTS if name in found]
    marks = [bias + found[name] for name in _AT_MARK_END if name in found]
    is_whole = len(counts) == 3 and max(counts) - min(counts) == _ERRORS.size - 4
    return min(counts) if is_whole else None, marks


def _jar_versions(paths: frozenset[str]) -> str:
    from memwhy.probes.runtimes.jvm import jars

    return json.dumps(jars.versions(paths))


class JvmCounters(Probe):
    """Polls the hsperfdata file, and a few of libjvm's globals."""

    gauge, columns = "jvm", JvmHeapStats._fields

    def __init__(self, target: Target, library: str) -> None:
        super().__init__()
        self._file = CounterFile()
        self._errors = UNKNOWN
        self._due_classes = 0
        self._due_jars_s = 0.0
        self._listed_jars: frozenset[str] = frozenset()
        self.watched_address, self._marks = _addresses(target.folder, library)

    @classmethod
    def find(cls, target: Target) -> Self | None:
        library = library_of(target)
        return cls(target, library) if library else None

    def _count_errors(self, target: Target) -> int:
        """Return how many OutOfMemoryErrors the JVM has thrown, or UNKNOWN."""
        data = self.last_words
        if not data and self.watched_address:
            data = target.read_memory(self.watched_address, _ERRORS.size)
        if data:
            self._errors = max(0, self._errors, sum(_ERRORS.unpack_from(data)))
        return self._errors

    def _marked_bytes(self, target: Target, heap: JvmHeapStats) -> int:
        """Return what non-generational ZGC last marked as live, or UNKNOWN."""
        for address in self._marks:
            data = target.read_memory(address, _MARK.size) or bytes(_MARK.size)
            free, used, live = _MARK.unpack(data)
            if free + used == heap.maximum and 0 < live <= heap.maximum:
                return int(live)
        return UNKNOWN

    def _note_versions(self, versions: str | None) -> None:
        if versions:
            self.facts["java-jars"] = versions

    def _list_jars(self, target: Target) -> None:
        """Queue a read of the jars' versions. It opens each jar, so it backs off exponentially."""
        is_due = target.has_ended or target.age_s >= self._due_jars_s
        if is_due and self.archives != self._listed_jars:
            self._listed_jars, self._due_jars_s = self.archives, 2 * target.age_s + 1
            self.errands.append(Errand(partial(_jar_versions, self.archives), self._note_versions))

    def leave(self, target: Target) -> None:
        self._due_jars_s = 0
        self._list_jars(target)

    def read(self, target: Target) -> JvmHeapStats | None:
        counters, errors = self._file.read(target), self._count_errors(target)
        if errors > 0:
            self.facts["java-errors"] = str(errors)
        elif self.last_words:
            self.facts["java-errors"] = "0"
        heap = heap_of(counters)
        if heap is None:
            return None
        if options := memory_options(counters.texts.get("rt.vmArgs", "")):
            self.facts["java-options"] = options
        if version := counters.texts.get("property.java.version"):
            self.facts["java-version"] = version
        if heap.classes >= self._due_classes:
            self._due_classes = heap.classes * 9 // 8 + 1
            self.archives |= jars_of(target, counters)
        self._list_jars(target)
        code = sum(size for _, _, size, is_code in target.smaps.anonymous_spans if is_code)
        return heap._replace(code=code, marked=self._marked_bytes(target, heap))
