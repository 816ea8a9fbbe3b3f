"""A file of a recording: a line with the format's version, then checksummed blocks of records."""

import math
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import msgspec

from memwhy.errors import MemwhyError
from memwhy.store.layout import SIGNATURE
from memwhy.store.records import AnyRecord, Record

FORMAT = 1
SYNC = b"\xb7mwy"
# After SYNC: the payload's length, the CRC-32 of that length, and the payload's CRC-32. The first
# checksum lets a reader pass over a damaged length at once.
_HEAD = struct.Struct("<4sIII")
_FIRST_LINE = re.compile(SIGNATURE + rb"([0-9]{1,9})\n")
# A real block is under a few MiB, even with thousands of processes on one host.
MAX_BLOCK_BYTES = 64 << 20
RECORDS_PER_BLOCK = 256  # what one damaged block can cost
SEARCH_BYTES = 4096

_encode = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.msgpack.Decoder(AnyRecord).decode
_decode_all = msgspec.msgpack.Decoder(list[AnyRecord]).decode


def _length_check(length: int) -> int:
    return zlib.crc32(length.to_bytes(4, "little"))


def pack(records: Sequence[Record]) -> bytes:
    payload = zlib.compress(_encode(records), 3)
    return (
        _HEAD.pack(SYNC, len(payload), _length_check(len(payload)), zlib.crc32(payload)) + payload
    )


def _records_in(block: bytes) -> list[AnyRecord]:
    """Decode a block, skipping any record of a type from a later release."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return _decode_all(block)
    found = []
    for part in _split(block):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            found.append(_decode(part))
    return found


class BlockWriter:
    """Appends blocks. It is the file's only writer, and needs neither locks nor mmap."""

    def __init__(self, path: str, is_draft: bool = False) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC * is_draft
        self._fd = os.open(path, flags, 0o600)
        self.size_bytes = os.fstat(self._fd).st_size

    def _append(self, data: bytes) -> None:
        while data:
            written = os.write(self._fd, data)
            data = data[written:]
            self.size_bytes += written

    def write(self, records: Sequence[Record]) -> None:
        data = b"" if self.size_bytes else b"%s%d\n" % (SIGNATURE, FORMAT)
        for start in range(0, len(records), RECORDS_PER_BLOCK):
            data += pack(records[start : start + RECORDS_PER_BLOCK])
        self._append(data)

    def mark_damage(self) -> None:
        """So that a copy of a damaged file does not pass for whole."""
        self._append(b"damaged" + pack([]))

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)


class BlockReader:
    """Yields every record that is whole, and notes whether anything else was in the file.

    It holds one block at a time. It stops where the file ended when it began, as a block that is
    half written would look like damage. Only the file's own writer can safely have it `read_on`.
    """

    def __init__(self, path: str, read_on: bool = False) -> None:
        self._path = path
        self._read_on = read_on
        self.is_damaged = False
        self.is_cut = False

    def _skip_first_line(self, file: BinaryIO) -> int:
        first_line = _FIRST_LINE.match(file.read(SEARCH_BYTES))
        if first_line and int(first_line[1]) > FORMAT:
            raise MemwhyError(
                f"{self._path!r} is in recording format {int(first_line[1])}, and this memwhy "
                f"reads up to format {FORMAT}. Upgrade memwhy to open it."
            )
        return first_line.end() if first_line else 0

    def _payloads(self) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            start = whole = self._skip_first_line(file)
            end = math.inf if self._read_on else os.fstat(file.fileno()).st_size
            while file.seek(start) < end and len(head := file.read(_HEAD.size)) == _HEAD.size:
                sync, length, length_check, checksum = _HEAD.unpack(head)
                if sync == SYNC and length_check == _length_check(length):
                    payload = file.read(length) if length <= MAX_BLOCK_BYTES else b""
                    if len(payload) == length and zlib.crc32(payload) == checksum:
                        self.is_damaged |= start > whole
                        start = whole = file.tell()
                        yield payload
                        continue
                file.seek(start + 1)
                found = file.read(SEARCH_BYTES).find(SYNC)
                start += 1 + (found if found >= 0 else SEARCH_BYTES - len(SYNC))
            self.is_cut = whole < min(end, file.seek(0, os.SEEK_END))

    def __iter__(self) -> Iterator[AnyRecord]:
        for payload in self._payloads():
            try:
                found = _records_in(zlib.decompressobj().decompress(payload, MAX_BLOCK_BYTES))
            except (zlib.error, msgspec.DecodeError, RecursionError):
                self.is_damaged = True
                continue
            yield from found
