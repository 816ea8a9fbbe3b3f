"""Looks at one process again and again, and says what grows in it and what keeps that."""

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
from memwhy.holders.counts import Census, Counts, Tally
from memwhy.holders.evidence import Walk
from memwhy.holders.grouping import Found
from memwhy.holders.heap import HeapScanner, Sample
from memwhy.holders.objects.device_counters import DeviceCounter
from memwhy.holders.objects.python.entries import Entries
from memwhy.holders.objects.python.layouts import Python, find_python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.paths import ELEMENTS
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.process import LiveProcess, open_memory
from memwhy.holders.survey import Survey, for_later
from memwhy.holders.walk import HeapWalk
from memwhy.probes.code import origins
from memwhy.probes.tracer.table import LiveSample, Table

SAMPLES, TRACED_SAMPLES, CHANGES = 200, 96, 256
CRUMB_SHARE = 0.02 / SAMPLES
LISTED_TYPES = 10
# What a walk's tables may take. The helper's Python needs the rest of the 10% of the process and
# 50 MiB that are promised. The earlier census is freed before the traversal.
TABLES_SHARE, TABLES_BYTES = 0.1, 16 << 20


class Answer(NamedTuple):
    """What two walks agreed on."""

    span_s: tuple[float, float]  # on the clock of `time.monotonic`
    holders: list[Holder]
    containers: list[int | None]  # the address of each holder that is one container
    allocations: list[tuple[int, int, int]]  # a holder's place, a site's hash, and bytes
    types: list[TypeGrowth]


def _without_crumbs(samples: Sequence[Sample]) -> list[Sample]:
    """A walk ends once it has found every sample, so one that cannot matter only prolongs it."""
    least_bytes = CRUMB_SHARE * sum(each.weight_bytes for each in samples)
    return [each for each in samples if each.weight_bytes >= least_bytes]


