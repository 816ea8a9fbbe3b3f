"""How much of glibc's heaps is free, from the chunk headers near a sample of addresses.

Asking glibc would walk every free chunk with its lock held. This reads a few hundred pages.
"""

from collections.abc import Iterator
from typing import NamedTuple

from memwhy.holders.arenas import GRAIN, LEAST_CHUNK_BYTES, SIZE_FLAGS, Arenas, arena_bytes
from memwhy.holders.memory import Memory
from memwhy.probes.pagemap import PAGE_BYTES

# From this many points to twice as many. They stay where they are while a heap grows, so that one
# reading differs from the last only where the heap does.
LEAST_POINTS = 96
MAX_HOPS = 24  # from chunk to chunk. Where more lie between two points, a header is searched for
MAX_SEARCH_BYTES = 256 << 10
CONVINCING_CHUNKS, MAX_CHUNK_BYTES = 4, 1 << 40
PREVIOUS_IN_USE, NEVER_SET = 1, 2 | 8
# An arena's heaps are 64 MiB apart, or 8 MiB with `glibc.malloc.hugetlb=2`.
LEAST_HEAP_ALIGNMENT = 8 << 20
_GOLDEN_RATIO = 0.6180339887  # spreads the points within their stretches, against regular patterns


class Usage(NamedTuple):
    """Resident bytes."""

    free: int
    live: int


class _Heap(NamedTuple):
    memory: Memory
    first: int
    end: int

    def size_of(self, chunk: int) -> int:
        """0 if there can be no chunk here."""
        head = self.memory.word(chunk + 8)
        size = head & ~SIZE_FLAGS
        fits = chunk + size <= self.end or (chunk + size) % PAGE_BYTES == 0  # it may have grown
        return (
            size
            if not head & NEVER_SET and LEAST_CHUNK_BYTES <= size < MAX_CHUNK_BYTES and fits
            else 0
        )

    def is_free(self, chunk: int, size: int) -> bool:
        if chunk + size >= self.end:
            return True
        previous_size, head = self.memory.words(chunk + size, 2)
        return not head & PREVIOUS_IN_USE and previous_size == size

    def _starts_chain(self, chunk: int) -> bool:
        for _ in range(CONVINCING_CHUNKS):
            if not (size := self.size_of(chunk)):
                return False
            if (chunk := chunk + size) >= self.end:
                break
        return True

    def header_after(self, point: int) -> int | None:
        for start in range(point + GRAIN, min(self.end, point + MAX_SEARCH_BYTES), PAGE_BYTES):
            for index, head in enumerate(self.memory.words(start, PAGE_BYTES // 8)[1::2]):
                is_plausible = LEAST_CHUNK_BYTES <= head < MAX_CHUNK_BYTES and not head & NEVER_SET
                if is_plausible and self._starts_chain(start + GRAIN * index):
                    return start + GRAIN * index
        return None

    def is_in_free_chunk(self, point: int, header: int) -> bool:
        """A free chunk is full of the headers of those that were merged into it. Each leads back to
        what was its start at the time, or on to what was its end, and so out to the true ones."""
        in_use = 0
        for _ in range(MAX_HOPS):
            chunk, furthest = header, header + self.size_of(header)
            for _ in range(MAX_HOPS):
                previous_size, head = self.memory.words(chunk, 2)
                if head & PREVIOUS_IN_USE or not 0 < previous_size <= chunk - self.first:
                    break
                chunk -= previous_size
                size = self.size_of(chunk)
                if chunk <= point < chunk + size and self.is_free(chunk, size):
                    return True
                furthest = max(furthest, chunk + size)
            in_use = in_use + 1 if chunk == header else 0
            if in_use == CONVINCING_CHUNKS or not header < furthest < self.end:
                break
            header = furthest
        return False

    def states(self, step_bytes: int, arenas: Arenas) -> Iterator[bool]:
        """Whether each point that is resident, and can be told, is in a free chunk."""
        chunk = self.first
        for index, start in enumerate(range(self.first, self.end, step_bytes)):
            point = start + int(index * _GOLDEN_RATIO % 1 * step_bytes) // GRAIN * GRAIN
            if point >= self.end or not self.memory.is_resident(point):
                continue
            size = self.size_of(chunk)
            for hop in range(MAX_HOPS):
                is_far = hop >= CONVINCING_CHUNKS and point - chunk > 4 * MAX_HOPS * size
                if not size or point < chunk + size or is_far:
                    break
                size = self.size_of(chunk := chunk + size)
            if chunk <= point < chunk + size:
                yield self.is_free(chunk, size) or arenas.is_cached(chunk, size)
            elif header := self.header_after(point):
                # Among small chunks, the next one stands in for the one that the point is in.
                is_near = header - point <= (near_size := self.size_of(header))
                is_cached = is_near and arenas.is_cached(header, near_size)
                yield is_cached or self.is_in_free_chunk(point, header)


def _heaps(memory: Memory) -> Iterator[_Heap]:
    if main := memory.main_heap():
        yield _Heap(memory, *main)
    for mapping in memory.mappings:
        if (
            mapping.start % LEAST_HEAP_ALIGNMENT
            or not mapping.is_anonymous
            or "w" not in mapping.permissions
        ):
            continue
        arena, previous, size = memory.words(mapping.start, 3)
        header_bytes = arena % LEAST_HEAP_ALIGNMENT  # an arena follows the header of its first heap
        if header_bytes in (32, 48) and 0 < size <= mapping.end - mapping.start:
            first = mapping.start + header_bytes + (0 if previous else arena_bytes(memory, arena))
            yield _Heap(memory, -(-first // GRAIN) * GRAIN, mapping.start + size)


def usage_of(memory: Memory) -> Usage | None:
    """None if the process has no heap of glibc's."""
    memory.refresh()
    heaps = [heap for heap in _heaps(memory) if heap.size_of(heap.first)]
    total_bytes = sum(heap.end - heap.first for heap in heaps)
    step_bytes = 1 << max(PAGE_BYTES, total_bytes // LEAST_POINTS).bit_length() - 1
    arenas = Arenas(memory)
    states = [state for heap in heaps for state in heap.states(step_bytes, arenas)]
    memory.forget()
    return (
        Usage(states.count(True) * step_bytes, states.count(False) * step_bytes) if heaps else None
    )
