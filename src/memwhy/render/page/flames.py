"""Prepares the data of the page's flame graphs, for `assets/flame.js`.

Frames are stored once, in a table. A stack is a list of indexes into that table, outermost first,
with one size for each column: two in a comparison, and otherwise one.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from typing import TypedDict

from memwhy.model.report import StackFrame
from memwhy.model.sites import Frame, Site
from memwhy.render.description.calls import call_name
from memwhy.render.mask import AnyMask
from memwhy.render.text import printable

MOST_STACKS, MOST_DEPTH = 500, 160
_SMALLER = Frame("smaller stacks", file="")

SizedStacks = list[tuple[list[int], list[int]]]


class IcicleData(TypedDict):
    """The data of one flame graph or holder map, as `assets/icicle.js` reads it."""

    stacks: SizedStacks
    whole: int | None  # the total that percentages refer to; None for the sum of the stacks
    of: str  # what that total is called


def _origin(frame: Frame) -> str:
    """Return the frame's CSS class: "own", "python", "native", or "folded" for the
    interpreter's."""
    if frame.is_plumbing or (frame.file or "").startswith("<frozen"):
        return "folded"
    return "own" if frame.origin == "user" else "python" if frame.is_python else "native"


class FlameBuilder:
    """Builds flame graphs that share one table of `frames`.

    Pass `across_versions` when two runs are compared. Folders, lines and addresses move between
    versions, so frames are then matched without those. The function returns the part of a library's
    path that stays the same.
    """

    def __init__(self, mask: AnyMask, across_versions: Callable[[str], str] | None = None) -> None:
        self.frames: list[dict[str, str]] = []
        self._mask = mask
        self._across_versions = across_versions
        self._indexes: dict[object, int] = {}
        self._shared_names: set[str] = set()  # short names that several files in one run have

    def _key(self, frame: Frame, name: str) -> object:
        """Return a key that is equal for frames which are drawn as one."""
        file = frame.file or frame.library or ""
        if not self._across_versions:
            return name, file, frame.line if frame.origin == "user" or frame.is_python else None
        if frame.is_python and frame.origin != "user":
            return name, re.sub(r".*/(python[\d.]+|[\w]+-packages)/", "", file)
        short = self._across_versions(file)
        folder = posixpath.basename(posixpath.dirname(file)) if short in self._shared_names else ""
        return name, frame.package, folder, short

    def _index_of(self, frame: Frame) -> int:
        """Return the frame's index in `frames`, adding it if it is new."""
        has_lines = not self._across_versions
        offset = frame.address if has_lines else None
        name = call_name(StackFrame(frame.function, None, None, frame.library, offset, False))
        key = self._key(frame, name)
        if key not in self._indexes:
            self._indexes[key] = len(self.frames)
            file = frame.file or frame.library or ""
            line = f":{frame.line}" if frame.line and has_lines else ""
            suffix = f" {posixpath.basename(file)}{line}" if frame.is_python and file else ""
            texts = {
                "name": name + suffix,
                "place": f"{file}{line}",
                "source": self._mask.source(frame.source, frame.file) if has_lines else None,
                "package": frame.package and f"{frame.package} {frame.version or ''}",
                "origin": "rest" if frame is _SMALLER else _origin(frame),
            }
            self.frames.append({k: printable(text) for k, text in texts.items() if text})
        return self._indexes[key]

    def flame(self, *columns: dict[Site, float]) -> SizedStacks:
        """Return the stacks of one graph. Each column maps sites to bytes."""
        for column in columns:
            files = {frame.file for site in column for frame in site.stack if frame.file}
            counts = Counter(map(self._across_versions or str, files))
            self._shared_names |= {name for name, count in counts.items() if count > 1}
        sites = dict.fromkeys(site for column in columns for site in column if site.stack)
        largest = sorted(sites, key=lambda site: -max(each.get(site, 0) for each in columns))
        stacks = [(site.stack[:MOST_DEPTH][::-1], [site]) for site in largest[:MOST_STACKS]]
        # Small stacks are merged and not dropped, or the others' shares would be too large.
        if rest := largest[MOST_STACKS:]:
            stacks.append(((_SMALLER,), rest))
        return [
            (
                list(map(self._index_of, frames)),
                [round(sum(column.get(site, 0) for site in merged_sites)) for column in columns],
            )
            for frames, merged_sites in stacks
        ]
