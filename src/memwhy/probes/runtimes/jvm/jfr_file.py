"""Reads the events of a Flight Recorder file, which describes its own types.

The JDK's `jfr print` would start a second JVM beside a job that may be short of memory.
A file is a series of chunks. Each has events, one of which is the metadata, and some of which are
pools of constants that the others refer to.
"""

import struct
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

MAGIC = b"FLR\0"
_HEADER = struct.Struct(">4s4xQ8xQ24xQ4x")  # its size, the metadata's offset, ticks a second
_POOLS = 1
_NULL, _EMPTY, _POOLED, _UTF8, _CHARS, _LATIN1 = range(6)
# The exceptions that reading a damaged file can raise.
DAMAGE = (AttributeError, LookupError, TypeError, ValueError, RecursionError, struct.error)


class _Element(NamedTuple):
    """A node of the metadata tree, which describes the types."""

    name: str
    attributes: dict[str, str]
    children: list["_Element"]


class _Constant(NamedTuple):
    """A reference into a constant pool. It is resolved lazily, as the pool may come later."""

    pool: dict[int, Any]
    key: int


def _resolved(value: Any) -> Any:
    while isinstance(value, _Constant):
        value = value.pool.get(value.key)
    return value


class Struct(dict[str, Any]):
    """A record's fields. A missing field reads as None, and a pool reference as its constant."""

    def __getitem__(self, name: str) -> Any:
        return _resolved(self.get(name))


class JfrEvent(NamedTuple):
    name: str
    fields: Struct
    ticks_per_s: int


class _JfrChunk:
    """A parser for one chunk. It builds a reader function for each type in the metadata."""

    def __init__(self, data: bytes, metadata_offset: int) -> None:
        self._data, self._at = data, metadata_offset
        self._pools: dict[int, dict[int, Any]] = {}
        self._readers: dict[int, Callable[[], Any]] = {}
        for _ in range(5):  # its size, type, time, duration and id
            self._number()
        texts = [self._string() for _ in self._counted()]
        sections = self._element(texts).children
        classes = (each for part in sections for each in part.children if each.name == "class")
        self._types = {int(each.attributes["id"]): each for each in classes}
        self._names = {each.attributes["name"]: id_ for id_, each in self._types.items()}

    def _bytes(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def _number(self) -> int:
        """Read a varint: 7 bits a byte, and all 8 bits of a ninth byte."""
        value = 0
        for shift in range(0, 64, 7):
            byte = self._data[self._at]
            self._at += 1
            if byte < 0x80 or shift == 56:
                break
            value |= (byte & 0x7F) << shift
        return value | byte << shift

    def _counted(self) -> range:
        """Read a count, and return a range of that length."""
        if (count := self._number()) > len(self._data):
            raise ValueError("a count is larger than its file")
        return range(count)

    def _string(self) -> Any:
        (encoding,) = self._bytes(1)
        if encoding == _POOLED:
            return self._constant(self._names["java.lang.String"])
        if encoding == _CHARS:
            return "".join(chr(self._number() & 0xFFFF) for _ in self._counted())
        if encoding in (_UTF8, _LATIN1):
            data = self._bytes(self._number())
            return data.decode("utf-8" if encoding == _UTF8 else "latin-1", "replace")
        return "" if encoding == _EMPTY else None

    def _constant(self, type_id: int) -> _Constant:
        return _Constant(self._pools.setdefault(type_id, {}), self._number())

    def _element(self, texts: list[str]) -> _Element:
        name = texts[self._number()]
        attributes = {texts[self._number()]: texts[self._number()] for _ in self._counted()}
        return _Element(name, attributes, [self._element(texts) for _ in self._counted()])

    def _field_reader(self, field: dict[str, str]) -> Callable[[], Any]:
        type_id = int(field["class"])
        is_pooled = field.get("constantPool") == "true"
        one = (lambda: self._constant(type_id)) if is_pooled else self._reader(type_id)
        return (lambda: [one() for _ in self._counted()]) if "dimension" in field else one

    def _new_reader(self, type_: _Element) -> Callable[[], Any]:
        match type_.attributes["name"]:
            case "boolean" | "byte":
                return lambda: self._bytes(1)[0]
            case "char" | "short" | "int" | "long":
                return self._number
            case "float" | "double" as name:
                return lambda: self._bytes(4 if name == "float" else 8)
            case "java.lang.String":
                return self._string
        fields = [each.attributes for each in type_.children if each.name == "field"]
        readers = [(field["name"], self._field_reader(field)) for field in fields]
        if type_.attributes.get("simpleType") == "true":
            return readers[0][1]
        return lambda: Struct({name: read() for name, read in readers})

    def _reader(self, type_id: int) -> Callable[[], Any]:
        if type_id not in self._readers:
            self._readers[type_id] = self._new_reader(self._types[type_id])
        return self._readers[type_id]

    def _read_pools(self) -> None:
        for _ in range(3):  # its time, duration and distance from the one before
            self._number()
        self._bytes(1)
        for _ in self._counted():
            type_id = self._number()
            pool, read = self._pools.setdefault(type_id, {}), self._reader(type_id)
            for _ in self._counted():
                key = self._number()
                pool[key] = read()

    def events(self, names: Collection[str]) -> list[tuple[str, Struct]]:
        wanted = {self._names[name]: name for name in names if name in self._names}
        found, start = [], _HEADER.size
        while start < len(self._data):
            self._at = start
            start += self._number() or len(self._data)
            if (type_id := self._number()) == _POOLS:
                self._read_pools()
            elif type_id in wanted:
                found.append((wanted[type_id], self._reader(type_id)()))
        return found


def events(data: bytes, names: Collection[str]) -> Iterator[JfrEvent]:
    """Yield the events whose type is one of `names`. Raise one of `DAMAGE` on a damaged file."""
    start = 0
    while start < len(data):
        magic, size_bytes, metadata_offset, ticks_per_s = _HEADER.unpack_from(data, start)
        if magic != MAGIC or not _HEADER.size < size_bytes <= len(data) - start or not ticks_per_s:
            raise ValueError("not a whole chunk")
        chunk = _JfrChunk(data[start : start + size_bytes], metadata_offset)
        yield from (JfrEvent(name, fields, ticks_per_s) for name, fields in chunk.events(names))
        start += size_bytes
