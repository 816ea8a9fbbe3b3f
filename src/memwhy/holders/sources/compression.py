"""Opens a core file, which `coredumpctl` or a user may have compressed."""

import os
import tempfile
from importlib import import_module
from typing import IO

from memwhy.holders.sources.core_format import Damaged, is_core_head

# By a file's magic number, the module whose `open` decompresses it.
_MODULES = {
    b"\x28\xb5\x2f\xfd": "zstandard",
    b"\x04\x22\x4d\x18": "lz4.frame",
    b"\xfd7zX": "lzma",
    b"\x1f\x8b\x08": "gzip",
}
PART_BYTES, MAX_UNPACKED_BYTES = 64 << 10, 4 << 40
# /tmp is often a tmpfs, where an unpacked core would take up memory.
SCRATCH_FOLDER = "/var/tmp"


def _decompressing(path: str) -> IO[bytes] | None:
    """Open a compressed file as a stream of its contents. None if it is not compressed."""
    with open(path, "rb") as file:
        head = file.read(4)
    module = next((name for magic, name in _MODULES.items() if head.startswith(magic)), None)
    return import_module(module).open(path, "rb") if module else None


def _next_part(stream: IO[bytes], size_bytes: int) -> bytes:
    """Read from a stream, or return no bytes where it is damaged. Each compression module raises
    errors of its own for that."""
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
    """Return a core as a seekable file, and whether that is an unpacked copy.

    A compressed core is unpacked as far as it is intact, into a sparse temporary file with no name.
    Raises `Damaged` and `OSError`.
    """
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
