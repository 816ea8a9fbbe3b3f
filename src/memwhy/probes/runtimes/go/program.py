"""Reads a Go program's own tables, which survive stripping: where its variables lie, the layouts
of its structs, and the function, file and line of each address.

The layouts are those of `moduledata`, `pcHeader` and `_func` in the runtime, from Go 1.19 on.
"""

import bisect
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

from memwhy.probes import proc
from memwhy.probes.code import origins, sources
from memwhy.probes.elf import Elf
from memwhy.probes.runtimes.probe import MemoryReader, RuntimeFrame, Target

MAX_VARIABLE_BYTES = 2 << 20  # the linker puts the smallest first
MAX_TYPE_BYTES, CHUNK_BYTES = 128 << 20, 1 << 20
MAX_NAME_BYTES, MAX_TABLE_BYTES, MAX_INLINED, MAX_FIELDS = 512, 1 << 16, 16, 128
# Offsets in `moduledata`, in words.
_NAMES, _UNITS, _FILES, _VALUES, _FUNCTIONS, _INDEX = 1, 4, 7, 10, 13, 16
_FIRST_PC, _LAST_PC, _TEXT, _BSS, _NO_POINTER_BSS, _MODULE_WORDS = 20, 21, 22, 28, 30, 44
_INLINE_INDEX, _INLINE_TREE = 2, 3
_MODULE_PATH = re.compile(r"(?:.*/pkg/mod/)?(.+?)@(v\d[^/]*)/")
_STANDARD = re.compile(
    r"(archive|bufio|bytes|cmp|compress|container|context|crypto|database|debug|embed|encoding"
    r"|errors|expvar|flag|fmt|go|hash|html|image|index|internal|io|iter|log|maps|math|mime|net|os"
    r"|path|plugin|reflect|regexp|runtime|slices|sort|strconv|strings|sync|syscall|testing|text"
    r"|time|unicode|unique|vendor|weak)/"
)
# A copy in the module, or a distribution's package of sources.
_VENDORED = re.compile(r".*/(?:vendor|share/gocode/src)/([^/]+\.[^/]+/[^/]+(?:/[^/]+)?)/")


class _TableLayout(NamedTuple):
    types: int  # an offset in `moduledata`, in words. `etypes` follows, and `gofunc` is three on
    function: struct.Struct  # name, file table, line table, pcdata count, unit, funcdata count
    inlined: struct.Struct  # name, and the offset of the call in its parent


_LAYOUTS = {
    0xFFFFFFF0: _TableLayout(35, struct.Struct("<4xi12xIIII3xB"), struct.Struct("<12xii")),
    0xFFFFFFF1: _TableLayout(37, struct.Struct("<4xi12xIIII7xB"), struct.Struct("<4xii4x")),
}


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _text(memory: MemoryReader, address: int) -> str:
    return proc.text(memory.read(address, MAX_NAME_BYTES).partition(b"\0")[0])


def _search(memory: MemoryReader, span: range, wanted: bytes) -> Iterator[int]:
    """Yield each address in `span` at which these bytes occur."""
    for start in span[:MAX_TYPE_BYTES:CHUNK_BYTES]:
        data = memory.read(start, min(CHUNK_BYTES + len(wanted) - 1, span.stop - start))
        yield from (start + found.start() for found in re.finditer(re.escape(wanted), data))


