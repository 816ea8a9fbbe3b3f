"""A heap walk: one census of a process's blocks, then a traversal from its roots to chosen blocks.

`HeapWalk` decides which roots are tried in which order, so that each block gets the path that a
programmer would recognise. It then turns the scanner's trails (chains of addresses) into paths
(chains of names).
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from memwhy.holder import SHARED, Trait
from memwhy.holders import heap
from memwhy.holders.device_heap import DeviceHeap
from memwhy.holders.heap import BlockKind, HeapScanner, Strength, Trail, TrailNode
from memwhy.holders.objects.device_counters import DeviceCounter, bfc_counter, bfc_vtables
from memwhy.holders.objects.native import SHARED_POINTER, NativePaths
from memwhy.holders.objects.python.bounds import Bounds
from memwhy.holders.objects.python.layouts import Python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.paths import PythonPaths
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.objects.python.shapes import Shapes
from memwhy.holders.objects.python.types import Type
from memwhy.holders.objects.pytorch import STORAGE_IMPL, TENSOR_IMPL, TensorInspector, is_optimizer
from memwhy.holders.paths import NATIVE, Path, Step
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.holders.sources.regions import RegionUse, regions_of

# After this many native blocks in a row, a block is a container's node and not its owner.
MAX_NATIVE_OWNERS = 4
# A container that the job keeps rebuilding can escape any one read, so reads are repeated.
MAX_RESCANS = 8
FULL_RESCAN_ROUND = 3  # in this round, the fields of every object are read again
MAX_RESCANNED_FRAMES = 64
# Fewer unreached samples than this are not worth a rescan: they may just have been freed.
LEAST_MISSING = 8


class HeapWalk:
    """One census of a process, and at most one walk over it.

    The constructor takes the census. Call `paths` or `quick_trails` once, then close `heap`.
    """

    def __init__(
        self,
        memory: Memory,
        libraries: Libraries,
        python: Python | None,
        budget_bytes: int,
        device: int | None = None,
    ) -> None:
        """Take the census, with at most `budget_bytes` of tables. Raises `Unreadable`.

        Given the number of a CUDA `device`, measure the tensors there instead of the host's heap.
        """
        self.memory = memory
        self._regions = regions_of(memory, libraries)
        self.native = NativePaths(memory, libraries)
        self._tensors = TensorInspector(
            memory, lambda at: self.native.step(TrailNode(at, 0, 0)).type
        )
        self.objects = Objects(memory, python) if python else None
        self.roots = Roots(self.objects) if self.objects else None
        self._bounds = Bounds(self.objects) if self.objects else None
        self.bounded: set[int] = set()  # containers with a capacity, which are traversed last
        self.heap = (
            HeapScanner(memory, libraries, budget_bytes)
            if device is None
            else DeviceHeap(memory, libraries, device, budget_bytes)
        )
        self._bfc_vtables = bfc_vtables(libraries)
        self.heap.list_instances(self._bfc_vtables)
        self.python: PythonPaths | None = None
        self.shapes: Shapes | None = None
        if self.objects and self.roots and self._bounds:
            self.shapes = Shapes(self.objects, self.heap.scanner, self._should_list)
            self.python = PythonPaths(self.roots, self._bounds, self.shapes, self.heap)
        self.trails: dict[int, Trail] = {}  # by the address of each block that was looked for
        self._is_quick = False
        self._missed_a_container = False  # true if one was rebuilt faster than it could be read
        began_s = time.monotonic()
        try:
            self.heap.count(self._regions)
        except Unreadable:
            self.heap.close()
            raise
        self.time_s = self.counted_s = (began_s + time.monotonic()) / 2

    def _should_list(self, kind: Type) -> bool:
        """Whether the census should list a type's instances, so that the walk can defer them."""
        return bool(self._bounds and self._bounds.may_have_capacity(kind)) or is_optimizer(kind)

    def device_counters(self) -> list[DeviceCounter]:
        """Return the counters of TensorFlow's GPU allocators. No symbol leads to those allocators,
        so the census finds them by their vtables."""
        found = (bfc_counter(self.memory, each) for each in self.heap.instances(self._bfc_vtables))
        return [each for each in found if each]

    def _rescan_while_missing(self, roots: Roots) -> None:
        """While many samples are unreached, read again the variables that may have been rebound."""
        for round_number in range(MAX_RESCANS):
            if self.heap.spread(Strength.STRONG) < LEAST_MISSING:
                return
            if round_number == FULL_RESCAN_ROUND:
                self.heap.rescan_all()
            self.heap.rescan_changed(Strength.STRONG)
            for frame in roots.frames[:MAX_RESCANNED_FRAMES]:
                self.heap.add_roots_again(frame.slots, frame.locals_end)

    def renew_variables(self) -> None:
        """Read the variables of the running frames and of `__main__` again, with the native blocks
        behind them. A training loop replaces its tensors during the walk."""
        if self.roots and self.objects:
            for frame in self.roots.frames[:MAX_RESCANNED_FRAMES]:
                self.heap.renew(frame.slots, frame.locals_end)
            self.heap.renew(self.objects.own_dict(self.roots.module("__main__")), 0)

    def _python_roots(self, roots: Roots, objects: Objects) -> Iterator[Strength]:
        """Add Python's roots, in the manner of `_roots_by_preference`.

        The order is modules, local variables, deferred registries, bounded containers, and last the
        interpreter's own state.
        """
        if not roots.modules:
            raise Unreadable("gone")  # Python has not started yet, or is shutting down
        for registry in roots.weak_registries():
            self.heap.ignore(registry)
        bounded = (
            self._bounds.containers_among(self.shapes.listed())
            if self._bounds and self.shapes
            else []
        )
        self.bounded = set(bounded)
        for container in bounded:
            self.heap.defer(container)
        # The script's own variables go before the libraries' globals, whose objects can have stale
        # pointers to blocks that a variable now owns.
        is_for_variables = self._is_quick and not isinstance(self.heap, DeviceHeap)
        others = (each for each, name in roots.modules.items() if name != "__main__")
        library_globals = [objects.own_dict(each) for each in others] if is_for_variables else []
        for globals_ in library_globals:
            self.heap.defer(globals_)
        self.heap.add_modules(list(roots.modules))
        # Thread registries and optimizers go later: users know a thread by their own name for it,
        # and a parameter by its model.
        listed = self.shapes.listed() if self.shapes and isinstance(self.heap, DeviceHeap) else []
        optimizers = (each for each in listed if is_optimizer(objects.type_of(each)))
        registries = {*roots.thread_registries(), *optimizers} - self.bounded
        for registry in registries:
            self.heap.defer(registry)
        yield Strength.STRONG
        self.memory.forget()
        for frame in roots.frames:
            self.heap.add_roots(frame.slots, frame.locals_end, True)
            yield Strength.STRONG
        if library_globals:
            yield Strength.INTERIOR
        for deferred in (*library_globals, *registries):
            self.heap.resume(deferred)
        yield Strength.STRONG
        if bounded:
            self.heap.explain_objects()
        for container in bounded:
            self.heap.resume(container)
            yield Strength.STRONG
        if isinstance(self.heap, DeviceHeap):  # no storage is reached without native pointers
            yield Strength.NATIVE
            self.renew_variables()
        elif not self._is_quick:
            self._rescan_while_missing(roots)
        for thread in roots.threads:
            self.heap.add_roots(thread, thread + objects.layout.thread_bytes, True)
        for frame in roots.frames:
            self.heap.add_roots(frame.slots, frame.slots + 8 * frame.slot_count, True)
        for callbacks in roots.exit_callbacks:
            self.heap.add_roots(callbacks, callbacks + 8, True)
        yield Strength.STRONG
        self.heap.explain_objects()
        yield Strength.NATIVE
        if self.heap.spread(Strength.NATIVE) >= LEAST_MISSING:
            self.renew_variables()
            yield Strength.NATIVE

    def _roots_by_preference(self) -> Iterator[Strength]:
        """Add one group of roots at a time, the most meaningful first.

        After each group, yield the weakest kind of pointer that the caller should follow. The
        caller stops iterating once it has reached every wanted block.
        """
        if self.roots and self.objects:
            yield from self._python_roots(self.roots, self.objects)
        if self._is_quick:
            yield Strength.INTERIOR
            return
        for start, end in self.native.data_ranges():
            self.heap.add_roots(start, end)
        yield Strength.INTERIOR
        for _ in range(MAX_RESCANS):
            if self.heap.spread(Strength.INTERIOR) < LEAST_MISSING:
                break
            self.heap.rescan_changed(Strength.INTERIOR)
        for start, end, kind in self._regions:
            if kind == RegionUse.STACK:
                self.heap.add_roots(*self.native.live_part(start, end))
        yield Strength.INTERIOR
        self.heap.add_opaque_roots()
        for start, end in self.native.data_ranges(of_allocators=True):
            self.heap.add_roots(start, end)
        yield Strength.INTERIOR

    def _leading_objects(self, nodes: Sequence[TrailNode]) -> list[int]:
        return [
            node.address for node in takewhile(lambda node: node.kind == BlockKind.OBJECT, nodes)
        ]

    def _extend_steps(
        self, steps: list[Step], nodes: Sequence[TrailNode], index: int
    ) -> tuple[Step, ...]:
        """Return `steps`, followed by the steps for `nodes[index:]`.

        In a run of native blocks, only the first one, containers and C++ classes get a step.
        """
        native_run = 0
        while index < len(nodes):
            node, owner, passed = nodes[index], nodes[index - 1] if index else None, 1
            from_object = owner.address if owner and owner.kind == BlockKind.OBJECT else 0
            if self.python and node.kind == BlockKind.OBJECT:
                own: Step | None = self.python.step(node.address)
                native_run = 0
                if from_object:
                    own, passed = self.python.hop(from_object, self._leading_objects(nodes[index:]))
                steps += filter(None, [own])
            elif not (self.python and from_object and self.python.is_contents(from_object, node)):
                native_run += 1
                has_container = steps and steps[-1].is_native and steps[-1].entries is not None
                if has_container and "::map" in steps[-1].type:
                    native_run = MAX_NATIVE_OWNERS + 1
                if owner and native_run <= MAX_NATIVE_OWNERS:
                    steps += filter(None, [self.native.container_between(owner, node)])
                step = self.native.step(node)
                if native_run == 1 or (step.type != NATIVE and step.type != steps[-1].type):
                    steps.append(step)
            index += passed
        return tuple(steps)

    def _with_tensor_trait(self, steps: tuple[Step, ...], trail: Trail) -> tuple[Step, ...]:
        """Return the steps with a trait on the first tensor, which is the holder's own."""
        kinds = [step.type for step in steps]
        if TENSOR_IMPL not in kinds:
            return steps
        at = kinds.index(TENSOR_IMPL)
        is_below = steps[-1].address != trail.nodes[-1].address
        is_data = kinds[-1] == STORAGE_IMPL and (is_below or isinstance(self.heap, DeviceHeap))
        data_bytes = self.heap.data_bytes(trail.nodes[-1]) if is_data else 0
        trait = self._tensors.trait_of(steps[at].address, data_bytes)
        return *steps[:at], replace(steps[at], trait=trait), *steps[at + 1 :]

    def _unreachable_path(self, trail: Trail) -> Path:
        """Return the path of a block that no root reaches: lost, on a cycle, or else unsure."""
        if self.heap.totals.swapped_pages:
            return Path("unsure", trait="swapped")  # the pointer may be in a swapped page
        if self._missed_a_container or not self.memory.is_whole:
            return Path("unsure")
        nodes = trail.nodes
        if trail.root == heap.NO_ROOT:
            steps = self._extend_steps([], nodes, 0)
            # An object with no type was freed while it was read.
            return Path("lost", steps) if all(step.type for step in steps) else Path("unsure")
        # The same cycle gets the same path, wherever it was entered.
        rounds = (
            self._extend_steps([], [*nodes[at:], *nodes[: at + 1]], 0)
            for at in self._cycle_starts(nodes)
        )
        steps = min(rounds, key=lambda steps: (not steps[0].module, [s.type for s in steps]))
        # A lost native tree or linked list points back to itself too, but is no reference cycle.
        if all(step.is_native and SHARED_POINTER not in step.type for step in steps):
            return Path("lost", (replace(steps[0], address=0),))
        is_gc_off = (
            self.roots and not all(s.is_native for s in steps) and self.roots.is_collector_off()
        )
        return Path("cycle", steps, Trait.COLLECTOR_OFF if is_gc_off else None)

    def _cycle_starts(self, nodes: Sequence[TrailNode]) -> range:
        return range(min(len(nodes), 2 * MAX_NATIVE_OWNERS))

    def _is_kept_alone(self, trail: Trail) -> bool:
        """Whether refcounts show that only a bounded container keeps the block alive.

        A reference that the walk did not find may be native code's, or may have been leaked.
        """
        objects = [node.address for node in trail.nodes if node.kind == BlockKind.OBJECT]
        below = list(takewhile(lambda address: address not in self.bounded, reversed(objects)))
        return len(below) < len(objects) and all(map(self.heap.is_explained, below))

    def _path(self, trail: Trail) -> Path:
        """Turn a trail of addresses into a path of names."""
        if trail.nodes[-1].kind == BlockKind.OPAQUE:
            return Path("unsure", trait="allocator")
        if trail.root in (heap.NO_ROOT, heap.CYCLE):
            return self._unreachable_path(trail)
        objects = self._leading_objects(trail.nodes)
        if self.python and (start := self.python.from_root(trail.root, objects)):
            steps = self._with_tensor_trait(
                self._extend_steps(start[0], trail.nodes, start[1]), trail
            )
            is_shared = any(
                step.capacity is not None for step in steps
            ) and not self._is_kept_alone(trail)
            return Path(
                "kept", self.python.through_output_cache(steps), SHARED if is_shared else None
            )
        is_on_stack = any(a <= trail.root < b and k == RegionUse.STACK for a, b, k in self._regions)
        if not (root := self.native.root(trail.root, is_on_stack)):
            return Path("unsure", trait="allocator")
        container = self.native.container_at(trail.root)
        if container:
            root = replace(container, anchor=root.anchor, maker=root.maker, trait=root.trait)
        return Path("kept", self._extend_steps([root], trail.nodes, 0))

    def quick_trails(self, addresses: Sequence[int]) -> dict[int, Trail]:
        """Return trails to those of the blocks that Python's own roots keep, by address.

        This is a cheaper alternative to `paths`: it skips native roots and lost blocks, and looks
        up no names.
        """
        self._is_quick = True
        self.heap.want(addresses)
        all(map(self.heap.spread, self._roots_by_preference()))
        self.trails = self.trails_to([*filter(self.heap.has_reached_block, addresses)])
        return self.trails

    def paths(self, addresses: Sequence[int]) -> dict[int, Path]:
        """Traverse the heap, and return each block's path by address. A free block has none."""
        self.heap.want(addresses)
        if all(map(self.heap.spread, self._roots_by_preference())):
            missing = self.heap.spread(Strength.INTERIOR)
            self._missed_a_container = (
                missing >= LEAST_MISSING and 2 * self.heap.count_strays() > missing
            )
            self.heap.classify_orphans()
        self.heap.drop_freed()
        self.trails = self.trails_to(addresses)
        self.counted_s = time.monotonic()
        return self.paths_of(self.trails)

    def paths_of(self, trails: Mapping[int, Trail]) -> dict[int, Path]:
        return {address: self._path(trail) for address, trail in trails.items()}

    def trails_to(self, addresses: Sequence[int]) -> dict[int, Trail]:
        """Return the trails that the latest traversal took to these blocks, by address."""
        trails = {address: trail for address in addresses if (trail := self.heap.trail(address))}
        if self.python:
            self.python.prepare(trails.values())
        self.memory.forget()
        return trails

    def type_name(self, address: int) -> str:
        """Return the name to show for the Python type at an address."""
        if not (self.python and self.objects):
            return ""
        module, name = self.python.class_names(self.objects.as_type(address))
        return name if module in ("", "builtins", "__main__") else f"{module}.{name}"
