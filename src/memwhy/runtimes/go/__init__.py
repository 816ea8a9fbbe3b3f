"""Go's heap. Live sizes come from the GC's own figures, or else are inferred from the heap's
size."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from memwhy.model.recording import Host, Limit, Process
from memwhy.model.series import Column, Readings, Series
from memwhy.model.sites import Site
from memwhy.runtimes.collections import LOADING_S, at_changes, left_by_size
from memwhy.runtimes.curves import at_most, calls, traced, without
from memwhy.runtimes.go import goroutines
from memwhy.runtimes.interface import Caveat, ManagedHeap, Runtime, RuntimeLimit
from memwhy.runtimes.profiles import gaining_stacks
from memwhy.runtimes.settings import size_setting, whole_number
from memwhy.units import MIB

HEAP, WORDS = "go-heap", "Go heap"
FORCED_COLLECTION_S = 120
DEFAULT_PERCENT = 100
MAX_CGO_FRAMES = 2
# Beside the heap's objects lie stacks, the runtime's tables, and the free ends of spans.
SLACK_SHARE, SLACK_BYTES = 0.1, 16 * MIB
_MAPS_FOR_GO = re.compile(r"^x_cgo_mmap|^runtime\.(callCgoMmap|mmap)|^runtime/cgo\(")
_CGO = re.compile(r"^_cgo_[0-9a-f]+_Cfunc_+(\w+)")
# A profile with less than this share of the live heap, or this size, means that profiling is off.
PROFILED_SHARE, MIN_PROFILED_BYTES = 1 / 8, 2 * MIB
_REFERRED = "Something still refers to these values."
_BY_LINE = (
    "Something still refers to what this line makes. Look for a map, slice or channel with no "
    "bound, or for a small slice or substring that keeps a large one alive."
)
_TURN_ON = (
    "This program keeps no heap profile, since the linker turns that off unless something like "
    "pprof reads it. To get the lines, put `runtime.MemProfileRate = 512 * 1024` at the start of "
    "`main`, build it again, and record it again."
)
_PPROF = (
    'For the lines, import `_ "net/http/pprof"`, serve it on localhost:6060, and run '
    "`go tool pprof -top http://localhost:6060/debug/pprof/heap`."
)


class GoGcReadings(Readings):
    """The gauge that the Go probe records, from the runtime's `gcController`."""

    used = Column()
    marked = Column()  # live after the last GC
    goal = Column()
    limit = Column()
    collections = Column()


def _is_go(process: Process) -> bool:
    return process.facts.get("runtime") == "go"


def _is_mapped_by_go(site: Site) -> bool:
    return site.kind != "block" and calls(site, _MAPS_FOR_GO)


def _with_named_mmap(process: Process) -> Process:
    """Name the frame through which Go maps its heap under cgo, in a stripped program.

    That frame is recognised by its stacks, which have no names and end just after it, since the
    unwinder cannot follow them onto Go's own stack.
    """
    ends = (site for site in process.sites.sites if site.kind != "block" and not site.is_folded)
    nameless = (x.stack for x in ends if not any(frame.function for frame in x.stack))
    frames = {stack[0] for stack in nameless if 0 < len(stack) <= MAX_CGO_FRAMES}

    @cache
    def named(site: Site) -> Site:
        if not (site.stack and site.stack[0] in frames):
            return site
        return replace(site, stack=(replace(site.stack[0], function="x_cgo_mmap"), *site.stack[1:]))

    peaks = (replace(x, sites={named(k): v for k, v in x.sites.items()}) for x in process.peaks)
    sites = replace(process.sites, sites=tuple(map(named, process.sites.sites)))
    return replace(process, sites=sites, peaks=tuple(peaks))


def _max_resident(process: Process) -> Series:
    """Return an upper bound on the heap's RSS, however sparse its spans. It is empty if unknown."""
    collector, profile = process.gauge("go", GoGcReadings), process.profile
    if not (collector and profile):
        return Series()
    stacks_bytes = profile.reserved[:, profile.columns(goroutines.KIND)].sum(axis=1).max()
    sizes = np.maximum.accumulate(np.maximum(collector.used.high, collector.goal.high))
    return Series.of_points(collector.start_s, 2 * (sizes + stacks_bytes + SLACK_BYTES))


def _resident(process: Process) -> Series:
    """Estimate the Go heap's RSS as the private memory that C code did not allocate."""
    native = traced(process, lambda site: site.kind != "shared" and not _is_mapped_by_go(site))
    if not process.traced:
        native = process.detail.main_heap + process.detail.thread_heaps
    return at_most(without(process.private, native), _max_resident(process))


