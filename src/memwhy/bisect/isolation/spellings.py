"""Finds the paths inside a word, a shell command or a script, however they are spelled."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from memwhy.bisect.isolation.links import innermost

MOST_PATH_CHARS = 1024
_BREAKS = "\\s\"'`=:;,&|<>()@"
# A path starts a word or a value, or follows a flag such as -I, or file://.
_START = re.compile(rf"(?:(?<![^{_BREAKS}])(?:file://|-[A-Za-z](?=[/~$.]))?)(?=[^{_BREAKS}])")
_END = re.compile(rf"(?<!/)(?=[/{_BREAKS}]|\Z)")
_QUOTES = re.compile(r"[\"']")
# These change as a shell command goes along, and are the trial's own anyway.
_VARIABLE = re.compile(r"\$(?!\{?(?:OLD)?PWD\b)(?:(\w+)|\{(\w+)\})")


@dataclass(frozen=True)
class Step:
    """A path as far as `text[start:end]`, and where that really is."""

    start: int
    end: int
    place: Path
    is_relative: bool


def _as_a_shell_would(spelling: str) -> str:
    bare = re.sub(r"\\(.)", r"\1", _QUOTES.sub("", spelling))
    expanded = _VARIABLE.sub(lambda each: os.environ.get(each[1] or each[2], each[0]), bare)
    return os.path.expanduser(expanded)


def _steps(text: str, start: int) -> Iterator[Step]:
    for found in _END.finditer(text, start + 1):
        end = found.start()
        spelling = text[start:end]
        if end - start > MOST_PATH_CHARS or "\n" in spelling or "\0" in spelling:
            return
        goes_on = text[end : end + 1] == "/"
        path = spelling if os.path.lexists(spelling) else _as_a_shell_would(spelling)
        # A bare word is as likely a command as a folder: `env` is both.
        if os.path.lexists(path) and (goes_on or "/" in path):
            yield Step(start, end, Path(os.path.realpath(path)), not os.path.isabs(path))
        elif goes_on:
            return


def paths_in(text: str) -> Iterator[list[Step]]:
    """Each path that exists, from its first folder to its last part."""
    end = 0
    for start in (found.end() for found in _START.finditer(text)):
        if start >= end and (steps := list(_steps(text, start))):
            end = steps[-1].end
            yield steps


def way_in(steps: list[Step], originals: Mapping[Path, Path]) -> tuple[Step, Path] | None:
    """Where the path last enters one of the originals, and which. What follows is the copy's to
    resolve: a link inside a checkout may be another in each commit."""
    entry: tuple[Step, Path] | None = None
    for before, step in zip([None, *steps], steps, strict=False):
        original = innermost(step.place, originals)
        if original and (entry is None or entry[1] != original):
            entry = step, original
        elif not original and before and step.place == before.place.parent:
            entry = None  # it has left by `..`
    return entry


def with_copies(text: str, originals: Mapping[Path, Path], staying: Path | None = None) -> str:
    """`originals` maps each to its copy. A relative path into `staying` is left as it is."""
    pieces, end = [], 0
    for steps in paths_in(text):
        if entry := way_in(steps, originals):
            step, original = entry
            spelling = text[step.start : step.end]
            # A variable that holds the whole path is changed where it is set.
            if _VARIABLE.fullmatch(spelling) and spelling.strip("${}") != "HOME":
                continue
            if not (step.is_relative and original == staying):
                copy = originals[original] / step.place.relative_to(original)
                is_literal = os.path.lexists(spelling)
                quotes = "".join(() if is_literal else _QUOTES.findall(spelling))
                pieces += [text[end : step.start], str(copy), quotes]
                end = step.end
    return "".join([*pieces, text[end:]])
