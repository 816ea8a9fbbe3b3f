"""The Python interface to one census of a process's blocks, and to the traversals over them.

Most methods wrap one function in scan/. walk.py and weighing.py decide the order of the calls.
"""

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
from memwhy.holders.sources.regions import Region, RegionUse
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.tracer.table import LiveSample

# The page cache starts with this many pages, and grows if the budget allows.
CACHE_LINES = (4 << 20) // PAGE_BYTES
MAX_REFERRERS = 64
# The definitions below must match those in scan/.
MAX_STEPS = 64
# The `root` of a trail to a lost block, and to one that only a cycle keeps.
NO_ROOT, CYCLE = 0, 1
# An OPAQUE block is a page that no known allocator explains. A RAW one is no Python object.
BlockKind = IntEnum("BlockKind", "FREE OPAQUE RAW OBJECT", start=0)
# How surely a pointer is a reference. NATIVE leads from a Python object to a raw block, and
# INTERIOR into the middle of a block.
Strength = IntEnum("Strength", "STRONG NATIVE INTERIOR", start=0)


class HeapTotals(ctypes.Structure):
    """`struct totals` in scan/scan.h. `unsure_bytes` are live, but may not be resident."""

    _fields_ = words_struct(
        "blocks", "live_bytes", "free_bytes", "opaque_bytes", "swapped_pages", "unsure_bytes"
    )


class Sample(NamedTuple):
    """A block that was chosen to represent part of the heap."""

    address: int
    size_bytes: int
    weight_bytes: int  # how many bytes it stands for


class TrailNode(NamedTuple):
    """One block on a trail."""

    address: int  # of the object in the block, if there is one
    size_bytes: int
    kind: int


class Trail(NamedTuple):
    """The chain of blocks by which a traversal reached a block, root first.

    `root` is the address of a module or of a pointer, or else NO_ROOT or CYCLE.
    """

    root: int
    nodes: tuple[TrailNode, ...]


class LengthChange(NamedTuple):
    """The length of a container at two censuses."""

    address: int  # of a container
    before: int
    after: int


def _rows(array: Any, count: int, width: int) -> Iterable[tuple[int, ...]]:
    """Split a flat C array into `count` tuples of `width` values."""
    values = array[: width * count]
    return zip(*(values[column::width] for column in range(width)), strict=True)


