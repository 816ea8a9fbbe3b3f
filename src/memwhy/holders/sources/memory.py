"""The interface for reading an address space, whether of a live process or of a core file."""

import bisect
import os
import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from memwhy.probes import proc
from memwhy.probes.pagemap import PAGE_BYTES

CACHED_PAGES = 1024
PACE_BYTES = 1 << 20  # a bulk reader calls `Memory.pace` each time that it has read this much
MAX_ADDRESS = 1 << 56
# The results of `residency`. A core file cannot always tell whether a page of zeros was touched.
ABSENT, RESIDENT, MAYBE_RESIDENT = 0, 1, 2
_ANONYMOUS = ("[heap]", "[stack]", "[anon:", "/anon_hugepage", "/dev/zero")
_unpack_word = struct.Struct("<Q").unpack_from


class Unreadable(Exception):
    """The heap cannot be read. `cause` is a short code, which diagnose/ turns into a message."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.pid: int | None = None  # set by a caller that reads several processes


class Mapping(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str

    @property
    def is_anonymous(self) -> bool:
        return self.permissions[3] == "p" and (not self.path or self.path.startswith(_ANONYMOUS))

    @property
    def is_private_file(self) -> bool:
        """Whether this is a private mapping of an ordinary file, and so safe to read."""
        is_file = self.path.startswith("/") and not self.path.startswith(("/dev/", "/sys/"))
        return is_file and self.permissions[3] == "p"


class Memory(ABC):
    """A readable address space, with a small cache of pages for `read` and `word`.

    Memory that cannot be read reads as zeros. Any method may raise `Unreadable`.
    """

    descriptors = -1, -1  # of a live process's `mem` and `pagemap`, for scan/pages.c
    is_whole = True  # if parts are missing, a block with no pointer to it need not be lost

    def __init__(self) -> None:
        self.mappings: list[Mapping] = []
        self._starts: list[int] = []
        self._pages: dict[int, bytes] = {}

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _list_mappings(self) -> list[Mapping]: ...

    @abstractmethod
    def _read_page(self, page: int) -> bytes:
        """Return one page of any kind of mapping, or no bytes if it cannot be read."""

    @abstractmethod
    def read_anonymous(self, address: int, into: memoryview) -> int:
        """Fill `into` with whole pages, and return how many were skipped because they are in swap.
        Pages of files read as zeros, since they hold no pointers to the heap."""

    @abstractmethod
    def residency(self, address: int, pages: int) -> bytes:
        """Return ABSENT, RESIDENT or MAYBE_RESIDENT for each page. Anonymous memory in swap counts
        as resident."""

    @abstractmethod
    def resident_bytes(self) -> int: ...

    @abstractmethod
    def main_heap(self) -> tuple[int, int] | None:
        """Return the range that `brk` manages."""

    @abstractmethod
    def stack_pointers(self) -> list[int]:
        """Return the stack pointer of each thread for which it is known."""

    @abstractmethod
    def program(self) -> str | None:
        """Return the path of the executable, as the mappings give it."""

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def local_path(self, path: str) -> str:
        """Return the path at which we can open a file that the process knows by `path`."""

    @abstractmethod
    def mapped_file(self, mapping: Mapping) -> str | None:
        """Return a path at which we can open a mapping's file, even if it has been deleted."""

    def pace(self) -> None:  # noqa: B027
        """Pause if reading is slowing the process down."""

    def refresh(self) -> None:
        """List the mappings again, and empty the cache of pages."""
        self.forget()
        self.mappings = self._list_mappings()
        self._starts = [mapping.start for mapping in self.mappings]
        if not self.mappings:
            raise Unreadable("gone")

    def forget(self) -> None:
        """Empty the cache of pages, so that later reads see the process's current state."""
        self._pages.clear()

    def mapping_at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.mappings[index] if index >= 0 and address < self.mappings[index].end else None

    def is_resident(self, address: int) -> bool:
        return address < MAX_ADDRESS and self.residency(address, 1) == b"\1"

    def _page(self, page: int) -> bytes:
        data = self._pages.get(page)
        if data is None:
            data = self._read_page(page) if 0 < page < MAX_ADDRESS else b""
            if len(self._pages) >= CACHED_PAGES:
                self.forget()
            data = self._pages[page] = data.ljust(PAGE_BYTES, b"\0")
        return data

    def _file_page(self, page: int) -> bytes:
        """Read a page from the mapped file, which is right if the process never wrote to it."""
        mapping = self.mapping_at(page)
        if mapping and mapping.is_private_file and (path := self.mapped_file(mapping)):
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), PAGE_BYTES, mapping.offset + page - mapping.start)
        return b""

    def read(self, address: int, size_bytes: int) -> bytes:
        offset = address % PAGE_BYTES
        first = address - offset
        if offset + size_bytes <= PAGE_BYTES:
            return self._page(first)[offset : offset + max(0, size_bytes)]
        pages = map(self._page, range(first, address + size_bytes, PAGE_BYTES))
        return b"".join(pages)[offset : offset + size_bytes]

    def word(self, address: int) -> int:
        offset = address % PAGE_BYTES
        page = self._pages.get(address - offset)
        if page is None or offset > PAGE_BYTES - 8:
            page, offset = self.read(address, 8), 0
        word: int = _unpack_word(page, offset)[0]
        return word

    def signed(self, address: int, size_bytes: int = 8) -> int:
        return int.from_bytes(self.read(address, size_bytes), "little", signed=True)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        count = max(0, count)
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def c_string(self, address: int, most_bytes: int = 256) -> str:
        return proc.text(self.read(address, most_bytes).partition(b"\0")[0])
