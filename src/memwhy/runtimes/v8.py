"""Node's V8 heap and Buffers. Without `--heap-prof`, GCs are inferred from the heap's size."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from memwhy.model.recording import Host, Limit, Process
from memwhy.model.roles import Launch, script_role
from memwhy.model.series import Column, Readings, Series
from memwhy.model.sites import Site
from memwhy.runtimes.collections import (
    LOADING_S,
    at_changes,
    left_by_size,
    recent,
    troughs,
)
from memwhy.runtimes.curves import calls, shares_of_gain, traced, traced_at_end
from memwhy.runtimes.interface import (
    COMMAND,
    NOISE_BYTES,
    SLACK_BYTES,
    Caveat,
    ManagedHeap,
    Runtime,
    RuntimeLimit,
)
from memwhy.runtimes.profiles import gaining_stacks, pauses
from memwhy.units import GIB, MIB

HEAP, BUFFERS = "node-heap", "node-buffers"
WORDS = "JavaScript heap"
# heap-controller.cc: the next full GC is due by this multiple of the last live size, plus the young
# generation, and at most halfway to the limit. Buffers get 64 MiB more.
MAX_GROWTH_FACTOR = 4
BUFFER_SLACK_BYTES = 64 * MIB
YOUNG_BYTES = (32 * MIB, 128 * MIB)  # both semi-spaces, in older and in newer releases
# Only whole pages can be seen, and a GC that does not compact them may leave this much more.
UNCOMPACTED_SHARE, UNCOMPACTED_BYTES = 1 / 3, 24 * MIB
# heap.cc: V8 gives up when several collections in a row leave this share of the limit.
FATAL_SHARE = 0.8
_FATAL_SIGNALS = (signal.SIGABRT, signal.SIGTRAP, signal.SIGILL)
_PROGRAM = re.compile(r"/(node(js)?|libnode\.so[\d.]*)( \(deleted\))?$")
_LIMIT = re.compile(
    r"(--max[-_](?:old[-_]space|heap)[-_]size(?:[-_]percentage)?)[= ](\d{1,9}(?:\.\d+)?)\b"
)
_OLD_SPACE, _PERCENTAGE, _WHOLE_HEAP = (
    "--max-old-space-size",
    "--max-old-space-size-percentage",
    "--max-heap-size",
)
_OWN = re.compile(r"^(\S+ )?(v8::(base|internal)|heap::base|cppgc)::")
# A young page may be promoted whole, so a page that replaces one counts as old.
_YOUNG = re.compile(r"SemiSpace::(GrowTo|Commit)")
_ONCE_YOUNG = re.compile(r"SemiSpace::")
_BUFFER = re.compile(r"BackingStore::Allocate|ArrayBufferAllocator|ArrayBuffer::NewBackingStore")
_PAGES = re.compile(r"v8::internal::MemoryAllocator::Allocate")
_COMPILER = re.compile(r"Zone::|[cC]ompiler::|maglev::|Parser|node::builtins::")
_SNAPSHOT = (
    "To name what keeps them, start node with `--heapsnapshot-signal=SIGUSR2`, send "
    "`kill -USR2 PID` twice some minutes apart, and run "
    "`memwhy report A.heapsnapshot B.heapsnapshot`."
)
_PROFILER = f"memwhy run --heap-prof -- {COMMAND}"


class HeapProfReadings(Readings):
    """The gauge that `--heap-prof` records for a process with its workers."""

    live = Column()
    collections = Column()


def _is_node(process: Process) -> bool:
    return any(map(_PROGRAM.search, (process.executable, *process.libraries)))


def _add_on(site: Site) -> str | None:
    libraries = (frame.library or "" for frame in site.stack)
    return next((path.rpartition("/")[2] for path in libraries if path.endswith(".node")), None)


def _heap_of(site: Site) -> str | None:
    if calls(site, _BUFFER):
        return BUFFERS
    # Any code that fills a page causes the next to be mapped, so even the compiler's count.
    if site.kind != "block" and calls(site, _PAGES):
        return HEAP
    inner = next((frame.function for frame in site.stack if frame.origin != "runtime"), None)
    is_own = _OWN.match(inner or "") and (site.kind != "block" or not _add_on(site))
    return HEAP if is_own and not calls(site, _COMPILER) else None


def _is_old(site: Site) -> bool:
    return _heap_of(site) == HEAP and not calls(site, _YOUNG)


def _old_space(process: Process) -> Series:
    """Return the old space's size, or all private memory if no traced stack identifies it."""
    return traced(process, _is_old) or process.private


