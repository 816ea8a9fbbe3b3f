"""Source lines, copied while the job runs so that the report can show them anywhere.

A line is copied only from a file that is the running code's own source, as it was when loaded.
Generated code is often compiled under the name of a template, whose text is the user's data.
"""

import functools
import os
import re
from collections.abc import Sequence
from importlib.util import decode_source
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from memwhy.masking.python_source import mask_python_line
from memwhy.masking.secrets import mask_and_cut
from memwhy.probes.code import loops, names

MAX_FILE_BYTES = 4 << 20
MAX_LINE_CHARS = 200
# A longer line is generated or minified, and would take long to mask.
MAX_MASKED_CHARS = 16 * MAX_LINE_CHARS
MAX_CACHED_FILES = 8
MAX_DECORATOR_LINES = 100
_OPENING = re.compile(r"(\s*)(?:async\s+)?(class|def)\s+(\w+)\s*[(:\[]")


class Version(NamedTuple):
    """One version of a file. `changed_ns` also covers the symbolic links in its path."""

    inode: int
    changed_ns: int


def version_of(root: str, file: str) -> Version | None:
    """Return the file's current version, or None if it cannot be read. `root` is the prefix under
    which the process's files are seen, or empty."""
    try:
        status = os.stat(root + file)
        # A deployment may swap a link, which changes the file without touching it.
        places = (root + str(each) for each in (Path(file), *Path(file).parents[:-1]))
        links = [os.lstat(place).st_ctime_ns for place in places if os.path.islink(place)]
    except (OSError, ValueError):
        return None
    # Unlike mtime, ctime cannot be set back by `cp -p` or `tar`.
    return Version(status.st_ino, max([status.st_ctime_ns, *links]))


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def _python_lines(path: str, version: Version) -> list[str]:
    """Return a file's lines, or none if it is unreadable. `version` is only a cache key."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE_BYTES:
            return []
        return decode_source(Path(path).read_bytes()).split("\n")
    except (OSError, SyntaxError, ValueError):
        return []


def python_text(path: str, version: Version) -> str:
    return "\n".join(_python_lines(path, version))


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def looped_lines(path: str, version: Version) -> frozenset[int] | None:
    return loops.looped_lines(python_text(path, version))


def class_around(path: str, version: Version, first_number: int) -> str | None:
    """Return the name of the class whose method starts at this line, which a frame lacks."""
    lines = _python_lines(path, version)[:first_number]
    if not (depth := lines and len(lines[-1]) - len(lines[-1].lstrip())):
        return None
    openings = filter(None, map(_OPENING.match, reversed(lines)))
    outer = next((each for each in openings if len(each[1]) < depth), None)
    return outer[3] if outer and outer[2] == "class" else None


def _defines(lines: Sequence[str], function: str) -> bool:
    """Whether these lines start with that function's or class's definition, or its decorators."""
    definition = re.compile(rf"\s*(async\s+)?(def|class)\s+{re.escape(function)}\b")
    is_decorated = lines[0].lstrip().startswith("@")
    return any(map(definition.match, lines if is_decorated else lines[:1]))


def shown_python_line(lines: Sequence[str], number: int, first_number: int = 1) -> str | None:
    """Return line `number`, masked and cut, or None if it is missing, blank or too long.
    `first_number` is its function's first line."""
    if not 0 < first_number <= number <= len(lines) or len(lines[number - 1]) > MAX_MASKED_CHARS:
        return None
    return mask_python_line(lines, number, first_number)[:MAX_LINE_CHARS] or None


def python_line(
    path: str, version: Version, function: str, first_number: int, number: int
) -> str | None:
    """Return a frame's source line, masked. Return None unless the file defines `function` at line
    `first_number`, where the code object says that it starts."""
    lines = _python_lines(path, version)
    if not 0 < first_number <= number <= len(lines):
        return None
    if function.isidentifier():
        # A class's own frame may be at its first decorator, which is above its definition.
        is_source = _defines(lines[first_number - 1 : number + MAX_DECORATOR_LINES], function)
    else:  # a module, a lambda or a comprehension has no definition to look for
        is_source = function.startswith("<") and names.is_python_source(path)
    return shown_python_line(lines, number, first_number) if is_source else None


def native_line(path: str, number: int, built_ns: int) -> str | None:
    """Return a masked line of compiled code's source, or None if the file is unreadable or newer
    than `built_ns`, the binary's mtime."""
    try:
        status = os.stat(path)
        if not os.path.isfile(path) or status.st_size > MAX_FILE_BYTES:
            return None
        if status.st_mtime_ns > built_ns:
            return None
        # Source files of compiled languages declare no encoding, so undecodable bytes are replaced.
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            line = "".join(islice(file, max(0, number - 1), number))
    except OSError:
        return None
    return mask_and_cut(line.strip(), MAX_LINE_CHARS) or None
