"""The stacks of the page's flame graphs. Each is its frames, outermost first, and its sizes."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from typing import TypedDict

from memwhy.model.report import StackFrame
from memwhy.model.sites import Frame, Site
from memwhy.render.description.calls import call_name
from memwhy.render.mask import NoMask
from memwhy.render.text import printable

MOST_STACKS, MOST_DEPTH = 500, 160
_SMALLER = Frame("smaller stacks", file="")

Flame = list[tuple[list[int], list[int]]]


class Graph(TypedDict):
    stacks: Flame
    whole: int | None  # the bytes that shares are of, if not those of all the stacks
    of: str  # and what that whole is called


def _origin(frame: Frame) -> str:
    if frame.is_plumbing or (frame.file or "").startswith("<frozen"):
        return "folded"
    return "own" if frame.origin == "user" else "python" if frame.is_python else "native"


class Stacks:
    def __init__(self, mask: NoMask, across_versions: Callable[[str], str] | None = None) -> None:
        """Between versions, folders, lines and addresses move. `across_versions` then gives the
        part of a library's path that stays."""
        self.frames: list[dict[str, str]] = []
        self._mask = mask
        self._across_versions = across_versions
        self._numbers: dict[object, int] = {}
        self._shared_names: set[str] = set()  # of several files in one run

    def _key(self, frame: Frame, name: str) -> object:
        file = frame.file or frame.library or ""
        if not self._across_versions:
            return name, file, frame.line if frame.origin == "user" or frame.is_python else None
        if frame.is_python and frame.origin != "user":
            return name, re.sub(r".*/(python[\d.]+|[\w]+-packages)/", "", file)
        short = self._across_versions(file)
        folder = posixpath.basename(posixpath.dirname(file)) * (short in self._shared_names)
        return name, frame.package, folder, short

    def _number(self, frame: Frame) -> int:
        has_lines = not self._across_versions
        offset = frame.address if has_lines else None
        name = call_name(StackFrame(frame.function, None, None, frame.library, offset, False))
        key = self._key(frame, name)
        if key not in self._numbers:
            self._numbers[key] = len(self.frames)
            file = frame.file or frame.library or ""
            line = f":{frame.line}" if frame.line and has_lines else ""
            texts = {
                "name": name
                + f" {posixpath.basename(file)}{line}" * bool(frame.is_python and file),
                "place": f"{file}{line}",
                "source": self._mask.source(frame.source, frame.file) if has_lines else None,
                "package": frame.package and f"{frame.package} {frame.version or ''}",
                "origin": "rest" if frame is _SMALLER else _origin(frame),
            }
            self.frames.append({k: printable(text) for k, text in texts.items() if text})
        return self._numbers[key]

    def flame(self, *columns: dict[Site, float]) -> Flame:
        for column in columns:
            files = {frame.file for site in column for frame in site.stack if frame.file}
            counts = Counter(map(self._across_versions or str, files))
            self._shared_names |= {name for name, count in counts.items() if count > 1}
        sites = dict.fromkeys(site for column in columns for site in column if site.stack)
        largest = sorted(sites, key=lambda site: -max(each.get(site, 0) for each in columns))
        stacks = [(site.stack[:MOST_DEPTH][::-1], [site]) for site in largest[:MOST_STACKS]]
        if rest := largest[MOST_STACKS:]:  # or else the others' shares would be too large
            stacks.append(((_SMALLER,), rest))
        return [
            (
                list(map(self._number, frames)),
                [round(sum(column.get(site, 0) for site in own)) for column in columns],
            )
            for frames, own in stacks
        ]
