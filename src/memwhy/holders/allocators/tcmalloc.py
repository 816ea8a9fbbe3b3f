"""Decodes the heap of gperftools' tcmalloc into slabs.

Its globals have a table of block sizes, and the root of a two-level map from each page to the
record of its span. Google's newer TCMalloc has neither, and stays opaque.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from memwhy.holders.allocators.glibc import MAX_BRK_GROWTH_BYTES
from memwhy.holders.allocators.slabs import Slab, SlabAllocator, resident_parts
from memwhy.holders.sources.libraries import Libraries, LoadedLibrary
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region, RegionUse
from memwhy.probes.pagemap import PAGE_BYTES

# The table of size classes always begins with these.
_FIRST_SIZES = struct.pack("<10i", 0, 8, 16, 32, 48, 64, 80, 96, 112, 128)
MAX_CLASSES, MAX_DATA_BYTES = 128, 64 << 20
ADDRESS_BITS, PAGE_SHIFTS = 48, (13, 15, 16, 18)  # it can be built with larger pages
# The map's root has a pointer for each 2 GiB of addresses, so its pages are nearly all zeros.
MOST_LEAVES_IN_PAGE = 128
TRIED_SPANS = 8
_SPAN = struct.Struct("<QQ24xHBB")  # first page, pages, blocks in use, size class, location
# A thread's cache begins with a free list for each class: its first block, length and block size.
_FREE_LIST = struct.Struct("<QI12xi4x")
CACHE_WORDS, MAX_THREADS = 600, 4096
FREE_LIST_OFFSET, LOCATION_BITS, IN_USE = 32, 3, 0


class _Leaf(NamedTuple):
    """The part of the page map for one range of pages."""

    address: int
    page_shift: int

    @property
    def entries(self) -> int:
        return 1 << (ADDRESS_BITS - self.page_shift + 1) // 2


class Tcmalloc(SlabAllocator):
    """Finds tcmalloc in its own library, or linked into the program."""

    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        super().__init__(memory, libraries)
        self._sizes_by_library: dict[LoadedLibrary, list[int]] = {}  # of each that has tcmalloc

    def _is_pointer(self, word: int) -> bool:
        return bool(
            word % 8 == 0 and (mapping := self.memory.mapping_at(word)) and mapping.is_anonymous
        )

    def _globals(self, library: LoadedLibrary) -> Iterator[tuple[int, bytearray]]:
        for start, end in library.data:
            yield from resident_parts(self.memory, start, min(end, start + MAX_DATA_BYTES))

    def _class_sizes(self, library: LoadedLibrary) -> list[int]:
        """Return the block size of each class. Empty unless the library contains tcmalloc."""
        for address, data in self._globals(library):
            if (place := data.find(_FIRST_SIZES)) >= 0:
                sizes = memoryview(self.memory.read(address + place, 4 * MAX_CLASSES)).cast("i")
                return [0, *(b for _, b in takewhile(lambda x: x[0] < x[1], pairwise(sizes)))]
        return []

    def _is_span_of(self, leaf: _Leaf, span: int) -> bool:
        """Whether a span's first page maps back to it. The map keeps stale entries inside free
        spans, but none for a span's first page."""
        first_page, pages = self.memory.words(span, 2)
        if not (0 < pages < 1 << 32 and self.memory.mapping_at(first_page << leaf.page_shift)):
            return False
        return self.memory.word(leaf.address + 8 * (first_page % leaf.entries)) == span

    def _entries(self, start: int, count: int) -> Iterator[int]:
        """Yield the distinct pointers among `count` entries of a leaf."""
        seen = {0}
        for address, data in resident_parts(self.memory, start, start + 8 * count, 1):
            new = {*memoryview(data).cast("Q")[max(0, start - address) // 8 :]} - seen
            seen |= new
            yield from sorted(new)

    def _spans(self, leaf: _Leaf) -> Iterator[int]:
        return (x for x in self._entries(leaf.address, leaf.entries) if self._is_span_of(leaf, x))

    def _leaves(self, library: LoadedLibrary) -> Iterator[_Leaf]:
        """Yield the leaves of the page map, by trying the pointers in a library's sparse pages."""
        pointers: set[int] = set()
        for _, data in self._globals(library):
            for page in range(0, len(data), PAGE_BYTES):
                words = {*memoryview(data)[page : page + PAGE_BYTES].cast("Q")}
                pointers |= words if len(words) <= MOST_LEAVES_IN_PAGE else set()
        for pointer in pointers:
            if self._is_pointer(pointer):
                leaves = [_Leaf(pointer, shift) for shift in PAGE_SHIFTS]
                tried = [*islice(self._entries(pointer, leaves[0].entries), TRIED_SPANS)]
                fitting = (x for x in leaves if any(self._is_span_of(x, span) for span in tried))
                yield from islice(fitting, 1)

    def _slab(self, span: int, page_shift: int, sizes: Sequence[int]) -> Slab | None:
        """Return a span as a slab, or None if its record is inconsistent."""
        first_page, pages, used, size_class, location = _SPAN.unpack(
            self.memory.read(span, _SPAN.size)
        )
        start, end = first_page << page_shift, first_page + pages << page_shift
        if location & LOCATION_BITS != IN_USE:
            return Slab(start, end)
        if not size_class:
            return Slab(start, end, start, end - start, 1)
        if size_class >= len(sizes) or used > (blocks := (end - start) // sizes[size_class]):
            return None
        return Slab(start, end, start, sizes[size_class], blocks, free_list=span + FREE_LIST_OFFSET)

    def slabs(self, regions: Sequence[Region]) -> Iterator[Slab]:
        for library in filter(None, [*self.libraries.named("tcmalloc"), self.libraries.program()]):
            if not (sizes := self._class_sizes(library)):
                continue
            self._sizes_by_library[library] = sizes
            for leaf in self._leaves(library):
                slabs = (self._slab(span, leaf.page_shift, sizes) for span in self._spans(leaf))
                yield from filter(None, slabs)
            # tcmalloc grows with `brk`, so a block above that heap is one that it allocated after
            # the census.
            for _, end, use in regions:
                if use == RegionUse.HEAP:
                    above = (each.start for each in self.memory.mappings if each.start >= end)
                    yield Slab(end, min([end + MAX_BRK_GROWTH_BYTES, *above]))

    def _thread_caches(
        self, pointers: set[int], sizes: list[int]
    ) -> Iterator[tuple[int, int, int]]:
        """Yield the free lists of every thread's cache. One of `pointers`, from the globals, leads
        to a cache, and each cache links to the next after its lists."""
        seen, known = set(pointers), 0
        while pointers and known < MAX_THREADS:
            cache = pointers.pop()
            if [self.memory.signed(cache + _FREE_LIST.size * x + 24, 4) for x in (2, 3)] == sizes[
                2:4
            ]:
                lists = _FREE_LIST.iter_unpack(
                    self.memory.read(cache, _FREE_LIST.size * len(sizes))
                )
                yield from ((first, 0, length) for first, length, _ in lists if length)
                rest = self.memory.words(cache, CACHE_WORDS)[4 * len(sizes) :]
                pointers |= {*filter(self._is_pointer, rest)} - seen
                seen, known = seen | pointers, known + 1

    def chains(self) -> Iterator[tuple[int, int, int]]:
        for library, sizes in self._sizes_by_library.items():
            parts = (memoryview(data).cast("Q") for _, data in self._globals(library))
            pairs = {pair for words in parts for pair in pairwise(words) if pair[0]}
            yield from self._thread_caches({a for a, _ in pairs if self._is_pointer(a)}, sizes)
            # Batches in the transfer cache. A program's own globals may look like those, so only a
            # library's are searched.
            if library is not self.libraries.program():
                yield from ((a, b, 0) for a, b in pairs if a != b and self._is_pointer(b))
