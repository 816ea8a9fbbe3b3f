"""Measures the retained size of holders, with a second traversal of a heap.

The traversal stops at each holder, which is called a gate here. Whatever it cannot reach without
passing a gate is retained by that gate. scan/weigh.c has the loops.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from memwhy.holders.evidence import RetainedSize
from memwhy.holders.heap import Strength
from memwhy.holders.objects.python.limits import LimitFinder
from memwhy.holders.paths import Path, Step, name_of
from memwhy.holders.walk import HeapWalk
from memwhy.probes.code import sources
from memwhy.probes.code.evictions import eviction_limit


class Weighing:
    """The second traversal of a walk. Use it after the walk's `paths` or `quick_trails`."""

    def __init__(self, walk: HeapWalk) -> None:
        self._walk, self._heap = walk, walk.heap

    def _reach_all_but(self, gates: Sequence[Step]) -> list[int]:
        """Traverse the heap again, stopping at the gates, and return their numbers.

        Stacks and opaque memory are not roots here: their stale pointers would make sizes vary.
        """
        self._heap.restart()
        numbers = [self._heap.close_gate(each.address, each.size_bytes) for each in gates]
        bounded = self._walk.bounded - {each.address for each in gates}
        for container in bounded:
            self._heap.defer(container)
        if roots := self._walk.roots:
            for registry in roots.weak_registries():
                self._heap.ignore(registry)
            self._heap.add_modules(list(roots.modules))
            for frame in roots.running_frames():
                self._heap.add_roots(frame.slots, frame.locals_end, True)
            self._heap.spread(Strength.STRONG)
            self._heap.explain_objects()
            self._heap.spread(Strength.NATIVE)
        if any(each.is_native for each in gates):
            for start, end in self._walk.native.data_ranges():
                self._heap.add_roots(start, end)
            self._heap.spread(Strength.INTERIOR)
        # An unreached bounded container lies behind a gate, so its entries count for that gate.
        for container in [each for each in bounded if not self._heap.has_reached(each)]:
            self._heap.resume(container)
        return numbers

    def _limit_in_source(self, step: Step) -> int | None:
        """Return the length at which the module that named a container evicts from it."""
        file, root = step.maker() if step.maker else None, self._walk.memory.local_path("/")
        if not (file and file.endswith(".py") and (version := sources.version_of(root, file))):
            return None
        limit = eviction_limit(
            sources.python_text(root + file, version), step.link.rpartition(".")[2]
        )
        return limit if limit and (step.entries or 0) <= limit + 1 else None

    def _inferred_limit(self, route: Sequence[Step], gate: int) -> int | None:
        """Return the limit that an attribute or the code gives a container with no capacity."""
        step = route[-1]
        if (
            not self._walk.objects
            or step.is_native
            or step.entries is None
            or step.capacity is not None
        ):
            return None
        owners = [each.address for each in route[-2:-1]]
        owners += chain.from_iterable(self._heap.referrers(gate))
        return LimitFinder(self._walk.objects).of(step.address, owners) or self._limit_in_source(
            step
        )

    def weigh(
        self, routes: Sequence[tuple[Step, ...]], samples: Sequence[int]
    ) -> dict[int, RetainedSize]:
        """Return, by address, what only the last step of each route retains.

        Each size ends at the next such step. Blocks that a holder shares with a bounded container
        count for the holder. Each result also says which of the `samples` it retains.
        """
        gates = [route[-1] for route in routes]
        numbers = self._reach_all_but(gates)
        addresses = [*samples, *(each.address for each in gates)]
        weights = {}
        for route, number in zip(routes, numbers, strict=True):
            size_bytes, retained = self._heap.weigh(number, addresses)
            limit = self._inferred_limit(route, number)
            weights[route[-1].address] = RetainedSize(
                name_of(route), size_bytes, frozenset(retained), limit
            )
        return weights

    def is_reached(self, sample: int) -> bool:
        """Whether the second traversal reached a sample without passing a gate."""
        return self._heap.has_reached(self._walk.trails[sample].nodes[-1].address)

    def paths_again(self, samples: Sequence[int]) -> dict[int, Path]:
        """Return the second traversal's paths to those of the samples that it reached."""
        paths = self._walk.paths_of(self._walk.trails_to([*filter(self.is_reached, samples)]))
        return {address: path for address, path in paths.items() if path.state == "kept"}

    def open_gates(self, gates: Iterable[int]) -> None:
        """After `weigh`, let the second traversal go on to everything that it left out."""
        for address in {*gates, *self._walk.bounded}:
            self._heap.resume(address)
        self._heap.spread(Strength.NATIVE)
        for start, end in self._walk.native.data_ranges():
            self._heap.add_roots(start, end)
        self._heap.spread(Strength.INTERIOR)
