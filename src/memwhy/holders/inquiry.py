"""Examines one process again and again, and says what grows in it and what holds that memory.

Each `Inquiry.look` takes a census and, if something grows, walks the heap. An answer needs two
walks that agree, so three looks. The recorder's helper, `ps --holders` and the pytest plugin all
read heaps through this class.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice, zip_longest
from types import TracebackType
from typing import NamedTuple, Self

from memwhy.holder import Holder, TypeGrowth, allocator_of
from memwhy.holders import ranking
from memwhy.holders.agreement import Agreement
from memwhy.holders.checksums import Fingerprints
from memwhy.holders.counts import CensusTotals, GrowthCounts, TypeTally
from memwhy.holders.evidence import WalkEvidence
from memwhy.holders.grouping import SamplePath
from memwhy.holders.heap import HeapScanner, Sample
from memwhy.holders.objects.device_counters import DeviceCounter
from memwhy.holders.objects.python.entries import EntryReader
from memwhy.holders.objects.python.layouts import Python, find_python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.paths import ELEMENTS
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.process import LiveProcess, open_memory
from memwhy.holders.survey import Survey, without_callbacks
from memwhy.holders.walk import HeapWalk
from memwhy.probes.code import origins
from memwhy.probes.tracer.table import LiveSample, TracerTable

# Naming a path takes most of a small walk's time, so a walk follows only this many new blocks, and
# this many of the tracer's samples.
SAMPLES, TRACED_SAMPLES = 200, 96
MAX_GROWN_CONTAINERS = 256
# All the samples below this share of the growth add up to at most 2% of it.
LEAST_SAMPLE_SHARE = 0.02 / SAMPLES
LISTED_TYPES = 10
# A walk's tables may take this share of the process's RSS, plus these bytes. The helper promises to
# stay within 10% and 50 MiB, and its own Python needs the rest. The earlier census is freed before
# the traversal.
TABLES_SHARE, TABLES_BYTES = 0.1, 16 << 20


class AgreedGrowth(NamedTuple):
    """The growth that two successive walks agreed on."""

    span_s: tuple[float, float]  # on the clock of `time.monotonic`
    holders: list[Holder]
    containers: list[int | None]  # the address of each holder that is one container
    allocations: list[tuple[int, int, int]]  # index into `holders`, site hash, and bytes
    types: list[TypeGrowth]


def _drop_small_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are large enough to matter. A walk ends only once it has reached
    every sample, so the others would just prolong it."""
    least_bytes = LEAST_SAMPLE_SHARE * sum(each.weight_bytes for each in samples)
    return [each for each in samples if each.weight_bytes >= least_bytes]


