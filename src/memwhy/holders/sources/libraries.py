"""The programs and libraries that a process has loaded: their globals, and the names of those."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from memwhy.holders.sources.memory import Mapping, Memory
from memwhy.probes.elf import Elf
from memwhy.probes.pagemap import PAGE_BYTES

VTABLE_HEADER_BYTES = 16


class Symbol(NamedTuple):
    name: str  # mangled
    start: int
    end: int


@dataclass(eq=False)
class Library:
    first: Mapping
    elf: Elf
    bias: int
    end: int
    data: list[tuple[int, int]]  # the ranges of its globals
    _symbols: dict[int, Symbol | None] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.first.path.removesuffix(" (deleted)")

    def exports(self, *names: str) -> dict[str, int]:
        """The addresses of those of these symbols that it exports."""
        found = self.elf.addresses_of(*(name.encode() for name in names), only_exported=True)
        return {name.decode(): self.bias + address for name, address in found.items()}

    def symbol_at(self, address: int) -> Symbol | None:
        """The variable or function that spans an address."""
        if address not in self._symbols:
            found = self.elf.symbols_at([address - self.bias]).get(address - self.bias)
            start = self.bias + found.address if found else 0
            self._symbols[address] = found and Symbol(found.name, start, start + found.size_bytes)
        return self._symbols[address]


def _library(memory: Memory, first: Mapping) -> Library | None:
    elf = Elf(memory.mapped_file(first) or "")
    if not (segments := elf.segments):
        return None
    bias = first.start - segments[0].address // PAGE_BYTES * PAGE_BYTES
    data = [(bias + each.address & ~7, bias + each.end) for each in segments if each.is_writable]
    return Library(first, elf, bias, bias + segments[-1].end, data)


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
            is_first = not mapping.offset and mapping.path in programs and mapping.is_private_file
            if is_first and not (self.all and mapping.start < self.all[-1].end):
                if mapping not in self._known:
                    self._known[mapping] = _library(self._memory, mapping)
                if library := self._known[mapping]:
                    self.all.append(library)

    def at(self, address: int) -> Library | None:
        return next((each for each in self.all if each.first.start <= address < each.end), None)

    def named(self, part: str) -> list[Library]:
        """Those with this in their paths."""
        return [each for each in self.all if part in each.path]

    def vtables(self, part: str, symbols: Iterable[str]) -> list[int]:
        """What the instances of some C++ classes begin with, given the symbols of their vtables
        and part of the path of the library that exports those."""
        exports = (each.exports(*symbols) for each in self.named(part))
        return [address + VTABLE_HEADER_BYTES for each in exports for address in each.values()]

    def program(self) -> Library | None:
        path = self._memory.program()
        return next((each for each in self.all if each.first.path == path), None)
