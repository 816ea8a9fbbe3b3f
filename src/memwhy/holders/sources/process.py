"""Reads the memory of a live process without disturbing it.

`/proc/PID/mem` leaves pages shared across a fork as they are, which `process_vm_readv` does not.
Only resident pages are read, so none is faulted in, and a device's pages are never read.

scan/pages.c reads ordinary pages itself, and calls this for all others.
"""

import errno
import os
import re
import time
from collections.abc import Callable
from enum import IntEnum

from memwhy.holders.sources.memory import Mapping, Memory, Unreadable
from memwhy.holders.sources.pacing import Pacer
from memwhy.probes import proc
from memwhy.probes.pagemap import EXCLUSIVE, FILE_OR_SHARED, GUARD, PAGE_BYTES, PRESENT, SWAPPED

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....) ([0-9a-f]+) \S+ \d+ *(.*)$", re.MULTILINE)
_START_BRK_FIELD = 44  # of `stat`, counted from the one after the name
# A page that the kernel is migrating, as in compaction, looks swapped for about this long at most.
MIGRATION_S, MIGRATION_POLL_S = 0.2, 0.001

# Opens a process's `mem` on our behalf, given its pid. Under Yama only an ancestor may open it.
Opener = Callable[[int], int]


class _PageState(IntEnum):
    ABSENT = 0
    OWN = 1  # anonymous, and this process's alone: ordinary memory, whatever its mapping
    INHERITED = 2  # shared across a fork. A device's page has the same flags
    FILE = 3
    SWAPPED = 4


def _page_state(flags: int) -> _PageState:
    """Classify a page by the top byte of its pagemap entry."""
    if not flags & PRESENT:
        return _PageState.SWAPPED if flags & (SWAPPED | GUARD) == SWAPPED else _PageState.ABSENT
    if flags & FILE_OR_SHARED:
        return _PageState.FILE
    return _PageState.OWN if flags & EXCLUSIVE else _PageState.INHERITED


_STATE_OF_FLAGS = bytes(map(_page_state, range(256)))
_IS_RESIDENT = bytes(
    x in (_PageState.OWN, _PageState.INHERITED, _PageState.SWAPPED) for x in range(256)
)
_OWN, _RUN_OF_READABLE = bytes([_PageState.OWN]), re.compile(b"\1+")