def _thin_by_site(samples: Sequence[LiveSample]) -> Iterator[LiveSample]:
    """Yield at most TRACED_SAMPLES of the tracer's samples, weighted to stand for the rest. Every
    allocation site gets its turn, since a small leak may have only one sample."""
    by_site = defaultdict(list)
    for sample in sorted(samples, key=lambda each: each.born_s):
        by_site[sample.site_hash].append(sample)
    sites = sorted(by_site.values(), key=len, reverse=True)[:TRACED_SAMPLES]
    turns = chain.from_iterable(zip_longest(*([index] * len(x) for index, x in enumerate(sites))))
    taken = [*islice((index for index in turns if index is not None), TRACED_SAMPLES)]
    for index, site in enumerate(sites):
        count, whole_bytes = taken.count(index), sum(each.weight_bytes for each in site)
        for place in range(count):
            yield site[place * len(site) // count]._replace(weight_bytes=whole_bytes // count)


class Inquiry:
    """Follows one process's heap over time. Any method may raise `Unreadable`.

    `process` is a pid, or a `Memory` that the caller closes. `table_path` is the tracer's table of
    samples, `fd` the process's open `mem` file, and `folder` its folder in /proc. Given the number
    of a CUDA `device`, this measures PyTorch's tensors there instead of the host's heap.
    """

    def __init__(
        self,
        process: int | Memory,
        table_path: str | None = None,
        fd: int | None = None,
        folder: str = "",
        device: int | None = None,
    ) -> None:
        self._owns_memory = isinstance(process, int)
        if isinstance(process, int):
            folder = folder or f"/proc/{process}"
            process = LiveProcess(folder, open_memory(process, folder) if fd is None else fd)
        self.memory: Memory = process
        self.libraries = Libraries(self.memory)
        self.counts = GrowthCounts()
        self.answer: AgreedGrowth | None = None  # of the latest look
        self.device = device
        self.device_counters: list[DeviceCounter] = []  # found by the latest census
        self.free_bytes = 0  # at that census
        self._table_path = table_path
        self._python: Python | None = None
        self._was_pooled = False
        self._earlier: tuple[HeapScanner, float] | None = None
        self._previous: tuple[WalkEvidence, Fingerprints | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self.begin_anew()
        if self._owns_memory:
            self.memory.close()

    def begin_anew(self) -> None:
        """Forget every census, so that nothing is compared with what came before."""
        if self._earlier:
            self._earlier[0].close()
        self._earlier = self._previous = self.answer = None
        self.counts = GrowthCounts()

    def refresh(self) -> None:
        """Read the process's mappings and libraries again, and look for CPython among them."""
        self.memory.refresh()
        self.libraries.refresh()
        self._python = self._python or find_python(self.memory, self.libraries)

    def python_roots(self) -> Roots | None:
        """Return the process's Python modules and threads, or None if it runs no Python."""
        self.refresh()
        return Roots(Objects(self.memory, self._python)) if self._python else None

    def has_other_malloc(self) -> bool:
        """Whether the heap is that of an allocator other than glibc's."""
        program = self.libraries.program()
        is_loaded = any(allocator_of(each.path) for each in self.libraries.all)
        return self.device is None and (is_loaded or bool(program and program.exports("malloc")))

    def census(self, room_bytes: int | None = None) -> HeapWalk:
        """Take a census, using at most `room_bytes` of memory. The caller closes its `heap`."""
        self.refresh()
        budget_bytes = int(TABLES_SHARE * self.memory.resident_bytes()) + TABLES_BYTES
        most_bytes = budget_bytes if room_bytes is None else min(budget_bytes, room_bytes)
        walk = HeapWalk(self.memory, self.libraries, self._python, most_bytes, self.device)
        self.device_counters = walk.device_counters()
        self.free_bytes = walk.heap.totals.free_bytes
        return walk

    @property
    def awaits_second_walk(self) -> bool:
        return self._previous is not None and self.answer is None

    def poll(self) -> None:
        """Read the lengths of the watched containers, which costs a page or two for each."""
        self.memory.forget()
        self.counts.poll()
        self.memory.forget()

    def _update_counts(self, walk: HeapWalk, earlier: HeapScanner | None) -> None:
        """Add a census to the counts, and start to watch the containers that grow steadily."""
        shapes = walk.shapes.counted() if walk.shapes else ()
        types = {each.address: TypeTally(each.count, each.bytes) for each in shapes if each.count}
        changes = walk.heap.grown_containers(earlier, MAX_GROWN_CONTAINERS) if earlier else ()
        self.counts.add(CensusTotals(walk.time_s, walk.heap.totals.live_bytes, types), changes)
        if objects := walk.objects:
            read = EntryReader(objects).length
            self.counts.watch(
                {x: partial(read, x, objects.type_of(x).address) for x in self.counts.steady}
            )

    def look(self, room_bytes: int | None = None, must_walk: bool = True) -> list[Holder] | None:
        """Take a census, walk the heap, and return the holders that grow, fastest first.

        The result is None until there are two walks to compare, which takes three looks. Without
        `must_walk`, the walk is skipped unless the counts show growth. `room_bytes` is the most
        memory that the look may take.
        """
        must_walk |= self.awaits_second_walk
        walk = self.census(room_bytes)
        earlier, self._earlier = self._earlier, (walk.heap, walk.time_s)
        previous, self._previous, self.answer = self._previous, None, None
        try:
            self._update_counts(walk, earlier[0] if earlier else None)
            if earlier and (must_walk or self.counts.shows_growth):
                self._find_growth(walk, *earlier, previous)
        finally:
            walk.heap.release_tables()
            self.memory.forget()
            if earlier:
                earlier[0].close()
        return self.answer.holders if self.answer else None

    def live_samples(self) -> list[LiveSample]:
        """Return the tracer's live samples, or none if the process has no tracer."""
        try:
            with closing(TracerTable(self._table_path or "")) as table:
                return table.live_samples(self.device)
        except OSError:
            return []

    def _new_traced_samples(self, walk: HeapWalk, since_s: float) -> list[LiveSample]:
        young = (each for each in self.live_samples() if since_s <= each.born_s <= walk.time_s)
        return [*_thin_by_site(walk.heap.blocks_of(young))]

    def _find_growth(
        self,
        walk: HeapWalk,
        earlier: HeapScanner,
        start_s: float,
        previous: tuple[WalkEvidence, Fingerprints | None] | None,
    ) -> None:
        """Walk to the blocks that are new since the `earlier` census. If there was a `previous`
        walk, compare the two and set `answer`."""
        now, then = walk.heap.totals, earlier.totals
        # If most growth is in pools of an unknown allocator, sample only the blocks beside them:
        # those may show who holds the pools' buffers.
        pool_bytes = now.opaque_bytes - then.opaque_bytes
        is_pooled = pool_bytes > max(0, now.live_bytes - then.live_bytes)
        samples = _drop_small_samples(walk.heap.sample(SAMPLES, earlier, with_opaque=not is_pooled))
        traced = self._new_traced_samples(walk, self.counts.began_s) if previous else []
        survey = Survey(walk, earlier, start_s)
        evidence = survey.gather(samples, self.counts, [each.address for each in traced], previous)
        self.counts.watch(survey.readers)
        self._previous = without_callbacks(evidence), survey.fingerprints
        was_pooled, self._was_pooled = self._was_pooled, is_pooled
        if not previous:
            return
        # Memory that the job changes during a census is opaque too, so one span proves nothing.
        is_pooled &= was_pooled
        self.poll()
        agreement = Agreement(previous[0], evidence.with_removals(self.counts.removals))
        ranked = ranking.rank(agreement, partial(self.package_of, walk), walk.heap.has_weight)
        traced_paths = [
            (survey.other_paths[each.address], each.site_hash, each.weight_bytes)
            for each in traced
            if each.address in survey.other_paths
        ]
        allocations = ranking.allocations_of(ranked, agreement, traced_paths)
        pool = Holder(
            state="unsure", bytes_per_second=evidence.rate(pool_bytes), traits=("allocator",)
        )
        pools = [pool] if is_pooled else []
        self.answer = AgreedGrowth(
            span_s=(evidence.start_s, evidence.end_s),
            holders=pools + [each.holder for each in ranked],
            containers=[*(None for _ in pools), *(each.container for each in ranked)],
            allocations=[(at + len(pools), site, size) for (at, site), size in allocations.items()],
            types=self._type_growth(walk),
        )

    def _type_growth(self, walk: HeapWalk) -> list[TypeGrowth]:
        gains = [*self.counts.type_gains().items()]
        first, last = self.counts.censuses[0], self.counts.censuses[-1]
        return [
            TypeGrowth(
                name=walk.type_name(kind),
                count=last.types[kind].objects,
                objects_per_second=gain.objects / (last.time_s - first.time_s),
                bytes_per_second=gain.size_bytes / (last.time_s - first.time_s),
            )
            for kind, gain in gains[:LISTED_TYPES]
        ]

    def package_of(self, walk: HeapWalk, member: SamplePath) -> str | None:
        """Return the installed package that is responsible for a holder, if any.

        For a container, that is the package whose code named it, past the standard library's own
        wrappers. For a lost C++ object, it is the one that defines its class.
        """
        from memwhy.probes.code import packages

        steps = (
            member.path.steps[: (member.inner_index or member.holder_index) + 1]
            if member.path.state != "cycle"
            else ()
        )
        for step in reversed(steps):
            if not step.maker or (step.link in ELEMENTS and not step.anchor):
                continue
            file = step.maker()
            is_binary = step.is_native or ".so" in os.path.basename(file or "")
            origin = file and (origins.of_binary if is_binary else origins.of_python_file)(file)
            if origin in (origins.STANDARD, origins.INTERPRETER, origins.RUNTIME):
                if step.anchor:
                    return None
                continue
            if not file or not os.path.isabs(file):
                return None
            owner = packages.owner_of(self.memory.local_path(file))
            return owner.name if owner else None
        return None
