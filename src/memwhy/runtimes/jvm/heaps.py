"""The JVM's four heaps (Java heap, metaspace, direct buffers, code cache), and their post-GC
sizes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.runtimes.collections import (
    MANY_COLLECTIONS,
    at_changes,
    late_gain,
    recent,
    troughs,
)
from memwhy.runtimes.curves import at_most, shares_of_gain, traced
from memwhy.runtimes.interface import COUNTED_NOISE_BYTES, NOISE_BYTES, Caveat, ManagedHeap
from memwhy.runtimes.jvm import native, old_objects
from memwhy.runtimes.jvm.counters import (
    CODE,
    DIRECT,
    HEAP,
    METASPACE,
    Counters,
    JfrCounts,
    counters_of,
    is_jvm,
    jcmd,
    options_of,
)
from memwhy.runtimes.jvm.generations import LiveEstimate, live_in
from memwhy.runtimes.jvm.java_frames import with_callers
from memwhy.runtimes.profiles import fact_of

# `--jfr`'s live sizes replace the counters once there are this many.
MIN_COUNTS = 3
# If classes keep coming from new loaders, the loaders take at least this share of the growth.
LOADERS_SHARE = 0.02
# No application takes longer than this to load its classes.
STARTING_S = 300
_NO_COUNTERS = ("-XX:+PerfDisableSharedMem", "-XX:-UsePerfData")
DIRECT_CURE = (
    "These are direct buffers, outside the Java heap. Find what keeps their ByteBuffers "
    "reachable, or release each one where a library such as Netty counts references."
)
_NETTY_CURE = (
    "These are direct buffers, outside the Java heap, and {jar} pools them. Each ByteBuf needs a "
    "`release()`: a handler whose `channelRead` does not pass its message on must call that, or "
    "extend SimpleChannelInboundHandler. `-Dio.netty.leakDetection.level=paranoid` names the last "
    "handler that touched each one that was lost."
)


def direct_cure(process: Process) -> str:
    """Return the advice for a leak of direct buffers, which is specific if Netty made them."""
    jars = fact_of(process, "java-jars", dict[str, str]) or {}
    netty = next((name for name in jars if name in ("netty-buffer", "netty-all")), None)
    sites = [*with_callers(process, shares_of_gain(process, partial(is_in_heap, DIRECT)))]
    frames = [frame for site in sites for frame in site.stack if frame.is_python]
    is_netty = any("/netty/" in (frame.file or "") for frame in frames) if frames else bool(netty)
    cure = _NETTY_CURE.format(jar=netty or "Netty") if is_netty else DIRECT_CURE
    return cure if frames else f"{cure} {old_objects.callers_advice(process)}"


def is_in_heap(name: str, site: Site) -> bool:
    return native.heap_of(site) == name


def _left_without_generations(counters: Counters) -> Series:
    """Return the post-GC sizes of a heap with one generation. ZGC and Shenandoah collect
    concurrently, so a reading may come at any point of a cycle."""
    marked = at_changes(counters.marked, counters.collections)
    if marked.peak > 0:
        return Series.of_points(marked.start_s[marked.low > 0], marked.low[marked.low > 0])
    left = at_changes(counters.used, counters.collections)
    is_dense = len(recent(left, counters.used)) >= MANY_COLLECTIONS
    return left if is_dense else troughs(counters.used)


def _why_hidden(process: Process, counters: Counters) -> Caveat | None:
    """Return why the counters cannot show a leak in the Java heap, or None if they can."""
    if not counters:
        given = [option for option in options_of(process) if option in _NO_COUNTERS]
        remedy = "Give it a writable /tmp, and none of the flags that turn its counters off."
        return Caveat(
            "The JVM publishes no counters, so a leak in its Java heap cannot be seen.",
            f"Run it without `{given[-1]}`." if given else remedy,
        )
    is_zgc = not (counters.has_generations or counters.full_collections.peak)
    least_bytes = min(recent(counters.used, counters.used).low, default=0)
    if is_zgc and counters.marked.peak <= 0 and 0 < counters.maximum.peak / 2 < least_bytes:
        return Caveat(
            "ZGC's counters show the Java heap mostly full, and do not tell garbage from the rest.",
            "Record it under `-XX:+UseG1GC`, or with a larger `-Xmx`.",
        )
    return None


def _with_counts(process: Process, heap: ManagedHeap) -> ManagedHeap:
    """Use `--jfr`'s counts of live objects in place of the counters, if enough are recent."""
    counted = process.gauge("jvm-live", JfrCounts)
    left, used = (
        at_changes(counted.live, counted.counts, is_first_one=True),
        heap.used or heap.resident,
    )
    if len(left) < MIN_COUNTS or not (used and recent(left, used)):
        return heap
    return replace(
        heap,
        used=used,
        left=left,
        is_counted=True,
        is_read_late=False,
        noise_bytes=COUNTED_NOISE_BYTES,
        promoted=Series(),
        hidden=None,
    )


