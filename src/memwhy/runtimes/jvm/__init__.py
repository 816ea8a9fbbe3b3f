"""The HotSpot JVM: its heaps and their limits, how it dies at each, and its native callers.
It may import the model, and the interface of runtimes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from memwhy.model.recording import Host, Limit, Process
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.runtimes.curves import around, at_most, rise_around, traced
from memwhy.runtimes.interface import Bound, Heap, Runtime

MOST_GARBAGE_SHARE = 1 / 3


def _without_garbage(old: Series) -> Series:
    changes = np.diff(old.low)
    falls = np.flatnonzero(changes < 0)
    if not len(falls) or -changes[falls].sum() > MOST_GARBAGE_SHARE * changes.clip(min=0).sum():
        return old
    taken = (changes < 0) * (np.median(changes[changes > 0]) - changes)
    collected = np.concatenate([[0], taken.cumsum()])
    knots = np.concatenate([[0], falls + 1])
    has_moved = np.diff(old.low, prepend=old.low[0]) != 0
    since_s = np.maximum.accumulate((old.start_s - old.start_s[0]) * has_moved)
    made = np.interp(since_s, since_s[knots], collected[knots])
    made *= np.maximum(1, since_s / max(since_s[knots[-1]], 1e-3))
    return Series.of_points(old.start_s, old.low - made + collected)


def _has(site: Site, *prefixes: str) -> bool:
    return any((frame.function or "").startswith(prefixes) for frame in site.stack)


def _is_in_jvm(site: Site) -> bool:
    return bool(site.stack) and (site.stack[0].library or "").endswith("/libjvm.so")


class Jvm(Runtime):
    def heaps(self, process: Process) -> Iterator[Heap]:
        if not len(process.jvm):
            return
        regions = process.regions
        in_file = [c for c, s in enumerate(regions.sites) if "java_heap" in (s.name or "")]
        reserved = traced(process, lambda site: self.heap_of(site) is not None)
        low = process.detail.low_anonymous
        yield Heap(
            name="java-heap",
            words="Java heap",
            resident=regions.series(in_file)
            if in_file
            else reserved or at_most(low if low.peak else process.private, process.jvm.committed),
            pages="shared" if in_file else "anonymous",
            live=_without_garbage(process.jvm.old_used),
            limit="java-heap",
            cure="Take a heap dump with `jcmd PID GC.heap_dump FILE`, and see what retains most.",
        )

    def heap_of(self, site: Site) -> str | None:
        return "java-heap" if site.kind == "reservation" and _is_in_jvm(site) else None

    def is_start_up(self, site: Site) -> bool:
        return _is_in_jvm(site) and not _has(site, "Unsafe_", "Java_", "jni_")

    def kind_of(self, site: Site) -> str | None:
        return "java-jni" if site.kind != "shared" and _has(site, "Java_") else None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if not (sites and _has(sites[0], "Unsafe_AllocateMemory")):
            return None
        return (
            "These are direct buffers, outside the Java heap. Find what keeps their ByteBuffers "
            "reachable, and set -XX:MaxDirectMemorySize to fail early."
        )

    def warning(self, process: Process) -> str | None:
        if not any("jnijavacpp" in path for path in process.libraries):
            return None
        return "JavaCPP's own cap on RSS (org.bytedeco.javacpp.maxPhysicalBytes) may come first."

    def bounds(self, host: Host) -> Iterator[Bound]:
        for process in host.processes:
            if maximum := process.jvm.maximum.peak:
                yield Bound(
                    limit=Limit("java-heap", int(maximum), process=process.id),
                    title="the Java heap",
                    setting="-Xmx",
                    counted=process.jvm.used,
                    held=process.jvm.old_used,
                    heap="java-heap",
                    death="out of Java heap",
                )

    def fatal_bound(self, process: Process, bounds: Mapping[str, Bound]) -> Bound | None:
        heap, end_s = process.jvm, process.end_s
        is_full = around(heap.old_used, end_s).peak >= heap.maximum.peak / 2
        has_tried = rise_around(heap.full_collections, end_s) >= 2
        return bounds.get("java-heap") if is_full and has_tried else None
