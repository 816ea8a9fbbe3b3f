"""Prints and writes the commands' results: the flags for that, JSON, and output files.

An output file never replaces a recording, or any other file that memwhy did not write.
"""

from __future__ import annotations

import argparse
import os
import sys

from memwhy.errors import MemwhyError

TYPE_CHECKING = False  # importing typing would delay the job
if TYPE_CHECKING:
    from collections.abc import Callable

STDOUT = "-"
# memwhy's own HTML pages are recognised by this much of their start.
PAGE_START_BYTES = 1024


def add_formats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page that works offline")
    add_no_mask(parser)


def add_no_mask(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-mask",
        action="store_true",
        help="write the values of flags, marks and the strings in source lines into the file",
    )


def prepare_numpy() -> None:
    """Import numpy with one BLAS thread, since each thread reserves address space.

    The variable is then put back, so that a job that is started later keeps its own setting.
    """
    name = "OPENBLAS_NUM_THREADS"
    original, os.environ[name] = os.environ.get(name), "1"
    __import__("numpy")
    del os.environ[name]
    os.environ.update({} if original is None else {name: original})


def print_json(result: object) -> None:
    from memwhy.render.json import render_json

    sys.stdout.buffer.write(render_json(result))


def _start_of(path: str, size_bytes: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(size_bytes)


def _is_page(path: str) -> bool:
    """Whether a file is an HTML page that memwhy wrote."""
    start = _start_of(path, PAGE_START_BYTES)
    return start.startswith(b"<!doctype html>") and b"<title>memwhy: " in start


def _is_same(status: os.stat_result, other: str | int) -> bool:
    """Whether `status` is that of the file `other`, which is a path or a descriptor."""
    try:
        return os.path.samestat(status, os.stat(other))
    except OSError:
        return False


def _is_in_recording(path: str) -> bool:
    """Whether a file lies in a recorded run, which has empty files up to one folder down."""
    import glob

    from memwhy.store.layout import LOG, PARTS, SIGNATURE

    folder = os.path.dirname(path).removesuffix(f"/{PARTS}")
    logs = [log for x in (LOG, f"*/{LOG}") for log in glob.glob(f"{glob.escape(folder)}/{x}")]
    return any(os.path.isfile(x) and _start_of(x, len(SIGNATURE)) == SIGNATURE for x in logs)


def _why_not_replace(path: str, sources: list[str], is_own: Callable[[str], bool]) -> str | None:
    """Return why an existing file must not be replaced, or None if it may be."""
    status = os.stat(path)
    if any(_is_same(status, 0 if source == "-" else source) for source in sources):
        return "is what was read"
    if status.st_size and is_own(path):
        return None if os.access(path, os.W_OK) else "is read-only"
    if _is_in_recording(path):
        return "is part of a recording"
    # An empty file, as mktemp makes, has nothing to lose.
    return "exists, and is not an earlier output of this kind" if status.st_size else None


def _replace(path: str, data: bytes) -> None:
    """Replace a file atomically, so that a write that fails leaves the earlier file whole."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:32]}.{os.urandom(4).hex()}")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(path):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def write_file(
    path: str, data: bytes, sources: list[str], is_own: Callable[[str], bool] = _is_page
) -> None:
    """Write `data` to `path`, which may be "-", a pipe or a device.

    An existing file is replaced only if it is empty or `is_own` says that it is an earlier output,
    and never if it is one of `sources`.
    """
    try:
        is_there = path != STDOUT and os.path.exists(path)
        if path == STDOUT or (is_there and _is_same(os.stat(path), 1) and path.startswith("/dev/")):
            sys.stdout.buffer.write(data)
        elif is_there and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as file:
                file.write(data)
        elif is_there and (reason := _why_not_replace(os.path.realpath(path), sources, is_own)):
            raise MemwhyError(f"{path!r} {reason}. Write to another file.")
        else:
            _replace(os.path.realpath(path), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MemwhyError(f"cannot write {path!r}: {error.strerror}. Give another path.") from None
