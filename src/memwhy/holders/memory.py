"""Another process's memory, read so that it cannot tell.

`/proc/PID/mem` leaves pages shared across a fork as they are, which `process_vm_readv` does not.
Only pages that are in memory are read, so none is faulted in, and never those of a device.
"""

import bisect
import errno
import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from memwhy.probes import proc
from memwhy.probes.pagemap import PAGE_BYTES

CACHED_PAGES = 1024
MAX_ADDRESS = 1 << 56
_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....) ([0-9a-f]+) \S+ \d+ *(.*)$", re.MULTILINE)
_ANONYMOUS = ("[heap]", "[stack]", "[anon:", "/anon_hugepage", "/dev/zero")
_START_BRK_FIELD = 44  # of `stat`, counted from the one after the name

# Opens a process's `mem` on our behalf, where only an ancestor may.
Opener = Callable[[int], int]


class Unreadable(Exception):
    """The walk cannot be made. `cause` is one word, which diagnose/ has the sentences for."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Mapping(NamedTuple):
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
        is_file = self.path.startswith("/") and not self.path.startswith(("/dev/", "/sys/"))
        return is_file and self.permissions[3] == "p"


def _why_refused(pid: int) -> str:
    if os.geteuid() == 0:
        return "no-capability"
    if proc.owner_of(pid) != os.geteuid():
        status = proc.read(f"/proc/{pid}/status") or b""
        is_ours = re.search(rb"\nUid:(\t%d){4}\n" % os.geteuid(), status)
        return "not-dumpable" if is_ours else "other-user"
    scope = int(proc.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    return {0: "no-capability", 1: "yama", 2: "yama-admin"}.get(scope, "yama-off")


def open_memory(pid: int, folder: str | None = None, opener: Opener | None = None) -> int:
    """A descriptor, which reads as empty once the process has ended or called exec."""
    try:
        try:
            return os.open(f"{folder or f'/proc/{pid}'}/mem", os.O_RDONLY)
        except PermissionError:
            if opener is None:
                raise
            return opener(pid)
    except OSError as error:
        is_gone = error.errno in (errno.ENOENT, errno.ESRCH)
        raise Unreadable("gone" if is_gone else _why_refused(pid)) from None


class Memory:
    """Takes over the descriptor. What cannot be read reads as zeros."""

    def __init__(self, folder: str, fd: int) -> None:
        self.folder, self.fd = folder, fd
        try:
            self.pagemap_fd = os.open(f"{folder}/pagemap", os.O_RDONLY)
        except OSError:
            os.close(fd)
            raise Unreadable("no-pagemap" if os.path.exists(f"{folder}/maps") else "gone") from None
        self.mappings: list[Mapping] = []
        self._starts: list[int] = []
        self._pages: dict[int, bytes] = {}

    def close(self) -> None:
        os.close(self.fd)
        os.close(self.pagemap_fd)

    def refresh(self) -> None:
        """Read the mappings, and forget every page."""
        self.forget()
        self.mappings = [
            Mapping(int(start, 16), int(end, 16), mode.decode(), int(offset, 16), os.fsdecode(path))
            for start, end, mode, offset, path in _MAPPING.findall(
                proc.read(f"{self.folder}/maps") or b""
            )
        ]
        self._starts = [mapping.start for mapping in self.mappings]
        if not self.mappings:
            raise Unreadable("gone")

    def forget(self) -> None:
        self._pages.clear()

    def mapping_at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.mappings[index] if index >= 0 and address < self.mappings[index].end else None

    def main_heap(self) -> tuple[int, int] | None:
        """The kernel may list it in parts, or as one with the program's own data."""
        parts = [mapping for mapping in self.mappings if mapping.path == "[heap]"]
        fields = (proc.read(f"{self.folder}/stat") or b"").rpartition(b") ")[2].split()
        if not parts or len(fields) <= _START_BRK_FIELD:
            return None
        return max(parts[0].start, int(fields[_START_BRK_FIELD]) + 15 & ~15), parts[-1].end

    def open_file(self, mapping: Mapping) -> int | None:
        """The file as the process sees it, in a container too, and even if it has been deleted."""
        paths = [f"{self.folder}/map_files/{mapping.start:x}-{mapping.end:x}"]
        if proc.read_link(f"{self.folder}/exe") == mapping.path:
            paths.append(f"{self.folder}/exe")
        for path in (*paths, f"{self.folder}/root{mapping.path}", mapping.path):
            if os.path.isfile(path):
                try:
                    return os.open(path, os.O_RDONLY)
                except OSError:
                    continue
        return None

    def _flags(self, page: int) -> int:
        entry = os.pread(self.pagemap_fd, 8, page // PAGE_BYTES * 8)
        if not entry and self.mapping_at(page):
            raise Unreadable("gone")
        return int.from_bytes(entry, "little")

    def is_resident(self, address: int) -> bool:
        return bool(self._flags(address) & _PRESENT)

    def _read_page(self, page: int) -> bytes:
        mapping, flags = self.mapping_at(page), self._flags(page)
        is_known = mapping is not None and (mapping.is_anonymous or mapping.is_private_file)
        is_own = flags & (_FILE_OR_SHARED | _EXCLUSIVE) == _EXCLUSIVE
        if flags & _PRESENT and (is_known or is_own):
            if data := os.pread(self.fd, PAGE_BYTES, page):
                return data
            raise Unreadable("gone")
        # A page of a file that the process has not touched is as the file has it.
        if mapping and mapping.is_private_file and (fd := self.open_file(mapping)) is not None:
            try:
                return os.pread(fd, PAGE_BYTES, mapping.offset + page - mapping.start)
            finally:
                os.close(fd)
        return b""

    def _page(self, page: int) -> bytes:
        data = self._pages.get(page)
        if data is None:
            try:
                data = self._read_page(page) if 0 < page < MAX_ADDRESS else b""
            except OSError:
                data = b""  # it was unmapped just now
            if len(self._pages) >= CACHED_PAGES:
                self.forget()
            data = self._pages[page] = data.ljust(PAGE_BYTES, b"\0")
        return data

    def read(self, address: int, size_bytes: int) -> bytes:
        offset = address % PAGE_BYTES
        first = address - offset
        if offset + size_bytes <= PAGE_BYTES:
            return self._page(first)[offset : offset + max(0, size_bytes)]
        pages = map(self._page, range(first, address + size_bytes, PAGE_BYTES))
        return b"".join(pages)[offset : offset + size_bytes]

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def signed(self, address: int, size_bytes: int = 8) -> int:
        return int.from_bytes(self.read(address, size_bytes), "little", signed=True)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        count = max(0, count)
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def c_string(self, address: int, most_bytes: int = 256) -> str:
        return proc.text(self.read(address, most_bytes).partition(b"\0")[0])
