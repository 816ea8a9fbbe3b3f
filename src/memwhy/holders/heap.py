"""One census of a process's blocks, and the traversals over them. The loops are in scan/."""

import ctypes
from collections.abc import Collection, Iterable, Sequence
from ctypes import byref, c_bool, c_double, c_int64, c_uint64
from enum import IntEnum
from typing import Any, NamedTuple

from memwhy.holders.allocators import allocators_for
from memwhy.holders.allocators.interface import PageFinder
from memwhy.holders.scanner import Listing, Scanner, array_of, words_struct
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region, Use
from memwhy.probes.tracer.table import LiveSample

CACHE_LINES = 256
MAX_REFERRERS = 64
# Each of these has a twin in scan/.
MAX_STEPS = 64
NO_ROOT, CYCLE = 0, 1
Kind = IntEnum("Kind", "FREE OPAQUE RAW OBJECT", start=0)
Strength = IntEnum("Strength", "STRONG NATIVE INTERIOR", start=0)


class Totals(ctypes.Structure):
    _fields_ = words_struct(
        "blocks", "live_bytes", "free_bytes", "opaque_bytes", "swapped_pages", "unsure_bytes"
    )


class Sample(NamedTuple):
    address: int
    size_bytes: int
    weight_bytes: int  # how many bytes it stands for


class Node(NamedTuple):
    address: int  # of the object in the block, if there is one
    size_bytes: int
    kind: int


class Trail(NamedTuple):
    """Root first. `root` is a module, the address of a word that points, NO_ROOT or CYCLE."""

    root: int
    nodes: tuple[Node, ...]


class LengthChange(NamedTuple):
    address: int  # of a container
    before: int
    after: int


def _rows(array: Any, count: int, width: int) -> Iterable[tuple[int, ...]]:
    values = array[: width * count]
    return zip(*(values[column::width] for column in range(width)), strict=True)