class HeapScanner:
    """One census of a heap, and the traversals over it.

    Call `count`, then `want`, then the `add_` methods and `spread` in turn, then `trail`. To
    measure retained sizes, go on with `restart`, `close_gate`, the roots again, and `weigh`.
    """

    def __init__(self, memory: Memory, libraries: Libraries, budget_bytes: int) -> None:
        self.scanner = Scanner(memory, budget_bytes, CACHE_LINES)
        self._memory, self._call = memory, self.scanner.call
        # These must outlive the scan, which keeps pointers to their layouts.
        self._allocators = allocators_for(memory, libraries, self.scanner)

    def release_tables(self) -> None:
        """Free every table except those that a later census needs to tell which blocks are new."""
        self._call("walk_release_tables")

    def forget_blocks(self) -> None:
        """After `release_tables`, also free the list of blocks. Container lengths are kept."""
        self._call("walk_forget_blocks")

    def close(self) -> None:
        self.scanner.close()

    def _heap_end(self, region: Region) -> int:
        """Return how far a heap in this region may grow during the walk, or 0 if it is no heap."""
        if region.use not in (RegionUse.HEAP, RegionUse.ANONYMOUS):
            return 0
        return max(each.may_grow_to(region) for each in self._allocators)

    def _count_region(self, region: Region) -> None:
        areas = [(area, each) for each in self._allocators for area in each.areas(region)]
        done, is_heap = region.start, region.use != RegionUse.STACK
        for area, allocator in sorted(areas, key=lambda pair: pair[0]):
            self._call("walk_add_pages", done, area.start, is_heap)
            allocator.add_blocks(area)
            done = area.end
        self._call("walk_add_pages", done, region.end, is_heap)

    def count(self, regions: Sequence[Region]) -> None:
        """Take the census: list every block, and count the objects in them by type."""
        bounds = [x for each in regions for x in (each.start, each.end, self._heap_end(each))]
        finders = [each.page_finder for each in self._allocators if each.page_finder]
        table = (PageFinder * len(finders))(*finders)
        self._call("walk_begin_census", array_of(bounds), len(regions), table, len(finders))
        for allocator in self._allocators:
            allocator.begin(regions)
        for region in regions:
            if region.use != RegionUse.DATA:
                self._count_region(region)
        self._call("walk_end_census")
        for allocator in self._allocators:
            allocator.finish()

    def drop_freed(self) -> None:
        """Mark as free the blocks that have gone to an allocator's cache since the census.

        They are linked to each other there, so one stale pointer would seem to keep them all.
        """
        self._memory.forget()
        for allocator in self._allocators:
            allocator.free_cached_again()

    def list_instances(self, vtables: Iterable[int]) -> None:
        """Have the census list the C++ objects with these vtables. Call this before `count`."""
        for vtable in vtables:
            self._call("walk_list_instances", vtable)

    def instances(self, vtables: Collection[int]) -> list[int]:
        """Return the listed C++ objects that still have one of these vtables."""
        found = self.scanner.listed(Listing.INSTANCES) if vtables else []
        return [each for each in found if self._memory.word(each) in vtables]

    def has_weight(self, address: int) -> bool:
        """Whether a block stands for any of the memory that this census measures."""
        return True

    def host_bytes(self, sample: Sample) -> int:
        """Return the size of a sample's own block in host memory."""
        return sample.size_bytes

    def data_bytes(self, node: TrailNode) -> int:
        """Return how much of the measured memory a block stands for."""
        return node.size_bytes

    def blocks_of(self, samples: Iterable[LiveSample]) -> list[LiveSample]:
        """Return the tracer's samples that a walk can reach, each with its block's address."""
        return [each for each in samples if each.kind in ("block", "object")]

    @property
    def totals(self) -> HeapTotals:
        self._call("walk_totals", byref(totals := HeapTotals()))
        return totals

    def had_block(self, address: int) -> bool:
        """Whether a block that was in use at the census spans the address."""
        return bool(self._call("walk_had_block", address))

    def object_at(self, address: int) -> int:
        """Return the address of the Python object in the block that spans `address`, or 0."""
        return self._call("walk_object_at", address)

    def container_length(self, address: int) -> int | None:
        """Return a container's length at the census, or None if the census did not list it."""
        found = self._call("walk_container_length", address)
        return found - 1 if found else None

    def grown_containers(self, since: "HeapScanner", count: int) -> list[LengthChange]:
        """Return the `count` containers that gained the most entries, largest gain first."""
        rows = (c_int64 * (3 * count))()
        found = self._call("walk_grown_containers", since.scanner.pointer, rows, count)
        return [LengthChange(*row) for row in _rows(rows, found, 3)]

    def new_objects(self, since: "HeapScanner", types: Sequence[int], each: int) -> list[int]:
        """Return up to `each` instances of every type that are new since an earlier census."""
        found = array_of([0] * (len(types) * each))
        self._call(
            "walk_new_objects", since.scanner.pointer, array_of(types), len(types), found, each
        )
        return [address for address in found if address]

    def sample(
        self, count: int, since: "HeapScanner | None", with_opaque: bool = False
    ) -> list[Sample]:
        """Return up to `count` blocks, chosen by size, of those that are new `since` an earlier
        census, or else of all. Their weights add up to an unbiased estimate of those bytes."""
        samples, priorities = (c_uint64 * (3 * count))(), (c_double * count)()
        earlier = since.scanner.pointer if since else None
        self._call("walk_sample", earlier, samples, priorities, count, with_opaque)
        return sorted(Sample(*each) for each in _rows(samples, count, 3) if each[2])

    def want(self, addresses: Sequence[int]) -> None:
        """Set the blocks to find paths to. A traversal stops once it has reached them all."""
        self._call("walk_want", array_of(addresses), len(addresses))

    def add_modules(self, modules: Sequence[int]) -> None:
        """Add Python modules as roots. A global that several share goes to the earliest."""
        self._call("walk_add_modules", array_of(modules), len(modules))

    def add_roots(self, start: int, end: int, are_objects: bool = False) -> None:
        """Add each word in a range as a root. `are_objects` says that they are `PyObject *`."""
        self._call("walk_add_roots", start, end, are_objects)

    def add_roots_again(self, start: int, end: int) -> None:
        """Read a frame's variables again, in case they have been rebound."""
        self._call("walk_add_roots_again", start, end)

    def add_opaque_roots(self) -> None:
        """Add as roots the words in all pages that no known allocator explains."""
        self._call("walk_add_opaque_roots")

    def ignore(self, address: int) -> None:
        """Take a block out of the traversal, so that its pointers keep nothing alive."""
        self._call("walk_ignore", address)

    def defer(self, address: int) -> None:
        """Leave an object's pointers until `resume`, so that other paths to its entries win."""
        self._call("walk_defer", address)

    def resume(self, address: int) -> None:
        self._call("walk_resume", address)

    def spread(self, weakest: Strength) -> int:
        """Follow pointers down to a strength. Return how many wanted blocks are still unreached."""
        return self._call("walk_spread", weakest)

    def rescan_changed(self, weakest: Strength) -> int:
        """Read again the blocks that changed during the traversal, and then `spread`."""
        return self._call("walk_rescan_changed", weakest)

    def renew(self, start: int, end: int) -> None:
        """Read a range of variables again, with the native blocks that their objects have now. If
        `end` is 0, `start` is a dict of variables."""
        self._call("walk_renew", start, end)

    def rescan_all(self) -> None:
        """Read the fields of every reached object again. This can cost as much as a traversal."""
        self._call("walk_rescan_all")

    def count_strays(self) -> int:
        """Count the unreached wanted blocks that freed or newly mapped memory points to."""
        return self._call("walk_count_strays")

    def has_reached(self, address: int) -> bool:
        """Whether the traversal has reached the block that a pointer with this value would keep."""
        return bool(self._call("walk_has_reached", address))

    def has_reached_block(self, address: int) -> bool:
        """Whether the traversal has reached the block that spans an address."""
        return bool(self._call("walk_has_reached_block", address))

    def explain_objects(self) -> None:
        """Mark the unreached objects whose refcounts are fully accounted for by unreached or
        deferred objects. A native pointer to one of them is then ignored as stale."""
        self._call("walk_explain_objects")

    def is_explained(self, address: int) -> bool:
        """Whether `explain_objects` found a pointer for each of this object's references."""
        return bool(self._call("walk_is_explained", address))

    def classify_orphans(self) -> None:
        """Classify the unreached blocks as lost or as kept by a cycle, so that they have trails."""
        self._call("walk_classify_orphans")

    def trail(self, address: int) -> Trail | None:
        """Return how the traversal reached a block, or None if the block is free."""
        root, steps = c_uint64(), (c_uint64 * (3 * MAX_STEPS))()
        count = self._call("walk_path", address, byref(root), steps)
        nodes = tuple(TrailNode(*each) for each in _rows(steps, count, 3))
        return Trail(root.value, nodes) if nodes else None

    def restart(self) -> None:
        """Forget the traversal. The next one goes on until nothing is left to reach."""
        self._call("walk_restart")

    def close_gate(self, address: int, size_bytes: int = 0) -> int:
        """Make the traversal stop at the block at `address`, or with `size_bytes` at that range of
        pointers. Return the number of this gate."""
        return self._call("walk_close_gate", address, size_bytes)

    def weigh(self, gate: int, addresses: Sequence[int]) -> tuple[int, set[int]]:
        """Return the bytes that only a gate leads to, and which of the addresses are in them."""
        flags = (c_bool * len(addresses))()
        size_bytes = self._call("walk_weigh", gate, array_of(addresses), flags, len(addresses))
        return size_bytes, {each for each, flag in zip(addresses, flags, strict=True) if flag}

    def referrers(self, gate: int) -> list[tuple[int, ...]]:
        """Return the objects that point to a gate's block, each with its own parent or 0."""
        pairs = (c_uint64 * (2 * MAX_REFERRERS))()
        return [*_rows(pairs, self._call("walk_referrers", gate, pairs, MAX_REFERRERS), 2)]
