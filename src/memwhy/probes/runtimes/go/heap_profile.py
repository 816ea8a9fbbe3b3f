"""Reads the heap profile that Go's runtime keeps, unless the linker found that nothing reads it.

`mbuckets` in runtime/mprof.go is a list with one `bucket` for each stack and size. Each bucket has
a hash of both, and checking that hash finds the list and proves its layout.
"""

import math
import struct

from memwhy.probes.runtimes.go.program import GoProgram, words_in
from memwhy.probes.runtimes.probe import MAX_STACKS, MemoryReader, Profile, Stack

KIND = "go-heap"
SAMPLE_BYTES = 512 << 10  # `runtime.MemProfileRate`, unless the program sets another
MAX_BUCKETS, MAX_DEPTH, SHOWN_DEPTH = 50_000, 1100, 32
_HEAP_BUCKET, _WORD = 1, (1 << 64) - 1
_BUCKET = struct.Struct("<8xQQQQQ")  # the next, its type, hash, size and depth
_MIN_ADDRESS, _MAX_ADDRESS = 1 << 32, 1 << 56


def _hash(values: tuple[int, ...]) -> int:
    """Return the hash that `stkbucket` in runtime/mprof.go computes."""
    total = 0
    for value in values:
        total = (total + value) * 1025 & _WORD
        total ^= total >> 6
    total = total * 9 & _WORD
    return total ^ total >> 11


def _bucket_at(memory: MemoryReader, address: int) -> tuple[int, int, tuple[int, ...]] | None:
    """Return a bucket's next address, object size and stack, or None if no bucket is there."""
    following, kind, hashed, size_bytes, depth = _BUCKET.unpack(memory.read(address, _BUCKET.size))
    if kind != _HEAP_BUCKET or depth > MAX_DEPTH or not size_bytes:
        return None
    stack = memory.words(address + _BUCKET.size, depth)
    return (following, size_bytes, stack) if _hash((*stack, size_bytes)) == hashed else None


class HeapProfile:
    """Finds the list of buckets, and turns it into live bytes by stack."""

    def __init__(self, program: GoProgram) -> None:
        self._program = program
        self._head: int | None = None
        self._buckets: dict[int, tuple[int, tuple[int, ...]]] = {}  # they are never freed
        self._collections = self._searched_at = 0
        self._last: Profile = {}

    def _search(self, memory: MemoryReader) -> int | None:
        for span in (self._program.variables, self._program.noptr_variables):
            for index, word in enumerate(words_in(memory, span)):
                is_pointer = _MIN_ADDRESS < word < _MAX_ADDRESS and not word % 8
                if is_pointer and _bucket_at(memory, word):
                    return span.start + 8 * index
        return None

    def _learn_new_buckets(self, memory: MemoryReader, address: int) -> None:
        while address not in self._buckets and len(self._buckets) < MAX_BUCKETS:
            if not (bucket := _bucket_at(memory, address)):
                return
            self._buckets[address], address = bucket[1:], bucket[0]

    def read(self, memory: MemoryReader, collections: int) -> Profile:
        """Return live bytes by stack. The runtime updates them only in a GC, so the last profile is
        reused until `collections` changes. That is -1 if unknown."""
        if collections in (self._collections, -1):
            return self._last
        self._collections = collections
        if self._head is None and collections >= 2 * self._searched_at:
            self._head, self._searched_at = self._search(memory), collections
        if self._head is None:
            return {}
        self._learn_new_buckets(memory, memory.word(self._head))
        sizes: dict[tuple[int, ...], float] = {}
        for address, (size_bytes, stack) in self._buckets.items():
            made, freed = memory.words(address + _BUCKET.size + 8 * len(stack), 2)
            if made > freed:
                each_bytes = size_bytes / -math.expm1(-size_bytes / SAMPLE_BYTES)
                key = stack[:SHOWN_DEPTH]
                sizes[key] = sizes.get(key, 0) + (made - freed) * each_bytes
        self._last = {}
        for rank, stack in enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True)):
            # The runtime has already given each inlined call an address of its own.
            named = stack if rank < 4 * MAX_STACKS else ()
            frames = (x for pc in named for x in self._program.frames_before(memory, pc)[:1])
            site = Stack(KIND, tuple(frames))
            total = self._last.get(site, (0, 0))[0] + sizes[stack]
            self._last[site] = total, total
        return self._last
