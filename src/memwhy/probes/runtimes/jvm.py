"""A HotSpot JVM's own counters, from the hsperfdata file that it keeps without being asked.

| Collector                  | Generation 0 | collector.0 | collector.1 | collector.2   |
| Serial, Parallel           | young        | young       | full        |               |
| G1                         | young        | young       | full        | cycle's pause |
| ZGC                        |              |             |             | every pause   |
| ZGC with generations       | young        | minor pause |             | major pause   |
| Shenandoah                 | empty        | unused      | every pause |               |
"""

import os
import re
import struct
from contextlib import suppress
from typing import NamedTuple, Self

from memwhy.probes import jfr_options, proc, settings
from memwhy.probes.elf import Elf
from memwhy.probes.runtimes.probe import UNKNOWN, Probe, Target

MAGIC = b"\xca\xfe\xc0\xc0"
MAX_FILE_BYTES = 2 << 20  # the JVM's own limit
MAX_DESCRIPTORS = 4096  # searched for jars
FILE = re.compile(r".*/hsperfdata_[^/]*/\d+")
_HEADER = struct.Struct("<4s20xii")
_ENTRY = struct.Struct("<iiic3xi")
_WANTED = re.compile(
    rb"sun\.gc\.((?:generation\.\d\.(?!age)|metaspace|compressed|collector|lastCause|policy\.name)[\w.]*)"
    rb"|java\.(cls\.(?:un)?loadedClasses|rt\.vmArgs|property\.java\.(?:version|class\.path))"
)
# The JVM counts the OutOfMemoryErrors that it throws, for its crash report.
_ERROR_COUNTS = [
    b"_ZN10Exceptions%d%sE" % (len(name), name)
    for kind in (b"java_heap", b"metaspace", b"class_metaspace")
    for name in [b"_out_of_memory_error_%s_errors" % kind]
]
_ERRORS = struct.Struct("<3i")
# ZGC without generations brings its counters up to date before it frees anything. What it found
# live is only in its statistics, after the heap's capacity, free and used bytes.
_AT_MARK_END = [b"_ZN9ZStatHeap12_at_mark_endE", b"_ZN9XStatHeap12_at_mark_endE"]
_MARK = struct.Struct("<8x3Q")
# Why the last collection was made: docs/format.md has these numbers.
ORDINARY, FOR_HEAP, FOR_METASPACE, ON_REQUEST = range(4)


class Heap(NamedTuple):
    """Bytes, but for the counts and the cause."""

    used: int
    old_used: int
    committed: int
    maximum: int
    metaspace: int
    collections: int
    full_collections: int
    survivors: int
    old_maximum: int
    old_collections: int  # pauses of those that take in the old generation, and unload classes
    metaspace_committed: int
    class_space: int
    classes: int
    cause: int
    code: int = UNKNOWN  # resident
    marked: int = UNKNOWN


class Counters(NamedTuple):
    numbers: dict[str, int]
    texts: dict[str, str]

    def total(self, *names: str) -> int:
        return sum(self.numbers.get(name, 0) for name in names)


def _counters(data: bytes) -> Counters:
    found = Counters({}, {})
    with suppress(struct.error):
        magic, offset, count = _HEADER.unpack_from(data)
        for _ in range(count if magic == MAGIC else 0):
            length, name_offset, text_bytes, kind, data_offset = _ENTRY.unpack_from(data, offset)
            if length < _ENTRY.size or offset < 0:
                break
            if name := _WANTED.match(data, offset + name_offset):
                key, start = (name[1] or name[2]).decode(), offset + data_offset
                if text_bytes:
                    found.texts[key] = proc.text(data[start : start + text_bytes].split(b"\0")[0])
                elif kind == b"J":
                    found.numbers[key] = min(
                        max(struct.unpack_from("<q", data, start)[0], 0), 1 << 48
                    )
            offset += length
    return found


def _cause(counters: Counters) -> int:
    cause = counters.texts.get("lastCause", "")
    young, full = (counters.total(f"collector.{n}.lastExitTime") for n in (0, 1))
    if cause.startswith("Metadata"):
        return FOR_METASPACE
    if cause == "System.gc()":
        return ON_REQUEST
    is_for_room = cause.startswith(("Allocation Failure", "G1 ", "Ergonomics"))
    return FOR_HEAP if cause == "Allocation Stall" or (is_for_room and full > young) else ORDINARY


