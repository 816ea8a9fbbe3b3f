"""Decodes the heap of mimalloc, which CPython and Arrow have built in, into slabs.

mimalloc cuts memory into slices of 64 KiB. A run of slices with blocks of one size is a page, which
has a record (`mi_page_t`).

Version 2 has the records of each 32 MiB segment at its start. Version 3 has arenas in place of
segments, and each record either before its blocks or, from 3.3 on, at the start of the arena.
"""

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from memwhy.holders.allocators.slabs import (
    LEAST_FITTING_SHARE,
    Slab,
    SlabAllocator,
    aligned_addresses,
    records,
    resident_parts,
)
from memwhy.holders.sources.regions import Region

SLICE_BYTES, SEGMENT_ALIGNMENT = 64 << 10, 32 << 20
SEGMENT_SLICES = (512, 1024)
SEGMENT_HEAD_WORDS, RECORD_SIZES = 64, range(72, 136, 8)
LINK_FLAGS = 3
# The kinds of `mi_memid_t`, which says where memory came from: the system, or an arena's slices.
FROM_SYSTEM, FROM_ARENA = (3, 4, 5), (6, 7)
MAX_ARENA_BYTES, MAX_ARENA_HEAD_BYTES, MAX_RECORD_BYTES = 64 << 30, 64 << 20, 192


class _PageLayout(NamedTuple):
    """The offsets in a page's record, in one range of releases."""

    capacity: int  # two bytes for the initialised blocks, then two for all that fit
    free_lists: tuple[int, int, int]
    block_size: int
    block_size_bytes: int
    # The address of the first block, given the record's address and bytes, the start of the page
    # and the size of a block.
    first_block: Callable[[int, bytes, int, int], int]
    memid: int = 0  # the `mi_memid_t`, in version 3


def _field(record: bytes, offset: int, size_bytes: int = 8) -> int:
    return int.from_bytes(record[offset : offset + size_bytes], "little")


def _after_gap(gap: Callable[[int], int]) -> _PageLayout:
    """Return a layout for releases up to 2.1.2, where a page's first block follows a gap that
    depends on the block size. The rule for the gap changed between releases."""
    return _PageLayout(10, (16, 32, 40), 28, 4, lambda _, __, start, size: start + gap(size))


_VERSION_2_LAYOUTS = (
    _PageLayout(10, (16, 24, 56), 40, 8, lambda _, record, *__: _field(record, 48)),
    _after_gap(lambda size: 3 * size if size <= 64 else size if size <= 512 else 0),
    _after_gap(lambda size: 384 if size <= 1024 else 0),
    _after_gap(lambda size: 128 if size <= 1024 else 0),
    _after_gap(lambda size: 0),
)
# For 3.1 to 3.3, and for 3.4.
_VERSION_3_LAYOUTS = (
    _PageLayout(18, (8, 24, 32), 40, 8, lambda _, record, *__: _field(record, 48), 96),
    _PageLayout(18, (8, 24, 32), 40, 8, lambda at, record, *_: at + 8 * _field(record, 48, 4), 88),
)


class _MimallocPage(NamedTuple):
    """A page's range of slices, with its record as yet undecoded."""

    address: int  # of its record
    record: bytes
    start: int
    end: int

    def block_bytes(self, layout: _PageLayout) -> int:
        return _field(self.record, layout.block_size, layout.block_size_bytes)

    def decode(self, layout: _PageLayout) -> Slab | None:
        """Return the page as a slab. None unless its counts and free lists agree with its size."""
        if not (size_bytes := self.block_bytes(layout)):
            return Slab(self.start, self.end)
        blocks, reserved = struct.unpack_from("<HH", self.record, layout.capacity)
        first = layout.first_block(self.address, self.record, self.start, size_bytes)
        if reserved == 1:  # the size of a huge block may not fit its field
            size_bytes = self.end - first
        if not (self.start <= first < self.end and blocks <= reserved):
            return None
        links = [_field(self.record, each) & ~LINK_FLAGS for each in layout.free_lists]
        are_blocks = all(first <= x < self.end and not (x - first) % size_bytes for x in links if x)
        if reserved != (self.end - first) // size_bytes or not are_blocks:
            return None
        lists = (self.address + each for each in layout.free_lists)
        return Slab(self.start, self.end, first, size_bytes, blocks, 0, *lists)


def _best_fit(
    pages: Sequence[_MimallocPage], layouts: Sequence[_PageLayout]
) -> tuple[float, list[Slab], _PageLayout]:
    """Return the share of the pages that fit the best layout, their slabs, and that layout."""
    best: tuple[float, list[Slab], _PageLayout] = 0, [], layouts[0]
    for layout in layouts:
        slabs = [slab for page in pages if (slab := page.decode(layout))]
        if any(slab.blocks for slab in slabs) and len(slabs) > len(best[1]):
            best = len(slabs) / len(pages), slabs, layout
        if best[0] == 1:
            break
    return best


