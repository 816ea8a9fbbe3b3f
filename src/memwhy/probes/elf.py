"""Reads a 64-bit little-endian ELF file: its segments, sections and symbols.

The recorder reads every program that the job runs, and pyelftools would take longer to import than
most of them run. Symbol tables are streamed, since a large library's take hundreds of megabytes.
"""

import bisect
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from memwhy.probes import proc

MAX_TABLE_BYTES = 16 << 20  # of a table that is read whole
MAX_NAME_BYTES = 4096
SYMBOLS_AT_A_TIME = 32768
_HEADER = struct.Struct("<6s10xH14xQQ8xH2xHH")
_SEGMENT = struct.Struct("<II8xQ16xQ8x")
_SECTION = struct.Struct("<IIQQQQ24x")
_SYMBOL = struct.Struct("<IBxHQQ")
_NOTE = struct.Struct("<III4s")
_MAGIC = b"\x7fELF\2\1"
_ET_EXEC, _PT_LOAD, _PF_W, _SHT_NOBITS, _SHF_COMPRESSED, _NT_GNU_BUILD_ID = 2, 1, 2, 8, 0x800, 3
_STT_OBJECT, _NAMED_TYPES = 1, (1, 2, 10)  # STT_OBJECT, STT_FUNC, STT_GNU_IFUNC
_EXPORTED, _ALL = (b".dynsym", b".dynstr"), (b".symtab", b".strtab")


class _Header(NamedTuple):
    magic: bytes = b""
    kind: int = 0
    segments_offset: int = 0
    sections_offset: int = 0
    segment_count: int = 0
    section_count: int = 0
    names_index: int = 0


class LoadSegment(NamedTuple):
    """A loaded segment, at the file's own addresses."""

    address: int
    end: int
    is_writable: bool


class Section(NamedTuple):
    kind: int
    flags: int
    address: int
    offset: int
    size_bytes: int


class ElfSymbol(NamedTuple):
    name: str
    address: int
    size_bytes: int
    is_variable: bool


@lru_cache(maxsize=4)  # sibling processes mostly run the same program
def _by_name(rows: tuple[tuple[int, ...], ...], names: bytes) -> Mapping[bytes, Section]:
    return {names[name : names.find(b"\0", name)]: Section(*rest) for name, *rest in rows}


