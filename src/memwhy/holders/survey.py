"""Gathers the evidence of one walk: which blocks to follow, their paths, and what holders weigh."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from memwhy.holders.agreement import paces_of
from memwhy.holders.checksums import (
    Contents,
    Fingerprints,
    StalePointers,
    changed_among,
    contents_of,
    is_stale,
)
from memwhy.holders.counts import Counts
from memwhy.holders.evidence import CONTAINER_WEIGHT, ENTRY_WEIGHT, Walk, Weight
from memwhy.holders.grouping import Group, Sorter, containers_on
from memwhy.holders.heap import HeapScanner, Sample
from memwhy.holders.objects.python.entries import Entries
from memwhy.holders.paths import STALE, Length, Path, Step
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.walk import HeapWalk
from memwhy.holders.weighing import Weighing

MAX_PROBED, MAX_PROBED_TYPES, PROBED_ENTRIES = 32, 12, 4
MAX_GATES, MAX_DETOURS = 12, 8


def _with_inner(weights: Mapping[int, Weight]) -> dict[int, Weight]:
    """Weighing one object stops at the next, so what that one retains is added here. One that has
    mostly the same blocks is a second holder, and no part of the first."""
    whole, blocks = {}, {each: weights[each].retained - weights.keys() for each in weights}
    for address, weight in weights.items():
        same = {x for x in weights if 2 * len(blocks[x] & weight.retained) > len(blocks[x])}
        same.discard(address)
        inside = [address]
        for each in inside:
            inside += (weights[each].retained & weights.keys()) - {*inside, *same}
        whole[address] = weight._replace(
            size_bytes=sum(weights[each].size_bytes for each in inside),
            retained=frozenset().union(*(weights[each].retained for each in inside)) - same,
        )
    return whole


def _in_native_containers(walk: Walk) -> Iterator[int]:
    """A sample in each that was weighed. No census lists them, so this finds them again."""
    seen: set[int] = set()
    for sample in walk.samples:
        steps = path.steps if (path := walk.paths.get(sample.address)) else ()
        gates = {each.address for each in steps if each.is_native and each.entries is not None}
        if new := gates & walk.weights.keys() - seen:
            seen |= new
            yield sample.address


class Survey:
    """Of the span between an earlier census and a look."""

    def __init__(self, look: HeapWalk, earlier: HeapScanner, start_s: float) -> None:
        self._look, self._earlier, self._start_s = look, earlier, start_s
        self._weighing = Weighing(look)
        self._referents: dict[int, Sequence[int]] = {}
        self.other_paths: dict[int, Path] = {}
        self.fingerprints: Fingerprints | None = None
        # The containers that were weighed, and how to read each again.
        self.readers: dict[int, Callable[[], Length | None]] = {}

    def _is_new(self, address: int) -> bool:
        return self._look.heap.had_block(address) and not self._earlier.had_block(address)

    def _probes(self, containers: Sequence[int], types: Sequence[int]) -> dict[int, int]:
        """A slow leak may have no sample among all that merely turns over. So each container that
        grew is followed itself, with its newest entries, and so are new objects of each type that
        gained. Returns their weights by address."""
        if not self._look.objects:
            return {}
        entries = Entries(self._look.objects)
        instances = self._look.heap.new_objects(
            self._earlier, types[:MAX_PROBED_TYPES], PROBED_ENTRIES
        )
        probes = dict.fromkeys(instances, ENTRY_WEIGHT)
        for container in containers[:MAX_PROBED]:
            newest = entries.newest(container)
            referents = entries.weak_referents(newest)
            if referents := [*islice(filter(self._is_new, referents), PROBED_ENTRIES)]:
                self._referents[container] = referents
            new = islice(filter(self._is_new, newest), PROBED_ENTRIES)
            probes |= dict.fromkeys((*new, *referents), ENTRY_WEIGHT)
            probes[container] = CONTAINER_WEIGHT
        return probes

    def _paces(self, paths: Iterable[Path]) -> dict[int, float]:
        containers = {path.steps[at].address for path in paths for at in containers_on(path)}
        heaps, paces = (self._earlier, self._look.heap), {}
        for address in containers:
            then, now = (heap.container_length(address) for heap in heaps)
            if then is not None and now is not None:
                paces[address] = (now - then) / (self._look.time_s - self._start_s)
        return paces

    def _without_stale(
        self, paths: dict[int, Path], samples: Sequence[Sample], stale: StalePointers
    ) -> dict[int, Path]:
        trails = self._look.trails
        addresses = (each.address for each in samples if each.address in paths)
        ways = {address: (trails[address], paths[address]) for address in addresses}
        self.fingerprints = Fingerprints(self._look.memory, ways.values())
        doubted = (x for x, way in ways.items() if is_stale(*way, stale))
        return paths | dict.fromkeys(doubted, Path("unsure", trait=STALE))

    def _gates(self, groups: Iterable[Group], paces: Mapping[int, float]) -> list[tuple[Step, ...]]:
        """The containers that grew come first, and then whatever has the most samples."""
        ways = [(way, group.bytes) for group in groups if (way := group.gate)]
        ways.sort(key=lambda pair: -pair[1])
        grown = [way for way, _ in ways if paces.get(way[-1].address, 0) > 0]
        ordered = [*grown[: MAX_GATES * 2 // 3], *(way for way, _ in ways)]
        return [*{way[-1].address: way for way in ordered}.values()][:MAX_GATES]

    def _shared(self, groups: Iterable[Group], grown: Container[int]) -> Iterator[int]:
        """Samples that a growing container does not keep alone, and so have a second holder."""
        for group in groups:
            if (way := group.gate) and way[-1].address in grown:
                samples = (each.sample for each in group.members if each.sample.weight_bytes)
                reached = [
                    each.address for each in samples if self._weighing.is_reached(each.address)
                ]
                if 2 * group.bytes_among(reached) > group.bytes:
                    yield from reached[:MAX_DETOURS]

    def _rechecked(self, walk: Walk, orphans: Sequence[int], before: Contents) -> Walk:
        """A block is lost only if a second traversal misses it too, and it has not changed. One
        that was freed or reused during the walk has no pointer for a moment, and fails that."""
        self._weighing.open_gates(walk.weights)
        weighed = set[int]().union(*(each.retained for each in walk.weights.values()))
        self._look.memory.forget()
        changed = changed_among(self._look.memory, {x: before[x] for x in orphans if x in before})
        doubted = dict.fromkeys(changed | weighed.intersection(orphans), Path("unsure"))
        return replace(walk, paths={**walk.paths, **doubted, **self._weighing.paths_again(orphans)})

    def _weighed(self, walk: Walk, previous: Walk | None) -> Walk:
        sorter = Sorter(walk.paths.values())
        paces = paces_of(previous, walk, sorter)
        own = (walk.paths.get(each.address) for each in walk.samples)
        sorter.note_growth(filter(None, own), paces)
        groups = sorter.groups(walk.samples, walk.paths).values()
        gates = self._gates(groups, paces)
        orphans = [each for each, path in walk.paths.items() if path.state == "lost"]
        if not (gates or orphans):
            return walk
        weights = self._weighing.weigh(gates, [*(each.address for each in walk.samples), *orphans])
        self.readers = {way[-1].address: read for way in gates if (read := way[-1].read_length)}
        grown = {address for address in weights if paces.get(address, 0) > 0}
        detours = self._weighing.paths_again([*self._shared(groups, grown)])
        walk = replace(walk, weights=_with_inner(weights), detours=detours)
        before = {**walk.contents, **(previous.contents if previous else {})}
        return self._rechecked(walk, orphans, before) if orphans else walk

    def walk(
        self,
        samples: Sequence[Sample],
        counts: Counts,
        others: Sequence[int],
        previous: tuple[Walk, Fingerprints | None] | None,
    ) -> Walk:
        """`others` are addresses whose paths go to `other_paths`, and bear on no holder."""
        look = self._look
        first, fingerprints = previous or (None, None)
        probes = self._probes(counts.grown, [*counts.type_gains()])
        probes |= dict.fromkeys(_in_native_containers(first) if first else (), CONTAINER_WEIGHT)
        again = first.samples if first else ()
        stale = fingerprints.stale_pointers(self._is_new) if fingerprints else {}
        self._earlier.forget_blocks()  # the traversal needs the room
        type_offset = look.objects.at.object_type if look.objects else 0
        contents = contents_of(look.memory, look.heap, samples, type_offset)
        own = {*(each.address for each in (*samples, *again)), *probes}
        found_paths = look.paths([*own, *others])
        self.other_paths = {each: found_paths[each] for each in others if each in found_paths}
        paths = {each: path for each, path in found_paths.items() if each in own}
        sampled = {each.address for each in samples}
        found = (each for each in probes if each in paths and each not in sampled)
        samples = [
            *samples,
            *(Sample(x, look.trails[x].nodes[-1].size_bytes, probes[x]) for x in found),
        ]
        paths = self._without_stale(paths, samples, stale)
        walk = Walk(
            start_s=self._start_s,
            end_s=look.time_s,
            counted_s=look.counted_s,
            samples=samples,
            paths=paths,
            paces=self._paces(paths.values()),
            referents=self._referents,
            contents=contents,
        )
        try:
            return self._weighed(walk, first)
        except Unreadable as error:
            if error.cause != "too-large":
                raise
            return walk  # its samples still give an estimate


def for_later(walk: Walk) -> Walk:
    """What the next walk compares itself with. A step's callbacks would keep its look alive."""

    def bare(path: Path) -> Path:
        steps = (replace(step, maker=None, read_length=None) for step in path.steps)
        return path._replace(steps=tuple(steps))

    own = (each.address for each in walk.samples if each.address in walk.paths)
    return replace(
        walk,
        paths={address: bare(walk.paths[address]) for address in own},
        detours={address: bare(path) for address, path in walk.detours.items()},
    )
