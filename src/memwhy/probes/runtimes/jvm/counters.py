"""Reads a HotSpot JVM's perf counters from the hsperfdata file that it keeps by default.

The counters' meaning depends on the garbage collector:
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
from typing import NamedTuple

from memwhy.probes import proc
from memwhy.probes.runtimes.probe import UNKNOWN, Target

MAGIC = b"\xca\xfe\xc0\xc0"
MAX_FILE_BYTES = 2 << 20  # the JVM's own limit
MAX_DESCRIPTORS = 4096  # searched for jars
FILE = re.compile(r".*/hsperfdata_[^/]*/\d+")
_HEADER = struct.Struct("<4s20xii")
_ENTRY = struct.Struct("<iiic3xi")
_WANTED = re.compile(
    rb"sun\.gc\.((?:generation\.\d\.(?!age)|metaspace|compressed|collector|lastCause|policy\.name)[\w.]*)"
    rb"|sun\.(rt\.(?:safepointTime|jvmCapabilities|javaCommand)|os\.hrt\.frequency)"
    rb"|java\.(cls\.(?:un)?loadedClasses|rt\.vmArgs|property\.java\.(?:version|class\.path))"
)
# The cause of the last collection. These numbers are stored: docs/format.md lists them.
ORDINARY, FOR_HEAP, FOR_METASPACE, ON_REQUEST = range(4)


class JvmHeapStats(NamedTuple):
    """One reading of a JVM's memory. All are bytes, except the counts and the cause."""

    used: int
    old_used: int
    committed: int
    maximum: int
    metaspace: int
    collections: int
    full_collections: int
    survivors: int
    old_maximum: int
    old_collections: int  # pauses of collections that cover the old generation and unload classes
    metaspace_committed: int
    class_space: int
    classes: int
    cause: int
    code: int = UNKNOWN  # the resident part of the code cache
    marked: int = UNKNOWN  # live after the last marking, for non-generational ZGC


class PerfData(NamedTuple):
    """The counters that memwhy uses, by name, without a prefix such as `sun.gc.`."""

    numbers: dict[str, int]
    texts: dict[str, str]

    def total(self, *names: str) -> int:
        return sum(self.numbers.get(name, 0) for name in names)


def counters_in(data: bytes) -> PerfData:
    """Parse an hsperfdata file. A damaged one gives the counters before the damage."""
    found = PerfData({}, {})
    with suppress(struct.error):
        magic, offset, count = _HEADER.unpack_from(data)
        for _ in range(count if magic == MAGIC else 0):
            length, name_offset, text_bytes, kind, data_offset = _ENTRY.unpack_from(data, offset)
            if length < _ENTRY.size or offset < 0:
                break
            if name := _WANTED.match(data, offset + name_offset):
                key, start = name[name.lastindex or 0].decode(), offset + data_offset
                if text_bytes:
                    found.texts[key] = proc.text(data[start : start + text_bytes].split(b"\0")[0])
                elif kind == b"J":
                    value = max(struct.unpack_from("<q", data, start)[0], 0)
                    found.numbers[key] = value if key.endswith("Time") else min(value, 1 << 48)
            offset += length
    return found


def _cause(counters: PerfData) -> int:
    cause = counters.texts.get("lastCause", "")
    young, full = (counters.total(f"collector.{n}.lastExitTime") for n in (0, 1))
    if cause.startswith("Metadata"):
        return FOR_METASPACE
    if cause == "System.gc()":
        return ON_REQUEST
    is_for_room = cause.startswith(("Allocation Failure", "G1 ", "Ergonomics"))
    return FOR_HEAP if cause == "Allocation Stall" or (is_for_room and full > young) else ORDINARY


def _finished_pauses(counters: PerfData, collector: int) -> int:
    """Return the number of finished pauses. The JVM counts a pause as it begins, but updates the
    sizes only as it ends."""
    begun, began, ended = (
        counters.total(f"collector.{collector}.{name}")
        for name in ("invocations", "lastEntryTime", "lastExitTime")
    )
    return max(0, begun - (began > ended))


def heap_of(counters: PerfData) -> JvmHeapStats | None:
    """Return the heap's figures, or None if the counters have no heap yet."""
    total = counters.total
    # G1 pads each space by a word, so that no tool divides by zero.
    maxima = [total(f"generation.{n}.maxCapacity") >> 10 << 10 for n in (0, 1)]
    if not any(maxima):
        return None
    # Serial, Parallel and CMS divide the heap. Elsewhere each generation may take all of it.
    is_divided = ":" in counters.texts.get("policy.name", "")
    survivors = total("generation.0.space.1.used", "generation.0.space.2.used")
    old = total("generation.1.space.0.used")
    return JvmHeapStats(
        used=total("generation.0.space.0.used") + survivors + old,
        old_used=old,
        committed=total("generation.0.capacity", "generation.1.capacity"),
        maximum=sum(maxima) if is_divided else max(maxima),
        metaspace=total("metaspace.used"),
        collections=sum(_finished_pauses(counters, collector) for collector in range(3)),
        full_collections=total("collector.1.invocations"),
        survivors=survivors,
        old_maximum=maxima[1],
        old_collections=total("collector.1.invocations", "collector.2.invocations"),
        metaspace_committed=total("metaspace.capacity"),
        class_space=total("compressedclassspace.capacity"),
        classes=max(0, total("cls.loadedClasses") - total("cls.unloadedClasses")),
        cause=_cause(counters),
    )


def parse(data: bytes) -> JvmHeapStats | None:
    return heap_of(counters_in(data))


def library_of(target: Target) -> str | None:
    return next((path for path in target.smaps.libraries if path.endswith("/libjvm.so")), None)


class CounterFile:
    """The hsperfdata file, held open: the JVM unlinks it on exit, but the last figures remain."""

    def __init__(self) -> None:
        self._fd: int | None = None

    def __del__(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def read(self, target: Target) -> PerfData:
        with suppress(OSError):
            if self._fd is None and (path := path_of(target)):
                self._fd = os.open(path, os.O_RDONLY)
            if self._fd is not None:
                return counters_in(os.pread(self._fd, MAX_FILE_BYTES, 0))
        return PerfData({}, {})


def path_of(target: Target) -> str | None:
    names = (file.name for file in target.smaps.files.values() if FILE.fullmatch(file.name))
    return next((f"{target.folder}/root{name}" for name in names), None)


def jars_of(target: Target, counters: PerfData) -> frozenset[str]:
    """Return the jars on the class path, and those that are open because classes were loaded."""
    folder = proc.read_link(f"{target.folder}/cwd") or "/"
    listed = counters.texts.get("property.java.class.path", "").split(":")
    paths = [os.path.join(folder, path) for path in listed]
    with suppress(OSError):
        numbers = os.listdir(f"{target.folder}/fd")[:MAX_DESCRIPTORS]
        paths += [proc.read_link(f"{target.folder}/fd/{number}") or "" for number in numbers]
    return frozenset(path for path in paths if path.endswith((".jar", ".war")))
