"""Finds the heaps and arenas of glibc's malloc. scan/chunks.c then reads every chunk header.

libc exports no symbol for any of this. So heaps are found by their alignment, the main arena by the
pattern of its empty bins, and the other arenas through the main one.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from ctypes import byref
from functools import cached_property

from memwhy.holders.allocators.interface import Allocator, Area, PageFinder
from memwhy.holders.scanner import Scanner, words_struct
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region, RegionUse
from memwhy.probes.pagemap import PAGE_BYTES

GRAIN, HEADER_BYTES, LEAST_CHUNK_BYTES = 16, 16, 32
# The size of an arena, `struct malloc_state`. glibc 2.43 has no fastbins.
BYTES_WITH_FASTBINS, BYTES_WITHOUT_FASTBINS = 2200, 2112
FASTBINS_OFFSET, FASTBINS = 16, 10
# The distances from an arena's end to its last bin and to `next` are the same in every release.
LAST_BIN_FROM_END, NEXT_FROM_END = 72, 40
MAX_ARENAS, MAX_DATA_BYTES = 4096, 256 << 10
# An arena's heaps are 64 MiB apart, or 8 MiB with `glibc.malloc.hugetlb=2`.
HEAP_BYTES, LEAST_HEAP_ALIGNMENT = 64 << 20, 8 << 20
# The size of `heap_info`, which differs between releases.
HEAP_HEADER_SIZES = (32, 48)
# A larger mapping is some runtime's reservation, and is not searched for heaps past this.
MAX_SEARCHED_BYTES = 64 << 30
# The main heap is assumed to grow by at most this much during a walk.
MAX_BRK_GROWTH_BYTES = 1 << 30
_LIBC = re.compile(r"libc(\.so\.6|-2\.\d+\.so)( \(deleted\))?")


class ChunkLayout(ctypes.Structure):
    """`struct chunk_layout` in scan/scan.h."""

    _fields_ = words_struct(
        *("header_bytes", "size_offset", "least_bytes", "flag_bits"),
        *("previous_in_use", "is_mapped", "has_huge_pages", "link_shift"),
    )


class TcacheLayout(ctypes.Structure):
    """`struct tcache_layout` in scan/free_lists.c. A thread's cache is itself a chunk: a count for
    each bin, and then each bin's first entry."""

    _fields_ = words_struct("chunk_bytes", "bins", "exact_bins", "count_bytes", "counts_room")


CHUNKS = ChunkLayout(
    header_bytes=HEADER_BYTES,
    size_offset=8,
    least_bytes=LEAST_CHUNK_BYTES,
    flag_bits=7,
    previous_in_use=1,
    is_mapped=2,
    has_huge_pages=1,  # in a mapped chunk's first word, from 2.43 on
    link_shift=12,  # from 2.32 on, a link is XORed with its own address shifted right by this
)
TCACHES = (
    TcacheLayout(0x250, 64, 64, count_bytes=1),  # up to 2.29
    TcacheLayout(0x290, 64, 64, count_bytes=2),  # up to 2.41
    TcacheLayout(0x300, 76, 64, count_bytes=2, counts_room=True),
)


