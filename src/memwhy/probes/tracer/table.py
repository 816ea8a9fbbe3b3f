"""Reads a tracer's table, laid out in tracer/table/table.h.

The job writes it while it is read, and a wild write may hit it. So it is read with pread, never
mapped, and every count and offset in it is bounded before use.
"""

from __future__ import annotations

import os
import struct
from array import array
from contextlib import suppress
from typing import NamedTuple

MAGIC = 0x31656C626174776D
KINDS = (
    "block",
    "object",
    "mapping",
    "reservation",
    "shared",
    "pymalloc",
    "pool",
    "thread",
    "spawn",
    "segment",
    "window",
)
PYTHON_UNSUPPORTED = 1
PROMOTED_OBJECT_BYTES = 528  # what malloc spends on a sampled small Python object

_MAX_SITES, _MAX_FRAMES, _MAX_STRING_BYTES, _POOL_SLOTS = 16384, 65536, 2 << 20, 32768
_SITE = struct.Struct("<5QII8x3BxI")
_FRAME = struct.Struct("<QIIH6x")
_SPAN = struct.Struct("<3Q4xH2x")
_STACK_BYTES = 512
_SITES = 1 << 18
_STACKS = _SITES + _MAX_SITES * _SITE.size
_FRAMES = _STACKS + _MAX_SITES * _STACK_BYTES
_STRINGS = _FRAMES + _MAX_FRAMES * _FRAME.size
_SPANS = _STRINGS + _MAX_STRING_BYTES + _POOL_SLOTS * _SPAN.size
_NATIVE, _PYTHON, _PYTHON_ENTRY = 1, 2, 3
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_MAX_BYTES = 1 << 48  # more than any address space holds


class Header(NamedTuple):
    magic: int
    own_bytes: int
    interval_bytes: int
    lost_samples: int
    promoted_objects: int
    peak_epoch: int
    site_count: int
    span_count: int
    python_state: int
    python_version: int
    python_shut_down: int
    foreign_malloc: int
    free_heap_bytes: int
    free_heap_readings: int
    is_known: int
    free_heap_wanted: int


_HEADER = struct.Struct(f"<{len(Header._fields)}Q")


class Site(NamedTuple):
    slot: int
    hash: int
    kind: str
    live_bytes: int
    span_bytes: int
    blocks: int
    peak_bytes: int  # at the moment when the process's traced total was largest
    type_name: int
    block_bytes: int


# A large block's or mapping's address, size, weight and site slot. A process has thousands, and a
# class for them would double the cost of reading its table.
Span = tuple[int, int, int, int]


def is_sound(span: Span) -> bool:
    address, size_bytes, weight_bytes, _ = span
    return bool(address and size_bytes) and address + size_bytes < _MAX_BYTES > weight_bytes


class Frame(NamedTuple):
    file: str
    address: int | None = None
    build_id: str | None = None
    function: str | None = None
    line: int | None = None
    is_entry: bool = False


def parse_name(name: str) -> tuple[int, int] | None:
    """A table is named for its process's own pid and the time of its creation."""
    pid, _, created_ns = name.partition(".")
    return (int(pid), int(created_ns)) if pid.isdecimal() and created_ns.isdecimal() else None


class Table:
    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._strings: dict[int, str] = {}

    def close(self) -> None:
        os.close(self._fd)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, offset).ljust(size, b"\0")
        except OSError:
            return bytes(size)

    def header(self) -> Header | None:
        header = Header._make(_HEADER.unpack(self._read(0, _HEADER.size)))
        return header if header.magic == MAGIC and max(header[1:]) < _MAX_BYTES else None

    def set_flag(self, name: str) -> None:
        with suppress(OSError):
            os.pwrite(self._fd, b"\1", 8 * Header._fields.index(name))

    def raw_sites(self, header: Header) -> bytes:
        return self._read(_SITES, min(header.site_count, _MAX_SITES) * _SITE.size)

    @staticmethod
    def sites(raw: bytes, header: Header, with_idle: bool = False) -> list[Site]:
        epoch_now = header.peak_epoch
        return [
            Site(
                slot,
                hash_,
                KINDS[kind],
                live,
                span,
                blocks,
                peak if epoch == epoch_now else live,
                name,
                size & 0x7FFFFFFF,
            )
            for slot, (hash_, live, span, blocks, peak, epoch, name, kind, _, _, size) in enumerate(
                _SITE.iter_unpack(raw)
            )
            if (blocks or with_idle)
            and hash_
            and kind < len(KINDS)
            and live | span | blocks | peak < _MAX_BYTES
        ]

    def spans(self, header: Header) -> set[Span]:
        """Free slots are among them, and so may be rubbish: see `is_sound`."""
        raw = self._read(_SPANS, min(header.span_count, _POOL_SLOTS) * _SPAN.size)
        return set(_SPAN.iter_unpack(raw))

    def stack(self, site: Site) -> tuple[array[int], array[int]] | None:
        """Its native and its Python frame numbers, unless the slot has passed to another stack."""
        frames = array("H", self._read(_STACKS + site.slot * _STACK_BYTES, _STACK_BYTES))
        now = _SITE.unpack(self._read(_SITES + site.slot * _SITE.size, _SITE.size))
        native, python = now[-3:-1]
        return (frames[:native], frames[native : native + python]) if now[0] == site.hash else None

    def _raw_string(self, offset: int) -> tuple[bytes, int]:
        if not 0 < offset < _MAX_STRING_BYTES:
            return b"", 0
        size, char_bytes = struct.unpack("<HH", self._read(_STRINGS + offset, 4))
        return self._read(_STRINGS + offset + 4, min(size, 4096)), char_bytes

    def string(self, offset: int) -> str:
        if offset not in self._strings:
            data, char_bytes = self._raw_string(offset)
            encoding = _ENCODINGS.get(char_bytes, "utf-8")
            self._strings[offset] = data.decode(encoding, "backslashreplace").replace("\0", "")
        return self._strings[offset]

    def frame(self, number: int) -> Frame | None:
        place, file, name, kind = _FRAME.unpack(
            self._read(_FRAMES + number * _FRAME.size, _FRAME.size)
        )
        if kind == _NATIVE and place < _MAX_BYTES:
            return Frame(self.string(file), place, self._raw_string(name)[0].hex() or None)
        if kind in (_PYTHON, _PYTHON_ENTRY) and place < 1 << 31:
            is_entry = kind == _PYTHON_ENTRY
            return Frame(self.string(file), None, None, self.string(name), place or None, is_entry)
        return None
