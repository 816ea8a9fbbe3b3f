"""`--jfr`: starts Flight Recorder in a JVM, and decides when to ask what is live and what keeps it.

Counting the live objects takes a full GC, and finding their paths to GC roots takes a walk of the
heap. Both pause the JVM, so counts back off with its age, and paths wait until the heap has grown.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from memwhy.probes.runtimes import profilers
from memwhy.probes.runtimes.jvm import inspection
from memwhy.probes.runtimes.jvm.attach import AttachClient
from memwhy.probes.runtimes.jvm.counters import (
    CounterFile,
    JvmHeapStats,
    PerfData,
    heap_of,
    jars_of,
    library_of,
    path_of,
)
from memwhy.probes.runtimes.jvm.inspection import InspectionResult, JvmContext
from memwhy.probes.runtimes.jvm.samples import Stack
from memwhy.probes.runtimes.probe import Errand, Profiler, Target
from memwhy.units import HOUR_S, MIB

# Only the `java` launcher of JDK 9 and later reads this, so javac and Java 8 are left alone.
VARIABLE = "JDK_JAVA_OPTIONS"
# An object is sampled when it starts a thread's next allocation buffer (TLAB). By default those
# grow to megabytes, and a slow leak gets no sample.
_DENSER_SAMPLES = (
    "-XX:TLABSize=64k -XX:-ResizeTLAB -XX:FlightRecorderOptions=old-object-queue-size=2048"
)
FIRST_S = MIN_WAIT_S = 4
# The wait for the next count is a share of the JVM's age: the first share while the heap grows or
# there are fewer than FIRST_COUNTS counts, and otherwise the second.
GROWING_WAIT_SHARE, LEVEL_WAIT_SHARE, FIRST_COUNTS = 0.2, 1, 4
# The share of time that pauses may take falls from the first to the second within EARLY_S.
EARLY_PAUSE_SHARE, PAUSE_SHARE, EARLY_S = 0.05, 0.01, 240
# The least growth that counts: of the live objects, and of the used heap or private memory.
MIN_LIVE_GROWTH_BYTES, MIN_USED_GROWTH_BYTES = MIB // 16, 8 * MIB
# Paths are searched for again once the JVM's age has grown by this factor.
PATHS_AGE_FACTOR = 1.5
# From this share of the heap's limit, or of the job's, paths are searched for early.
NEAR_LIMIT_SHARE = 0.7
# The search needs native memory: this much, plus this share of the heap.
PATHS_BYTES, PATHS_SHARE = 48 * MIB, 0.1
MAX_NATIVE_STACKS, STACKS_PER_CALL, SHOWN_CLASSES = 60, 4, 3


class LiveCount(NamedTuple):
    """The gauge's columns: live bytes at the last count, and the number of counts so far."""

    live: int
    counts: int


class _Histogram(NamedTuple):
    """One class histogram. `classes` has the objects and the bytes of each class."""

    age_s: float
    live_bytes: int
    classes: Mapping[str, tuple[int, int]]


