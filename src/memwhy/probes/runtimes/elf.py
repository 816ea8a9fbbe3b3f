"""Sections and data symbols of a 64-bit ELF file, and where a process has loaded it.

The recorder asks this of every program. pyelftools, which the resolver uses, would take longer to
import than most of them run.
"""

import os
import struct
from typing import NamedTuple

from memwhy.probes import proc

MAX_TABLE_BYTES = 16 << 20
_HEADER = struct.Struct("<6s10xH22xQ12xHH")
_SECTION = struct.Struct("<I12xQQQ24x")
_SYMBOL = struct.Struct("<IB3xQQ")
_MAGIC, _FIXED_ADDRESSES, _OBJECT = b"\x7fELF\2\1", 2, 1


class Section(NamedTuple):
    address: int
    offset: int
    size_bytes: int


class Elf:
    """A file that cannot be read, or is no such ELF file, has no sections."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.sections: dict[bytes, Section] = {}
        self._is_fixed = False
        try:
            magic, kind, offset, count, names = _HEADER.unpack(self._read(0, _HEADER.size))
            table = self._read(offset, count * _SECTION.size) if magic == _MAGIC else b""
            listed = [(name, Section(*rest)) for name, *rest in _SECTION.iter_unpack(table)]
            text = self._content(listed[names][1])
        except (struct.error, IndexError):
            return
        self._is_fixed = kind == _FIXED_ADDRESSES
        self.sections = {text[name : text.find(b"\0", name)]: each for name, each in listed}

    def _read(self, offset: int, size_bytes: int) -> bytes:
        try:
            with open(self._path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size_bytes, offset)
        except (OSError, OverflowError):
            return b""

    def _content(self, section: Section | None) -> bytes:
        if section is None or section.size_bytes > MAX_TABLE_BYTES:
            return b""
        return self._read(section.offset, section.size_bytes)

    def _symbols(self) -> tuple[bytes, bytes]:
        tables = (
            (b".symtab", b".strtab") if b".symtab" in self.sections else (b".dynsym", b".dynstr")
        )
        symbols, names = (self._content(self.sections.get(name)) for name in tables)
        return symbols[: len(symbols) - len(symbols) % _SYMBOL.size], names

    def addresses_of(self, *wanted: bytes) -> dict[bytes, int]:
        """Of those of these symbols that the file has."""
        symbols, names = self._symbols()
        addresses = {}
        for name in wanted:
            if (start := names.find(b"\0%s\0" % name)) >= 0:
                needle, at = struct.pack("<I", start + 1), -1
                while (at := symbols.find(needle, at + 1)) >= 0:
                    if at % _SYMBOL.size == 0:
                        addresses[name] = _SYMBOL.unpack_from(symbols, at)[2]
        return addresses

    def variables(self, least_bytes: int) -> set[tuple[int, int]]:
        """The address and size of each that is at least this large."""
        writable = (self.sections.get(name) for name in (b".bss", b".lbss", b".data", b".ldata"))
        large = [each for each in writable if each and each.size_bytes >= least_bytes]
        return {
            (address, size_bytes)
            for _, info, address, size_bytes in _SYMBOL.iter_unpack(
                self._symbols()[0] if large else b""
            )
            if size_bytes >= least_bytes and info & 15 == _OBJECT
            if any(0 <= address - each.address < each.size_bytes for each in large)
        }

    def bias_in(self, folder: str, mapped_as: str) -> int | None:
        """What a process adds to the file's addresses."""
        if self._is_fixed:
            return 0
        name = b" " + os.fsencode(mapped_as)
        for line in (proc.read(f"{folder}/maps") or b"").splitlines():
            if line.endswith(name) and not int(line.split()[2], 16):
                return int(line.partition(b"-")[0], 16)
        return None