def _given_limit(process: Process) -> tuple[str, float]:
    """Return the heap limit flag that takes precedence, and its last value, or 0 if none is
    given."""
    options = " ".join([process.settings.get("NODE_OPTIONS", ""), *process.command])
    given = {flag.replace("_", "-"): float(value) for flag, value in _LIMIT.findall(options)}
    flag = next(
        (each for each in (_PERCENTAGE, _OLD_SPACE, _WHOLE_HEAP) if given.get(each)), _OLD_SPACE
    )
    return flag, given.get(flag, 0)


def _limit(process: Process, host: Host) -> tuple[str, int | None]:
    """Return the flag that sets the heap's limit, and that limit in bytes, if known."""
    flag, value = _given_limit(process)
    if value and flag != _PERCENTAGE:
        return flag, round(value * MIB)
    sizes = [limit.value for limit in host.limits if limit.source in ("host", "cgroup")]
    if not sizes:
        return flag, None
    seen_bytes = min(sizes)
    if value:
        return flag, int(seen_bytes // MIB * value / 100) * MIB
    # By default it is half of the memory that Node sees, within V8's bounds.
    return flag, max(
        256 * MIB, min(seen_bytes // 2, 4 * GIB if seen_bytes >= 15 * GIB else 2 * GIB)
    )


def _with_collections(
    heap: ManagedHeap, used: Series, slack_bytes: float, limit_bytes: int | None
) -> ManagedHeap:
    """Return the heap with its post-GC sizes, its next GC and its noise inferred from `used`."""

    def least_left(size_bytes: float) -> float:
        size_bytes -= slack_bytes
        return max(size_bytes / MAX_GROWTH_FACTOR, 2 * size_bytes - (limit_bytes or np.inf))

    left = left_by_size(used, least_left)
    settled_bytes = max([used.at(used.start_s[0] + LOADING_S), *left.low[-1:]])
    due_bytes = MAX_GROWTH_FACTOR * settled_bytes + slack_bytes
    least_bytes = min(troughs(used).between(used.start_s[0] + LOADING_S, np.inf).low, default=0)
    noise_bytes = float(np.clip(UNCOMPACTED_SHARE * least_bytes, NOISE_BYTES, UNCOMPACTED_BYTES))
    return replace(heap, used=used, left=left, due_bytes=due_bytes, noise_bytes=noise_bytes)


def _young_bytes(process: Process) -> float:
    """Return an upper bound on the young pages that are counted as old space."""
    pages = traced(process, lambda site: _is_old(site) and calls(site, _ONCE_YOUNG))
    return float(np.clip(pages.peak, *YOUNG_BYTES))


def _next_steps(process: Process) -> str:
    if "node-heap-prof" in process.facts:
        return _SNAPSHOT
    return f"To get the line and the package, run `{_PROFILER}`. {_SNAPSHOT}"


def _after_collections(process: Process, sizes: Series) -> Series:
    return at_changes(sizes, process.gauge("v8", HeapProfReadings).collections, is_first_one=True)


def _with_profile(process: Process, heap: ManagedHeap) -> ManagedHeap:
    """Return the heap with `--heap-prof`'s stacks, and its live sizes if they are recent."""
    heap = replace(heap, sites=gaining_stacks(process, HEAP, "JavaScript"))
    left = _after_collections(process, process.gauge("v8", HeapProfReadings).live)
    # A program that blocks its event loop gives no figures meanwhile.
    if len(left) < 2 or not recent(left, heap.used):
        return heap
    return replace(heap, words=WORDS, left=left, is_counted=True, noise_bytes=SLACK_BYTES)


class V8(Runtime):
    def role(self, launch: Launch) -> str | None:
        is_plain = launch.program in ("node", "nodejs") and not launch.titles
        return script_role(launch) if is_plain else None

    def heaps(self, process: Process) -> Iterator[ManagedHeap]:
        if not (_is_node(process) and len(process.memory)):
            return
        pages = traced(process, lambda site: _heap_of(site) == HEAP)
        flag, mib = _given_limit(process)
        limit_bytes = round(mib * MIB) if pages and flag != _PERCENTAGE else None
        heap = ManagedHeap(
            name=HEAP,
            words=WORDS if pages else f"{WORDS} or native memory",
            resident=pages or process.private,
            capacity_bytes=pages.peak,
            limit=HEAP,
            cure=f"Something still refers to these objects. {_next_steps(process)}",
            profiler="" if "node-heap-prof" in process.facts else _PROFILER,
        )
        heap = _with_collections(heap, _old_space(process), _young_bytes(process), limit_bytes)
        yield _with_profile(process, heap)
        if buffers := traced(process, lambda site: _heap_of(site) == BUFFERS):
            heap = ManagedHeap(
                name=BUFFERS,
                words="Buffer memory",
                resident=buffers,
                cure=f"Something still refers to these Buffers or ArrayBuffers. {_SNAPSHOT}",
                is_malloced=True,
                slack_bytes=NOISE_BYTES,
                sites=shares_of_gain(process, lambda site: _heap_of(site) == BUFFERS),
            )
            heap = _with_collections(heap, buffers, BUFFER_SLACK_BYTES, None)
            if len(left := _after_collections(process, buffers)) > 1:
                heap = replace(heap, left=left, noise_bytes=NOISE_BYTES)
            yield heap

    def remarks(self, process: Process) -> Iterator[Caveat]:
        if paused := pauses(process, "node-pauses", "--heap-prof"):
            yield paused
        elif "node-heap-prof" in process.facts and process.end_s - process.start_s > LOADING_S:
            yield Caveat(
                f"`--heap-prof` got no profile from {process.label}.",
                "It must return to its event loop now and then, keep `NODE_OPTIONS`, have Node's "
                "inspector built in, and be able to write to the recording's folder.",
            )

    def heap_of(self, site: Site) -> str | None:
        return _heap_of(site)

    def is_start_up(self, site: Site) -> bool:
        return calls(site, _OWN) and calls(site, _COMPILER) and not _heap_of(site)

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if not _is_node(process) or sites[0].kind == HEAP:
            return None
        if add_on := _add_on(sites[0]):
            return (
                f"The native add-on {add_on} allocates this, outside the JavaScript heap. Close or "
                "release its objects; if you do, the add-on leaks, so try another release of it."
            )
        return (
            "Node holds this natively, for objects such as sockets, zlib streams and workers that "
            f"are never closed or dropped. {_SNAPSHOT}"
        )

    def settings(self, memory: str, is_leak: bool) -> Mapping[str, str]:
        return {"NODE_OPTIONS": "--max-semi-space-size=2"} if memory == HEAP and not is_leak else {}

    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        for process in filter(_is_node, host.processes):
            flag, limit_bytes = _limit(process, host)
            if limit_bytes:
                old = _old_space(process)
                yield RuntimeLimit(
                    limit=Limit(HEAP, limit_bytes, process=process.id),
                    title="V8's heap" if flag == _WHOLE_HEAP else "V8's old space",
                    setting=flag,
                    counted=old,
                    held=old,
                    heap=HEAP,
                    death="ran out of JavaScript heap",
                    cure=f"Raise `{flag}` only if all of it is needed. {_next_steps(process)}",
                )

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        bound = bounds.get(HEAP)
        if not bound or process.signal not in _FATAL_SIGNALS:
            return None
        if old_bytes := traced_at_end(process, _is_old):
            # V8 also aborts when the old space has no room to promote one semi-space.
            young_bytes = traced_at_end(process, lambda site: _heap_of(site) == HEAP) - old_bytes
            needed_bytes = max(old_bytes / FATAL_SHARE, old_bytes + young_bytes / 2)
            error_bytes = 2 * np.sqrt(old_bytes * process.heap.interval.peak)  # pages are sampled
            return bound if needed_bytes + error_bytes >= bound.limit.value else None
        return bound if process.peak_rss_bytes >= bound.limit.value else None
