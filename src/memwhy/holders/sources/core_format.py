"""Parses the headers and notes of an ELF core: its memory segments, mapped files and threads.

See elf(5) and core(5). Nothing in the file is trusted: every count and size has a bound.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from memwhy.probes import proc

MAX_SEGMENTS, MAX_NOTES_BYTES, MAX_ADDRESS = 1 << 20, 256 << 20, 1 << 56
_HEADER = struct.Struct("<6s10xHH12xQQ8xH2xH2x")
_SEGMENT = struct.Struct("<IIQQ8xQQ8x")
_NOTE, _FILE, _AUXILIARY = struct.Struct("<III"), struct.Struct("<QQQ"), struct.Struct("<QQ")
_PROCESS = struct.Struct("<24xi12x16s80s")
_ELF_64, _ET_CORE, _PT_LOAD, _PT_NOTE, _PN_XNUM = b"\x7fELF\2\1", 4, 1, 4, 0xFFFF
_NT_PRSTATUS, _NT_PRPSINFO, _NT_AUXV, _NT_FILE = 1, 3, 6, 0x46494C45
AT_ENTRY, AT_EXECFN = 9, 31
# The offset of the stack pointer in NT_PRSTATUS, by `e_machine`: x86-64 and AArch64.
_STACK_POINTERS = {62: 112 + 8 * 19, 183: 112 + 8 * 31}
# The offset of `sh_info` in the first section header, which has the count of very many segments.
_SECTION_INFO = 44


class Damaged(Exception):
    """The file cannot be read as a core. Its text completes "cannot read the core: "."""


class CoreSegment(NamedTuple):
    """A range of the process's memory, and where the core stores it."""

    start: int
    end: int
    flags: int  # 4 to read, 2 to write and 1 to execute
    offset: int  # in the core
    stored_bytes: int  # the rest is unmodified in a mapped file, or was left out


class CoreMapping(NamedTuple):
    """One entry of the NT_FILE note."""

    start: int
    end: int
    offset: int
    path: str


@dataclass
class CoreIndex:
    """Everything that a core's headers and notes say about the process."""

    is_from_kernel: bool  # `gcore` adds sections
    segments: list[CoreSegment] = field(default_factory=list)  # in order, with no overlaps
    files: list[CoreMapping] = field(default_factory=list)
    stack_pointers: list[int] = field(default_factory=list)
    auxiliary: dict[int, int] = field(default_factory=dict)
    pid: int = 0
    name: str = ""
    command: str = ""  # its first 80 bytes


def is_core_head(head: bytes) -> bool:
    """Whether a file that begins with these bytes is an ELF core, of either byte order."""
    return head.startswith(b"\x7fELF") and head[16:18] in (b"\4\0", b"\0\4")


def _read(fd: int, offset: int, size_bytes: int) -> bytes:
    return os.pread(fd, size_bytes, offset) if offset < MAX_ADDRESS else b""


def _rows(row: struct.Struct, data: bytes) -> Iterator[tuple[int, ...]]:
    return row.iter_unpack(data[: len(data) - len(data) % row.size])


def _notes(fd: int, offset: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the content of each note that is named "CORE"."""
    end = min(offset + min(size_bytes, MAX_NOTES_BYTES), os.fstat(fd).st_size)
    while offset + _NOTE.size + 8 <= end:
        head = _read(fd, offset, _NOTE.size + 8)
        name_bytes, content_bytes, kind = _NOTE.unpack_from(head)
        offset += _NOTE.size + (name_bytes + 3 & ~3)
        if not name_bytes or offset + content_bytes > end:
            return
        if head[_NOTE.size :].startswith(b"CORE\0"):
            yield kind, _read(fd, offset, content_bytes)
        offset += content_bytes + 3 & ~3


def _files(note: bytes) -> Iterator[CoreMapping]:
    count, page_bytes = next(_rows(_AUXILIARY, note[:16]), (0, 0))
    names_at = 16 + count * _FILE.size
    names = note[names_at:].split(b"\0")
    for (start, end, page), name in zip(_rows(_FILE, note[16:names_at]), names, strict=False):
        if start < end < MAX_ADDRESS and page * page_bytes < MAX_ADDRESS:
            yield CoreMapping(start, end, page * page_bytes, os.fsdecode(name))


def _add_note(index: CoreIndex, machine: int, kind: int, note: bytes) -> None:
    if kind == _NT_PRSTATUS:
        index.stack_pointers.append(int.from_bytes(note[_STACK_POINTERS[machine] :][:8], "little"))
    elif kind == _NT_PRPSINFO and len(note) >= _PROCESS.size:
        index.pid, *texts = _PROCESS.unpack_from(note)
        index.name, index.command = (proc.text(each.partition(b"\0")[0]) for each in texts)
    elif kind == _NT_AUXV:
        index.auxiliary = {key: value for key, value in _rows(_AUXILIARY, note)}  # noqa: C416
    elif kind == _NT_FILE:
        index.files = sorted(_files(note))


def read_index(fd: int) -> CoreIndex:
    """Parse the core that is open as `fd`. Raises `Damaged`."""
    if len(head := _read(fd, 0, _HEADER.size)) < _HEADER.size:
        raise Damaged("it ends within its header")
    magic, kind, machine, table, sections, count, section_count = _HEADER.unpack(head)
    if (magic, kind) != (_ELF_64, _ET_CORE) or machine not in _STACK_POINTERS:
        raise Damaged("it is not of a 64-bit process on x86-64 or ARM")
    index = CoreIndex(is_from_kernel=section_count <= 1)
    if count == _PN_XNUM:
        count = int.from_bytes(_read(fd, sections + _SECTION_INFO, 4), "little")
    if count > MAX_SEGMENTS:
        raise Damaged(f"it has more than {MAX_SEGMENTS:,} segments")
    rows = sorted(_rows(_SEGMENT, _read(fd, table, count * _SEGMENT.size)), key=lambda row: row[3])
    for _, _, offset, _, stored_bytes, _ in [row for row in rows if row[0] == _PT_NOTE][:4]:
        for note in _notes(fd, offset, stored_bytes):
            _add_note(index, machine, *note)
    for kind, flags, offset, start, stored_bytes, size_bytes in rows:
        is_apart = not index.segments or index.segments[-1].end <= start
        is_sound = 0 < size_bytes < MAX_ADDRESS - start and not (start | size_bytes) % 4096
        if kind == _PT_LOAD and is_apart and is_sound and offset < MAX_ADDRESS:
            stored = min(stored_bytes, size_bytes)
            index.segments.append(CoreSegment(start, start + size_bytes, flags, offset, stored))
    if not (index.segments and index.files):
        # `gcore` writes its notes last, so they are the first to go.
        raise Damaged(
            "it has no list of the process's memory and files, so it is cut short or damaged"
        )
    return index
