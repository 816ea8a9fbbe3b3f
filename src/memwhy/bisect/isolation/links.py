"""Copies trees of files so that no symbolic link leads from the copy back to the original."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path


def innermost(place: Path, folders: Iterable[Path]) -> Path | None:
    """Return the deepest of `folders` that holds `place`, if any does."""
    inside = [each for each in folders if place.is_relative_to(each)]
    return max(inside, key=lambda each: len(each.parts), default=None)


def in_copy(place: Path, originals: Mapping[Path, Path]) -> Path | None:
    """Return the path of `place` in a copy. `originals` maps each original folder to its copy."""
    original = innermost(place, originals)
    return originals[original] / place.relative_to(original) if original else None


def relink(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def mirror(folder: Path, target: Path, originals: Mapping[Path, Path]) -> Path:
    """Make, under `target`, a folder of links that stands in for `folder`, and return it.

    The folder above is mirrored too, so that `../data` still leads to the same place.
    """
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
    copies: Mapping[Path, Path] | None = None,
) -> None:
    """Copy `source` to `target`, and leave alone whatever is already there.

    A link is replaced by a copy of what it leads to, unless that is being copied too: then the new
    link leads to the copy. `copies` maps the folders that are being copied to their copies.
    """
    place = Path(os.path.realpath(source))
    if source.is_symlink() and (twin := in_copy(place, copies or {})):
        if not os.path.lexists(target):
            target.symlink_to(twin)
    elif source.is_dir():
        # The copy may lie inside what is copied, and a link may lead to a folder far above it.
        is_endless = target.resolve().is_relative_to(place) and source.is_symlink()
        if not (is_endless or target.is_symlink() or place in (copies or {}).values()):
            target.mkdir(parents=True, exist_ok=True)
            inner = (
                {**(copies or {}), place: target} if source.is_symlink() or not copies else copies
            )
            for child in source.iterdir():
                copy_tree(child, target / child.name, copy_file, inner)
    elif source.is_file() and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        copy_file(source, target)
