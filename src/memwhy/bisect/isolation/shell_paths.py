"""Finds the paths inside a word, a shell command or a script, and rewrites them to the copies.

The originals are safe without this module, since the kernel protects them. But the kernel cannot
make a trial measure the right code, for three reasons. Landlock can only deny, so without mounts a
path must be rewritten to reach the copy. With mounts, the recorder stays outside the namespace, and
would read source lines from the user's files if a build had their paths in it. And a search must
know which untracked files and environments a command names, so as to copy them first.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from memwhy.bisect.isolation.links import innermost

# A path may hold spaces, so each start is tried with many ends. This bounds that search.
MOST_PATH_CHARS = 1024
# The characters at which a path may begin or end.
_BREAKS = "\\s\"'`=:;,&|<>()@"
# A path starts a word or a value, or follows a flag such as -I, or file://.
_START = re.compile(rf"(?:(?<![^{_BREAKS}])(?:file://|-[A-Za-z](?=[/~$.]))?)(?=[^{_BREAKS}])")
_END = re.compile(rf"(?<!/)(?=[/{_BREAKS}]|\Z)")
_QUOTES = re.compile(r"[\"']")
# $PWD and $OLDPWD are not expanded: they change as a command runs, and are the trial's own anyway.
_VARIABLE = re.compile(r"\$(?!\{?(?:OLD)?PWD\b)(?:(\w+)|\{(\w+)\})")


@dataclass(frozen=True)
class PathPrefix:
    """The leading part of a path, at `text[start:end]`.

    `place` is that part with links resolved.
    """

    start: int
    end: int
    place: Path
    is_relative: bool


def _expanded(spelling: str) -> str:
    """Return a path with quotes and escapes removed, and variables and `~` expanded."""
    bare = re.sub(r"\\(.)", r"\1", _QUOTES.sub("", spelling))
    expanded = _VARIABLE.sub(lambda each: os.environ.get(each[1] or each[2], each[0]), bare)
    return os.path.expanduser(expanded)


def _prefixes(text: str, start: int) -> Iterator[PathPrefix]:
    """Yield each leading part of the path at `start` that exists, the shortest first."""
    for found in _END.finditer(text, start + 1):
        end = found.start()
        spelling = text[start:end]
        if end - start > MOST_PATH_CHARS or "\n" in spelling or "\0" in spelling:
            return
        goes_on = text[end : end + 1] == "/"
        path = spelling if os.path.lexists(spelling) else _expanded(spelling)
        # A bare word is as likely a command as a folder: `env` is both.
        if os.path.lexists(path) and (goes_on or "/" in path):
            yield PathPrefix(start, end, Path(os.path.realpath(path)), not os.path.isabs(path))
        elif goes_on:
            return


def paths_in(text: str) -> Iterator[list[PathPrefix]]:
    """Yield each path in `text` that exists, as its leading parts: /a, /a/b, /a/b/c."""
    end = 0
    for start in (found.end() for found in _START.finditer(text)):
        if start >= end and (parts := list(_prefixes(text, start))):
            end = parts[-1].end
            yield parts


def last_entry(
    parts: list[PathPrefix], originals: Mapping[Path, Path]
) -> tuple[PathPrefix, Path] | None:
    """Return the part at which a path last enters one of the originals, and that original.

    The rest of the path must be resolved in the copy, since a link inside a checkout may differ
    from commit to commit.
    """
    entry: tuple[PathPrefix, Path] | None = None
    for before, part in zip([None, *parts], parts, strict=False):
        original = innermost(part.place, originals)
        if original and (entry is None or entry[1] != original):
            entry = part, original
        elif not original and before and part.place == before.place.parent:
            entry = None  # the path has left the original by `..`
    return entry


def with_copies(text: str, originals: Mapping[Path, Path], staying: Path | None = None) -> str:
    """Return `text` with each path into an original changed to lead into its copy.

    `originals` maps each original to its copy. A relative path into `staying` is left as it is,
    since the trial starts in that one's copy.
    """
    pieces, end = [], 0
    for parts in paths_in(text):
        if entry := last_entry(parts, originals):
            part, original = entry
            spelling = text[part.start : part.end]
            # A variable that holds the whole path is changed where it is set.
            if _VARIABLE.fullmatch(spelling) and spelling.strip("${}") != "HOME":
                continue
            if not (part.is_relative and original == staying):
                copy = originals[original] / part.place.relative_to(original)
                is_literal = os.path.lexists(spelling)
                quotes = "".join(() if is_literal else _QUOTES.findall(spelling))
                pieces += [text[end : part.start], str(copy), quotes]
                end = part.end
    return "".join([*pieces, text[end:]])
