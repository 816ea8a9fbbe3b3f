"""Maps V8's call frames to source lines, through source maps, and to the packages they belong to.

V8's heap profile names where a function starts, and not the line in it that was running. That
line is taken to be the only one in the function that calls the next frame's function.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from memwhy.probes.code import origins, sources
from memwhy.probes.runtimes.node import source_maps
from memwhy.probes.runtimes.probe import RuntimeFrame

Call = tuple[str, str, int, int]  # function, URL, and its first line and column, counted from 0
Calls = tuple[Call, ...]  # innermost first

MAX_FILE_BYTES, MAX_FUNCTION_LINES = 64 << 20, 500
_PACKAGE = re.compile(r".*(?:^|/)node_modules/((?:@[^/]+/)?[^/]+)(?=/)")
_CODE_FILE = re.compile(r".*\.([cm]?[jt]sx?|vue|svelte|coffee)$")


class V8Call(NamedTuple):
    """A function on a stack, by where it starts (counted from 0), and the function it calls."""

    function: str
    url: str
    line: int
    column: int
    callee: str


class Located(NamedTuple):
    frame: RuntimeFrame
    is_direct: bool = True  # False if the user's function has no call of the next frame's


@cache
def _text(path: str) -> str:
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read()
    return ""


@cache
def _lines(path: str) -> list[str]:
    return _text(path).split("\n")


@cache
def _source_map(root: str, file: str) -> source_maps.SourceMap | None:
    return source_maps.of_script(file, _text(root + file), lambda path: _text(root + path))


@cache
def _version(folder: str) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(_text(f"{folder}/package.json"))["version"])
    return "unknown"


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def calling_lines(lines: Sequence[str], first: int, callee: str, is_module: bool) -> list[int]:
    """Return the lines that call `callee`, in the function that starts on line `first`. Lines count
    from 0, and the function's end is told by indentation."""
    name = callee.rpartition(".")[2].rpartition(" ")[2]
    if not name or first >= len(lines):
        return [first]
    last = min(len(lines), first + MAX_FUNCTION_LINES)
    if not is_module:
        outside = (n for n in range(first + 1, last) if _indent(lines[n]) <= _indent(lines[first]))
        last = next((n for n in outside if lines[n].strip()[:1] not in ("", ")")), last)
    call = re.compile(rf"(?<![\w$])(?<!function ){re.escape(name)}\s*(<[^()]*>)?\(")
    return [number for number in range(first, last) if call.search(lines[number])]


def _frame(step: V8Call, root: str, started_ns: int) -> Located:
    function = step.function or "(anonymous)"
    file = unquote(step.url.removeprefix("file://")) if step.url.startswith("file:") else step.url
    if not file.startswith("/"):
        origin = origins.STANDARD if file.startswith("node:") else origins.GENERATED
        # Any other name may be a data: URL, which holds the script's own text.
        shown = file if origin == origins.STANDARD or file == "[eval]" else "[generated]"
        return Located(RuntimeFrame(function, shown, step.line + 1, origin))
    line, is_module = max(0, step.line), not (step.function or step.line > 0 or step.column > 0)
    source_map = _source_map(root, file)
    if place := source_map and source_map.original(line, step.column):
        # A package's original sources are seldom installed, so its frames stay in its folder.
        package_folder = _PACKAGE.match(file)
        if not package_folder or place.file.startswith(package_folder[0]):
            file, line, function = place.file, place.line, place.name or function
    calls = calling_lines(_lines(root + file), line, step.callee, is_module)
    line = calls[0] if len(calls) == 1 else line
    if package := _PACKAGE.match(file):
        version = _version(root + package[0])
        return Located(RuntimeFrame(function, file, line + 1, origins.PACKAGE, package[1], version))
    source = (
        sources.native_line(root + file, line + 1, started_ns) if _CODE_FILE.match(file) else None
    )
    return Located(RuntimeFrame(function, file, line + 1, source=source), is_direct=bool(calls))


def frames_of(steps: Iterable[V8Call], root: str, started_ns: int) -> dict[V8Call, Located]:
    """Look up each call's source line. `root` is the prefix of the process's files while it lives.
    A file that changed after `started_ns` gives no text."""
    root = root if os.path.isdir(root) else ""
    return {step: _frame(step, root, started_ns) for step in steps}


def _is_subsequence(part: Sequence[object], whole: Sequence[object]) -> bool:
    rest = iter(whole)
    return all(each in rest for each in part)


def with_inlined(calls: Calls, others: Iterable[Calls]) -> Calls:
    """Restore the frames that V8 omits once it has inlined them, from the longest of `others` that
    contains this stack and so was sampled before the inlining."""
    fuller = (x for x in others if x[0] == calls[0] and _is_subsequence(calls, x))
    return max(fuller, key=len, default=calls)
