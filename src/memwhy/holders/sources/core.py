"""Reads the memory of a process from its core file, and from the files that it had mapped."""

import bisect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from memwhy.holders.sources.compression import open_core
from memwhy.holders.sources.core_format import AT_ENTRY, AT_EXECFN, CoreSegment, read_index
from memwhy.holders.sources.memory import ABSENT, MAYBE_RESIDENT, RESIDENT, Mapping, Memory
from memwhy.probes.elf import Elf
from memwhy.probes.pagemap import PAGE_BYTES

# Residency is worked out, and cached, for this many pages at a time.
WINDOW_PAGES = 512
# The kernel starts the main heap at a random place this near the end of the program.
MAX_HEAP_DISTANCE_BYTES = (1 << 30) + (32 << 20)
# A core does not say which mappings were shared, so these paths are assumed to be.
_SHARED = ("/dev/", "/SYSV", "/memfd:")
_BUILD_ID = re.compile(rb"\x04\0\0\0([\x08-\x40])\0\0\0\x03\0\0\0GNU\0")
_ZEROS = bytes(PAGE_BYTES)


class CoreFile(Memory):
    """The memory in a core file. `root` is the folder that stands for the process's `/`. The
    constructor raises `Damaged` and `OSError`."""

    def __init__(self, path: str, root: str = "") -> None:
        super().__init__()
        self._file, is_copy = open_core(path)
        self._fd, self._root = self._file.fileno(), root.rstrip("/")
        try:
            self.index = read_index(self._fd)
        except BaseException:
            self.close()
            raise
        self._segments = self.index.segments
        self._segment_starts = [each.start for each in self._segments]
        self._windows: dict[int, bytes] = {}
        self._size_bytes = os.fstat(self._fd).st_size
        # The kernel leaves a hole for each page that was never touched. Any other writer stores
        # zeros for those, or leaves a hole for touched zeros too.
        has_holes = os.lseek(self._fd, 0, os.SEEK_HOLE) < self._size_bytes
        self.knows_residency = self.index.is_from_kernel and has_holes and not is_copy
        self.cut_bytes = sum(x.stored_bytes - self._stored_bytes(x) for x in self._segments)
        self.refresh()
        self.is_whole = not (self.cut_bytes or self.unusable_files)

    def close(self) -> None:
        self._file.close()

    def _stored_bytes(self, segment: CoreSegment) -> int:
        """Return how much of a segment is in the file, which may have been truncated."""
        return max(0, min(segment.stored_bytes, self._size_bytes - segment.offset))

    def _stored(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the address, the file offset and the size of each part of a range that the core
        has."""
        for place in range(
            max(0, bisect.bisect(self._segment_starts, start) - 1),
            bisect.bisect_left(self._segment_starts, end),
        ):
            segment = self._segments[place]
            first = max(start, segment.start)
            if (last := min(end, segment.start + self._stored_bytes(segment))) > first:
                yield first, segment.offset + first - segment.start, last - first

    def _unlabelled_mappings(self) -> Iterator[Mapping]:
        """Yield the mappings, with no `[heap]` or `[stack]` yet. Mapped files are added too, since
        `gcore` lists no segment for unmodified code."""
        files = {each.start: each for each in self.index.files}
        for segment in self._segments:
            file = files.pop(segment.start, None)
            offset, path = (file.offset, file.path) if file else (0, "")
            bits = zip("rwx", (4, 2, 1), strict=True)
            mode = "".join(letter if segment.flags & bit else "-" for letter, bit in bits)
            sharing = "s" if path.startswith(_SHARED) else "p"
            # A damaged header may claim terabytes, which would take long to search.
            end = segment.end if file else segment.start + max(1, self._stored_bytes(segment))
            yield Mapping(segment.start, end + -end % PAGE_BYTES, mode + sharing, offset, path)
        yield from (Mapping(x.start, x.end, "r-xp", x.offset, x.path) for x in files.values())

    def _list_mappings(self) -> list[Mapping]:
        found: list[Mapping] = []
        for mapping in sorted(self._unlabelled_mappings()):
            inside = range(mapping.start, mapping.end)
            if not mapping.path and self.index.auxiliary.get(AT_EXECFN, 0) in inside:
                found.append(mapping._replace(path="[stack]"))
                continue
            # `gcore` leaves out the guard page by which a thread's stack is known.
            guard = mapping.start - PAGE_BYTES
            is_stack = not mapping.path and any(x in inside for x in self.index.stack_pointers)
            if is_stack and found and found[-1].end <= guard:
                found.append(Mapping(guard, mapping.start, "---p", 0, ""))
            found.append(mapping)
        heap = self._heap_among(found)
        return [each._replace(path="[heap]") if each in heap else each for each in found]

    def _heap_among(self, mappings: list[Mapping]) -> list[Mapping]:
        """Return the main heap's mappings: the first run of anonymous memory after the program that
        does not adjoin it."""
        path = self.program()
        end = max((each.end for each in self.index.files if each.path == path), default=0)
        heap: list[Mapping] = []
        for mapping in (each for each in mappings if each.start >= end > 0):
            if mapping.path or (heap and mapping.start > heap[-1].end):
                break
            if mapping.start == end:
                end = mapping.end  # the program's .bss
            elif heap or mapping.start - end < MAX_HEAP_DISTANCE_BYTES:
                heap.append(mapping)
        return heap

    def main_heap(self) -> tuple[int, int] | None:
        parts = [each for each in self.mappings if each.path == "[heap]"]
        return (parts[0].start, parts[-1].end) if parts else None

    def read_anonymous(self, address: int, into: memoryview) -> int:
        into[:] = bytes(len(into))
        for start, offset, size_bytes in self._stored(address, address + len(into)):
            os.preadv(self._fd, [into[start - address :][:size_bytes]], offset)
        return 0

    def _has_data(self, offset: int, size_bytes: int) -> bool:
        """Whether a range of the file is more than a hole."""
        try:
            return os.lseek(self._fd, offset, os.SEEK_DATA) < offset + size_bytes
        except OSError:
            return False  # all the rest is a hole

    def _window(self, number: int) -> bytes:
        """Return the residency of each page in one window of WINDOW_PAGES."""
        first, states = number * WINDOW_PAGES * PAGE_BYTES, bytearray(WINDOW_PAGES)
        zero_page_state = ABSENT if self.knows_residency else MAYBE_RESIDENT
        for start, offset, size_bytes in self._stored(first, first + WINDOW_PAGES * PAGE_BYTES):
            has_data = self._has_data(offset, size_bytes)
            data = os.pread(self._fd, size_bytes, offset) if has_data and zero_page_state else b""
            for at in range(0, size_bytes, PAGE_BYTES):
                if self.knows_residency:
                    is_resident = has_data and self._has_data(offset + at, PAGE_BYTES)
                else:
                    is_resident = has_data and not data.startswith(_ZEROS, at)
                states[(start + at - first) // PAGE_BYTES] = (
                    RESIDENT if is_resident else zero_page_state
                )
        return bytes(states)

    def residency(self, address: int, pages: int) -> bytes:
        first, skipped = divmod(address // PAGE_BYTES, WINDOW_PAGES)
        numbers = range(first, first + (skipped + pages - 1) // WINDOW_PAGES + 1)
        for number in numbers:
            if number not in self._windows:
                self._windows[number] = self._window(number)
        return b"".join(self._windows[each] for each in numbers)[skipped:][:pages]

    def _stored_page(self, page: int) -> bytes:
        parts = self._stored(page, page + PAGE_BYTES)
        return b"".join(os.pread(self._fd, size_bytes, offset) for _, offset, size_bytes in parts)

    def _read_page(self, page: int) -> bytes:
        return self._stored_page(page) or self._file_page(page)

    def resident_bytes(self) -> int:
        """Return the bytes in the core, which are an upper bound on the process's RSS."""
        return sum(map(self._stored_bytes, self._segments))

    def stack_pointers(self) -> list[int]:
        return self.index.stack_pointers

    def program(self) -> str | None:
        entry = self.index.auxiliary.get(AT_ENTRY, 0)
        return next((x.path for x in self.index.files if x.start <= entry < x.end), None)

    def command(self) -> list[str]:
        return self.index.command.split()

    def local_path(self, path: str) -> str:
        return self._root + path if os.path.isabs(path) else path

    def _is_same_build(self, head: bytes, path: str) -> bool:
        """Whether a local file is the one whose first page the process had as `head`."""
        if found := _BUILD_ID.search(head):
            return Elf(path).build_id() == head[found.end() :][: found[1][0]].hex()
        with suppress(OSError), open(path, "rb") as file:
            return file.read(len(head)).ljust(len(head), b"\0") == head
        return False

    @cached_property
    def unusable_files(self) -> dict[str, str]:
        """Why each program or library cannot be used here: "missing", or "another build"."""
        found = {}
        for file in (each for each in self.index.files if not each.offset):
            if (head := self._stored_page(file.start)).startswith(b"\x7fELF"):
                path = self.local_path(file.path.removesuffix(" (deleted)"))
                if not os.path.isfile(path):
                    found[file.path] = "missing"
                elif not self._is_same_build(head, path):
                    found[file.path] = "another build"
        return found

    def mapped_file(self, mapping: Mapping) -> str | None:
        path = self.local_path(mapping.path.removesuffix(" (deleted)"))
        return path if mapping.path not in self.unusable_files and os.path.isfile(path) else None