class HeapScanner:
    """The calls come in this order: `count`; `want`; roots and `spread` in turn; `trail`. To weigh
    holders, `restart` follows, then `close_gate`, the roots again, and `weigh`."""

    def __init__(self, memory: Memory, libraries: Libraries, budget_bytes: int) -> None:
        self.scanner = Scanner(memory, budget_bytes, CACHE_LINES)
        self._memory, self._call = memory, self.scanner.call
        # scan/ keeps pointers to their layouts.
        self._allocators = allocators_for(memory, libraries, self.scanner)

    def rest(self) -> None:
        """Frees all but what a later census needs to tell which blocks are new."""
        self._call("walk_rest")

    def forget_blocks(self) -> None:
        """After `rest`, frees all but the lengths of containers."""
        self._call("walk_forget_blocks")

    def close(self) -> None:
        self.scanner.close()

    def _heap_end(self, region: Region) -> int:
        if region.use not in (Use.HEAP, Use.ANONYMOUS):
            return 0
        return max(each.may_grow_to(region) for each in self._allocators)

    def _count_region(self, region: Region) -> None:
        areas = [(area, each) for each in self._allocators for area in each.areas(region)]
        done, is_heap = region.start, region.use != Use.STACK
        for area, allocator in sorted(areas, key=lambda pair: pair[0]):
            self._call("walk_add_pages", done, area.start, is_heap)
            allocator.add_blocks(area)
            done = area.end
        self._call("walk_add_pages", done, region.end, is_heap)

    def count(self, regions: Sequence[Region]) -> None:
        """The census: lists every block, and counts the objects in them."""
        bounds = [x for each in regions for x in (each.start, each.end, self._heap_end(each))]
        finders = [each.page_finder for each in self._allocators if each.page_finder]
        table = (PageFinder * len(finders))(*finders)
        self._call("walk_begin_census", array_of(bounds), len(regions), table, len(finders))
        for allocator in self._allocators:
            allocator.begin(regions)
        for region in regions:
            if region.use != Use.DATA:
                self._count_region(region)
        self._call("walk_end_census")
        for allocator in self._allocators:
            allocator.finish()

    def drop_freed(self) -> None:
        """A block that has gone to an allocator's cache since the census is linked to others there,
        and would seem kept by any stale pointer to one of them."""
        self._memory.forget()
        for allocator in self._allocators:
            allocator.free_cached_again()

    def list_instances(self, vtables: Iterable[int]) -> None:
        """Before `count`, which then notes the C++ objects that begin with one of these."""
        for vtable in vtables:
            self._call("walk_list_instances", vtable)

    def instances(self, vtables: Collection[int]) -> list[int]:
        """Those of the noted objects that still begin with one of these."""
        found = self.scanner.listed(Listing.INSTANCES) if vtables else []
        return [each for each in found if self._memory.word(each) in vtables]

    def has_weight(self, address: int) -> bool:
        """Whether a block stands for any of the memory that this census measures."""
        return True

    def host_bytes(self, sample: Sample) -> int:
        """The size of a sample's own block."""
        return sample.size_bytes

    def data_bytes(self, node: Node) -> int:
        """How much of the measured memory a block stands for."""
        return node.size_bytes

    def blocks_of(self, samples: Iterable[LiveSample]) -> list[LiveSample]:
        """The tracer's samples that the walk can go to, each with the address of its block."""
        return [each for each in samples if each.kind in ("block", "object")]

    @property
    def totals(self) -> Totals:
        self._call("walk_totals", byref(totals := Totals()))
        return totals

    def had_block(self, address: int) -> bool:
        """Whether a block that was in use at the census spans the address."""
        return bool(self._call("walk_had_block", address))

    def object_at(self, address: int) -> int:
        """The Python object in the block that spans the address, or 0."""
        return self._call("walk_object_at", address)

    def container_length(self, address: int) -> int | None:
        """At the census. None if it did not list the container."""
        found = self._call("walk_container_length", address)
        return found - 1 if found else None

    def grown_containers(self, since: "HeapScanner", count: int) -> list[LengthChange]:
        """Those that gained the most entries, in that order."""
        rows = (c_int64 * (3 * count))()
        found = self._call("walk_grown_containers", since.scanner.pointer, rows, count)
        return [LengthChange(*row) for row in _rows(rows, found, 3)]

    def new_objects(self, since: "HeapScanner", types: Sequence[int], each: int) -> list[int]:
        """Up to `each` instances of every type, in blocks that an earlier census had free."""
        found = array_of([0] * (len(types) * each))
        self._call(
            "walk_new_objects", since.scanner.pointer, array_of(types), len(types), found, each
        )
        return [address for address in found if address]

    def sample(
        self, count: int, since: "HeapScanner | None", with_opaque: bool = False
    ) -> list[Sample]:
        """Of the bytes that have come into use since an earlier census, or else of all."""
        samples, priorities = (c_uint64 * (3 * count))(), (c_double * count)()
        earlier = since.scanner.pointer if since else None
        self._call("walk_sample", earlier, samples, priorities, count, with_opaque)
        return sorted(Sample(*each) for each in _rows(samples, count, 3) if each[2])

    def want(self, addresses: Sequence[int]) -> None:
        self._call("walk_want", array_of(addresses), len(addresses))

    def add_modules(self, modules: Sequence[int]) -> None:
        self._call("walk_add_modules", array_of(modules), len(modules))

    def add_roots(self, start: int, end: int, are_objects: bool = False) -> None:
        self._call("walk_add_roots", start, end, are_objects)

    def add_roots_again(self, start: int, end: int) -> None:
        self._call("walk_add_roots_again", start, end)

    def add_opaque_roots(self) -> None:
        self._call("walk_add_opaque_roots")

    def ignore(self, address: int) -> None:
        """Takes a block out of the traversal, so that its pointers keep nothing."""
        self._call("walk_ignore", address)

    def defer(self, address: int) -> None:
        """The object's pointers wait for `resume`, so other paths to what it keeps come first."""
        self._call("walk_defer", address)

    def resume(self, address: int) -> None:
        self._call("walk_resume", address)

    def spread(self, weakest: Strength) -> int:
        """Follows pointers. Returns how many of the wanted blocks are not reached yet."""
        return self._call("walk_spread", weakest)

    def catch_up(self, weakest: Strength) -> int:
        """Reads again where the heap was changing, and returns what `spread` does."""
        return self._call("walk_catch_up", weakest)

    def renew(self, start: int, end: int) -> None:
        """Reads these variables again, and with them the native blocks that their objects have
        now. With no end, `start` is a dict of variables."""
        self._call("walk_renew", start, end)

    def sweep(self) -> None:
        self._call("walk_sweep")

    def count_strays(self) -> int:
        """Of the wanted blocks that are not reached, those that free or new memory points to."""
        return self._call("walk_count_strays")

    def has_reached(self, address: int) -> bool:
        return bool(self._call("walk_has_reached", address))

    def has_reached_block(self, address: int) -> bool:
        """Of the block that spans an address."""
        return bool(self._call("walk_has_reached_block", address))

    def explain_objects(self) -> None:
        self._call("walk_explain_objects")

    def is_explained(self, address: int) -> bool:
        """Whether `explain_objects` found a pointer for each of this object's references."""
        return bool(self._call("walk_is_explained", address))

    def sort_orphans(self) -> None:
        self._call("walk_sort_orphans")

    def trail(self, address: int) -> Trail | None:
        """None if the block is free."""
        root, steps = c_uint64(), (c_uint64 * (3 * MAX_STEPS))()
        count = self._call("walk_path", address, byref(root), steps)
        nodes = tuple(Node(*each) for each in _rows(steps, count, 3))
        return Trail(root.value, nodes) if nodes else None

    def restart(self) -> None:
        """Forgets the traversal. The next one goes on until nothing is left to reach."""
        self._call("walk_restart")

    def close_gate(self, address: int, size_bytes: int = 0) -> int:
        """Stops the traversal at the block at an address, or with a size at that range of
        pointers. Returns the gate's number."""
        return self._call("walk_close_gate", address, size_bytes)

    def weigh(self, gate: int, addresses: Sequence[int]) -> tuple[int, set[int]]:
        """The bytes that only a gate leads to, and those of the addresses that are among them."""
        flags = (c_bool * len(addresses))()
        size_bytes = self._call("walk_weigh", gate, array_of(addresses), flags, len(addresses))
        return size_bytes, {each for each, flag in zip(addresses, flags, strict=True) if flag}

    def referrers(self, gate: int) -> list[tuple[int, ...]]:
        """The objects that were seen to point to a gate's block, each with its own parent or 0."""
        pairs = (c_uint64 * (2 * MAX_REFERRERS))()
        return [*_rows(pairs, self._call("walk_referrers", gate, pairs, MAX_REFERRERS), 2)]
