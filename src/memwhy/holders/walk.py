"""One look at a process: a census of its blocks, then the paths to some of them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from memwhy.holder import SHARED, Trait
from memwhy.holders import heap
from memwhy.holders.device_heap import DeviceHeap
from memwhy.holders.heap import HeapScanner, Kind, Node, Strength, Trail
from memwhy.holders.objects.device_counters import DeviceCounter, bfc_counter, bfc_vtables
from memwhy.holders.objects.native import SHARED_POINTER, NativePaths
from memwhy.holders.objects.python.bounds import Bounds
from memwhy.holders.objects.python.layouts import Python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.paths import PythonPaths
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.objects.python.shapes import Shapes
from memwhy.holders.objects.python.types import Type
from memwhy.holders.objects.pytorch import STORAGE_IMPL, TENSOR_IMPL, Tensors, is_optimizer
from memwhy.holders.paths import NATIVE, Path, Step
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.holders.sources.regions import Use, regions_of

# Further into native memory than this, a block is a container's node and not its owner.
MAX_NATIVE_OWNERS = 4
# A container that is rebuilt without a pause may escape any one reading.
CATCH_UPS, SWEEP_TURN, MAX_FRAMES_AGAIN = 8, 3, 64
# Fewer of the samples may just have been freed.
LEAST_MISSING = 8


class HeapWalk:
    def __init__(
        self,
        memory: Memory,
        libraries: Libraries,
        python: Python | None,
        budget_bytes: int,
        device: int | None = None,
    ) -> None:
        """With the number of a CUDA device, it measures the tensors there in place of the heap."""
        self.memory = memory
        self._regions = regions_of(memory, libraries)
        self.native = NativePaths(memory, libraries)
        self._tensors = Tensors(memory, lambda at: self.native.step(Node(at, 0, 0)).type)
        self.objects = Objects(memory, python) if python else None
        self.roots = Roots(self.objects) if self.objects else None
        self._bounds = Bounds(self.objects) if self.objects else None
        self.bounded: set[int] = set()  # the containers with a capacity that the walk put off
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
        self.trails: dict[int, Trail] = {}  # of the blocks that `paths` found
        self._is_quick = False
        self._has_escaped = False  # a container that was rebuilt faster than it could be read
        began_s = time.monotonic()
        try:
            self.heap.count(self._regions)
        except Unreadable:
            self.heap.close()
            raise
        self.time_s = self.counted_s = (began_s + time.monotonic()) / 2

    def _should_list(self, kind: Type) -> bool:
        return bool(self._bounds and self._bounds.may_have_capacity(kind)) or is_optimizer(kind)

    def device_counters(self) -> list[DeviceCounter]:
        """TensorFlow's, which no symbol leads to."""
        found = (bfc_counter(self.memory, each) for each in self.heap.instances(self._bfc_vtables))
        return [each for each in found if each]

    def _catch_up(self, roots: Roots) -> None:
        """While much is missing, reads again the variables that may have been rebound."""
        for turn in range(CATCH_UPS):
            if self.heap.spread(Strength.STRONG) < LEAST_MISSING:
                return
            if turn == SWEEP_TURN:
                self.heap.sweep()
            self.heap.catch_up(Strength.STRONG)
            for frame in roots.frames[:MAX_FRAMES_AGAIN]:
                self.heap.add_roots_again(frame.slots, frame.locals_end)

    def renew_variables(self) -> None:
        """Of the running frames and the main module, whose tensors may have been replaced."""
        if self.roots and self.objects:
            for frame in self.roots.frames[:MAX_FRAMES_AGAIN]:
                self.heap.renew(frame.slots, frame.locals_end)
            self.heap.renew(self.objects.own_dict(self.roots.module("__main__")), 0)

    def _python_roots(self, roots: Roots, objects: Objects) -> Iterator[Strength]:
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
        # A library's objects have stale pointers to blocks that are now a variable's.
        is_for_variables = self._is_quick and not isinstance(self.heap, DeviceHeap)
        others = (each for each, name in roots.modules.items() if name != "__main__")
        later = [objects.own_dict(each) for each in others] if is_for_variables else []
        for globals_ in later:
            self.heap.defer(globals_)
        self.heap.add_modules(list(roots.modules))
        # Users know a thread by their own name for it, and a parameter by its model.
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
        if later:
            yield Strength.INTERIOR
        for deferred in (*later, *registries):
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
            self._catch_up(roots)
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
        """Adds one class of roots at a time, and says how weak a pointer to follow after it."""
        if self.roots and self.objects:
            yield from self._python_roots(self.roots, self.objects)
        if self._is_quick:
            yield Strength.INTERIOR
            return
        for start, end in self.native.data_ranges():
            self.heap.add_roots(start, end)
        yield Strength.INTERIOR
        for _ in range(CATCH_UPS):
            if self.heap.spread(Strength.INTERIOR) < LEAST_MISSING:
                break
            self.heap.catch_up(Strength.INTERIOR)
        for start, end, kind in self._regions:
            if kind == Use.STACK:
                self.heap.add_roots(*self.native.live_part(start, end))
        yield Strength.INTERIOR
        self.heap.add_opaque_roots()
        for start, end in self.native.data_ranges(of_allocators=True):
            self.heap.add_roots(start, end)
        yield Strength.INTERIOR

    def _objects_from(self, nodes: Sequence[Node]) -> list[int]:
        return [node.address for node in takewhile(lambda node: node.kind == Kind.OBJECT, nodes)]

    def _follow(self, steps: list[Step], nodes: Sequence[Node], index: int) -> tuple[Step, ...]:
        """Adds the nodes from `index` on. Of a run of native blocks, few are worth a step."""
        run = 0
        while index < len(nodes):
            node, owner, passed = nodes[index], nodes[index - 1] if index else None, 1
            from_object = owner.address if owner and owner.kind == Kind.OBJECT else 0
            if self.python and node.kind == Kind.OBJECT:
                own: Step | None = self.python.step(node.address)
                run = 0
                if from_object:
                    own, passed = self.python.hop(from_object, self._objects_from(nodes[index:]))
                steps += filter(None, [own])
            elif not (self.python and from_object and self.python.is_contents(from_object, node)):
                run += 1
                has_container = steps and steps[-1].is_native and steps[-1].entries is not None
                if has_container and "::map" in steps[-1].type:
                    run = MAX_NATIVE_OWNERS + 1
                if owner and run <= MAX_NATIVE_OWNERS:
                    steps += filter(None, [self.native.container_between(owner, node)])
                step = self.native.step(node)
                if run == 1 or (step.type != NATIVE and step.type != steps[-1].type):
                    steps.append(step)
            index += passed
        return tuple(steps)

    def _with_tensor_trait(self, steps: tuple[Step, ...], trail: Trail) -> tuple[Step, ...]:
        """Of the first tensor on the path, which is the one that the holder has."""
        kinds = [step.type for step in steps]
        if TENSOR_IMPL not in kinds:
            return steps
        at = kinds.index(TENSOR_IMPL)
        is_below = steps[-1].address != trail.nodes[-1].address
        is_data = kinds[-1] == STORAGE_IMPL and (is_below or isinstance(self.heap, DeviceHeap))
        data_bytes = self.heap.data_bytes(trail.nodes[-1]) if is_data else 0
        trait = self._tensors.trait_of(steps[at].address, data_bytes)
        return *steps[:at], replace(steps[at], trait=trait), *steps[at + 1 :]

    def _orphan(self, trail: Trail) -> Path:
        if self.heap.totals.swapped_pages:
            return Path("unsure", trait="swapped")  # the pointer may be in one of those
        if self._has_escaped or not self.memory.is_whole:
            return Path("unsure")
        nodes = trail.nodes
        if trail.root == heap.NO_ROOT:
            steps = self._follow([], nodes, 0)
            # An object with no type was freed while it was read.
            return Path("lost", steps) if all(step.type for step in steps) else Path("unsure")
        # The same cycle gets the same path, wherever it was entered.
        rounds = (
            self._follow([], [*nodes[at:], *nodes[: at + 1]], 0) for at in self._starts(nodes)
        )
        steps = min(rounds, key=lambda steps: (not steps[0].module, [s.type for s in steps]))
        # A lost tree or list of native blocks points back to itself too.
        if all(step.is_native and SHARED_POINTER not in step.type for step in steps):
            return Path("lost", (replace(steps[0], address=0),))
        is_off = (
            self.roots and not all(s.is_native for s in steps) and self.roots.is_collector_off()
        )
        return Path("cycle", steps, Trait.COLLECTOR_OFF if is_off else None)

    def _starts(self, nodes: Sequence[Node]) -> range:
        return range(min(len(nodes), 2 * MAX_NATIVE_OWNERS))

    def _is_kept_alone(self, trail: Trail) -> bool:
        """Whether the reference counts show that nothing but a bounded container keeps the block.
        Another reference may be native code's, or one that was never released."""
        objects = [node.address for node in trail.nodes if node.kind == Kind.OBJECT]
        below = list(takewhile(lambda address: address not in self.bounded, reversed(objects)))
        return len(below) < len(objects) and all(map(self.heap.is_explained, below))

    def _path(self, trail: Trail) -> Path:
        if trail.nodes[-1].kind == Kind.OPAQUE:
            return Path("unsure", trait="allocator")
        if trail.root in (heap.NO_ROOT, heap.CYCLE):
            return self._orphan(trail)
        objects = self._objects_from(trail.nodes)
        if self.python and (start := self.python.from_root(trail.root, objects)):
            steps = self._with_tensor_trait(self._follow(start[0], trail.nodes, start[1]), trail)
            is_shared = any(
                step.capacity is not None for step in steps
            ) and not self._is_kept_alone(trail)
            return Path(
                "kept", self.python.through_output_cache(steps), SHARED if is_shared else None
            )
        is_on_stack = any(a <= trail.root < b and k == Use.STACK for a, b, k in self._regions)
        if not (root := self.native.root(trail.root, is_on_stack)):
            return Path("unsure", trait="allocator")
        container = self.native.container_at(trail.root)
        if container:
            root = replace(container, anchor=root.anchor, maker=root.maker, trait=root.trait)
        return Path("kept", self._follow([root], trail.nodes, 0))

    def quick_trails(self, addresses: Sequence[int]) -> dict[int, Trail]:
        """In place of `paths`. It finds only what Python's own roots keep, and names nothing."""
        self._is_quick = True
        self.heap.want(addresses)
        all(map(self.heap.spread, self._roots_by_preference()))
        self.trails = self.trails_to([*filter(self.heap.has_reached_block, addresses)])
        return self.trails

    def paths(self, addresses: Sequence[int]) -> dict[int, Path]:
        """The walk, which a look makes once. A block that is free has no path."""
        self.heap.want(addresses)
        if all(map(self.heap.spread, self._roots_by_preference())):
            missing = self.heap.spread(Strength.INTERIOR)
            self._has_escaped = missing >= LEAST_MISSING and 2 * self.heap.count_strays() > missing
            self.heap.sort_orphans()
        self.heap.drop_freed()
        self.trails = self.trails_to(addresses)
        self.counted_s = time.monotonic()
        return self.paths_of(self.trails)

    def paths_of(self, trails: Mapping[int, Trail]) -> dict[int, Path]:
        return {address: self._path(trail) for address, trail in trails.items()}

    def trails_to(self, addresses: Sequence[int]) -> dict[int, Trail]:
        trails = {address: trail for address in addresses if (trail := self.heap.trail(address))}
        if self.python:
            self.python.prepare(trails.values())
        self.memory.forget()
        return trails

    def type_name(self, address: int) -> str:
        if not (self.python and self.objects):
            return ""
        module, name = self.python.class_names(self.objects.as_type(address))
        return name if module in ("", "builtins", "__main__") else f"{module}.{name}"
