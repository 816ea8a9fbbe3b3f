"""Decodes the heap of jemalloc 5 into slabs.

Each extent of pages has a record (`edata_t`, before 5.3 `extent_t`). All records lie in base
blocks, which begin at multiples of 2 MiB. Each known layout is tried on some of the records.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

from memwhy.holders.allocators.slabs import (
    LEAST_FITTING_SHARE,
    Slab,
    SlabAllocator,
    aligned_addresses,
    records,
    resident_parts,
)
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region
from memwhy.probes.pagemap import PAGE_BYTES

BASE_ALIGNMENT, MAX_BASE_BYTES = 2 << 20, 1 << 32
EXTENT_PAGE_BYTES = 4096  # a build with larger pages has slabs of other sizes, and fits no layout
RECORD_ALIGNMENT_WORDS, BITMAP_OFFSET = 8, 64
# Flags in a record's first word.
IS_SLAB, IS_COMMITTED = 1 << 12, 1 << 13
ACTIVE, UNUSED_STATES = 0, (1, 2, 3)  # dirty, muzzy and retained
LEAST_LARGE_BYTES = 4 * EXTENT_PAGE_BYTES
TRIED_RECORDS, MAX_THREADS, SMALL_BINS = 500, 4096, 36
CACHE_MARK = 0x7A7A7A7A7A7A7A7A  # the first word of a tcache's stacks, from 5.3 on
# `cache_bin_t`. In 5.3 it has the top of its stack, and the low bits of the bottom. Before that, it
# has the number of its blocks, and the bottom.
_BIN, _OLD_BIN = struct.Struct("<Q12xH2x"), struct.Struct("<4xI8xQ")


class _RecordLayout(NamedTuple):
    """The bit positions of three fields in a record's first word, and the step between small size
    classes."""

    state: int
    size_class: int
    free_count: int
    quantum_bytes: int


# For 5.3, and for 5.1 to 5.2. Redis builds its own jemalloc with a quantum of 8 bytes.
_LAYOUTS = [
    _RecordLayout(*bits, quantum) for bits in ((17, 20, 28), (16, 18, 26)) for quantum in (16, 8)
]


class _Extent(NamedTuple):
    """The first three words of an extent's record, and the record's own address."""

    address: int
    bits: int
    first: int  # a large block starts at a random place in its first page
    size_bytes: int

    @property
    def start(self) -> int:
        return self.first - self.first % EXTENT_PAGE_BYTES


@cache
def _class_sizes(quantum_bytes: int) -> list[int]:
    """Return the size of each size class. There are four classes to each doubling."""
    sizes = sorted({8, *range(quantum_bytes, 4 * quantum_bytes + 1, quantum_bytes)})
    while len(sizes) < 256:
        sizes += [sizes[-1] + sizes[-1] // 4 * step for step in (1, 2, 3, 4)]
    return sizes


def _decode(record: _Extent, layout: _RecordLayout) -> Slab | None:
    """Return an extent as a slab. None if its record is out of use, or does not fit the layout."""
    start, end = record.start, record.start + record.size_bytes
    state = record.bits % (1 << layout.size_class) >> layout.state
    if state != ACTIVE:
        return Slab(start, end) if state in UNUSED_STATES else None
    size_bytes = _class_sizes(layout.quantum_bytes)[record.bits >> layout.size_class & 0xFF]
    if record.bits & IS_SLAB:
        blocks, bitmap = record.size_bytes // size_bytes, record.address + BITMAP_OFFSET
        fits = record.size_bytes == math.lcm(size_bytes, EXTENT_PAGE_BYTES)
        return Slab(start, end, start, size_bytes, blocks, bitmap) if fits else None
    fits = size_bytes >= LEAST_LARGE_BYTES and size_bytes / 2 < record.size_bytes < 2 * size_bytes
    is_used = fits and record.bits & IS_COMMITTED
    return Slab(start, end, record.first, end - record.first, 1) if is_used else None


class Jemalloc(SlabAllocator):
    """Finds every jemalloc in a process, with no need for its symbols."""

    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        super().__init__(memory, libraries)
        self._bases: list[Slab] = []
        self._pointers: set[int] = set()  # from base blocks; some lead to threads' caches
        self._possible_caches: list[int] = []  # large blocks that may be a thread's cache

    def _is_anonymous(self, address: int) -> bool:
        return bool((mapping := self.memory.mapping_at(address)) and mapping.is_anonymous)

    def _base_block(self, address: int) -> Slab | None:
        """Return the base block at an address, if there is one. It begins with its size, a link to
        the next, and a record of the space that it has left."""
        size_bytes, following, _, unused, unused_bytes = self.memory.words(address, 5)
        end = address + size_bytes
        is_aligned = not (size_bytes | following) % BASE_ALIGNMENT and size_bytes < MAX_BASE_BYTES
        is_base = is_aligned and address < unused and unused + unused_bytes == end
        return records(address, end) if is_base else None

    def _records(self, base: Slab) -> Iterator[_Extent]:
        """Yield the extents in a base block, and collect its other pointers for `caches`."""
        for address, data in resident_parts(self.memory, base.start, base.end):
            words = memoryview(data).cast("Q")
            others = {each for each in {*words} if PAGE_BYTES < each < 1 << 47 and not each % 8}
            columns = (words[column::RECORD_ALIGNMENT_WORDS] for column in range(3))
            for row, (bits, first, size) in enumerate(zip(*columns, strict=True)):
                is_sized = EXTENT_PAGE_BYTES <= size < 1 << 44 and first % 64 == 0
                if is_sized and self._is_anonymous(first):
                    others.discard(first)
                    place = address + 8 * RECORD_ALIGNMENT_WORDS * row
                    yield _Extent(place, bits, first, size - size % EXTENT_PAGE_BYTES)
            outside = (x for x in others if not any(y.start <= x < y.end for y in self._bases))
            self._pointers.update(filter(self._is_anonymous, outside))

    def _share_fitting(self, small: Sequence[_Extent], layout: _RecordLayout) -> float:
        """Return the share of the slabs whose count of free blocks agrees with their bitmap."""
        fitting = tried = 0
        for record in small:
            slab = _decode(record, layout)
            # A slab that was freed keeps its flag, and loses its size class.
            tried += (record.bits >> layout.size_class & 0xFF) < 64
            if slab and slab.blocks:
                bitmap = self.memory.read(slab.free_bitmap, -(-slab.blocks // 8))
                free_count = record.bits >> layout.free_count & 0x3FF
                fitting += int.from_bytes(bitmap, "little").bit_count() == free_count
        return fitting / max(1, tried)

    def _slab_records(self, bases: Sequence[Slab]) -> list[_Extent]:
        found = (each for base in bases for each in self._records(base) if each.bits & IS_SLAB)
        return [*islice(found, TRIED_RECORDS)]

    def slabs(self, regions: Sequence[Region]) -> Iterator[Slab]:
        addresses = aligned_addresses(regions, BASE_ALIGNMENT)
        self._bases = [*filter(None, map(self._base_block, addresses))]
        # A process may have several jemallocs, such as a preloaded one and Polars' own.
        for base in self._bases:
            tried = self._slab_records([base]) or self._slab_records(self._bases)
            share, layout = max((self._share_fitting(tried, each), each) for each in _LAYOUTS)
            if share >= LEAST_FITTING_SHARE:
                yield base
                for slab in filter(None, (_decode(each, layout) for each in self._records(base))):
                    if slab.first == slab.start and LEAST_LARGE_BYTES <= slab.block_bytes < 1 << 20:
                        self._possible_caches.append(slab.first)
                    yield slab
        yield from self._unmapped() if self._bases else ()

    def _unmapped(self) -> Iterator[Slab]:
        """Yield the gaps where jemalloc may map next, so that a pointer into one is taken for a
        block that was allocated after the census."""
        lowest = self._bases[0].start - MAX_BASE_BYTES
        for below, above in pairwise(self.memory.mappings):
            if below.end < above.start > lowest and above.path != "[stack]":
                yield Slab(max(below.end, above.start - MAX_BASE_BYTES), above.start)

    def _ring(self, link: int) -> Iterator[int]:
        """Yield the links of a doubly linked ring, as long as they point back correctly."""
        for _ in range(MAX_THREADS):
            following = self.memory.word(link)
            if self.memory.word(following + 8) != link:
                return
            yield (link := following)

    def _bin_stacks(self, bins: int) -> list[tuple[int, int]]:
        """Return the filled range of each bin's stack. Empty unless these are a thread's bins."""
        data = self.memory.read(bins, SMALL_BINS * _BIN.size)
        tops = [(top, top + (low - top) % (1 << 16)) for top, low in _BIN.iter_unpack(data)]
        bottoms = [(bottom - 8 * count, bottom) for count, bottom in _OLD_BIN.iter_unpack(data)]
        for stacks in (tops, bottoms):
            steps = (b - a for a, b in pairwise(chain.from_iterable(stacks)))
            if stacks[0][1] < stacks[-1][0] and all(0 <= step < 1 << 16 for step in steps):
                return stacks
        return []

    def caches(self) -> Iterator[tuple[int, int]]:
        """Yield the filled ranges of the threads' caches.

        An arena links its threads' `cache_bin_array_descriptor_t` if it keeps statistics. If not,
        as in Polars, a cache is recognised by its first word, but how full it is stays unknown.
        """
        yield from (
            (each, each) for each in self._possible_caches if self.memory.word(each) == CACHE_MARK
        )
        links: set[int] = set()
        for pointer in islice(self._pointers, MAX_THREADS):
            for link in takewhile(lambda each: each not in links, self._ring(pointer)):
                links.add(link)
                yield from self._bin_stacks(self.memory.word(link + 16))