def _why_refused(pid: int) -> str:
    """Return the cause, for `Unreadable`, of a denied attempt to open a process's memory."""
    if os.geteuid() == 0:
        return "no-capability"
    if proc.owner_of(pid) != os.geteuid():
        status = proc.read(f"/proc/{pid}/status") or b""
        is_ours = re.search(rb"\nUid:(\t%d){4}\n" % os.geteuid(), status)
        return "not-dumpable" if is_ours else "other-user"
    scope = int(proc.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    return {0: "no-capability", 1: "yama", 2: "yama-admin"}.get(scope, "yama-off")


def open_memory(pid: int, folder: str | None = None, opener: Opener | None = None) -> int:
    """Open a process's `mem` file, through `opener` if we may not. Raises `Unreadable`.

    The descriptor reads as empty once the process has ended or called exec.
    """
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


class LiveProcess(Memory):
    """The memory of a running process."""

    def __init__(self, folder: str, fd: int) -> None:
        """`folder` is the process's in /proc. `fd` is its open `mem`, which this takes over."""
        super().__init__()
        self.folder, self._fd = folder, fd
        try:
            self._pagemap_fd = os.open(f"{folder}/pagemap", os.O_RDONLY)
        except OSError:
            os.close(fd)
            raise Unreadable("no-pagemap" if os.path.exists(f"{folder}/maps") else "gone") from None
        self.descriptors = fd, self._pagemap_fd
        self._pacer = Pacer()
        self._has_swapped_pages = False

    @classmethod
    def open(cls, pid: int, folder: str = "", opener: Opener | None = None) -> "LiveProcess":
        folder = folder or f"/proc/{pid}"
        return cls(folder, open_memory(pid, folder, opener))

    def close(self) -> None:
        os.close(self._fd)
        os.close(self._pagemap_fd)

    def pace(self) -> None:
        self._pacer.pace()

    def _list_mappings(self) -> list[Mapping]:
        return [
            Mapping(int(start, 16), int(end, 16), mode.decode(), int(offset, 16), os.fsdecode(path))
            for start, end, mode, offset, path in _MAPPING.findall(
                proc.read(f"{self.folder}/maps") or b""
            )
        ]

    def _states(self, address: int, pages: int) -> bytes:
        """Return a `_PageState` for each page. A page counts as swapped only if it stays so, and
        once one has, the others are not waited for."""
        deadline_s = time.monotonic() + MIGRATION_S
        states = self._states_now(address, pages)
        while _PageState.SWAPPED in states and not self._has_swapped_pages:
            self._has_swapped_pages = time.monotonic() > deadline_s
            time.sleep(MIGRATION_POLL_S)
            states = self._states_now(address, pages)
        return states

    def _states_now(self, address: int, pages: int) -> bytes:
        entries = os.pread(self._pagemap_fd, 8 * pages, address // PAGE_BYTES * 8)
        # While the process lives, only an address that no process can have gives nothing.
        if not entries and (self.mapping_at(address) or not os.pread(self._pagemap_fd, 8, 0)):
            raise Unreadable("gone")
        return entries[7::8].translate(_STATE_OF_FLAGS).ljust(pages, b"\0")

    def residency(self, address: int, pages: int) -> bytes:
        return self._states(address, pages).translate(_IS_RESIDENT)

    def _is_ordinary(self, page: int) -> bool:
        """Whether the page's mapping shows that it does not belong to a device."""
        if not self.mappings:
            self.refresh()
        mapping = self.mapping_at(page)
        return mapping is not None and (mapping.is_anonymous or mapping.is_private_file)

    def _copy(self, address: int, into: memoryview) -> None:
        try:
            if not (done := os.preadv(self._fd, [into], address)):
                raise Unreadable("gone")
        except OSError:
            done = 0  # the range was unmapped just now
        if done < len(into):
            into[done:] = bytes(len(into) - done)

    def read_anonymous(self, address: int, into: memoryview) -> int:
        pages = len(into) // PAGE_BYTES
        states = self._states(address, pages)
        if states == _OWN * pages:
            self._copy(address, into)
            return 0
        into[:] = bytes(len(into))
        readable = bytes(
            state == _PageState.OWN or (state == _PageState.INHERITED and self._is_ordinary(page))
            for page, state in zip(range(address, 1 << 65, PAGE_BYTES), states, strict=False)
        )
        for run in _RUN_OF_READABLE.finditer(readable):
            start, end = run.start() * PAGE_BYTES, run.end() * PAGE_BYTES
            self._copy(address + start, into[start:end])
        return states.count(_PageState.SWAPPED)

    def _read_page(self, page: int) -> bytes:
        state = self._states(page, 1)[0]
        is_present = state in (_PageState.INHERITED, _PageState.FILE)
        if state == _PageState.OWN or (is_present and self._is_ordinary(page)):
            data = bytearray(PAGE_BYTES)
            self._copy(page, memoryview(data))
            return bytes(data)
        return self._file_page(page)

    def main_heap(self) -> tuple[int, int] | None:
        # The kernel may list the heap in parts, or merged with the program's own data.
        parts = [mapping for mapping in self.mappings if mapping.path == "[heap]"]
        fields = (proc.read(f"{self.folder}/stat") or b"").rpartition(b") ")[2].split()
        if not parts or len(fields) <= _START_BRK_FIELD:
            return None
        return max(parts[0].start, int(fields[_START_BRK_FIELD]) + 15 & ~15), parts[-1].end

    def stack_pointers(self) -> list[int]:
        # The kernel shows the stack pointer of a blocked thread, but not of a running one.
        tasks = f"{self.folder.partition('/task/')[0]}/task"
        try:
            lines = [proc.read(f"{tasks}/{each}/syscall") or b"" for each in os.listdir(tasks)]
        except OSError:
            return []
        return [int(fields[-2], 16) for fields in map(bytes.split, lines) if len(fields) > 2]

    def resident_bytes(self) -> int:
        return int((proc.read(f"{self.folder}/statm") or b"0 0").split()[1]) * PAGE_BYTES

    def program(self) -> str | None:
        return proc.read_link(f"{self.folder}/exe")

    def command(self) -> list[str]:
        return proc.text(proc.read(f"{self.folder}/cmdline") or b"").split("\0")

    def local_path(self, path: str) -> str:
        return f"{self.folder}/root{path}" if os.path.isabs(path) else f"{self.folder}/cwd/{path}"

    def mapped_file(self, mapping: Mapping) -> str | None:
        paths = [f"{self.folder}/map_files/{mapping.start:x}-{mapping.end:x}"]
        if self.program() == mapping.path:
            paths.append(f"{self.folder}/exe")
        paths += [self.local_path(mapping.path), mapping.path]
        return next((x for x in paths if os.path.isfile(x) and os.access(x, os.R_OK)), None)