def _with_collections(process: Process, heap: ManagedHeap) -> ManagedHeap:
    counters = counters_of(process)
    if hidden := _why_hidden(process, counters):
        return replace(heap, hidden=hidden)
    live = (
        live_in(counters)
        if counters.has_generations
        else LiveEstimate(_left_without_generations(counters), Series())
    )
    # Some collectors update their counters only when they collect.
    is_stale = not late_gain(counters.used) and not late_gain(counters.collections)
    used = heap.resident if is_stale and heap.resident and counters.collections else counters.used
    return replace(
        heap,
        used=used,
        left=live.left,
        is_read_late=not (counters.has_generations or counters.marked.peak > 0),
        promoted=live.promoted,
        noise_bytes=max(heap.noise_bytes, live.garbage_bytes),
        due_bytes=counters.committed.peak,
        slack_bytes=NOISE_BYTES,
    )


def _java_heap(process: Process) -> ManagedHeap:
    regions, low = process.regions, process.detail.low_anonymous
    in_file = [c for c, site in enumerate(regions.sites) if "memfd:java_heap" in (site.name or "")]
    resident = regions.series(in_file) if in_file else traced(process, partial(is_in_heap, HEAP))
    # A heap of up to about 30 GiB lies at low addresses, so that its pointers fit in 32 bits. Those
    # pages are counted exactly, whereas sampling may miss the part of the heap in use.
    is_located = bool(in_file or resident.peak or low.peak)
    if not (in_file or resident.peak > low.peak):
        resident = at_most(low if low.peak else process.private, counters_of(process).committed)
    heap = ManagedHeap(
        name=HEAP,
        words="Java heap",
        resident=resident,
        pages="shared" if in_file else "anonymous",
        limit=HEAP,
        is_located=is_located,
        capacity_bytes=counters_of(process).committed.peak,
        profiler=old_objects.profiler_for(process),
        **old_objects.explain(process),
    )
    return _with_counts(process, _with_collections(process, heap))


def _metaspace(process: Process) -> ManagedHeap | None:
    counters = counters_of(process)
    is_class = partial(is_in_heap, METASPACE)
    resident = traced(process, is_class)
    if not (resident and np.median(resident.low) > 0):  # no sample fell on its resident pages
        resident = counters.metaspace_committed or counters.metaspace or resident
    if not resident:
        return None
    shares = shares_of_gain(process, is_class)
    has_new_loaders = (
        sum(shares[site] for site in shares if native.is_loader(site)) >= LOADERS_SHARE
    )
    is_starting = shares and not has_new_loaders and process.end_s - process.start_s < STARTING_S
    loading = Caveat("The JVM was still loading classes.", "Let it run until it has started up.")
    return ManagedHeap(
        name=METASPACE,
        words="metaspace",
        resident=resident,
        limit=METASPACE,
        cure="Classes are defined again and again, and something still refers to their loaders. "
        f"{jcmd(process, 'VM.classloader_stats')} lists those; a heap dump shows what does.",
        used=resident,
        left=at_changes(resident, counters.old_collections or counters.full_collections),
        due_bytes=2 * resident.peak,
        slack_bytes=NOISE_BYTES,
        hidden=loading if is_starting and late_gain(resident) >= NOISE_BYTES else None,
    )


def _direct_buffers(process: Process) -> ManagedHeap | None:
    is_direct, counters = partial(is_in_heap, DIRECT), counters_of(process)
    resident = traced(process, is_direct)
    if not resident:
        return None
    return ManagedHeap(
        name=DIRECT,
        words="direct buffer memory",
        resident=resident,
        limit=DIRECT,
        cure=direct_cure(process),
        profiler=old_objects.profiler_for(process),
        is_malloced=True,
        sites=shares_of_gain(process, is_direct),
        used=resident,
        left=at_changes(resident, counters.collections),
        due_bytes=counters.maximum.peak,
    )


def code_cache(process: Process) -> Series:
    return traced(process, partial(is_in_heap, CODE)) or counters_of(process).code


def heaps_of(process: Process) -> Iterator[ManagedHeap]:
    if is_jvm(process):
        yield _java_heap(process)
        yield from filter(None, (_metaspace(process), _direct_buffers(process)))
        if code := code_cache(process):
            # When it is full the JVM sweeps it, or stops compiling.
            yield ManagedHeap(name=CODE, words="code cache", resident=code, limit=CODE)