class Elf:
    """The ELF file at `path`. One that cannot be read, or is of another kind, has no segments and
    no sections."""

    def __init__(self, path: str) -> None:
        self.path = path
        data = self._read(0, _HEADER.size)
        is_elf = len(data) == _HEADER.size and data.startswith(_MAGIC)
        self._header = _Header(*_HEADER.unpack(data)) if is_elf else _Header()

    def _read(self, offset: int, size_bytes: int) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size_bytes, offset)
        except (OSError, OverflowError):
            return b""

    def _rows(self, row: struct.Struct, offset: int, count: int) -> Iterator[tuple[int, ...]]:
        """Unpack a table of `count` rows, or as many as the file has."""
        data = self._read(offset, count * row.size) if count else b""
        return row.iter_unpack(data[: len(data) - len(data) % row.size])

    def _content(self, section: Section | None) -> bytes:
        if section is None or section.size_bytes > MAX_TABLE_BYTES:
            return b""
        return self._read(section.offset, section.size_bytes)

    @cached_property
    def segments(self) -> list[LoadSegment]:
        """The loaded segments, in the order of their addresses."""
        rows = self._rows(_SEGMENT, self._header.segments_offset, self._header.segment_count)
        return [
            LoadSegment(address, address + size_bytes, bool(flags & _PF_W))
            for kind, flags, address, size_bytes in rows
            if kind == _PT_LOAD
        ]

    @cached_property
    def sections(self) -> Mapping[bytes, Section]:
        rows = (*self._rows(_SECTION, self._header.sections_offset, self._header.section_count),)
        if self._header.names_index >= len(rows):
            return {}
        return _by_name(rows, self._content(Section(*rows[self._header.names_index][1:])))

    def build_id(self) -> str | None:
        """Return the GNU build id in hex, if the file has one."""
        notes = (self._content(x) for name, x in self.sections.items() if name.startswith(b".note"))
        for data in notes:
            at = 0
            while at + _NOTE.size <= len(data):
                name_bytes, size_bytes, kind, name = _NOTE.unpack_from(data, at)
                at += _NOTE.size - len(name) + (name_bytes + 3 & ~3)
                if (kind, name) == (_NT_GNU_BUILD_ID, b"GNU\0"):
                    return data[at : at + size_bytes].hex()
                at += size_bytes + 3 & ~3
        return None

    def unpacked_bytes(self, name: bytes) -> int:
        """Return the size of a section once it is decompressed, or 0 if the file lacks it."""
        section = self.sections.get(name)
        if section is None or section.kind == _SHT_NOBITS:
            return 0
        if section.flags & _SHF_COMPRESSED:
            return int.from_bytes(self._read(section.offset + 8, 8), "little")
        return section.size_bytes

    def _symbols(self, table: bytes) -> Iterator[tuple[int, ...]]:
        """Yield each symbol's name offset, info byte, section index, address and size."""
        if section := self.sections.get(table):
            count = section.size_bytes // _SYMBOL.size
            for done in range(0, count, SYMBOLS_AT_A_TIME):
                start, wanted = section.offset + done * _SYMBOL.size, count - done
                if not self._read(start, 1):
                    return
                yield from self._rows(_SYMBOL, start, min(wanted, SYMBOLS_AT_A_TIME))

    def _fullest_tables(self) -> tuple[bytes, bytes]:
        """Return the names of the full symbol and string tables, or if stripped, of the exported
        ones."""
        return _ALL if _ALL[0] in self.sections else _EXPORTED

    def symbols_at(self, addresses: Sequence[int]) -> dict[int, ElfSymbol]:
        """Return the function or variable that spans each of these sorted addresses, where one
        does. The nearest symbol is never guessed: in a stripped file it is nearly always another
        function."""
        found: dict[int, ElfSymbol] = {}
        for table, names in (_EXPORTED, _ALL) if addresses else ():
            for name, info, index, start, size in self._symbols(table):
                if start > addresses[-1] or start + size <= addresses[0]:
                    continue
                first = bisect.bisect_left(addresses, start)
                inside = addresses[first : bisect.bisect_left(addresses, start + size)]
                if inside and index and info & 15 in _NAMED_TYPES and names in self.sections:
                    raw = self._read(self.sections[names].offset + name, MAX_NAME_BYTES)
                    text = proc.text(raw.partition(b"\0")[0])
                    for address in inside:
                        found.setdefault(
                            address, ElfSymbol(text, start, size, info & 15 == _STT_OBJECT)
                        )
        return found

    def addresses_of(self, *wanted: bytes, only_exported: bool = False) -> dict[bytes, int]:
        """Return the address of each of these symbols that the file defines."""
        tables = _EXPORTED if only_exported else self._fullest_tables()
        symbols, names = (self._content(self.sections.get(name)) for name in tables)
        addresses = {}
        for name in wanted:
            # The linker may store a name as the tail of a longer one.
            for start in {names.find(b"\0%s\0" % name) + 1, names.find(b"%s\0" % name)} - {0, -1}:
                needle, at = struct.pack("<I", start), -1
                while 0 <= (at := symbols.find(needle, at + 1)) <= len(symbols) - _SYMBOL.size:
                    _, _, index, address, _ = _SYMBOL.unpack_from(symbols, at)
                    if at % _SYMBOL.size == 0 and index:
                        addresses[name] = address
        return addresses

    def variables(self, least_bytes: int) -> set[tuple[int, int]]:
        """Return the address and size of each writable variable that is at least this large."""
        writable = (self.sections.get(name) for name in (b".bss", b".lbss", b".data", b".ldata"))
        large = [each for each in writable if each and each.size_bytes >= least_bytes]
        table = self._fullest_tables()[0]
        if not large or table not in self.sections:
            return set()
        if self.sections[table].size_bytes > MAX_TABLE_BYTES:
            return set()
        return {
            (address, size_bytes)
            for _, info, _, address, size_bytes in self._symbols(table)
            if size_bytes >= least_bytes and info & 15 == _STT_OBJECT
            if any(0 <= address - each.address < each.size_bytes for each in large)
        }

    def bias_in(self, folder: str, mapped_as: str) -> int | None:
        """Return the load bias: what the process with this /proc folder adds to the file's
        addresses. `mapped_as` is the file's path in its maps. Return None if it is not mapped."""
        if self._header.kind == _ET_EXEC:
            return 0
        name = b" " + os.fsencode(mapped_as)
        for line in (proc.read(f"{folder}/maps") or b"").splitlines():
            if line.endswith(name) and not int(line.split()[2], 16):
                # Some linkers give even a position-independent file a base of its own.
                base = sum(each.address & -os.sysconf("SC_PAGESIZE") for each in self.segments[:1])
                return int(line.partition(b"-")[0], 16) - base
        return None
