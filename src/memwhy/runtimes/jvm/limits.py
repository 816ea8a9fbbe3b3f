"""The JVM's limits, and which of them an OutOfMemoryError was about."""

from collections.abc import Iterator, Mapping
from functools import partial
from signal import SIGABRT

import numpy as np

from memwhy.model.recording import Limit, Process
from memwhy.model.series import Series
from memwhy.runtimes import threads
from memwhy.runtimes.curves import around, rise_around, traced, traced_at_end
from memwhy.runtimes.interface import FULL_SHARE, RuntimeLimit
from memwhy.runtimes.jvm import heaps, old_objects
from memwhy.runtimes.jvm.counters import (
    CODE,
    DIRECT,
    FOR_HEAP,
    FOR_METASPACE,
    HEAP,
    METASPACE,
    ON_REQUEST,
    Counters,
    counters_of,
    is_jvm,
    options_of,
    size_option,
)
from memwhy.statuses import exit_code_of
from memwhy.units import GIB, MIB

DEFAULT_CLASS_SPACE_BYTES, DEFAULT_CODE_BYTES, UNTIERED_CODE_BYTES = GIB, 240 * MIB, 48 * MIB
# Before it gives up, a JVM runs at least this many full GCs, and this share of its heap is live.
LAST_COLLECTIONS, LIVE_SHARE = 2, 0.5
# Direct buffers are known only from samples, and the one that is refused may be large.
DIRECT_FULL_SHARE = 0.8
# The exit code with which `-XX:+ExitOnOutOfMemoryError` ends the JVM at its first error.
OUT_OF_MEMORY_EXIT_CODE = 3


def _share(counted: Series, whole: Series) -> float:
    """Return the share of `whole` that `counted` was at its peak, when it was last updated."""
    if not counted.peak:
        return 1
    return min(1.0, counted.peak / (whole.at(counted.start_s[counted.high.argmax()]) or 1))


def bounds_of(process: Process) -> Iterator[RuntimeLimit]:
    """Yield a JVM's limits on the Java heap, metaspace, direct buffers and the code cache."""
    if not is_jvm(process):
        return
    counters, option = counters_of(process), partial(size_option, process)

    def limit(source: str, size_bytes: float) -> Limit:
        return Limit(source, int(size_bytes), process=process.id)

    if heap_bytes := counters.maximum.peak or option("-Xmx"):
        yield RuntimeLimit(
            limit=limit(HEAP, heap_bytes),
            title="the Java heap",
            setting="-Xmx",
            counted=counters.used,
            held=counters.old_used,
            heap=HEAP,
            death="ran out of Java heap",
            cure="Raise `-Xmx` only if all of it is needed. "
            + old_objects.explain(process)["cure"],
        )
    classes, given_bytes = counters.metaspace_committed, option("-XX:MaxMetaspaceSize=")
    class_bytes = option("-XX:CompressedClassSpaceSize=") or DEFAULT_CLASS_SPACE_BYTES
    counted = classes if given_bytes else counters.class_space
    if given_bytes or counted:
        yield RuntimeLimit(
            limit=limit(METASPACE, given_bytes or class_bytes),
            title="metaspace",
            setting="-XX:MaxMetaspaceSize" if given_bytes else "-XX:CompressedClassSpaceSize",
            counted=counted,
            held=counted,
            counted_share=_share(
                counted, traced(process, partial(heaps.is_in_heap, METASPACE)) or classes
            ),
            heap=METASPACE,
            death="ran out of metaspace",
            cure="Raise the limit if the program needs this many classes. If they keep coming, "
            "`jcmd PID VM.classloader_stats` shows which class loaders pile up.",
        )
    direct = traced(process, partial(heaps.is_in_heap, DIRECT))
    direct_bytes = option("-XX:MaxDirectMemorySize=") or heap_bytes
    # Unsafe's allocations other than ByteBuffers have no limit, and show that by exceeding it.
    if direct_bytes and 0 < direct.peak < direct_bytes / DIRECT_FULL_SHARE:
        yield RuntimeLimit(
            limit=limit(DIRECT, direct_bytes),
            title="direct memory",
            setting="-XX:MaxDirectMemorySize",
            counted=direct,
            held=direct,
            heap=DIRECT,
            death="ran out of direct memory",
            cure=heaps.direct_cure(process),
        )
    if code := heaps.code_cache(process):
        is_untiered = {"-XX:-TieredCompilation", "-XX:TieredStopAtLevel=1"} & {*options_of(process)}
        usual_bytes = UNTIERED_CODE_BYTES if is_untiered else DEFAULT_CODE_BYTES
        yield RuntimeLimit(
            limit=limit(CODE, option("-XX:ReservedCodeCacheSize=") or usual_bytes),
            title="the code cache",
            setting="-XX:ReservedCodeCacheSize",
            counted=code,
            held=code,
            heap=CODE,
        )