class Glibc(Allocator):
    """glibc's malloc: the main heap, the heaps of other arenas, and chunks with own mappings."""

    def __init__(self, memory: Memory, scanner: Scanner) -> None:
        super().__init__(memory, scanner)
        self.page_finder = PageFinder.of(CHUNKS, "claim_mapped_chunk", "chunk_end")
        self._heaps: list[Area] = []

    def _arena_bytes(self, arena: int) -> int:
        """Return the size of an arena. Its last bin shows which layout it has: no chunk is large
        enough for that bin, so it always points to its own header."""
        last_bin = arena + BYTES_WITH_FASTBINS - LAST_BIN_FROM_END
        has_fastbins = self.memory.words(last_bin, 2) == (last_bin - HEADER_BYTES,) * 2
        return BYTES_WITH_FASTBINS if has_fastbins else BYTES_WITHOUT_FASTBINS

    def _heap_starting_at(self, start: int, end: int) -> Area | None:
        """Return the heap of a secondary arena, if a valid `heap_info` is at `start`."""
        arena, previous, size, usable_size = self.memory.words(start, 4)
        header_bytes = arena % LEAST_HEAP_ALIGNMENT  # an arena follows its first heap's header
        is_sized = 0 < size <= usable_size <= HEAP_BYTES and size % PAGE_BYTES == 0
        if header_bytes not in HEAP_HEADER_SIZES or previous % LEAST_HEAP_ALIGNMENT or not is_sized:
            return None
        first = start + header_bytes + (0 if previous else self._arena_bytes(arena))
        first += -first % GRAIN
        return Area(start, min(start + usable_size, end), first, min(start + size, end))

    def areas(self, region: Region) -> Iterator[Area]:
        if region.use == RegionUse.HEAP:
            # Else it is tcmalloc's.
            if not self.scanner.call("walk_has_slabs", region.start, region.end):
                yield Area(region.start, region.end, region.start, region.end)
            return
        first = region.start + -region.start % LEAST_HEAP_ALIGNMENT
        done = region.start
        for start in range(
            first, min(region.end, first + MAX_SEARCHED_BYTES), LEAST_HEAP_ALIGNMENT
        ):
            if start >= done and (heap := self._heap_starting_at(start, region.end)):
                done = heap.end
                yield heap

    def add_blocks(self, area: Area) -> None:
        self.scanner.call("walk_add_chunks", byref(CHUNKS), area.first, area.top)
        self._heaps.append(area)

    def may_grow_to(self, region: Region) -> int:
        if region.use == RegionUse.HEAP:
            return region.end + MAX_BRK_GROWTH_BYTES
        return region.end + (-region.end % HEAP_BYTES if region.use == RegionUse.ANONYMOUS else 0)

    @cached_property
    def variables(self) -> tuple[int, tuple[int, ...]]:
        """The address and the words of libc's globals, or of a static program's."""
        memory, program = self.memory, self.memory.program()
        files = [m for m in memory.mappings if m.permissions[1] == "w" and m.is_private_file]
        libcs = [m for m in files if _LIBC.fullmatch(os.path.basename(m.path))]
        data = next(iter(libcs or [m for m in files if m.path == program]), None)
        if data is None:
            return 0, ()
        zeroed = memory.mapping_at(data.end)
        end = zeroed.end if zeroed and zeroed.is_anonymous else data.end
        return data.start, memory.words(data.start, min(end - data.start, MAX_DATA_BYTES) // 8)

    def _arenas_from(self, main: int) -> list[int]:
        """Return the arenas, which are linked in a ring. Empty if `main` is not on such a ring."""
        ring = [main]
        while len(ring) < MAX_ARENAS and self._arena_bytes(ring[-1]) == BYTES_WITH_FASTBINS:
            following = self.memory.word(ring[-1] + BYTES_WITH_FASTBINS - NEXT_FROM_END)
            if following == main:
                return ring
            ring.append(following)
        return []

    @cached_property
    def fastbins(self) -> list[int]:
        """The address of each arena's array of fastbins. Empty for a glibc that has none."""
        start, words = self.variables
        places = range(start, start + 8 * len(words), 8)
        empty_bins = [
            at for at, word in zip(places, words, strict=True) if word == at - HEADER_BYTES
        ]
        mains = (at + LAST_BIN_FROM_END - BYTES_WITH_FASTBINS for at in reversed(empty_bins))
        ring: list[int] = next(filter(None, map(self._arenas_from, mains)), [])
        return [arena + FASTBINS_OFFSET for arena in ring]

    def finish(self) -> None:
        """Mark as free the chunks in fastbins and tcaches, which still have their in-use bit."""
        for bins in self.fastbins:
            self.scanner.call("walk_free_bins", byref(CHUNKS), bins, FASTBINS)
        layouts = (TcacheLayout * len(TCACHES))(*TCACHES)
        for heap in self._heaps:
            self.scanner.call(
                "walk_free_tcaches", byref(CHUNKS), layouts, len(layouts), heap.first, heap.top
            )
