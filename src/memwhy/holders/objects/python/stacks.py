"""Reads where a thread is in its Python code: each frame's file, function and line."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from memwhy.holders.objects.python.objects import Objects
from memwhy.probes.code import origins

IMPORT_FILE = "<frozen importlib"
MAX_TABLE_BYTES, MAX_CACHED_PLACES = 1 << 20, 4096
# A freed block starts with a pointer in place of the refcount, which is far larger than this.
MAX_CODE_REFERENCES = 1 << 20
# The kinds of entry in a location table that change the line number.
_ONE_LINE_FORMS, _NO_COLUMNS, _LONG_FORM = range(10, 13), 13, 14


class Position(NamedTuple):
    """Where a frame is. `first_line` is that of its function."""

    file: str
    function: str
    line: int
    first_line: int


def is_loading(files: Iterable[str]) -> bool:
    """Whether a thread is importing code, given the files of its frames from the innermost out.

    A server that imports the user's application counts. The user's own import of the user's module
    does not, since a script may do all of its work that way.
    """
    outermost_first = [*files][::-1]
    callers = [*takewhile(lambda file: not file.startswith(IMPORT_FILE), outermost_first)]
    imported = [*map(origins.of_python_file, outermost_first[len(callers) :])]
    importers = [x for x in map(origins.of_python_file, callers) if x != origins.STANDARD]
    return bool(imported) and (importers[-1:] == [origins.PACKAGE] or origins.USER not in imported)


def _signed_varint(table: bytes, at: int) -> int:
    value = shift = 0
    for byte in table[at : at + 6]:
        value, shift = value | (byte & 63) << shift, shift + 6
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """Decode a location table of 3.11 or later into each entry's bytes of code and change of line.

    Only the first byte of an entry has its top bit set. See InternalDocs/locations.md in CPython.
    """
    for at, byte in enumerate(table):
        if byte & 128:
            form = byte >> 3 & 15
            change = form - _ONE_LINE_FORMS[0] if form in _ONE_LINE_FORMS else 0
            change = _signed_varint(table, at + 1) if form in (_NO_COLUMNS, _LONG_FORM) else change
            yield 2 * ((byte & 7) + 1), change


def line_at(table: bytes, minor: int, first_line: int, offset: int) -> int:
    """Return the line of the instruction that is `offset` bytes into a code object of 3.`minor`.

    Before 3.11 the table has pairs of a length and a change of line: see Objects/lnotab_notes.txt
    in CPython.
    """
    pairs = zip(table[::2], memoryview(table[1::2]).cast("b"), strict=False)
    line, end = first_line, 0
    for length, change in _locations(table) if minor >= 11 else pairs:
        end += length
        if minor < 10 and end > offset:
            break
        line += 0 if (minor, change) == (10, -128) else change
        if end > offset:
            break
    return line


class Positions:
    """Finds the positions of frames, and caches them by code object and instruction."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._memory, self._layout = objects, objects.memory, objects.layout
        self._known: dict[tuple[int, ...], Position] = {}

    def _offset(self, frame: int, code: int) -> int:
        """Return how many bytes into its bytecode a frame is."""
        layout, word = self._layout, self._memory.word
        if layout.code_copies and layout.frame_copy:
            number = self._memory.signed(frame + layout.frame_copy, 4)
            bytecode = word(word(code + layout.code_copies) + 8 + 8 * number)
            return word(frame + layout.frame_instruction) - bytecode
        if layout.code_bytecode is not None:
            return self._memory.word(frame + layout.frame_instruction) - code - layout.code_bytecode
        last = self._memory.signed(frame + layout.frame_instruction, 4)
        return 2 * last if layout.minor == 10 else last  # 3.10 counts instructions, not bytes

    def is_intact(self, code: int, position: Position) -> bool:
        """Whether a code object that is not immortal still lives, and still has this file's name.

        The job may free it while it is read, and the strings that it pointed to may then hold the
        job's data. A free-threaded build defers the refcounts of code, so they say nothing there.
        """
        objects = self._objects
        return (
            (
                0 < objects.references(code) < MAX_CODE_REFERENCES
                or bool(self._layout.is_free_threaded)
            )
            and position.file.isprintable()
            and position.file == objects.code_text(code, self._layout.code_file)
        )

    def of(self, frame: int, code: int) -> Position:
        """Return the position of a frame, given its address and its code object's."""
        objects, memory, layout = self._objects, self._memory, self._layout
        table, file = memory.word(code + layout.code_lines), memory.word(code + layout.code_file)
        key = code, table, file, self._offset(frame, code)
        if key not in self._known:
            if len(self._known) > MAX_CACHED_PLACES:
                self._known.clear()
            size_bytes = min(
                memory.word(table + self._objects.offsets.object_size), MAX_TABLE_BYTES
            )
            data = memory.read(table + self._objects.offsets.bytes_data, size_bytes)
            first_line = memory.signed(code + layout.code_first_line, 4)
            self._known[key] = Position(
                objects.code_text(code, layout.code_file),
                objects.code_text(code, layout.code_name).rpartition(".")[2],
                line_at(data, layout.minor, first_line, key[-1]),
                first_line,
            )
        return self._known[key]
