"""Copies files so that no link leads from the copy back to what was copied."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path


def innermost(place: Path, folders: Iterable[Path]) -> Path | None:
    inside = [each for each in folders if place.is_relative_to(each)]
    return max(inside, key=lambda each: len(each.parts), default=None)


def in_copy(place: Path, originals: Mapping[Path, Path]) -> Path | None:
    original = innermost(place, originals)
    return originals[original] / place.relative_to(original) if original else None


def relink(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def mirror(folder: Path, target: Path, originals: Mapping[Path, Path]) -> Path:
    """Makes a folder of links that stands in for `folder`, and returns it. The folder above it is
    mirrored too, so that `../data` still leads to the same place."""
    inner = target / (folder.name or "root")
    inner.mkdir(parents=True, exist_ok=True)
    for source, twin in ((folder, inner), (folder.parent, target)):
        for entry in source.iterdir() if os.access(source, os.R_OK) else ():
            if not os.path.lexists(twin / entry.name):
                (twin / entry.name).symlink_to(in_copy(entry, originals) or entry)
    return inner


def copy_tree(
    source: Path,
    target: Path,
    copy_file: Callable[[Path, Path], object] = shutil.copy2,
    above: Mapping[Path, Path] | None = None,
) -> None:
    """A link becomes what it leads to, unless that is being copied too: then it leads to the
    copy. What is already at the target stays."""
    place = Path(os.path.realpath(source))
    if source.is_symlink() and (twin := in_copy(place, above or {})):
        if not os.path.lexists(target):
            target.symlink_to(twin)
    elif source.is_dir():
        # The copy may lie inside what is copied, and a link may lead to a folder far above it.
        is_endless = target.resolve().is_relative_to(place) and source.is_symlink()
        if not (is_endless or target.is_symlink() or place in (above or {}).values()):
            target.mkdir(parents=True, exist_ok=True)
            inner = {**(above or {}), place: target} if source.is_symlink() or not above else above
            for child in source.iterdir():
                copy_tree(child, target / child.name, copy_file, inner)
    elif source.is_file() and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        copy_file(source, target)