class FlightRecorder(Profiler):
    """Schedules inspections of one JVM as errands, and keeps their results as facts."""

    gauge, columns = "jvm-live", LiveCount._fields

    def __init__(self) -> None:
        super().__init__()
        self.facts["java-jfr"] = "asked"
        self._file = CounterFile()
        self._jars: frozenset[str] = frozenset()
        self._is_started = self._is_busy = False
        self._due_s: float = FIRST_S
        self._counts: list[_Histogram] = []
        self._counts_made = 0
        self._heap: JvmHeapStats | None = None  # after the last count
        self._is_heap_stale = False
        self._paths_s = self._stacks_s = self._stacks_bytes = 0.0
        self._pauses_s: list[float] = []
        self._native_stacks: Counter[Stack] = Counter()
        self._libraries: dict[str, tuple[str, str]] = {}

    @staticmethod
    def variables(environment: Mapping[str, str], folder: str) -> dict[str, str]:
        """Start the recording through JDK_JAVA_OPTIONS. Each JVM names its file by its pid."""
        files = f'settings="{inspection.SETTINGS}",filename="{folder}"'
        recording = f"name={inspection.NAME},{files},path-to-gc-roots=true"
        ours = f"'-XX:StartFlightRecording={recording},dumponexit=true,disk=false' -Xlog:jfr*=error"
        own = environment.get(VARIABLE, "")
        return {VARIABLE: f"{_DENSER_SAMPLES} {own} {ours} -XX:+StartAttachListener"}

    @classmethod
    def find(cls, target: Target) -> Self | None:
        if not library_of(target):
            return None
        has_options = f"name={inspection.NAME}" in target.environment.get(VARIABLE, "")
        is_launcher = os.path.basename("".join(target.first_command[:1])) == "java"
        return cls() if target.is_watched or (has_options and is_launcher) else None

    def _context(self, target: Target, counters: PerfData) -> JvmContext:
        self._jars |= jars_of(target, counters)
        started = counters.texts.get("rt.javaCommand", "").partition(" ")[0]
        return JvmContext(
            AttachClient(target.pid, target.own_pid), path_of(target), self._jars, started
        )

    def _send(
        self, target: Target, counters: PerfData, ask: Callable[..., object], *arguments: object
    ) -> None:
        self._is_busy = True
        work = partial(ask, self._context(target, counters), *arguments)
        self.errands.append(Errand(work, partial(self._on_result, target.age_s)))

    @property
    def _is_growing(self) -> bool:
        sizes = [count.live_bytes for count in self._counts[-2:]]
        return len(sizes) > 1 and sizes[1] - sizes[0] >= MIN_LIVE_GROWTH_BYTES

    def _note_count(self, count: _Histogram) -> None:
        """Keep a class histogram, and note the classes that grew most in recent ones."""
        self._counts_made += 1
        self._is_heap_stale = True
        later = [each for each in self._counts if each.age_s >= count.age_s / 3]
        self._counts = [*(later or self._counts[-1:]), count]
        first = self._counts[0]
        gains = [
            (size_bytes - before[1], name, objects - before[0])
            for name, (objects, size_bytes) in count.classes.items()
            for before in [first.classes.get(name, (0, 0))]
        ]
        shown = [(name, objects) for _, name, objects in sorted(gains, reverse=True) if objects > 0]
        self.facts["java-classes"] = json.dumps(shown[:SHOWN_CLASSES])

    def _note_samples(self, age_s: float, result: InspectionResult) -> None:
        """Keep a dump's old objects, its commonest native stacks, and their libraries."""
        assert result.found
        old_objects = result.found.old_objects
        # As a JVM exits, objects that only its threads' locals held have no path any more.
        has_most_paths = sum(bool(each["links"]) for each in old_objects) > len(old_objects) / 2
        if result.has_paths and (has_most_paths or "java-old-objects" not in self.facts):
            self.facts["java-old-objects"] = json.dumps(old_objects)
            self.facts["java-sampled-s"] = f"{age_s:.1f}"
        self._native_stacks |= result.found.native_stacks
        calls, kept = Counter[object](), []
        for stack, count in self._native_stacks.most_common():
            calls[stack[0][:2]] += 1
            if calls[stack[0][:2]] <= STACKS_PER_CALL:
                kept.append((stack, count))
        self._native_stacks = Counter(dict(kept))
        self.facts["java-native-stacks"] = json.dumps(kept[:MAX_NATIVE_STACKS])
        self._libraries |= result.libraries
        self.facts["java-libraries"] = json.dumps(self._libraries)

    def _on_result(self, age_s: float, result: InspectionResult | None) -> None:
        """Store the result of an errand, which is None if it failed, and schedule the next."""
        self._is_busy = False
        self._due_s = age_s + max(MIN_WAIT_S, LEVEL_WAIT_SHARE * age_s)
        if result is None:
            return
        # A refusal from a JVM that has answered before only means that it is exiting.
        if result.refusal and not self._counts:
            self.facts["java-jfr"] = f"refused {result.refusal}"
            return
        self.facts["java-jfr"], self._is_started = "asked", True
        if result.live_bytes:
            self._note_count(_Histogram(age_s, result.live_bytes, result.classes))
        if result.has_paths:
            self._paths_s = age_s
        if result.found:
            self._note_samples(age_s, result)
        if pauses_s := result.pauses_s:
            self._pauses_s += pauses_s
            figures = len(self._pauses_s), max(self._pauses_s), sum(self._pauses_s)
            self.facts["java-pauses"] = json.dumps([round(each, 3) for each in figures])
        is_open = self._is_growing or self._counts_made < FIRST_COUNTS
        wait_s = min(HOUR_S, age_s * (GROWING_WAIT_SHARE if is_open else LEVEL_WAIT_SHARE))
        share = float(max(PAUSE_SHARE, EARLY_PAUSE_SHARE * (1 - age_s / EARLY_S)))
        self._due_s = age_s + max(MIN_WAIT_S, wait_s, sum(pauses_s) / share)

    def _has_worked(self, heap: JvmHeapStats | None) -> bool:
        """True if the JVM has allocated or collected enough to justify a count.

        A forced GC long before the JVM's own would run the cleaners of unclosed streams and
        buffers, and so hide that they pile up.
        """
        before = self._heap
        if heap is None or self._is_growing:
            return True
        used_bytes, collections = (before.used, before.collections) if before else (0, 0)
        return heap.collections > collections or heap.used - used_bytes >= MIN_USED_GROWTH_BYTES

    def _is_near_limit(self, target: Target, heap: JvmHeapStats | None) -> bool:
        """True if the Java heap or the job is near its limit."""
        is_full = bool(heap and heap.old_used > NEAR_LIMIT_SHARE * heap.maximum)
        size_bytes = target.private_bytes
        return is_full or size_bytes > NEAR_LIMIT_SHARE * (size_bytes + target.room_bytes)

    def _inspect(self, target: Target, counters: PerfData) -> None:
        """Queue a count, a search for paths or a dump of native stacks, if any is due."""
        heap, age_s = heap_of(counters), target.age_s
        is_near_limit = self._is_near_limit(target, heap)
        # A kill may come before the count that is due, and the paths must be known by then.
        is_urgent = is_near_limit and self._is_growing and age_s >= PATHS_AGE_FACTOR * self._paths_s
        if age_s < self._due_s and not (is_urgent and age_s >= self._counts[-1].age_s + FIRST_S):
            return
        has_room = target.room_bytes > PATHS_BYTES + PATHS_SHARE * (heap.used if heap else 0)
        wants_paths = (
            self._is_growing or is_near_limit
        ) and age_s >= PATHS_AGE_FACTOR * self._paths_s
        paths_from_bytes = math.inf
        if has_room and wants_paths and self._counts:
            paths_from_bytes = self._counts[-1].live_bytes + MIN_LIVE_GROWTH_BYTES
        has_grown = target.private_bytes - self._stacks_bytes >= MIN_USED_GROWTH_BYTES
        if wants_stacks := has_grown and age_s >= max(2 * self._stacks_s, 2 * FIRST_S):
            self._stacks_s, self._stacks_bytes = age_s, target.private_bytes
        if (counts_live := self._has_worked(heap)) or wants_stacks:
            self._send(
                target, counters, inspection.inspect, counts_live, paths_from_bytes, wants_stacks
            )

    def _attach(self, target: Target, counters: PerfData) -> None:
        """Start recording in a running JVM, but only if its counters say that attach is enabled.
        Nothing else shows that it takes SIGQUIT as a request to attach."""
        if counters.texts.get("rt.jvmCapabilities", "").startswith("1"):
            self._send(target, counters, inspection.start)
        else:
            self.facts["java-jfr"] = "refused it has no counters, or forbids attaching"

    def _read_last_files(self, target: Target, counters: PerfData) -> None:
        folder = profilers.folder_of(profilers.JFR, target.run_folder)
        with suppress(OSError):
            names = (
                x for x in os.listdir(folder) if x.startswith(f"hotspot-pid-{target.own_pid}-")
            )
            if paths := [os.path.join(folder, name) for name in names]:
                self._send(target, counters, inspection.read_last_files, paths)

    def read(self, target: Target) -> LiveCount | None:
        counters = self._file.read(target)
        if self._is_heap_stale:
            self._heap, self._is_heap_stale = heap_of(counters), False
        if target.has_ended:
            self._read_last_files(target, counters)
        elif self._is_busy:
            pass
        elif self._is_started or not target.is_watched:
            self._inspect(target, counters)
        elif self._due_s == FIRST_S or target.age_s >= self._due_s:
            self._attach(target, counters)
        return LiveCount(self._counts[-1].live_bytes, self._counts_made) if self._counts else None

    def leave(self, target: Target) -> None:
        if not (target.is_watched and (self._is_started or self._is_busy)):
            return
        counters = self._file.read(target)
        if self._is_growing and target.age_s >= self._paths_s + FIRST_S and not self._is_busy:
            self._send(target, counters, inspection.inspect, False, 0, True)
        self._send(target, counters, inspection.stop)
