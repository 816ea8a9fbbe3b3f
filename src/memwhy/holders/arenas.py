"""glibc's arenas, and the freed chunks that wait in their fastbins or in a thread's cache (tcache).

Such a chunk's header still says that it is in use. libc exports no symbol for any of this, so the
main arena is found by its shape, and the others through it.
"""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from memwhy.holders.memory import Memory
from memwhy.probes import proc

GRAIN, HEADER_BYTES, LEAST_CHUNK_BYTES, SIZE_FLAGS = 16, 16, 32, 7
# The size of `struct malloc_state`. glibc 2.43 has no fastbins.
BYTES_WITH_FASTBINS, BYTES_WITHOUT_FASTBINS = 2200, 2112
FASTBINS_OFFSET, FASTBINS = 16, 10
# These two fields lie as far before an arena's end in every release.
LAST_BIN_FROM_END, NEXT_FROM_END = 72, 40
MAX_ARENAS, MAX_DATA_BYTES = 4096, 256 << 10
# A longer list is not followed from Python. It may have millions of entries.
MAX_LINKS = 32
# Up to glibc 2.33, a cached chunk points to its cache. By the cache's size: where its bins start.
_TCACHE_BINS_OFFSETS = {0x250: 64, 0x290: 128}
# Since then it has a random key instead. A key has about half of its bits set.
_KEY_BITS = range(12, 53)
_LIBC = re.compile(r"libc(\.so\.6|-2\.\d+\.so)( \(deleted\))?")


def _is_empty_bin(memory: Memory, address: int) -> bool:
    return memory.words(address, 2) == (address - HEADER_BYTES,) * 2


def arena_bytes(memory: Memory, arena: int) -> int:
    """The size of an arena's state. Its last bin stays empty, as no chunk is large enough."""
    has_fastbins = _is_empty_bin(memory, arena + BYTES_WITH_FASTBINS - LAST_BIN_FROM_END)
    return BYTES_WITH_FASTBINS if has_fastbins else BYTES_WITHOUT_FASTBINS


class Arenas:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    @cached_property
    def _variables(self) -> tuple[int, tuple[int, ...]]:
        """The address and the words of libc's globals, or of a static program's."""
        files = [m for m in self._memory.mappings if m.is_private_file and m.permissions[1] == "w"]
        program = proc.read_link(f"{self._memory.folder}/exe")
        libcs = [m for m in files if _LIBC.fullmatch(os.path.basename(m.path))]
        data = next(iter(libcs or [m for m in files if m.path == program]), None)
        if data is None:
            return 0, ()
        zeroed = self._memory.mapping_at(data.end)
        end = zeroed.end if zeroed and zeroed.is_anonymous else data.end
        return data.start, self._memory.words(
            data.start, min(end - data.start, MAX_DATA_BYTES) // 8
        )

    def _ring_from(self, main: int) -> list[int]:
        """The arenas, which are linked in a ring. Empty if this is not the first of them."""
        ring = [main]
        while len(ring) < MAX_ARENAS and arena_bytes(self._memory, ring[-1]) == BYTES_WITH_FASTBINS:
            following = self._memory.word(ring[-1] + BYTES_WITH_FASTBINS - NEXT_FROM_END)
            if following == main:
                return ring
            ring.append(following)
        return []

    @cached_property
    def fastbins(self) -> list[int]:
        """The address of each arena's array of fastbins. Empty for a glibc that has none."""
        start, words = self._variables
        places = range(start, start + 8 * len(words), 8)
        empty_bins = [
            at for at, word in zip(places, words, strict=True) if word == at - HEADER_BYTES
        ]
        mains = (at + LAST_BIN_FROM_END - BYTES_WITH_FASTBINS for at in reversed(empty_bins))
        ring: list[int] = next(filter(None, map(self._ring_from, mains)), [])
        return [arena + FASTBINS_OFFSET for arena in ring]

    def _size_of(self, chunk: int) -> int:
        return self._memory.word(chunk + 8) & ~SIZE_FLAGS if chunk % GRAIN == 0 else 0

    def _next(self, chunk: int, size: int, link_offset: int) -> int | None:
        """The chunk that this one links to, 0 at a list's end, or None if it holds no link. From
        glibc 2.32 on, a link is XORed with its own address, shifted right by 12."""
        stored = self._memory.word(chunk + HEADER_BYTES)
        for link in (stored ^ (chunk + HEADER_BYTES) >> 12, stored):
            if not link:
                return 0
            if self._size_of(link - link_offset) == size:
                return link - link_offset
        return None

    def _listed(self, head: int, size: int, link_offset: int = 0) -> Iterator[int]:
        """The chunks of one bin. Its links point `link_offset` past their chunks' headers."""
        first = self._memory.word(head)
        chunk = first - link_offset if first else None
        while chunk:
            yield chunk
            chunk = self._next(chunk, size, link_offset)

    def _is_in_fastbin(self, chunk: int, size: int) -> bool:
        index = (size - LEAST_CHUNK_BYTES) // GRAIN
        if index >= FASTBINS or (following := self._next(chunk, size, 0)) is None:
            return False
        for bins in self.fastbins:
            start = list(islice(self._listed(bins + 8 * index, size), MAX_LINKS))
            # A chunk in use may still hold its old link, but hardly beside a list this long.
            if chunk in start or (len(start) == MAX_LINKS and following):
                return True
        return False

    @cached_property
    def _possible_keys(self) -> set[int]:
        return {word for word in self._variables[1] if word >> 48 and word.bit_count() in _KEY_BITS}

    def _is_in_tcache(self, chunk: int, size: int) -> bool:
        key = self._memory.word(chunk + HEADER_BYTES + 8)
        if not key or self._next(chunk, size, HEADER_BYTES) is None:
            return False
        if key >> 48:
            return key in self._possible_keys
        offset = _TCACHE_BINS_OFFSETS.get(self._size_of(key - HEADER_BYTES))
        head = key + (offset or 0) + 8 * ((size - LEAST_CHUNK_BYTES) // GRAIN)
        return bool(offset) and chunk in islice(self._listed(head, size, HEADER_BYTES), MAX_LINKS)

    def is_cached(self, chunk: int, size: int) -> bool:
        """Whether a chunk whose header says that it is in use has been freed. This reads a few
        pages. The census, which must be exact, follows every list in scan/caches.c."""
        return self._is_in_tcache(chunk, size) or self._is_in_fastbin(chunk, size)
