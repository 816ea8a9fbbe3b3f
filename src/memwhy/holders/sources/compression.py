"""Opens a core file, which `coredumpctl` or a user may have compressed."""

import os
import tempfile
from importlib import import_module
from typing import IO

from memwhy.holders.sources.core_format import Damaged, is_core_head

# By a file's first bytes, the module whose `open` reads it.
_MODULES = {
    b"\x28\xb5\x2f\xfd": "zstandard",
    b"\x04\x22\x4d\x18": "lz4.frame",
    b"\xfd7zX": "lzma",
    b"\x1f\x8b\x08": "gzip",
}
PART_BYTES, MAX_UNPACKED_BYTES = 64 << 10, 4 << 40
# /tmp is often kept in memory.
SCRATCH_FOLDER = "/var/tmp"


def _decompressing(path: str) -> IO[bytes] | None:
    with open(path, "rb") as file:
        head = file.read(4)
    module = next((name for magic, name in _MODULES.items() if head.startswith(magic)), None)
    return import_module(module).open(path, "rb") if module else None


def _next_part(stream: IO[bytes], size_bytes: int) -> bytes:
    """Nothing where the stream is damaged. Each module raises errors of its own for that."""
    try:
        return stream.read(size_bytes)
    except Exception:
        return b""


def is_core(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with _decompressing(path) or open(path, "rb") as stream:
        return is_core_head(_next_part(stream, 18))


def open_core(path: str) -> tuple[IO[bytes], bool]:
    """A file that can be read at any place, and whether it is a copy. A compressed core is unpacked
    as far as it goes, into a sparse file that has no name. Raises `Damaged` and `OSError`."""
    if not (stream := _decompressing(path)):
        return open(path, "rb"), False
    has_scratch = "TMPDIR" not in os.environ and os.access(SCRATCH_FOLDER, os.W_OK)
    copy = tempfile.TemporaryFile(dir=SCRATCH_FOLDER if has_scratch else None)  # noqa: SIM115
    zeros = bytes(PART_BYTES)
    with stream:
        while part := _next_part(stream, PART_BYTES):
            if part == zeros:
                copy.seek(PART_BYTES, os.SEEK_CUR)
            else:
                copy.write(part)
            if copy.tell() > MAX_UNPACKED_BYTES:
                raise Damaged("it unpacks to more than 4 TiB")
    copy.truncate()
    copy.flush()
    return copy, True
