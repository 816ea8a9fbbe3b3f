"""`memwhy report`, when it is given V8 heap snapshots, as Node writes them."""

import argparse
import os
import re
import sys

from memwhy.cli import output
from memwhy.errors import MemwhyError
from memwhy.units import GIB, format_size

# Reading a snapshot takes about five times its size in memory.
MAX_FILE_BYTES = 4 * GIB
_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"snapshot"\s*:')


def _read(path: str, size_bytes: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size_bytes)
    except OSError as error:
        raise MemwhyError(
            f"cannot read {path!r}: {error.strerror}. Check its permissions."
        ) from None


def is_snapshot(source: str) -> bool:
    """Whether a source is a heap snapshot, by its extension or its first bytes."""
    is_file = os.path.isfile(source) and os.access(source, os.R_OK)
    return is_file and (source.endswith(".heapsnapshot") or bool(_START.match(_read(source, 256))))


def _check(arguments: argparse.Namespace) -> None:
    """Refuse other sources beside the snapshots, flags that do not apply, and files too large."""
    sources = arguments.sources
    if len(sources) > 2 or not all(map(is_snapshot, sources)):
        missing = next((repr(x) for x in sources if not os.path.exists(x)), None)
        cause = f"{missing} does not exist. " if missing else ""
        raise MemwhyError(
            f"{cause}Give one heap snapshot, or two of one process, and nothing else."
        )
    if arguments.html is not None or arguments.live:
        raise MemwhyError("a heap snapshot is shown as text or with --json, and in no other way.")
    for source in sources:
        if os.path.getsize(source) > MAX_FILE_BYTES:
            raise MemwhyError(
                f"{source!r} is larger than {format_size(MAX_FILE_BYTES)}, which is the most that "
                "memwhy reads. Take a snapshot earlier in the process's life."
            )


def show(arguments: argparse.Namespace) -> int:
    """Print what holds memory in one snapshot, or what grew between two."""
    _check(arguments)
    output.prepare_numpy()
    from memwhy.render.description.heap_snapshots import section_of
    from memwhy.render.terminal import busy, print_sections
    from memwhy.runtimes import read_snapshots

    with busy("Reading"):
        contents = read_snapshots(arguments.sources, _read)
    if arguments.json:
        output.print_json(contents)
    else:
        print_sections([section_of(contents)], sys.stdout)
    return 0
