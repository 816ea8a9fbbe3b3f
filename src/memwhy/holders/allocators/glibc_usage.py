"""Estimates how much of glibc's heaps is free, which tells fragmentation from a leak.

`mallinfo` would visit every free chunk with the arena's lock held. This instead picks evenly spread
addresses, called points, and reads the chunk headers near each: a few hundred pages.
"""

import ctypes
from collections.abc import Iterator
from contextlib import closing
from ctypes import byref
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from memwhy.holders.allocators import glibc
from memwhy.holders.allocators.glibc import CHUNKS, GRAIN, HEADER_BYTES, LEAST_CHUNK_BYTES, Glibc
from memwhy.holders.allocators.interface import Area
from memwhy.holders.scanner import Scanner, words_struct
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region, RegionUse
from memwhy.probes.pagemap import PAGE_BYTES

# There are from this many points to twice as many. They stay in place while a heap grows, so that
# one reading differs from the last only where the heap does.
LEAST_POINTS = 96
MAX_HOPS = 24  # from chunk to chunk; past this, a header is found by searching instead
MAX_SEARCH_BYTES = 256 << 10
# This many valid headers in a row are taken for real ones.
CONVINCING_CHUNKS = 4
MAX_LINKS = 32  # of a free list, which may have millions
CACHE_LINES, BUDGET_BYTES = (256 << 10) // PAGE_BYTES, 1 << 20
# From glibc 2.34 on, a chunk in a thread's cache has a random key, with about half its bits set.
_KEY_BITS = range(12, 53)
_GOLDEN_RATIO = 0.6180339887  # offsets each point within its step, so no regular pattern can hide


class GlibcUsage(NamedTuple):
    """The resident bytes of glibc's heaps that are free, and that are in use."""

    free: int
    live: int


class _ChunkHeader(ctypes.Structure):
    """`struct chunk` in scan/chunks.c. `size_bytes` is 0 if there is no chunk, and
    `free_bytes_before` is 0 if the chunk before is in use."""

    _fields_ = words_struct("size_bytes", "is_free", "free_bytes_before")


