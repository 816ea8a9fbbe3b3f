"""A look's second traversal, which stops at each holder and so shows what only that retains."""

from collections.abc import Iterable, Sequence
from itertools import chain

from memwhy.holders.evidence import Weight
from memwhy.holders.heap import Strength
from memwhy.holders.objects.python.limits import Limits
from memwhy.holders.paths import Path, Step, name_of
from memwhy.holders.walk import HeapWalk


class Weighing:
    """It follows the look's `paths`."""

    def __init__(self, look: HeapWalk) -> None:
        self._look, self._heap = look, look.heap

    def _reach_all_but(self, gates: Sequence[Step]) -> list[int]:
        """Traverses the heap again, and stops at the gates. Returns their numbers.

        Stacks and opaque memory are no roots here: their stale pointers would make weights vary.
        """
        self._heap.restart()
        numbers = [self._heap.close_gate(each.address, each.size_bytes) for each in gates]
        bounded = self._look.bounded - {each.address for each in gates}
        for container in bounded:
            self._heap.defer(container)
        if roots := self._look.roots:
            for registry in roots.weak_registries():
                self._heap.ignore(registry)
            self._heap.add_modules(list(roots.modules))
            for frame in roots.running_frames():
                self._heap.add_roots(frame.slots, frame.locals_end, True)
            self._heap.spread(Strength.STRONG)
            self._heap.explain_objects()
            self._heap.spread(Strength.NATIVE)
        if any(each.is_native for each in gates):
            for start, end in self._look.native.data_ranges():
                self._heap.add_roots(start, end)
            self._heap.spread(Strength.INTERIOR)
        # One that is not reached lies behind a gate, and its entries count for that.
        for container in [each for each in bounded if not self._heap.has_reached(each)]:
            self._heap.resume(container)
        return numbers

    def _limit(self, way: Sequence[Step], gate: int) -> int | None:
        step = way[-1]
        if (
            not self._look.objects
            or step.is_native
            or step.entries is None
            or step.capacity is not None
        ):
            return None
        owners = [each.address for each in way[-2:-1]]
        owners += chain.from_iterable(self._heap.referrers(gate))
        return Limits(self._look.objects).of(step.address, owners)

    def weigh(self, ways: Sequence[tuple[Step, ...]], samples: Sequence[int]) -> dict[int, Weight]:
        """What only the last step of each way leads to, up to the next such step.
        What a bounded container shares with one of them counts for that one."""
        gates = [way[-1] for way in ways]
        numbers = self._reach_all_but(gates)
        addresses = [*samples, *(each.address for each in gates)]
        weights = {}
        for way, number in zip(ways, numbers, strict=True):
            size_bytes, retained = self._heap.weigh(number, addresses)
            limit = self._limit(way, number)
            weights[way[-1].address] = Weight(name_of(way), size_bytes, frozenset(retained), limit)
        return weights

    def is_reached(self, sample: int) -> bool:
        return self._heap.has_reached(self._look.trails[sample].nodes[-1].address)

    def paths_again(self, samples: Sequence[int]) -> dict[int, Path]:
        """To those of the samples that the second traversal has reached."""
        paths = self._look.paths_of(self._look.trails_to([*filter(self.is_reached, samples)]))
        return {address: path for address, path in paths.items() if path.state == "kept"}

    def open_gates(self, gates: Iterable[int]) -> None:
        """After `weigh`, lets the second traversal go on to all that it left out."""
        for address in {*gates, *self._look.bounded}:
            self._heap.resume(address)
        self._heap.spread(Strength.NATIVE)
        for start, end in self._look.native.data_ranges():
            self._heap.add_roots(start, end)
        self._heap.spread(Strength.INTERIOR)
