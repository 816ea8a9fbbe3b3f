"""The shared part of jemalloc, tcmalloc and mimalloc, which cut memory into slabs of equal blocks.

These allocators keep their metadata, called records here, apart from the blocks. None exports its
records, and each release moves some field. So records are found by their contents, and a layout is
used only if it fits nearly all the records that it is tried on. The memory of an allocator that
fits no layout stays opaque.
"""

import ctypes
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int64, c_uint64, c_void_p
from itertools import chain, islice
from typing import Any, NamedTuple

from memwhy.holders.allocators.interface import Allocator, PageFinder
from memwhy.holders.scanner import Scanner
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region, RegionUse
from memwhy.probes.pagemap import PAGE_BYTES

# The job changes some records while they are read. A wrong layout fits a far smaller share.
LEAST_FITTING_SHARE = 0.9
HEAD_WORDS = 8  # `HEAD_BYTES` in scan/slabs.c
# A larger mapping is some runtime's reservation, and is not searched past this.
MAX_SEARCHED_BYTES = 64 << 30
WINDOW_PAGES, SLABS_AT_A_TIME = 256, 4096


class Slab(NamedTuple):
    """`struct slab` in scan/scan.h: a run of equal blocks.

    With no block size, it is a range of the allocator's in which everything outside other slabs is
    free. The last four fields are addresses in the allocator's records.
    """

    start: int
    end: int
    first: int = 0  # the address of the first block
    block_bytes: int = 0
    blocks: int = 0
    free_bitmap: int = 0  # a bit is set for each free block
    # Each of these points to a free block, whose first word points to the next.
    free_list: int = 0
    second_free_list: int = 0
    third_free_list: int = 0


def records(start: int, end: int) -> Slab:
    """Return a slab for the allocator's own records, whose pointers keep no block alive."""
    return Slab(start, end, first=end, block_bytes=1)


class SlabAllocator:
    """Decodes one allocator's records, for one census. A subclass overrides what it needs."""

    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        self.memory, self.libraries = memory, libraries

    def slabs(self, regions: Sequence[Region]) -> Iterable[Slab]:
        """Return the slabs that can be found before the census."""
        return ()

    def slabs_behind(self, address: int, head: Sequence[int]) -> Iterable[Slab]:
        """Return the slabs of an arena or a page that starts at `address`, if there is one.

        The census calls this for each multiple of 64 KiB that no slab covers. `head` has the first
        words there.
        """
        return ()

    def caches(self) -> Iterable[tuple[int, int]]:
        """After the census, return the ranges of thread caches: arrays of free blocks that their
        slabs count as used."""
        return ()

    def chains(self) -> Iterable[tuple[int, int, int]]:
        """As `caches`, for linked lists. Each is its first block, its last block and its length,
        where one of the last two is 0."""
        return ()


def aligned_addresses(regions: Iterable[Region], alignment: int) -> Iterator[int]:
    """Yield each multiple of `alignment` in anonymous memory."""
    for start, end, use in regions:
        if use == RegionUse.ANONYMOUS:
            last = min(end, start + MAX_SEARCHED_BYTES)
            yield from range(start + -start % alignment, last, alignment)


def resident_parts(
    memory: Memory, start: int, end: int, most_pages: int = WINDOW_PAGES
) -> Iterator[tuple[int, bytearray]]:
    """Yield the address and the bytes of each run of resident pages that a range touches."""
    for window in range(start - start % PAGE_BYTES, end, WINDOW_PAGES * PAGE_BYTES):
        pages = min(WINDOW_PAGES, -((window - end) // PAGE_BYTES))
        for run in re.finditer(b"\1{1,%d}" % most_pages, memory.residency(window, pages)):
            address, data = window + run.start() * PAGE_BYTES, bytearray(len(run[0]) * PAGE_BYTES)
            memory.read_anonymous(address, memoryview(data))
            yield address, data


def _packed(slabs: Iterable[Slab]) -> tuple["array[int]", int]:
    """Return the slabs as a C array, and their number."""
    words = array("Q", chain.from_iterable(slabs))
    return words, len(words) // len(Slab._fields)


_SlabsBehind = CFUNCTYPE(c_int64, c_uint64, POINTER(c_uint64), POINTER(c_void_p))


class _Search(ctypes.Structure):
    """`struct slab_search` in scan/scan.h."""

    _fields_ = (("slabs_behind", _SlabsBehind),)


class Slabs(Allocator):
    """Hands the slabs of all the slab allocators to scan/slabs.c."""

    def __init__(self, memory: Memory, scanner: Scanner, owners: Sequence[SlabAllocator]) -> None:
        super().__init__(memory, scanner)
        self._owners, self._found = owners, array("Q")
        self._search = _Search(_SlabsBehind(scanner.callback(self._slabs_behind)))
        self.page_finder = PageFinder.of(self._search, "claim_slab")

    def _slabs_behind(self, address: int, head: Any, found: Any) -> int:
        words = head[:HEAD_WORDS]
        slabs = [slab for owner in self._owners for slab in owner.slabs_behind(address, words)]
        if not slabs:
            return 0
        self._found, count = _packed(slabs)
        found[0] = self._found.buffer_info()[0]
        return count

    def begin(self, regions: Sequence[Region]) -> None:
        slabs = chain.from_iterable(owner.slabs(regions) for owner in self._owners)
        while (batch := _packed(islice(slabs, SLABS_AT_A_TIME)))[1]:
            self.scanner.call("walk_add_slabs", batch[0].buffer_info()[0], batch[1])
        self.memory.forget()

    def finish(self) -> None:
        for start, end in chain.from_iterable(owner.caches() for owner in self._owners):
            self.scanner.call("walk_free_cached", start, end)
        for links in chain.from_iterable(owner.chains() for owner in self._owners):
            self.scanner.call("walk_free_chain", *links)

    free_cached_again = finish
