"""Runs one walk of a process that may be growing, and gathers its evidence.

`Survey` chooses the blocks to follow, finds their paths, discards paths that pass stale pointers,
and measures what the likely holders retain. agreement.py then compares two such results.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from memwhy.holders.agreement import entry_rates_of
from memwhy.holders.checksums import (
    BlockChecksums,
    Fingerprints,
    StalePointers,
    changed_among,
    checksums_of,
    is_stale,
)
from memwhy.holders.counts import GrowthCounts
from memwhy.holders.evidence import CONTAINER_WEIGHT, ENTRY_WEIGHT, RetainedSize, WalkEvidence
from memwhy.holders.grouping import HolderGroup, HolderSorter, containers_on
from memwhy.holders.heap import HeapScanner, Sample
from memwhy.holders.objects.python.entries import EntryReader
from memwhy.holders.paths import STALE, Length, Path, Step
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.walk import HeapWalk
from memwhy.holders.weighing import Weighing

# A probe is a block that is followed besides the random samples. These limits bound the time that
# naming their paths takes.
MAX_PROBED_CONTAINERS, MAX_PROBED_TYPES, PROBED_ENTRIES = 32, 12, 4
# A gate is a holder whose retained size is measured. Each can cost a traversal of the heap.
MAX_GATES = 12
# The rest of the gates go to holders with many samples, even if they gained no entries.
MAX_GROWN_GATES = 8
MAX_DETOURS = 8  # samples of one holder for which a second path is looked up


def _including_nested(weights: Mapping[int, RetainedSize]) -> dict[int, RetainedSize]:
    """Return the weights with those of nested holders added.

    Weighing one object stops at the next weighed object, so what that one retains is added here. An
    object that retains mostly the same blocks is a second holder, and not part of the first.
    """
    totals, blocks = {}, {each: weights[each].retained - weights.keys() for each in weights}
    for address, weight in weights.items():
        same = {x for x in weights if 2 * len(blocks[x] & weight.retained) > len(blocks[x])}
        same.discard(address)
        inside = [address]
        for each in inside:
            inside += (weights[each].retained & weights.keys()) - {*inside, *same}
        totals[address] = weight._replace(
            size_bytes=sum(weights[each].size_bytes for each in inside),
            retained=frozenset().union(*(weights[each].retained for each in inside)) - same,
        )
    return totals


def _native_container_probes(evidence: WalkEvidence) -> Iterator[int]:
    """Yield one sample inside each native container that was weighed. A census does not list native
    containers, so the next walk needs these samples to find them again."""
    seen: set[int] = set()
    for sample in evidence.samples:
        steps = path.steps if (path := evidence.paths.get(sample.address)) else ()
        gates = {each.address for each in steps if each.is_native and each.entries is not None}
        if new := gates & evidence.weights.keys() - seen:
            seen |= new
            yield sample.address


class Survey:
    """Gathers the evidence for the span from an `earlier` census, at `start_s`, to `walk`'s."""

    def __init__(self, walk: HeapWalk, earlier: HeapScanner, start_s: float) -> None:
        self._walk, self._earlier, self._start_s = walk, earlier, start_s
        self._weighing = Weighing(walk)
        self._referents: dict[int, Sequence[int]] = {}
        self.other_paths: dict[int, Path] = {}
        self.fingerprints: Fingerprints | None = None
        # For each container that was weighed, a function that reads its length again.
        self.readers: dict[int, Callable[[], Length | None]] = {}

    def _is_new(self, address: int) -> bool:
        return self._walk.heap.had_block(address) and not self._earlier.had_block(address)

    def _probes(self, containers: Sequence[int], types: Sequence[int]) -> dict[int, int]:
        """Return the blocks to follow besides the samples, each with a token weight.

        A slow leak may get no sample among the memory that merely turns over. So the probes are
        each container that grew, its newest entries, and new objects of each type that gained.
        """
        if not self._walk.objects:
            return {}
        entries = EntryReader(self._walk.objects)
        instances = self._walk.heap.new_objects(
            self._earlier, types[:MAX_PROBED_TYPES], PROBED_ENTRIES
        )
        probes = dict.fromkeys(instances, ENTRY_WEIGHT)
        for container in containers[:MAX_PROBED_CONTAINERS]:
            newest = entries.newest(container)
            referents = entries.weak_referents(newest)
            if referents := [*islice(filter(self._is_new, referents), PROBED_ENTRIES)]:
                self._referents[container] = referents
            new = islice(filter(self._is_new, newest), PROBED_ENTRIES)
            probes |= dict.fromkeys((*new, *referents), ENTRY_WEIGHT)
            probes[container] = CONTAINER_WEIGHT
        return probes

    def _entry_rates(self, paths: Iterable[Path]) -> dict[int, float]:
        """Return the entries gained per second by each container on the paths, if both censuses
        listed it."""
        containers = {path.steps[at].address for path in paths for at in containers_on(path)}
        heaps, entry_rates = (self._earlier, self._walk.heap), {}
        for address in containers:
            then, now = (heap.container_length(address) for heap in heaps)
            if then is not None and now is not None:
                entry_rates[address] = (now - then) / (self._walk.time_s - self._start_s)
        return entry_rates

    def _without_stale(
        self, paths: dict[int, Path], samples: Sequence[Sample], stale: StalePointers
    ) -> dict[int, Path]:
        """Return the paths, with those that pass a stale pointer marked as unsure. Also take the
        fingerprints with which the next walk detects such pointers."""
        trails = self._walk.trails
        addresses = (each.address for each in samples if each.address in paths)
        routes = {address: (trails[address], paths[address]) for address in addresses}
        self.fingerprints = Fingerprints(self._walk.memory, routes.values())
        doubted = (x for x, route in routes.items() if is_stale(*route, stale))
        return paths | dict.fromkeys(doubted, Path("unsure", trait=STALE))

    def _gates(
        self, groups: Iterable[HolderGroup], entry_rates: Mapping[int, float]
    ) -> list[tuple[Step, ...]]:
        """Return the route to each holder to weigh: containers that grew first, then the holders
        with the most sampled bytes."""
        routes = [(route, group.bytes) for group in groups if (route := group.gate)]
        routes.sort(key=lambda pair: -pair[1])
        grown = [route for route, _ in routes if entry_rates.get(route[-1].address, 0) > 0]
        ordered = [*grown[:MAX_GROWN_GATES], *(route for route, _ in routes)]
        return [*{route[-1].address: route for route in ordered}.values()][:MAX_GATES]

    def _shared_samples(
        self, groups: Iterable[HolderGroup], grown: Container[int]
    ) -> Iterator[int]:
        """Yield samples that a growing container does not keep alone, so have a second holder."""
        for group in groups:
            if (route := group.gate) and route[-1].address in grown:
                samples = (each.sample for each in group.members if each.sample.weight_bytes)
                reached = [
                    each.address for each in samples if self._weighing.is_reached(each.address)
                ]
                if 2 * group.bytes_among(reached) > group.bytes:
                    yield from reached[:MAX_DETOURS]

    def _recheck_lost(
        self, evidence: WalkEvidence, lost: Sequence[int], before: BlockChecksums
    ) -> WalkEvidence:
        """Keep a block as lost only if a second traversal misses it too, and it has not changed.

        A block that was freed or reused during the walk has no pointer for a moment, but fails that
        test.
        """
        self._weighing.open_gates(evidence.weights)
        weighed = set[int]().union(*(each.retained for each in evidence.weights.values()))
        self._walk.memory.forget()
        changed = changed_among(self._walk.memory, {x: before[x] for x in lost if x in before})
        doubted = dict.fromkeys(changed | weighed.intersection(lost), Path("unsure"))
        return replace(
            evidence, paths={**evidence.paths, **doubted, **self._weighing.paths_again(lost)}
        )

    def _with_weights(self, evidence: WalkEvidence, previous: WalkEvidence | None) -> WalkEvidence:
        """Return the evidence with retained sizes and second paths, from a second traversal."""
        sorter = HolderSorter(evidence.paths.values())
        entry_rates = entry_rates_of(previous, evidence, sorter)
        own = (evidence.paths.get(each.address) for each in evidence.samples)
        sorter.note_growth(filter(None, own), entry_rates)
        groups = sorter.groups(evidence.samples, evidence.paths).values()
        gates = self._gates(groups, entry_rates)
        lost = [each for each, path in evidence.paths.items() if path.state == "lost"]
        if not (gates or lost):
            return evidence
        weights = self._weighing.weigh(gates, [*(each.address for each in evidence.samples), *lost])
        self.readers = {
            route[-1].address: read for route in gates if (read := route[-1].read_length)
        }
        grown = {address for address in weights if entry_rates.get(address, 0) > 0}
        detours = self._weighing.paths_again([*self._shared_samples(groups, grown)])
        evidence = replace(evidence, weights=_including_nested(weights), detours=detours)
        before = {**evidence.contents, **(previous.contents if previous else {})}
        return self._recheck_lost(evidence, lost, before) if lost else evidence

    def gather(
        self,
        samples: Sequence[Sample],
        counts: GrowthCounts,
        others: Sequence[int],
        previous: tuple[WalkEvidence, Fingerprints | None] | None,
    ) -> WalkEvidence:
        """Walk to the samples and to the previous walk's samples, and return the evidence.

        `others` are further addresses to find. Their paths go to `other_paths`, and have no effect
        on any holder.
        """
        walk = self._walk
        first, fingerprints = previous or (None, None)
        probes = self._probes(counts.grown, [*counts.type_gains()])
        probes |= dict.fromkeys(_native_container_probes(first) if first else (), CONTAINER_WEIGHT)
        earlier_samples = first.samples if first else ()
        stale = fingerprints.stale_pointers(self._is_new) if fingerprints else {}
        self._earlier.forget_blocks()  # the traversal needs that memory
        type_offset = walk.objects.offsets.object_type if walk.objects else 0
        contents = checksums_of(walk.memory, walk.heap, samples, type_offset)
        own = {*(each.address for each in (*samples, *earlier_samples)), *probes}
        found_paths = walk.paths([*own, *others])
        self.other_paths = {each: found_paths[each] for each in others if each in found_paths}
        paths = {each: path for each, path in found_paths.items() if each in own}
        sampled = {each.address for each in samples}
        found = (each for each in probes if each in paths and each not in sampled)
        samples = [
            *samples,
            *(Sample(x, walk.trails[x].nodes[-1].size_bytes, probes[x]) for x in found),
        ]
        paths = self._without_stale(paths, samples, stale)
        evidence = WalkEvidence(
            start_s=self._start_s,
            end_s=walk.time_s,
            counted_s=walk.counted_s,
            samples=samples,
            paths=paths,
            entry_rates=self._entry_rates(paths.values()),
            referents=self._referents,
            contents=contents,
        )
        try:
            return self._with_weights(evidence, first)
        except Unreadable as error:
            if error.cause != "too-large":
                raise
            return evidence  # its samples still give an estimate


def without_callbacks(evidence: WalkEvidence) -> WalkEvidence:
    """Return the part of the evidence that the next walk compares itself with. The steps lose their
    callbacks, which would keep this walk's tables alive."""

    def bare_path(path: Path) -> Path:
        steps = (replace(step, maker=None, read_length=None) for step in path.steps)
        return path._replace(steps=tuple(steps))

    own = (each.address for each in evidence.samples if each.address in evidence.paths)
    return replace(
        evidence,
        paths={address: bare_path(evidence.paths[address]) for address in own},
        detours={address: bare_path(path) for address, path in evidence.detours.items()},
    )
