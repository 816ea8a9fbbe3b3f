"""Measures how much of an address range is resident, from /proc/PID/pagemap.

An allocation's size does not tell, since its pages cost nothing until they are touched.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
IS_OFFERED = os.path.exists("/proc/self/pagemap")  # gVisor has none
# A range of up to this many pages is read whole. A larger one is cut into PARTS, and PROBE_PAGES
# are read at each edge first.
WHOLE_PAGES = 8192
PARTS = 16
PROBE_PAGES = 64
# Ranges that are at most this many pages apart are fetched with one system call.
MAX_GAP_PAGES = 32

# Each page has eight bytes, and the last holds these flags.
PRESENT, SWAPPED, FILE_OR_SHARED, GUARD, EXCLUSIVE = 0x80, 0x40, 0x20, 0x04, 0x01
# Tables for `bytes.translate`, from a page's flags to 1 if the page counts.
_ANY = bytes(bool(flags & (PRESENT | SWAPPED)) for flags in range(256))
_ANONYMOUS = bytes(_ANY[flags] and not flags & FILE_OR_SHARED for flags in range(256))
_OWN = bytes(_ANONYMOUS[flags] and bool(flags & (EXCLUSIVE | SWAPPED)) for flags in range(256))


Range = tuple[int, int, bool]  # an address, a size in bytes, and whether the mapping is shared


def _end_of_neighbours(bounds: Sequence[tuple[int, int]], index: int) -> int:
    """Return the page at which to end a read that starts with the range at `index`."""
    first, end = bounds[index]
    for following in range(index + 1, len(bounds)):
        next_first, next_end = bounds[following]
        if next_first - end > MAX_GAP_PAGES or next_end - first > WHOLE_PAGES:
            break
        end = max(end, next_end)
    return end


class Pagemap:
    """The pagemap of the process with this /proc folder. Its methods raise OSError once that has
    ended."""

    def __init__(self, folder: str, has_forked: bool) -> None:
        """`has_forked` says that the process may share pages with a fork. Otherwise a private page
        that is present but not exclusive is the kernel's zero page: it was only ever read, and
        costs nothing."""
        self._fd = os.open(f"{folder}/pagemap", os.O_RDONLY)
        self._private = _ANONYMOUS if has_forked else _OWN

    def close(self) -> None:
        os.close(self._fd)

    def _flags(self, first: int, pages: int) -> bytes:
        """Return one byte of flags for each page."""
        entries = os.pread(self._fd, 8 * pages, 8 * first)
        if not entries:
            raise ProcessLookupError
        return entries[7::8]

    def _count(self, first: int, pages: int, wanted: bytes) -> int:
        return self._flags(first, pages).translate(wanted).count(1)

    def _estimate(self, first: int, pages: int, wanted: bytes) -> int:
        """Estimate how many of these pages count. A part that is empty, or full, at both of its
        ends is taken to be so throughout."""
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
        """Return the bytes of a range that are in memory or in swap. In a range that is not shared,
        only anonymous pages count."""
        first = address // PAGE_BYTES
        pages = (address + size_bytes - 1) // PAGE_BYTES - first + 1
        present = self._estimate(first, pages, _ANY if is_shared else self._private)
        return min(size_bytes, present * PAGE_BYTES)

    def resident_bytes_of(self, ranges: Sequence[Range]) -> list[int]:
        """Return `resident_bytes` for each range. They are sorted by address, so that neighbours,
        such as the blocks of a growing heap, can be fetched together."""
        bounds = [(at // PAGE_BYTES, (at + size - 1) // PAGE_BYTES + 1) for at, size, _ in ranges]
        sizes = []
        flags, fetched_first = b"", 0
        for index, (address, size_bytes, is_shared) in enumerate(ranges):
            first, end = bounds[index]
            if end - first > WHOLE_PAGES:
                sizes.append(self.resident_bytes(address, size_bytes, is_shared))
                continue
            if end > fetched_first + len(flags):
                flags = self._flags(first, _end_of_neighbours(bounds, index) - first)
                fetched_first = first
            own_flags = flags[first - fetched_first : end - fetched_first]
            present = own_flags.translate(_ANY if is_shared else self._private).count(1)
            sizes.append(min(size_bytes, present * PAGE_BYTES))
        return sizes


class EvenPages:
    """Stands in for `Pagemap` on a kernel that has none: a range is taken to be as full as the
    whole mapping that it lies in."""

    def __init__(self, mappings: Iterable[tuple[int, int, int]] = ()) -> None:
        """Each mapping is a start, an end and its resident bytes."""
        self._mappings = sorted(mappings)

    def close(self) -> None:
        pass

    def resident_bytes(self, address: int, size_bytes: int, is_shared: bool) -> int:
        if index := bisect_right(self._mappings, address, key=lambda mapping: mapping[0]):
            start, end, resident_bytes = self._mappings[index - 1]
            if address < end:
                return size_bytes * resident_bytes // (end - start)
        return size_bytes

    def resident_bytes_of(self, ranges: Sequence[Range]) -> list[int]:
        return [self.resident_bytes(*each) for each in ranges]