def _is_out_of_metaspace(process: Process, bound: RuntimeLimit | None) -> bool:
    """True if metaspace was near its limit. Its counters change only at a GC, so a last GC caused
    by metaspace lowers the threshold, but proves nothing alone."""
    if bound is None:
        return False
    is_for_it = counters_of(process).cause.at(process.end_s) == FOR_METASPACE
    share = LIVE_SHARE if is_for_it and _has_thrown(process) else FULL_SHARE
    used_bytes = bound.counted.peak or traced_at_end(process, partial(heaps.is_in_heap, METASPACE))
    return used_bytes >= share * bound.limit.value


def _is_out_of_direct_memory(process: Process, bound: RuntimeLimit | None) -> bool:
    """True if direct buffers were near their limit. The JVM does not count this error, which Java
    code throws, but that code first calls `System.gc()`, unless that is disabled."""
    counters = counters_of(process)
    has_asked = counters.cause.at(process.end_s) == ON_REQUEST
    share = DIRECT_FULL_SHARE if has_asked else FULL_SHARE
    held_bytes = traced_at_end(process, partial(heaps.is_in_heap, DIRECT))
    return bool(bound and held_bytes >= share * bound.limit.value)


def _looks_out_of_heap(process: Process) -> bool:
    """True if the JVM ended with a full heap and GCs for lack of room. It is for when the count of
    errors is unknown."""
    counters, end_s = counters_of(process), process.end_s
    if (
        around(counters.old_used, end_s).peak
        < LIVE_SHARE * (counters.old_maximum or counters.maximum).peak
    ):
        return False
    is_for_room = not counters.cause or counters.cause.at(end_s) == FOR_HEAP
    if counters.has_generations and counters.full_collections.peak:
        return is_for_room and rise_around(counters.full_collections, end_s) >= LAST_COLLECTIONS
    return bool(counters.cause) and is_for_room


def _has_collected_for_room(counters: Counters) -> bool:
    """True if any GC was for lack of heap. The next young GC overwrites the cause, so full GCs in a
    row count too."""
    causes = set(counters.cause.high)
    is_in_a_row = np.diff(counters.full_collections.high).max(initial=0) >= LAST_COLLECTIONS
    is_unasked = causes.isdisjoint((FOR_METASPACE, ON_REQUEST))
    return FOR_HEAP in causes or bool(is_in_a_row and is_unasked and counters.has_generations)


def _had_heap_pressure(process: Process) -> bool:
    """True if a counted OutOfMemoryError can have been about the heap, which the JVM first collects
    in full. The count also includes refused threads, and arrays too long to index."""
    counters = counters_of(process)
    if not counters:
        return bool(process.status)
    has_collected = bool(counters.old_collections.peak) and bool(process.status)
    is_full = counters.old_used.peak >= LIVE_SHARE * counters.old_maximum.peak
    return has_collected or is_full or _has_collected_for_room(counters)


def _has_thrown(process: Process) -> bool | None:
    """Whether the JVM threw an OutOfMemoryError, or ended itself in place of one, if known."""
    options = options_of(process)
    has_exited = exit_code_of(process.status or 0) == OUT_OF_MEMORY_EXIT_CODE
    if (has_exited and "-XX:+ExitOnOutOfMemoryError" in options) or (
        process.signal == SIGABRT and "-XX:+CrashOnOutOfMemoryError" in options
    ):
        return True if counters_of(process).cause.at(process.end_s) else None
    count = process.facts.get("java-errors")
    return None if count is None else count != "0"


def exhausted(process: Process, bounds: Mapping[str, RuntimeLimit]) -> RuntimeLimit | None:
    """Return the limit that the JVM ran out of, if any. It need not have exited, since the error
    may end only one thread."""
    if not is_jvm(process):
        return None
    has_thrown, has_failed = _has_thrown(process), bool(process.status)
    if has_thrown or (has_failed and has_thrown is None):
        if threads.was_refused_a_thread(process):
            return None
        if _is_out_of_metaspace(process, bounds.get(METASPACE)):
            return bounds[METASPACE]
        if _had_heap_pressure(process) if has_thrown else _looks_out_of_heap(process):
            return bounds.get(HEAP)
    if has_failed and _is_out_of_direct_memory(process, bounds.get(DIRECT)):
        return bounds[DIRECT]
    return None