def words_in(memory: MemoryReader, span: range) -> tuple[int, ...]:
    return memory.words(span.start, min(len(span), MAX_VARIABLE_BYTES) // 8)


class GoProgram:
    """A Go program's globals, struct layouts and line tables. `module` is its `moduledata`."""

    def __init__(self, module: tuple[int, ...], header: bytes, target: Target) -> None:
        self._module = module
        self._layout = _LAYOUTS[int.from_bytes(header[:4], "little")]
        self._instruction_bytes = header[6]
        self._root = f"{target.folder}/root"
        try:
            self._built_ns = os.stat(f"{target.folder}/exe").st_mtime_ns
        except OSError:
            self._built_ns = 0
        self._frames: dict[int, tuple[RuntimeFrame, ...]] = {}
        self._go_root: str | None = None
        self.variables = range(module[_BSS], module[_BSS + 1])
        self.noptr_variables = range(module[_NO_POINTER_BSS], module[_NO_POINTER_BSS + 1])

    @classmethod
    def find(cls, elf: Elf, bias: int, target: Target, memory: MemoryReader) -> Self | None:
        """Locate `moduledata`. It starts with pointers to the `pcHeader` and to the table of names,
        which directly follows that header."""
        section = elf.sections.get(b".go.module") or elf.sections.get(b".noptrdata")
        start = bias + section.address if section else 0
        words = words_in(memory, range(start, start + (section.size_bytes if section else 0)))
        for index in range(len(words) - _MODULE_WORDS):
            if 0 < words[index + _NAMES] - words[index] <= 256 and words[index] > bias + 0xFFFF:
                header, module = memory.read(words[index], 8), words[index : index + _MODULE_WORDS]
                is_known = int.from_bytes(header[:4], "little") in _LAYOUTS and header[7] == 8
                if is_known and 0 < module[_TEXT] <= module[_FIRST_PC] < module[_LAST_PC]:
                    return cls(module, header, target)
        return None

    def struct_with_field(self, memory: MemoryReader, name: str) -> dict[str, int]:
        """Return the field offsets, by name, of the struct that has a field called `name`. The
        runtime keeps a type's fields as an array of (name, type, offset), for reflection."""
        types = range(*self._module[self._layout.types : self._layout.types + 2])
        for named in _search(memory, types, bytes([0, len(name)]) + name.encode()):
            for entry in _search(memory, types, struct.pack("<Q", named)):
                back = range(entry, entry - 24 * MAX_FIELDS, -24)
                first = next((each for each in back if not memory.word(each + 16)), entry)
                fields: dict[str, int] = {}
                for at in range(first, first + 24 * MAX_FIELDS, 24):
                    label, _, offset = memory.words(at, 3)
                    if label not in types or offset < max(fields.values(), default=0):
                        break
                    fields[proc.text(memory.read(label + 2, memory.read(label + 1, 1)[0]))] = offset
                return fields
        return {}

    def _value_at(self, memory: MemoryReader, table: int, offset: int) -> int:
        """Look up a code offset in a pc-value table, or return -1. A table is pairs of varint
        deltas: to the value, in zigzag form, and to the pc."""
        size_bytes = min(MAX_TABLE_BYTES, 2 * offset + 16) if table else 0
        numbers = _varints(memory.read(self._module[_VALUES] + table, size_bytes))
        value, reached = -1, 0
        for change, length in zip(numbers, numbers, strict=False):
            if reached and not change:
                break
            value += -(change & 1) ^ (change >> 1)
            reached += length * self._instruction_bytes
            if offset < reached:
                return value
        return -1

    def _calls_at(self, memory: MemoryReader, pc: int) -> Iterator[tuple[str, str, int]]:
        """Yield the function, file and line of an instruction, innermost inlined call first."""
        module, layout = self._module, self._layout
        if not module[_FIRST_PC] <= pc < module[_LAST_PC]:
            return

        def number(address: int) -> int:
            return int.from_bytes(memory.read(address, 4), "little")

        entries = range(module[_INDEX], module[_INDEX] + 8 * module[_INDEX + 1], 8)
        entry = entries[bisect.bisect_right(entries, pc - module[_TEXT], key=number) - 1]
        offset, start = pc - module[_TEXT] - number(entry), module[_FUNCTIONS] + number(entry + 4)
        name, files, lines, tables, unit, extras = layout.function.unpack(
            memory.read(start, layout.function.size)
        )
        rest = start + layout.function.size
        has_tree = tables > _INLINE_INDEX and extras > _INLINE_TREE
        indexes = number(rest + 4 * _INLINE_INDEX) if has_tree else 0
        tree = module[layout.types + 3] + number(rest + 4 * (tables + _INLINE_TREE))
        for _ in range(MAX_INLINED):
            file = number(module[_UNITS] + 4 * (unit + self._value_at(memory, files, offset)))
            place = _text(memory, module[_FILES] + file), self._value_at(memory, lines, offset)
            if (index := self._value_at(memory, indexes, offset)) < 0:
                yield _text(memory, module[_NAMES] + name), *place
                return
            size_bytes = layout.inlined.size
            inner, offset = layout.inlined.unpack(
                memory.read(tree + index * size_bytes, size_bytes)
            )
            yield _text(memory, module[_NAMES] + inner), *place

    def _is_standard(self, memory: MemoryReader, function: str, file: str) -> bool:
        if self._go_root is None:  # the first function is always the standard library's
            first = next(self._calls_at(memory, self._module[_FIRST_PC]), ("", "", 0))[1]
            self._go_root = re.split(r"(?:^|(?<=/))(?:internal|runtime)/(?!.*/src/)", first)[0]
        if self._go_root or file.startswith("<"):
            return file.startswith((self._go_root or "<", "<"))
        # With -trimpath a file is named by its import path.
        return bool(_STANDARD.match(file)) and not function.startswith("main.")

    def _frame(self, memory: MemoryReader, function: str, file: str, line: int) -> RuntimeFrame:
        frame = RuntimeFrame(function.rpartition("/")[2], file, line if line > 0 else None)
        if self._is_standard(memory, function, file):
            return frame._replace(origin=origins.STANDARD)
        if module := _MODULE_PATH.match(file):
            name = re.sub(r"!(\w)", lambda letter: letter[1].upper(), module[1])
            if not function.startswith("main."):  # `go install` builds the user's own from there
                return frame._replace(origin=origins.PACKAGE, package=name, version=module[2])
        elif module := _VENDORED.match(file):
            return frame._replace(origin=origins.PACKAGE, package=module[1], version="unknown")
        return frame._replace(source=sources.native_line(self._root + file, line, self._built_ns))

    def frames_before(self, memory: MemoryReader, return_address: int) -> tuple[RuntimeFrame, ...]:
        """Return the frames of the call that returns to this address, innermost first. There are
        none outside Go code."""
        if return_address not in self._frames:
            calls = self._calls_at(memory, return_address - 1)
            self._frames[return_address] = tuple(self._frame(memory, *call) for call in calls)
        return self._frames[return_address]
