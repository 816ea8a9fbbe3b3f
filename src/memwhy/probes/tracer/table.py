"""Reads a tracer's table: the file in which it keeps its live samples, and their totals by site.

A *site* is a stack with a kind of allocation, and its *slot* is its index in the table. The layout
is in tracer/table/table.h. The job writes the table while it is read, and a wild write may hit it.
So it is read with pread, never mapped, and every count and offset is bounded before use.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import time
from array import array
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from memwhy.device import DIRECT_SITES, TENSOR_SITES

MAGIC = 0x31656C626174776D
# The kinds of site, in the order of the tracer's numbers for them.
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
    "refusal",
    "touch",
)
# From this number on, each CUDA device has these kinds in turn.
_FIRST_DEVICE_KIND, _DEVICE_KINDS = 32, (DIRECT_SITES, TENSOR_SITES)
PYTHON_UNSUPPORTED = 1
PROMOTED_OBJECT_BYTES = 528  # what malloc spends on a sampled small Python object

_MAX_SITES, _MAX_FRAMES, _MAX_STRING_BYTES, _POOL_SLOTS = 16384, 65536, 2 << 20, 32768
_SITE = struct.Struct("<7QII8x3BxI")
_FRAME = struct.Struct("<QIIH6x")
_SAMPLE = struct.Struct("<5Q4xH2x")
_STRING = struct.Struct("<HH4x")
_WORD = struct.Struct("<Q")
_LAST_WORDS_BYTES = 16
_COMPARED_SAMPLES = 16
# Names without a unit, from here to _SPANS, are offsets in the file.
_ARGUMENTS, _ARGUMENTS_BYTES = 256, 576
_STACK_BYTES = 512
_SITES = 1 << 18
_STACKS = _SITES + _MAX_SITES * _SITE.size
_FRAMES = _STACKS + _MAX_SITES * _STACK_BYTES
_STRINGS = _FRAMES + _MAX_FRAMES * _FRAME.size
_SMALL = _STRINGS + _MAX_STRING_BYTES
_SPANS = _SMALL + _POOL_SLOTS * _SAMPLE.size
_NATIVE, _PYTHON, _PYTHON_ENTRY = 1, 2, 3
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
MAX_BYTES = 1 << 48  # more than any address space holds


class Header(NamedTuple):
    """The first words of the table."""

    magic: int
    own_bytes: int  # the resident size of the table itself
    interval_bytes: int  # the mean distance between samples
    lost_samples: int
    lost_stacks: int
    is_thinned: int
    promoted_objects: int
    site_count: int
    small_count: int
    span_count: int
    python_state: int
    python_version: int
    python_shut_down: int
    shutdown_ns: int  # when the interpreter was first seen shutting down
    foreign_malloc: int
    has_forked: int
    refused_site: int  # a slot
    high_water_bytes: int  # the kernel's peak RSS, when the tracer last read it
    peak_bytes: int  # the same, at the moment for which sites keep their totals
    peak_epoch: int  # changes with each new peak
    peak_ns: int
    has_last_words: int
    device_mask: int
    watched_address: int
    is_known: int  # the recorder has found the table
    is_filtered: int  # the process has a seccomp filter of its own


_HEADER = struct.Struct(f"<{len(Header._fields)}Q")
_IS_SIZE = [x not in ("magic", "shutdown_ns", "peak_ns", "watched_address") for x in Header._fields]


class TableSite(NamedTuple):
    """The totals of one site, estimated from its samples."""

    slot: int
    hash: int
    kind: str
    live_bytes: int
    span_bytes: int  # the part of `live_bytes` that is in spans
    blocks: int
    peak_bytes: int  # what `live_bytes` was at the process's peak: see tracer/table/peak.c
    dropped_bytes: int  # given back since that peak, from mappings that remain
    refusal_bytes: int  # what `live_bytes` was when an allocation last failed
    type_name: int  # the offset of a string: its objects' class and bases, one on each line
    block_bytes: int  # the size of its latest block


# A sampled large block or mapping: its address, size, weight, time of allocation in ns, resident
# bytes at exit or 0, and site slot. A process has thousands, and a class for them would double the
# cost of reading its table.
Span = tuple[int, int, int, int, int, int]


def is_sound(span: Span) -> bool:
    """Whether a sample is in use, and has a possible address and size."""
    address, size_bytes, weight_bytes, _, _, _ = span
    return 0 < address < address + size_bytes < MAX_BYTES > weight_bytes


def changed_spans(old: bytes, new: bytes) -> dict[int, Span]:
    """Compare two results of `raw_spans`, and return the new span at each index that differs. Few
    change between two readings, so whole groups of them are compared first."""
    size, group = _SAMPLE.size, _COMPARED_SAMPLES * _SAMPLE.size
    return {
        at // size: _SAMPLE.unpack_from(new, at)
        for start in range(0, len(new), group)
        if new[start : start + group] != old[start : start + group]
        for at in range(start, min(start + group, len(new)), size)
        if new[at : at + size] != old[at : at + size]
    }


def span_at(raw: bytes, index: int) -> Span:
    """Return one span from the result of `raw_spans`. Past its end, all slots are free."""
    at = index * _SAMPLE.size
    return _SAMPLE.unpack(raw[at : at + _SAMPLE.size] or bytes(_SAMPLE.size))


def spans_in(raw: bytes) -> set[Span]:
    """Return all the spans in the result of `raw_spans`. Free slots are among them, and so may be
    rubbish: filter them with `is_sound`."""
    return set(_SAMPLE.iter_unpack(raw))


class LiveSample(NamedTuple):
    """A sampled allocation that has not been freed."""

    address: int
    size_bytes: int
    weight_bytes: int  # the bytes that it stands for
    kind: str
    born_s: float  # on the clock of time.monotonic()
    site_hash: int


class TableFrame(NamedTuple):
    """A stack frame. A native one has an `address`, and a Python one a `function`."""

    file: str
    address: int | None = None
    build_id: str | None = None
    function: str | None = None
    line: int | None = None
    is_entry: bool = False
    first_line: int | None = None  # of a Python frame's function


def _sites(raw: bytes, kinds: dict[int, str], peak_epoch: int, with_idle: bool) -> list[TableSite]:
    """Parse the sites of these kinds. `with_idle` includes those with no live blocks."""
    found = []
    for slot, fields in enumerate(_SITE.iter_unpack(raw)):
        if not (fields[3] or with_idle):
            continue
        hash_, live, span, blocks, peak, dropped, refusal, epoch, name, kind, _, _, size = fields
        # A site that has not changed since the peak still has the size that it had then.
        if epoch != peak_epoch & 0xFFFFFFFF:
            peak, dropped = live, 0
        sizes = live, span, blocks, peak, dropped, refusal
        if hash_ and kind in kinds and max(sizes) < MAX_BYTES:
            found.append(TableSite(slot, hash_, kinds[kind], *sizes, name, size & 0x7FFFFFFF))
    return found


def parse_name(name: str) -> tuple[int, int] | None:
    """Return the pid, in its own namespace, and the creation time in ns that a table's file name
    gives. Return None for any other file."""
    pid, _, created_ns = name.partition(".")
    return (int(pid), int(created_ns)) if pid.isdecimal() and created_ns.isdecimal() else None


def created_wall_ns(path: str) -> int:
    """Return when a table was created, on the wall clock. For Python, that is before any module is
    loaded."""
    _, created_ns = parse_name(os.path.basename(path)) or (0, 0)
    return time.time_ns() - time.monotonic_ns() + created_ns


class TracerTable:
    """One open table. A read that fails gives zeros, and a write that fails is ignored."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):  # the job's other users may make files
            os.close(self._fd)
            raise OSError(errno.EINVAL, "not a regular file", path)
        self._strings: dict[int, str] = {}

    def close(self) -> None:
        os.close(self._fd)

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, offset).ljust(size, b"\0")
        except OSError:
            return bytes(size)

    def header(self) -> Header | None:
        """Return the header, or None if it is damaged or not yet written."""
        header = Header._make(_HEADER.unpack(self.read(0, _HEADER.size)))
        is_sound = max(compress(header, _IS_SIZE)) < MAX_BYTES
        return header if header.magic == MAGIC and is_sound else None

    def write(self, offset: int, data: bytes) -> None:
        with suppress(OSError):
            os.pwrite(self._fd, data, offset)

    def _write(self, name: str, value: int) -> None:
        self.write(_WORD.size * Header._fields.index(name), _WORD.pack(value))

    def set_flag(self, name: str) -> None:
        """Set the header's field of this name to 1, for the tracer to see."""
        self._write(name, 1)

    def watch(self, address: int) -> None:
        """Have the tracer keep the 16 bytes that lie there when the process exits."""
        self._write("watched_address", address)

    def last_words(self) -> bytes | None:
        """Return the bytes that the tracer saved at exit for `watch`, if it has."""
        header = self.header()
        is_kept = header and header.has_last_words
        return self.read(_HEADER.size, _LAST_WORDS_BYTES) if is_kept else None

    def arguments(self) -> list[str]:
        """Return the program's original arguments, or none if they were too long to be kept."""
        data = self.read(_ARGUMENTS, _ARGUMENTS_BYTES)
        return [os.fsdecode(each) for each in data.split(b"\0") if each]

    def raw_sites(self, header: Header) -> bytes:
        """Return the bytes of all the sites, for `sites` or `device_sites` to parse."""
        return self.read(_SITES, min(header.site_count, _MAX_SITES) * _SITE.size)

    @staticmethod
    def sites(raw: bytes, header: Header, with_idle: bool = False) -> list[TableSite]:
        """Parse the sites of host memory. `with_idle` includes those with no live blocks."""
        return _sites(raw, dict(enumerate(KINDS)), header.peak_epoch, with_idle)

    @staticmethod
    def device_sites(raw: bytes, index: int, peak_epoch: int = 0) -> list[TableSite]:
        """Parse the sites of one CUDA device."""
        first = _FIRST_DEVICE_KIND + len(_DEVICE_KINDS) * index
        kinds = {number: kind.format(index) for number, kind in enumerate(_DEVICE_KINDS, first)}
        return _sites(raw, kinds, peak_epoch, with_idle=True)

    def _raw_samples(self, offset: int, count: int) -> bytes:
        return self.read(offset, min(count, _POOL_SLOTS) * _SAMPLE.size)

    def raw_spans(self, header: Header) -> bytes:
        """Return the bytes of the samples of large blocks and mappings."""
        return self._raw_samples(_SPANS, header.span_count)

    def spans(self, header: Header) -> set[Span]:
        """Return those samples, as `spans_in` does."""
        return spans_in(self.raw_spans(header))

    def sites_on(self, header: Header, device: int | None) -> list[TableSite]:
        """Return the sites of a CUDA device, or with None of the host, even those with no live
        blocks."""
        raw = self.raw_sites(header)
        return (
            self.sites(raw, header, with_idle=True)
            if device is None
            else self.device_sites(raw, device)
        )

    def all_samples(self, header: Header) -> list[Span]:
        """Return the live samples, small and large, as plain tuples and in no order."""
        raw = self._raw_samples(_SMALL, header.small_count) + self.raw_spans(header)
        return [*filter(is_sound, _SAMPLE.iter_unpack(raw))]

    def live_samples(self, device: int | None = None) -> list[LiveSample]:
        """Return every sample on the host or on a device, in the order of their addresses."""
        header = self.header()
        if header is None:
            return []
        samples = self.all_samples(header)
        sites = {site.slot: site for site in self.sites_on(header, device)}
        return [
            LiveSample(address, size, weight, site.kind, born_ns / 1e9, site.hash)
            for address, size, weight, born_ns, _, slot in sorted(samples)
            if (site := sites.get(slot))
        ]

    def stack(self, site: TableSite) -> tuple[array[int], array[int]] | None:
        """Return a site's native and Python frame numbers, or None if its slot has been reused."""
        frames = array("H", self.read(_STACKS + site.slot * _STACK_BYTES, _STACK_BYTES))
        now = _SITE.unpack(self.read(_SITES + site.slot * _SITE.size, _SITE.size))
        native, python = now[-3:-1]
        return (frames[:native], frames[native : native + python]) if now[0] == site.hash else None

    def _raw_string(self, offset: int) -> tuple[bytes, int]:
        """Return a string's bytes, and the size of each of its characters."""
        if not 0 < offset < _MAX_STRING_BYTES:
            return b"", 0
        size, char_bytes = _STRING.unpack(self.read(_STRINGS + offset, _STRING.size))
        return self.read(_STRINGS + offset + _STRING.size, min(size, 4096)), char_bytes

    def string(self, offset: int) -> str:
        if offset not in self._strings:
            data, char_bytes = self._raw_string(offset)
            encoding = _ENCODINGS.get(char_bytes, "utf-8")
            self._strings[offset] = data.decode(encoding, "backslashreplace").replace("\0", "")
        return self._strings[offset]

    def frame(self, number: int) -> TableFrame | None:
        """Return the frame with this number, or None if it is damaged."""
        place, file, name, kind = _FRAME.unpack(
            self.read(_FRAMES + number * _FRAME.size, _FRAME.size)
        )
        if kind == _NATIVE and place < MAX_BYTES:
            return TableFrame(self.string(file), place, self._raw_string(name)[0].hex() or None)
        first_line, line = divmod(place, 1 << 32)
        if kind in (_PYTHON, _PYTHON_ENTRY) and max(first_line, line) < 1 << 31:
            return TableFrame(
                self.string(file),
                function=self.string(name),
                line=line or None,
                is_entry=kind == _PYTHON_ENTRY,
                first_line=first_line,
            )
        return None