def _by_size(process: Process, heap: ManagedHeap) -> ManagedHeap:
    """Infer the post-GC sizes from the heap's RSS and GOGC, when the GC's figures are missing."""
    percent, used = whole_number(process.settings.get("GOGC", str(DEFAULT_PERCENT))), heap.resident
    # With `GOGC=off` or a negative value, no size implies a GC.
    factor = 1e9 if percent is None else (1 + percent / 100) * (1 + SLACK_SHARE)
    left = left_by_size(used, lambda size_bytes: (size_bytes - SLACK_BYTES) / factor)
    due_bytes = factor * used.at(used.start_s[0] + LOADING_S) + SLACK_BYTES
    return replace(heap, used=used, left=left, due_bytes=due_bytes)


def _with_profile(process: Process, heap: ManagedHeap) -> ManagedHeap:
    if not process.profile:
        return heap
    profiled_bytes = process.profile.series(process.profile.columns(HEAP)).peak
    if profiled_bytes < max(MIN_PROFILED_BYTES, PROFILED_SHARE * heap.left.peak):
        return replace(heap, cure=f"{_REFERRED} {_TURN_ON}")
    return replace(heap, sites=gaining_stacks(process, HEAP, "Go"), cure=_BY_LINE)


def _by_collector(process: Process, collector: GoGcReadings, heap: ManagedHeap) -> ManagedHeap:
    """Take the post-GC sizes from the GC's own figures."""
    marked, counts = collector.marked, collector.collections
    # The first reading may come after a GC, which then stands for all before it.
    left = at_changes(marked, counts, is_first_one=bool(counts.low[0]))
    due_bytes = collector.goal.at(marked.end_s[-1]) or float("inf")
    return _with_profile(
        process, replace(heap, used=collector.used, left=left, due_bytes=due_bytes)
    )


def _limit_bytes(process: Process) -> int:
    if collector := process.gauge("go", GoGcReadings):
        return int(collector.limit.low[-1])
    return size_setting(process.settings.get("GOMEMLIMIT", "")) or 0


class Go(Runtime):
    def with_names(self, process: Process) -> Process:
        return _with_named_mmap(process) if _is_go(process) else process

    def heaps(self, process: Process) -> Iterator[ManagedHeap]:
        if _is_go(process) and (resident := _resident(process)):
            collector = process.gauge("go", GoGcReadings)
            heap = ManagedHeap(
                name=HEAP,
                words=WORDS,
                resident=resident,
                limit=HEAP,
                cure=f"Something still refers to these values, or goroutines never end. {_PPROF}",
                tasks=tuple(goroutines.tasks_of(process)),
                most_wait_s=FORCED_COLLECTION_S,
            )
            yield _by_collector(process, collector, heap) if collector else _by_size(process, heap)

    def heap_of(self, site: Site) -> str | None:
        return HEAP if _is_mapped_by_go(site) else None

    def remarks(self, process: Process) -> Iterator[Caveat]:
        parts = [
            x for x in ("goroutines", "collector") if process.facts.get(f"go-{x}") == "unknown"
        ]
        if parts:
            yield Caveat(
                f"The {' and '.join(parts)} of {process.label} could not be read, as its Go "
                "runtime is laid out in a way that memwhy does not know.",
                f"memwhy reads Go 1.19 to 1.26, unless it is packed or obfuscated. {_PPROF}",
            )

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if not _is_go(process) or sites[0].kind in (HEAP, goroutines.KIND):
            return None
        named = (_CGO.match(frame.function or "") for frame in sites[0].stack)
        call = next((match[1].removeprefix("C") for match in named if match), None)
        what = "`C.malloc`, `C.CString` or `C.CBytes`" if call == "malloc" else f"`C.{call}`"
        return (
            f"{what if call else 'C code'} allocates this through cgo, where neither Go's "
            "collector nor pprof sees it. Free each result, with `C.free` or the library's call."
        )

    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        for process in filter(_is_go, host.processes):
            if limit_bytes := _limit_bytes(process):
                resident = _resident(process)
                yield RuntimeLimit(
                    limit=Limit(HEAP, limit_bytes, process=process.id),
                    title="Go's soft limit",
                    setting="GOMEMLIMIT",
                    counted=resident,
                    held=process.gauge("go", GoGcReadings).marked or resident,
                    heap=HEAP,
                )
