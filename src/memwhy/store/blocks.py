"""The file format of a recording: a line with the version, then checksummed blocks of records.

A block is a list of records in msgpack, compressed with zlib. It starts with a marker, so a reader
can skip damage and resume at the next block.
"""

import math
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

import msgspec

from memwhy.errors import MemwhyError
from memwhy.store.layout import SIGNATURE
from memwhy.store.records import AnyRecord, Record

FORMAT = 1
SYNC = b"\xb7mwy"
# A block's header: SYNC, the payload's length, the CRC-32 of that length, and the payload's CRC-32.
# The first checksum lets a reader reject a damaged length without reading that far.
_HEAD = struct.Struct("<4sIII")
_FIRST_LINE = re.compile(SIGNATURE + rb"([0-9]{1,9})\n")
# A real block is under a few MiB, even with thousands of processes on one host.
MAX_BLOCK_BYTES = 64 << 20
RECORDS_PER_BLOCK = 256  # the most that one damaged block can lose
ZLIB_LEVEL = 3  # a fast one, as the recorder compresses at every poll
SEARCH_BYTES = 4096  # read at a time while searching for the next SYNC

_encode = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.msgpack.Decoder(AnyRecord).decode
_decode_all = msgspec.msgpack.Decoder(list[AnyRecord]).decode


def _length_check(length: int) -> int:
    return zlib.crc32(length.to_bytes(4, "little"))


def pack(records: Sequence[Record]) -> bytes:
    """Return the records as one block, with its header."""
    payload = zlib.compress(_encode(records), ZLIB_LEVEL)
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
    """Appends blocks to a file. As the only writer it needs neither locks nor mmap.

    With `is_draft`, an existing file is truncated first.
    """

    def __init__(self, path: str, is_draft: bool = False) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | (os.O_TRUNC if is_draft else 0)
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
        """Write junk between blocks, so that the copy of a damaged file also reads as damaged."""
        self._append(b"damaged" + pack([]))

    def sync(self) -> None:
        os.fsync(self._fd)

    def close(self) -> None:
        os.close(self._fd)


class BlockReader:
    """Iterates over every intact record of a file, with one block in memory at a time.

    Afterwards `is_damaged` says that bytes were skipped between blocks, and `is_cut` that the file
    ends in an incomplete one.

    Reading stops at the size that the file had when it was opened, since a half-written block would
    look like damage. `read_on` follows later appends, which is safe only in the writing process.
    """

    def __init__(self, path: str, read_on: bool = False) -> None:
        self._path = path
        self._read_on = read_on
        self.is_damaged = False
        self.is_cut = False

    def _skip_first_line(self, file: BinaryIO) -> int:
        """Return the offset of the first block. Raises MemwhyError if the format is too new."""
        first_line = _FIRST_LINE.match(file.read(SEARCH_BYTES))
        if first_line and int(first_line[1]) > FORMAT:
            raise MemwhyError(
                f"{self._path!r} is in recording format {int(first_line[1])}, and this memwhy "
                f"reads up to format {FORMAT}. Upgrade memwhy to open it."
            )
        return first_line.end() if first_line else 0

    def _payloads(self) -> Iterator[bytes]:
        """Yield the compressed payload of each block whose checksums match."""
        with open(self._path, "rb") as file:
            start = intact_end = self._skip_first_line(file)
            end = math.inf if self._read_on else os.fstat(file.fileno()).st_size
            while file.seek(start) < end and len(head := file.read(_HEAD.size)) == _HEAD.size:
                sync, length, length_check, checksum = _HEAD.unpack(head)
                if sync == SYNC and length_check == _length_check(length):
                    payload = file.read(length) if length <= MAX_BLOCK_BYTES else b""
                    if len(payload) == length and zlib.crc32(payload) == checksum:
                        self.is_damaged |= start > intact_end
                        start = intact_end = file.tell()
                        yield payload
                        continue
                file.seek(start + 1)
                found = file.read(SEARCH_BYTES).find(SYNC)
                start += 1 + (found if found >= 0 else SEARCH_BYTES - len(SYNC))
            self.is_cut = intact_end < min(end, file.seek(0, os.SEEK_END))

    def __iter__(self) -> Iterator[AnyRecord]:
        return chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[list[AnyRecord]]:
        """Yield the records of each intact block."""
        # ISA-L inflates twice as fast as zlib. The recorder, which mostly writes, seldom loads it.
        from isal import isal_zlib

        for payload in self._payloads():
            try:
                found = _records_in(isal_zlib.decompressobj().decompress(payload, MAX_BLOCK_BYTES))
            except (isal_zlib.error, msgspec.DecodeError, RecursionError):  # type: ignore[misc]
                self.is_damaged = True
                continue
            yield found
