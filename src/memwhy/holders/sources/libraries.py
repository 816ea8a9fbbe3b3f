"""Lists the programs and libraries that a process has loaded, with their globals and symbols."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from memwhy.holders.sources.memory import Mapping, Memory
from memwhy.probes.elf import Elf
from memwhy.probes.pagemap import PAGE_BYTES

# An object points this far past its vtable's symbol, after the offset and the type information.
VTABLE_HEADER_BYTES = 16


class LoadedSymbol(NamedTuple):
    """A variable or a function, at its address in the process."""

    name: str  # mangled
    start: int
    end: int


@dataclass(eq=False)
class LoadedLibrary:
    """One loaded ELF file. `first` is its first mapping, and `bias` what the loader added to the
    file's addresses."""

    first: Mapping
    elf: Elf
    bias: int
    end: int
    data: list[tuple[int, int]]  # the ranges of its globals
    _symbols: dict[int, LoadedSymbol | None] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.first.path.removesuffix(" (deleted)")

    def exports(self, *names: str) -> dict[str, int]:
        """Return the address of each of these symbols that the library exports."""
        found = self.elf.addresses_of(*(name.encode() for name in names), only_exported=True)
        return {name.decode(): self.bias + address for name, address in found.items()}

    def symbol_at(self, address: int) -> LoadedSymbol | None:
        """Return the variable or function that spans an address."""
        if address not in self._symbols:
            found = self.elf.symbols_at([address - self.bias]).get(address - self.bias)
            start = self.bias + found.address if found else 0
            self._symbols[address] = found and LoadedSymbol(
                found.name, start, start + found.size_bytes
            )
        return self._symbols[address]


def _library(memory: Memory, first: Mapping) -> LoadedLibrary | None:
    elf = Elf(memory.mapped_file(first) or "")
    if not (segments := elf.segments):
        return None
    bias = first.start - segments[0].address // PAGE_BYTES * PAGE_BYTES
    data = [(bias + each.address & ~7, bias + each.end) for each in segments if each.is_writable]
    return LoadedLibrary(first, elf, bias, bias + segments[-1].end, data)


class Libraries:
    """The ELF files of one process. Call `refresh` before the first use."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._known: dict[Mapping, LoadedLibrary | None] = {}
        self.all: list[LoadedLibrary] = []

    def refresh(self) -> None:
        """Update `all` from the memory's current mappings."""
        mappings = self._memory.mappings
        programs = {each.path for each in mappings if each.permissions[2] == "x"}
        self.all = []
        for mapping in mappings:
            is_first = not mapping.offset and mapping.path in programs and mapping.is_private_file
            if is_first and not (self.all and mapping.start < self.all[-1].end):
                if mapping not in self._known:
                    self._known[mapping] = _library(self._memory, mapping)
                if library := self._known[mapping]:
                    self.all.append(library)

    def at(self, address: int) -> LoadedLibrary | None:
        """Return the library that spans an address."""
        return next((each for each in self.all if each.first.start <= address < each.end), None)

    def named(self, part: str) -> list[LoadedLibrary]:
        """Return the libraries whose paths contain `part`."""
        return [each for each in self.all if part in each.path]

    def vtables(self, part: str, symbols: Iterable[str]) -> list[int]:
        """Return the first word of the instances of some C++ classes, given the symbols of their
        vtables and part of the path of the library that exports those."""
        exports = (each.exports(*symbols) for each in self.named(part))
        return [address + VTABLE_HEADER_BYTES for each in exports for address in each.values()]

    def program(self) -> LoadedLibrary | None:
        """Return the main executable."""
        path = self._memory.program()
        return next((each for each in self.all if each.first.path == path), None)