class _ChunkCaches:
    """Guesses from a few reads whether a chunk is in a fastbin or a tcache. The census, which must
    be exact, follows every list instead."""

    def __init__(self, allocator: Glibc) -> None:
        self._glibc, self._memory, self._call = allocator, allocator.memory, allocator.scanner.call

    def _next(self, contents: int, size: int, link_offset: int) -> int | None:
        """Return the next entry of a free list, 0 at its end, or None if the chunk has no link."""
        found = self._call("walk_next_entry", byref(CHUNKS), contents, link_offset, size)
        return None if found == 1 else found

    def _listed(self, head: int, size: int, link_offset: int) -> list[int]:
        """Return the first entries of the free list whose pointer is at `head`."""

        def entries(contents: int | None) -> Iterator[int]:
            while contents:
                yield contents
                contents = self._next(contents, size, link_offset)

        first = self._memory.word(head)
        return list(islice(entries(first and first + link_offset), MAX_LINKS))

    def _is_in_fastbin(self, contents: int, size: int) -> bool:
        index = (size - LEAST_CHUNK_BYTES) // GRAIN
        following = self._next(contents, size, HEADER_BYTES) if index < glibc.FASTBINS else None
        for bins in self._glibc.fastbins if following is not None else ():
            start = self._listed(bins + 8 * index, size, HEADER_BYTES)
            # A chunk in use may still hold its old link, but that is unlikely if the list is this
            # long.
            if contents in start or (len(start) == MAX_LINKS and following):
                return True
        return False

    @cached_property
    def _possible_keys(self) -> set[int]:
        """The words among libc's globals that look random enough to be the tcache key."""
        return {x for x in self._glibc.variables[1] if x >> 48 and x.bit_count() in _KEY_BITS}

    def _is_in_tcache(self, contents: int, size: int) -> bool:
        key = self._memory.word(contents + 8)
        if not key or self._next(contents, size, 0) is None:
            return False
        if key >> 48:
            return key in self._possible_keys
        cache = _ChunkHeader()  # before 2.34, the key is the cache's address
        self._call("walk_read_chunk", byref(CHUNKS), key - HEADER_BYTES, 1 << 48, byref(cache))
        heads = (
            key + each.bins * each.count_bytes + 8 * ((size - LEAST_CHUNK_BYTES) // GRAIN)
            for each in glibc.TCACHES
            if each.chunk_bytes == cache.size_bytes
        )
        return any(contents in self._listed(head, size, 0) for head in heads)

    def has(self, chunk: int, size: int) -> bool:
        contents = chunk + HEADER_BYTES
        return self._is_in_tcache(contents, size) or self._is_in_fastbin(contents, size)


class _SampledHeap(NamedTuple):
    """One of glibc's heaps, read one header at a time."""

    scanner: Scanner
    area: Area

    def chunk_at(self, address: int) -> _ChunkHeader:
        chunk = _ChunkHeader()
        self.scanner.call("walk_read_chunk", byref(CHUNKS), address, self.area.top, byref(chunk))
        return chunk

    def header_after(self, point: int) -> int:
        """Return the first plausible chunk header after a point, or 0."""
        span = point + GRAIN, min(self.area.top, point + MAX_SEARCH_BYTES), self.area.top
        return self.scanner.call("walk_find_chunks", byref(CHUNKS), *span, CONVINCING_CHUNKS)

    def is_in_free_chunk(self, point: int, header: int) -> bool:
        """Whether a point is in a free chunk, given a header after it that may be stale.

        A free chunk is full of the headers of those that were merged into it. Each leads back to
        what was its start at the time, or on to what was its end, and so out to the real headers.
        """
        in_use = 0
        for _ in range(MAX_HOPS):
            address, chunk = header, self.chunk_at(header)
            furthest = header + chunk.size_bytes
            for _ in range(MAX_HOPS):
                if not 0 < chunk.free_bytes_before <= address - self.area.first:
                    break
                address -= chunk.free_bytes_before
                chunk = self.chunk_at(address)
                if address <= point < address + chunk.size_bytes and chunk.is_free:
                    return True
                furthest = max(furthest, address + chunk.size_bytes)
            in_use = in_use + 1 if address == header else 0
            if in_use == CONVINCING_CHUNKS or not header < furthest < self.area.top:
                break
            header = furthest
        return False

    def states(self, memory: Memory, step_bytes: int, caches: _ChunkCaches) -> Iterator[bool]:
        """Yield whether each point is in a free chunk, skipping those that are not resident or
        cannot be classified. The points are `step_bytes` apart on average."""
        address = self.area.first
        for index, start in enumerate(range(self.area.first, self.area.top, step_bytes)):
            point = start + int(index * _GOLDEN_RATIO % 1 * step_bytes) // GRAIN * GRAIN
            if point >= self.area.top or not memory.is_resident(point):
                continue
            chunk = self.chunk_at(address)
            for hop in range(MAX_HOPS):
                size = chunk.size_bytes
                is_far = hop >= CONVINCING_CHUNKS and point - address > 4 * MAX_HOPS * size
                if not size or point < address + size or is_far:
                    break
                chunk = self.chunk_at(address := address + size)
            if address <= point < address + chunk.size_bytes:
                yield bool(chunk.is_free) or caches.has(address, chunk.size_bytes)
            elif header := self.header_after(point):
                # Among small chunks, the next one stands in for the one that the point is in.
                is_near = header - point <= (size := self.chunk_at(header).size_bytes)
                yield (is_near and caches.has(header, size)) or self.is_in_free_chunk(point, header)


def _regions(memory: Memory) -> Iterator[Region]:
    """Yield the regions that may contain one of glibc's heaps."""
    if main := memory.main_heap():
        yield Region(*main, RegionUse.HEAP)
    for mapping in memory.mappings:
        # The kernel joins a thread's heap to a mapping that ends where the heap begins.
        may_have_heap = mapping.start + -mapping.start % glibc.LEAST_HEAP_ALIGNMENT < mapping.end
        if may_have_heap and mapping.is_anonymous and "w" in mapping.permissions:
            yield Region(mapping.start, mapping.end, RegionUse.ANONYMOUS)


def usage_of(memory: Memory) -> GlibcUsage | None:
    """Estimate a process's free and used heap. None if it has no heap of glibc's."""
    memory.refresh()
    with closing(Scanner(memory, BUDGET_BYTES, CACHE_LINES)) as scanner:
        allocator = Glibc(memory, scanner)
        found = (
            _SampledHeap(scanner, area)
            for each in _regions(memory)
            for area in allocator.areas(each)
        )
        heaps = [heap for heap in found if heap.chunk_at(heap.area.first).size_bytes]
        total_bytes = sum(heap.area.top - heap.area.first for heap in heaps)
        step_bytes = 1 << max(PAGE_BYTES, total_bytes // LEAST_POINTS).bit_length() - 1
        caches = _ChunkCaches(allocator)
        states = [state for heap in heaps for state in heap.states(memory, step_bytes, caches)]
    memory.forget()
    usage = GlibcUsage(states.count(True) * step_bytes, states.count(False) * step_bytes)
    return usage if heaps else None
