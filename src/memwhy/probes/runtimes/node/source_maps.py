"""Reads a script's source map (ECMA-426), from a local file or from the script itself."""

import base64
import bisect
import json
import posixpath
import re
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

_DIGITS = {
    digit: value
    for value, digit in enumerate(string.ascii_uppercase + string.ascii_lowercase + "0123456789+/")
}
_COMMENT = "//# sourceMappingURL="
_SCHEME = re.compile(r"^(file://|webpack://[^/]*/)")


class SourcePosition(NamedTuple):
    file: str
    line: int  # counted from 0
    name: str | None


def _numbers(segment: str) -> Iterator[int]:
    """Decode base64 VLQ: five bits a digit, low bits first, with the sign in the lowest bit."""
    value = shift = 0
    for digit in map(_DIGITS.__getitem__, segment):
        value, shift = value | (digit & 31) << shift, shift + 5
        if digit < 32:
            yield -(value >> 1) if value & 1 else value >> 1
            value = shift = 0


class SourceMap:
    """A parsed source map. `folder` is where its relative paths start."""

    def __init__(self, content: dict[str, Any], folder: str) -> None:
        base = posixpath.join(folder, _SCHEME.sub("", content.get("sourceRoot") or ""))
        names = (unquote(_SCHEME.sub("", name or "")) for name in content["sources"])
        self._files = [posixpath.normpath(posixpath.join(base, name)) for name in names]
        self._names: list[str] = content.get("names", [])
        # For each line of the script: the column, file, line and name of each segment.
        self._lines: list[list[tuple[int, int, int, int]]] = []
        state = [0] * 5
        for line in content["mappings"].split(";"):
            state[0], segments = 0, []
            for segment in filter(None, line.split(",")):
                changes = [*_numbers(segment)]
                for index, change in enumerate(changes):
                    state[index] += change
                if len(changes) > 1:
                    segments.append((*state[:3], state[4] if len(changes) > 4 else -1))
            self._lines.append(sorted(segments))  # type: ignore[arg-type]

    def original(self, line: int, column: int) -> SourcePosition | None:
        """Return the original position of the function whose parameters start at this line and
        column of the script, or None. Its name is that of the token before the parameters."""
        with suppress(IndexError):
            segments = self._lines[line]
            index = max(0, bisect.bisect_right(segments, column, key=lambda each: each[0]) - 1)
            _, file, first, _ = segments[index]
            before = segments[index - 1 if index and segments[index][0] == column else index]
            is_named = before[3] >= 0 and before[1:3] == (file, first) and before[0] < column
            return SourcePosition(
                self._files[file], first, self._names[before[3]] if is_named else None
            )
        return None


def of_script(file: str, text: str, read: Callable[[str], str]) -> SourceMap | None:
    """Return the source map of a script, or None if it has none, or one that is damaged or remote.
    `read` returns the text of a file."""
    _, comment, rest = text.rpartition(_COMMENT)
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        if comment and (url := rest.split()[0]).startswith("data:"):
            content = json.loads(base64.b64decode(url.partition("base64,")[2]))
            return SourceMap(content, posixpath.dirname(file))
        if comment:
            path = posixpath.join(posixpath.dirname(file), unquote(_SCHEME.sub("", url)))
            return SourceMap(json.loads(read(path)), posixpath.dirname(path))
    return None