class Mimalloc2(SlabAllocator):
    """Finds version 2's segments by their alignment."""

    def _pages(self, segment: int, table: int, slices: int, stride: int) -> list[_MimallocPage]:
        """Read a segment's table, assuming records of `stride` bytes. Each record begins with its
        number of slices, and the result is empty unless those add up."""
        pages, index = [], self.memory.word(table)  # the segment's own slices come first
        while index < slices:
            address = table + stride * index
            if not 0 < (count := self.memory.word(address)) < 1 << 32:
                return []
            start = segment + index * SLICE_BYTES
            record = self.memory.read(address, stride)
            pages.append(_MimallocPage(address, record, start, start + count * SLICE_BYTES))
            index += count
        return pages if index == slices or len(pages) == 1 else []

    def _tables(self, segment: int) -> Iterator[list[_MimallocPage]]:
        """Yield each plausible reading of a segment's table, whose length is just before it."""
        words = self.memory.words(segment, SEGMENT_HEAD_WORDS)
        for place in range(2, len(words)):
            sizes = (x for x in words[place - 2 : place] if 1 < x <= max(SEGMENT_SLICES))
            if words[place] in (1, 2) and (slices := next(sizes, 0)):
                table = segment + 8 * place
                yield from filter(
                    None, (self._pages(segment, table, slices, x) for x in RECORD_SIZES)
                )

    def slabs(self, regions: Sequence[Region]) -> Iterator[Slab]:
        segments = [*aligned_addresses(regions, SEGMENT_ALIGNMENT)]
        # A segment of full pages fits several layouts, so the partly used pages of all segments
        # vote.
        votes = Counter[tuple[int, _PageLayout]]()
        for pages in (pages for each in segments for pages in self._tables(each)):
            partly_used = [x for x in pages if _field(x.record, 16)][:32]
            for layout in _VERSION_2_LAYOUTS:
                votes[len(pages[0].record), layout] += sum(
                    bool((slab := page.decode(layout)) and slab.blocks) for page in partly_used
                )
        for segment in segments if votes else ():
            for pages in self._tables(segment):
                stride = len(pages[0].record)
                layouts = sorted(_VERSION_2_LAYOUTS, key=lambda each: -votes[stride, each])
                share, slabs, _ = _best_fit(pages, layouts)
                if share >= LEAST_FITTING_SHARE:
                    yield records(segment, pages[0].start)
                    yield from (Slab(segment, pages[-1].end), *slabs)
                    break


class Mimalloc3(SlabAllocator):
    """Finds version 3's arenas and huge pages as the census comes to them."""

    def _memids(self, arena: int, start: int, data: bytes | bytearray) -> Iterator[tuple[int, ...]]:
        """Yield each `mi_memid_t` of this arena in `data`, which was read at `start`: its address,
        and the start and end of its slices."""
        for found in re.finditer(re.escape(arena.to_bytes(8, "little")), data):
            first, count, kind = struct.unpack("<III", self.memory.read(start + found.end(), 12))
            if kind in FROM_ARENA and count:
                begin = arena + first * SLICE_BYTES
                yield start + found.start(), begin, begin + count * SLICE_BYTES

    def _memids_before_blocks(self, arena: int, start: int, end: int) -> Iterator[tuple[int, ...]]:
        """As `_memids`, for releases that keep each record at the start of its page."""
        while start < end:
            head = self.memory.read(start, MAX_RECORD_BYTES)
            found = next((x for x in self._memids(arena, start, head) if x[1] == start), None)
            yield from [found] if found and found[0] > start else ()
            # A page that was freed keeps its record, and others may have taken its later slices.
            is_used = found and found[0] > start and _field(head, 16, 2)
            start = found[2] if found and is_used else start + SLICE_BYTES

    def _arena(self, arena: int, end: int, head_end: int) -> Iterator[Slab]:
        """Yield the slabs of an arena, whose own records end at `head_end`."""
        head = resident_parts(self.memory, arena, head_end)
        memids = [each for part in head for each in self._memids(arena, *part) if each[2] <= end]
        memids = memids or [*self._memids_before_blocks(arena, head_end, end)]
        for layout in _VERSION_3_LAYOUTS:
            addresses = ((memid - layout.memid, *span) for memid, *span in memids)
            pages = [
                _MimallocPage(x, self.memory.read(x, layout.memid), *span) for x, *span in addresses
            ]
            share, _, _ = _best_fit(pages, [layout])
            if share >= LEAST_FITTING_SHARE:
                used = (page.decode(layout) for page in pages if _field(page.record, 16, 2))
                yield from (records(arena, head_end), Slab(arena, end), *filter(None, used))
                return

    def _huge_page(self, address: int) -> Iterator[Slab]:
        """Yield the page at an address, if it was mapped by itself with its record at the start."""
        record = self.memory.read(address, MAX_RECORD_BYTES)
        for layout in _VERSION_3_LAYOUTS:
            base, size_bytes, kind = struct.unpack_from("<QQI", record, layout.memid)
            if kind in FROM_SYSTEM and base <= address < base + size_bytes < 1 << 56:
                page = _MimallocPage(address, record, address, base + size_bytes)
                yield from filter(None, [page.decode(layout) if page.block_bytes(layout) else None])

    def slabs_behind(self, address: int, head: Sequence[int]) -> Iterator[Slab]:
        """Yield the slabs of an arena or a huge page. An arena begins with its own `mi_memid_t`.
        Its number of slices follows, and then the number that its records take."""
        base, size_bytes, kind = head[0], head[1], head[2] & 0xFFFFFFFF
        if kind in FROM_SYSTEM and base <= address < base + size_bytes <= base + MAX_ARENA_BYTES:
            words = self.memory.words(address + 24, 8)
            for slices, own in pairwise(words):
                if own < slices and 0 <= size_bytes - slices * SLICE_BYTES <= SEGMENT_ALIGNMENT:
                    head_end = address + min(own * SLICE_BYTES, MAX_ARENA_HEAD_BYTES)
                    yield from self._arena(address, address + slices * SLICE_BYTES, head_end)
                    return
        elif head[2] >> 16 & 0xFFFFFFFF == 0x10001:  # `capacity` and `reserved` are both one block
            yield from self._huge_page(address)
