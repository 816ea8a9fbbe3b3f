"""Reads a little of a process's memory, without pausing it or bringing any page in."""

import os
import re
from collections.abc import Iterator

from memwhy.probes.pagemap import PAGE_BYTES

_IS_PRESENT = bytes(flags >> 7 for flags in range(256))


def pieces(folder: str, address: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each resident part of the range, with its address. There are none if reading is refused."""
    first, end = address // PAGE_BYTES, address + size_bytes
    pages = (end - 1) // PAGE_BYTES - first + 1
    try:
        with open(f"{folder}/pagemap", "rb", 0) as flags, open(f"{folder}/mem", "rb", 0) as memory:
            present = os.pread(flags.fileno(), 8 * pages, 8 * first)[7::8].translate(_IS_PRESENT)
            for run in re.finditer(b"\1+", present):
                start = max(address, (first + run.start()) * PAGE_BYTES)
                stop = min(end, (first + run.end()) * PAGE_BYTES)
                yield start, os.pread(memory.fileno(), stop - start, start)
    except (OSError, OverflowError):
        return


def read(folder: str, address: int, size_bytes: int) -> bytes | None:
    """None unless all of it could be read."""
    data = b"".join(piece for _, piece in pieces(folder, address, size_bytes))
    return data if len(data) == size_bytes else None