def _from_every_site(samples: Sequence[LiveSample]) -> Iterator[LiveSample]:
    """Some of each site's, weighted to stand for the rest. A small leak may have only one."""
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
    """Of a pid, or of a memory that stays the caller's to close. `fd` is the process's open `mem`,
    if the caller has it. With the number of a CUDA `device`, it is about PyTorch's tensors there in
    place of the heap. Raises `Unreadable`."""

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
        self.counts = Counts()
        self.answer: Answer | None = None  # of the latest look
        self.device = device
        self.device_counters: list[DeviceCounter] = []  # that the latest census met
        self.free_bytes: int | None = None  # by that census, unless malloc is glibc's
        self._table_path = table_path
        self._python: Python | None = None
        self._was_pooled = False
        self._earlier: tuple[HeapScanner, float] | None = None
        self._previous: tuple[Walk, Fingerprints | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self.begin_anew()
        if self._owns_memory:
            self.memory.close()

    def begin_anew(self) -> None:
        """Forgets every census, so that nothing is compared with what came before."""
        if self._earlier:
            self._earlier[0].close()
        self._earlier = self._previous = self.answer = None
        self.counts = Counts()

    def refresh(self) -> None:
        self.memory.refresh()
        self.libraries.refresh()
        self._python = self._python or find_python(self.memory, self.libraries)

    def python_roots(self) -> Roots | None:
        self.refresh()
        return Roots(Objects(self.memory, self._python)) if self._python else None

    def _has_other_malloc(self) -> bool:
        program = self.libraries.program()
        is_loaded = any(allocator_of(each.path) for each in self.libraries.all)
        return self.device is None and (is_loaded or bool(program and program.exports("malloc")))

    def census(self, room_bytes: int | None = None) -> HeapWalk:
        self.refresh()
        budget_bytes = int(TABLES_SHARE * self.memory.resident_bytes()) + TABLES_BYTES
        most_bytes = budget_bytes if room_bytes is None else min(budget_bytes, room_bytes)
        look = HeapWalk(self.memory, self.libraries, self._python, most_bytes, self.device)
        self.device_counters = look.device_counters()
        self.free_bytes = look.heap.totals.free_bytes if self._has_other_malloc() else None
        return look

    @property
    def awaits_second_walk(self) -> bool:
        return self._previous is not None and self.answer is None

    def poll(self) -> None:
        """Reads the lengths of the watched containers, which takes a page or two for each."""
        self.memory.forget()
        self.counts.poll()
        self.memory.forget()

    def _count(self, look: HeapWalk, earlier: HeapScanner | None) -> None:
        shapes = look.shapes.counted() if look.shapes else ()
        types = {each.address: Tally(each.count, each.bytes) for each in shapes if each.count}
        changes = look.heap.grown_containers(earlier, CHANGES) if earlier else ()
        self.counts.add(Census(look.time_s, look.heap.totals.live_bytes, types), changes)
        if objects := look.objects:
            read = Entries(objects).length
            self.counts.watch(
                {x: partial(read, x, objects.type_of(x).address) for x in self.counts.steady}
            )

    def look(self, room_bytes: int | None = None, must_walk: bool = True) -> list[Holder] | None:
        """None until there are two walks to compare, which takes three looks. Unless it must, a
        look walks only if the counts show growth. `room_bytes` is the most memory it may take."""
        must_walk |= self.awaits_second_walk
        look = self.census(room_bytes)
        earlier, self._earlier = self._earlier, (look.heap, look.time_s)
        previous, self._previous, self.answer = self._previous, None, None
        try:
            self._count(look, earlier[0] if earlier else None)
            if earlier and (must_walk or self.counts.shows_growth):
                self._walk(look, *earlier, previous)
        finally:
            look.heap.rest()
            self.memory.forget()
            if earlier:
                earlier[0].close()
        return self.answer.holders if self.answer else None

    def live_samples(self) -> list[LiveSample]:
        """The tracer's, if there is one."""
        try:
            with closing(Table(self._table_path or "")) as table:
                return table.live_samples(self.device)
        except OSError:
            return []

    def _traced(self, look: HeapWalk, since_s: float) -> list[LiveSample]:
        young = (each for each in self.live_samples() if since_s <= each.born_s <= look.time_s)
        return [*_from_every_site(look.heap.blocks_of(young))]

    def _walk(
        self,
        look: HeapWalk,
        earlier: HeapScanner,
        start_s: float,
        previous: tuple[Walk, Fingerprints | None] | None,
    ) -> None:
        now, then = look.heap.totals, earlier.totals
        # Where pools take most, what grows beside them may show who holds their buffers.
        pool_bytes = now.opaque_bytes - then.opaque_bytes
        is_pooled = pool_bytes > max(0, now.live_bytes - then.live_bytes)
        samples = _without_crumbs(look.heap.sample(SAMPLES, earlier, with_opaque=not is_pooled))
        traced = self._traced(look, self.counts.began_s) if previous else []
        survey = Survey(look, earlier, start_s)
        walk = survey.walk(samples, self.counts, [each.address for each in traced], previous)
        self.counts.watch(survey.readers)
        self._previous = for_later(walk), survey.fingerprints
        was_pooled, self._was_pooled = self._was_pooled, is_pooled
        if not previous:
            return
        # What the job changes during a census is opaque too, so one span proves nothing.
        is_pooled &= was_pooled
        self.poll()
        agreement = Agreement(previous[0], walk.with_removals(self.counts.removals))
        ranked = ranking.rank(agreement, partial(self.package_of, look), look.heap.has_weight)
        ways = [
            (survey.other_paths[each.address], each.site_hash, each.weight_bytes)
            for each in traced
            if each.address in survey.other_paths
        ]
        allocations = ranking.allocations_of(ranked, agreement, ways)
        pool = Holder(state="unsure", bytes_per_second=walk.rate(pool_bytes), traits=("allocator",))
        self.answer = Answer(
            span_s=(walk.start_s, walk.end_s),
            holders=[pool] * is_pooled + [each.holder for each in ranked],
            containers=[*[None] * is_pooled, *(each.container for each in ranked)],
            allocations=[(at + is_pooled, site, size) for (at, site), size in allocations.items()],
            types=self._type_growth(look),
        )

    def _type_growth(self, look: HeapWalk) -> list[TypeGrowth]:
        gains = [*self.counts.type_gains().items()]
        first, last = self.counts.censuses[0], self.counts.censuses[-1]
        return [
            TypeGrowth(
                name=look.type_name(kind),
                count=last.types[kind].objects,
                objects_per_second=gain.objects / (last.time_s - first.time_s),
                bytes_per_second=gain.size_bytes / (last.time_s - first.time_s),
            )
            for kind, gain in gains[:LISTED_TYPES]
        ]

    def package_of(self, look: HeapWalk, found: Found) -> str | None:
        """Of a container, the distribution whose code named it, past the standard library's own
        wrappers. Of a lost C++ object, the one that has its class."""
        from memwhy.probes.code import packages

        steps = (
            found.path.steps[: (found.inner or found.cut) + 1]
            if found.path.state != "cycle"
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
