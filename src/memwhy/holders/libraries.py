"""The programs and libraries that a process has loaded: their globals, and the names of those."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import StringTableSection

from memwhy.holders.memory import Mapping, Memory
from memwhy.probes.pagemap import PAGE_BYTES

_HEADER = struct.Struct("<32xQ16xH")
_SEGMENT = struct.Struct("<II8xQ16xQ8x")
_SYMBOL = struct.Struct("<IBxHQQ")
_LOADED, _WRITABLE = 1, 2
_THREAD_LOCAL = 6
MAX_SEGMENTS = 64
SYMBOLS_AT_A_TIME = 32768


@dataclass(eq=False)
class Library:
    first: Mapping
    bias: int
    end: int
    data: list[tuple[int, int]]  # the ranges of its globals
    _names: dict[int, tuple[str, int] | None] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.first.path.removesuffix(" (deleted)")


def _read_file(memory: Memory, first: Mapping, offset: int, size_bytes: int) -> bytes:
    """Reads from whichever of a library's mappings shows that part of its file. patchelf moves the
    program headers to the file's end, into a segment whose address is not its offset."""
    own = (
        each for each in memory.mappings if each.path == first.path and each.start >= first.start
    )
    for each in own:
        if each.permissions[0] == "r" and 0 <= offset - each.offset < each.end - each.start:
            return memory.read(each.start + offset - each.offset, size_bytes)
    return b""


def _library(memory: Memory, first: Mapping) -> Library | None:
    header = memory.read(first.start, 64)
    if not header.startswith(b"\x7fELF\2\1"):
        return None
    offset, count = _HEADER.unpack_from(header)
    table = _read_file(memory, first, offset, min(count, MAX_SEGMENTS) * _SEGMENT.size)
    loads = [each[1:] for each in _SEGMENT.iter_unpack(table) if each[0] == _LOADED]
    if not loads:
        return None
    bias = first.start - loads[0][1] // PAGE_BYTES * PAGE_BYTES
    ranges = [(bias + start, bias + start + size, flags) for flags, start, size in loads]
    data = [(start & ~7, end) for start, end, flags in ranges if flags & _WRITABLE]
    return Library(first, bias, ranges[-1][1], data)


class Libraries:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._known: dict[Mapping, Library | None] = {}
        self.all: list[Library] = []

    def refresh(self) -> None:
        mappings = self._memory.mappings
        programs = {each.path for each in mappings if each.permissions[2] == "x"}
        self.all = []
        for mapping in mappings:
            is_first = mapping.is_private_file and mapping.path in programs and not mapping.offset
            if is_first and not (self.all and mapping.start < self.all[-1].end):
                if mapping not in self._known:
                    self._known[mapping] = _library(self._memory, mapping)
                if library := self._known[mapping]:
                    self.all.append(library)

    def at(self, address: int) -> Library | None:
        return next((each for each in self.all if each.first.start <= address < each.end), None)

    def _symbols(
        self, library: Library, kinds: tuple[str, ...]
    ) -> Iterator[tuple[StringTableSection, int, int, int]]:
        """For each symbol: its table of strings, where its name is in that, its start and size."""
        if (fd := self._memory.open_file(library.first)) is None:
            return
        with open(fd, "rb") as file, suppress(OSError, ELFError, struct.error, ValueError):
            elf = ELFFile(file)
            for section in (each for kind in kinds for each in elf.iter_sections(kind)):
                strings = cast(StringTableSection, elf.get_section(section["sh_link"]))
                step = SYMBOLS_AT_A_TIME * _SYMBOL.size
                for done in range(0, section["sh_size"], step):
                    file.seek(section["sh_offset"] + done)
                    part = file.read(min(step, section["sh_size"] - done))
                    for name, info, index, start, size in _SYMBOL.iter_unpack(part):
                        if index and size and info & 15 != _THREAD_LOCAL:
                            yield strings, name, library.bias + start, size

    def exports(self, library: Library, wanted: set[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        names: dict[int, str] | None = None
        for strings, name, start, _ in self._symbols(library, ("SHT_DYNSYM",)):
            if names is None:
                table = strings.data()
                names = {table.find(f"{each}\0".encode()): each for each in wanted}
                names |= {table.find(f"\0{each}\0".encode()) + 1: each for each in wanted}
            if name and name in names:
                found[names[name]] = start
        return found

    def symbol_at(self, address: int) -> tuple[str, int] | None:
        """The mangled name and the start of the variable or function that spans an address."""
        if not (library := self.at(address)):
            return None
        if address not in library._names:
            symbols = self._symbols(library, ("SHT_SYMTAB", "SHT_DYNSYM"))
            library._names[address] = next(
                (
                    (strings.get_string(name), start)
                    for strings, name, start, size in symbols
                    if start <= address < start + size
                ),
                None,
            )
        return library._names[address]