def _heap(counters: Counters) -> Heap | None:
    total = counters.total
    # G1 pads each space by a word, so that no tool divides by zero.
    maxima = [total(f"generation.{n}.maxCapacity") >> 10 << 10 for n in (0, 1)]
    if not any(maxima):
        return None
    # Serial, Parallel and CMS divide the heap. Elsewhere each generation may take all of it.
    is_divided = ":" in counters.texts.get("policy.name", "")
    survivors = total("generation.0.space.1.used", "generation.0.space.2.used")
    old = total("generation.1.space.0.used")
    return Heap(
        used=total("generation.0.space.0.used") + survivors + old,
        old_used=old,
        committed=total("generation.0.capacity", "generation.1.capacity"),
        maximum=sum(maxima) if is_divided else max(maxima),
        metaspace=total("metaspace.used"),
        collections=total(*(f"collector.{n}.invocations" for n in range(3))),
        full_collections=total("collector.1.invocations"),
        survivors=survivors,
        old_maximum=maxima[1],
        old_collections=total("collector.1.invocations", "collector.2.invocations"),
        metaspace_committed=total("metaspace.capacity"),
        class_space=total("compressedclassspace.capacity"),
        classes=max(0, total("cls.loadedClasses") - total("cls.unloadedClasses")),
        cause=_cause(counters),
    )


def parse(data: bytes) -> Heap | None:
    return _heap(_counters(data))


def _addresses(folder: str, library: str) -> tuple[int | None, list[int]]:
    """Of the three counts of errors, if they lie together, and of ZGC's figures."""
    elf = Elf(f"{folder}/root{library}")
    found, bias = elf.addresses_of(*_ERROR_COUNTS, *_AT_MARK_END), elf.bias_in(folder, library)
    if bias is None:
        return None, []
    counts = [bias + found[name] for name in _ERROR_COUNTS if name in found]
    marks = [bias + found[name] for name in _AT_MARK_END if name in found]
    is_whole = len(counts) == 3 and max(counts) - min(counts) == _ERRORS.size - 4
    return min(counts) if is_whole else None, marks


def _open_jars(folder: str) -> set[str]:
    """A JVM keeps open each jar that it has loaded a class from."""
    try:
        descriptors = os.listdir(f"{folder}/fd")[:MAX_DESCRIPTORS]
    except OSError:
        return set()
    paths = (proc.read_link(f"{folder}/fd/{number}") or "" for number in descriptors)
    return {path for path in paths if path.endswith((".jar", ".war"))}


class JvmCounters(Probe):
    gauge, columns = "jvm", Heap._fields

    def __init__(self, target: Target, library: str) -> None:
        super().__init__()
        self._fd: int | None = None
        self._errors = UNKNOWN
        self._due_classes = 0
        self._folder = proc.read_link(f"{target.folder}/cwd") or "/"
        if "name=memwhy" in target.environment.get(jfr_options.VARIABLE, ""):
            self.facts["java-jfr"] = "asked"
        self.watched_address, self._marks = _addresses(target.folder, library)

    def __del__(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    @classmethod
    def find(cls, target: Target) -> Self | None:
        library = next((p for p in target.smaps.libraries if p.endswith("/libjvm.so")), None)
        return cls(target, library) if library else None

    def _data(self, target: Target) -> bytes:
        """The JVM removes the file as it ends. Held open, it still gives the last figures."""
        with suppress(OSError):
            for file in target.smaps.files.values() if self._fd is None else ():
                if FILE.fullmatch(file.name):
                    self._fd = os.open(f"{target.folder}/root{file.name}", os.O_RDONLY)
                    break
            return b"" if self._fd is None else os.pread(self._fd, MAX_FILE_BYTES, 0)
        return b""

    def _count_errors(self, target: Target) -> int:
        data = self.last_words
        if not data and self.watched_address:
            data = target.read_memory(self.watched_address, _ERRORS.size)
        if data:
            self._errors = max(0, self._errors, sum(_ERRORS.unpack_from(data)))
        return self._errors

    def _marked_bytes(self, target: Target, heap: Heap) -> int:
        for address in self._marks:
            data = target.read_memory(address, _MARK.size) or bytes(_MARK.size)
            free, used, live = _MARK.unpack(data)
            if free + used == heap.maximum and 0 < live <= heap.maximum:
                return int(live)
        return UNKNOWN

    def _note_jars(self, target: Target, counters: Counters) -> None:
        listed = counters.texts.get("property.java.class.path", "").split(":")
        self.jars |= {os.path.join(self._folder, p) for p in listed if p.endswith(".jar")}
        self.jars |= _open_jars(target.folder)

    def read(self, target: Target) -> Heap | None:
        counters, errors = _counters(self._data(target)), self._count_errors(target)
        if errors > 0:
            self.facts["java-errors"] = str(errors)
        elif self.last_words:
            self.facts["java-errors"] = "0"
        heap = _heap(counters)
        if heap is None:
            return None
        if options := settings.memory_options(counters.texts.get("rt.vmArgs", "")):
            self.facts["java-options"] = options
        if version := counters.texts.get("property.java.version"):
            self.facts["java-version"] = version
        if heap.classes >= self._due_classes:
            self._due_classes = heap.classes * 9 // 8 + 1
            self._note_jars(target, counters)
        code = sum(size for _, _, size, is_code in target.smaps.anonymous_spans if is_code)
        return heap._replace(code=code, marked=self._marked_bytes(target, heap))
