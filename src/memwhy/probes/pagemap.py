"""How much of an address range is in memory. A reservation costs nothing until it is touched."""

import os
from bisect import bisect_right
from collections.abc import Iterable

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
IS_OFFERED = os.path.exists("/proc/self/pagemap")  # gVisor has none
# A range of up to this many pages is read whole. A larger one is probed first.
WHOLE_PAGES = 8192
PARTS = 16
PROBE_PAGES = 64

# Each page has eight bytes, and the last holds these flags.
PRESENT, SWAPPED, FILE_OR_SHARED, GUARD, EXCLUSIVE = 0x80, 0x40, 0x20, 0x04, 0x01
_ANY = bytes(bool(flags & (PRESENT | SWAPPED)) for flags in range(256))
_ANONYMOUS = bytes(_ANY[flags] and not flags & FILE_OR_SHARED for flags in range(256))
_OWN = bytes(_ANONYMOUS[flags] and bool(flags & (EXCLUSIVE | SWAPPED)) for flags in range(256))


class Pagemap:
    def __init__(self, folder: str, has_forked: bool) -> None:
        """A page that was only ever read is the kernel's one page of zeros, and costs nothing. It
        is present but not exclusive, as otherwise only pages that a fork has shared are."""
        self._fd = os.open(f"{folder}/pagemap", os.O_RDONLY)
        self._private = _ANONYMOUS if has_forked else _OWN

    def close(self) -> None:
        os.close(self._fd)

    def _count(self, first: int, pages: int, wanted: bytes) -> int:
        entries = os.pread(self._fd, 8 * pages, 8 * first)
        if not entries:
            raise ProcessLookupError
        return entries[7::8].translate(wanted).count(1)

    def _estimate(self, first: int, pages: int, wanted: bytes) -> int:
        """A part that is empty, or full, at both of its ends is taken to be so throughout."""
        if pages <= WHOLE_PAGES:
            return self._count(first, pages, wanted)
        edges = [first + pages * part // PARTS for part in range(PARTS + 1)]
        probes = [
            self._count(min(edge, edges[-1] - PROBE_PAGES), PROBE_PAGES, wanted) for edge in edges
        ]
        total = 0
        for part in range(PARTS):
            length = edges[part + 1] - edges[part]
            ends = probes[part] + probes[part + 1]
            if ends == 2 * PROBE_PAGES:
                total += length
            elif ends or part == 0:  # an allocator may start some way into its reserve
                total += self._estimate(edges[part], length, wanted)
        return total

    def resident_bytes(self, address: int, size_bytes: int, is_shared: bool) -> int:
        first = address // PAGE_BYTES
        pages = (address + size_bytes - 1) // PAGE_BYTES - first + 1
        present = self._estimate(first, pages, _ANY if is_shared else self._private)
        return min(size_bytes, present * PAGE_BYTES)


class EvenPages:
    """Stands in where there is no pagemap: a range is taken to be as full as its whole mapping."""

    def __init__(self, mappings: Iterable[tuple[int, int, int]] = ()) -> None:
        """Each has its start, its end and its resident bytes."""
        self._mappings = sorted(mappings)

    def close(self) -> None:
        pass

    def resident_bytes(self, address: int, size_bytes: int, is_shared: bool) -> int:
        if index := bisect_right(self._mappings, address, key=lambda mapping: mapping[0]):
            start, end, resident_bytes = self._mappings[index - 1]
            if address < end:
                return size_bytes * resident_bytes // (end - start)
        return size_bytes
