"""Finds installed pip and conda packages by reading their metadata, with no interpreter started."""

import functools
import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from memwhy.probes.code import origins

if TYPE_CHECKING:
    from importlib import metadata


class InstalledPackage(NamedTuple):
    name: str
    version: str


def _canonical(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


class _Installed:
    """One pip package, which may be half removed. Its metadata is slow to parse, so each part is
    read only when it is needed."""

    def __init__(self, distribution: "metadata.Distribution") -> None:
        self._distribution = distribution

    def _text(self, name: str) -> str:
        try:
            return self._distribution.read_text(name) or ""
        except (OSError, ValueError):
            return ""

    @functools.cached_property
    def package(self) -> InstalledPackage | None:
        try:
            fields = self._distribution.metadata
            return InstalledPackage(_canonical(fields["Name"]), fields["Version"] or "")
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    @functools.cached_property
    def files(self) -> str:
        """Its RECORD: lines of "path,hash,size", each path relative to the site folder."""
        return "\n" + self._text("RECORD")

    @functools.cached_property
    def top_level(self) -> list[str]:
        return self._text("top_level.txt").split()


@functools.cache
def _pip_packages(site: str) -> list[_Installed]:
    # This import takes longer than the rest of most resolver batches, and few need it.
    from importlib import metadata

    return [*map(_Installed, metadata.distributions(path=[site]))]


def _site_folders(prefix: Path, version: str = "*") -> list[str]:
    patterns = [
        f"lib*/python{version}/site-packages",
        f"lib/python{version}/dist-packages",
        f"local/lib/python{version}/dist-packages",
        "lib/python3/dist-packages",
    ]
    return [str(site) for pattern in patterns for site in sorted(prefix.glob(pattern))]


def _conda_records(prefix: Path) -> Iterator[tuple[InstalledPackage, Path]]:
    for record in sorted(prefix.glob("conda-meta/*-*-*.json")):
        name, version, _build = record.stem.rsplit("-", 2)
        yield InstalledPackage(name, version), record


@functools.cache
def _conda_files(prefix: Path) -> dict[str, InstalledPackage]:
    """Map each shared library and program of a conda environment, by relative path, to its
    package."""
    owners: dict[str, InstalledPackage] = {}
    for package, record in _conda_records(prefix):
        try:
            files = json.loads(record.read_bytes())["files"]
        except (OSError, ValueError, KeyError):
            continue
        owners |= {file: package for file in files if ".so" in file or file.startswith("bin/")}
    return owners


def _pip_owner(path: str, site: str) -> InstalledPackage | None:
    relative = os.path.relpath(path, site)
    installed = _pip_packages(site)
    top = re.split(r"[/.]", relative)[0]
    listed = (each.package for each in installed if f"\n{relative}," in each.files)
    # Debian's and conda's packages may have no RECORD.
    named = (
        each.package
        for each in installed
        if each.package and (top in each.top_level or _canonical(top) == each.package.name)
    )
    return next(filter(None, chain(listed, named)), None)


def owner_of(path: str) -> InstalledPackage | None:
    """Return the pip or conda package that installed this file, or None."""
    if site := origins.SITE_FOLDER.match(path):
        return _pip_owner(path, site[0])
    # A wheel may put libraries and scripts beside its site folder, as the MPI wheels do.
    for prefix in Path(path).parents[:4]:
        if next(prefix.glob("*.dist-info"), None) and (owner := _pip_owner(path, str(prefix))):
            return owner  # pip install --target
        if prefix.name in ("lib", "lib64", "bin"):
            owners = (_pip_owner(path, site) for site in _site_folders(prefix.parent))
            relative = os.path.relpath(path, prefix.parent)
            return next(filter(None, owners), None) or _conda_files(prefix.parent).get(relative)
    return None


def installed_for(
    interpreter: str, version: str | None, extra_folders: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return an interpreter's pip packages and its conda packages, each as versions by name.
    `interpreter` is the path that started it, unresolved, since that identifies a virtualenv."""
    short = ".".join(version.split(".")[:2]) + "*" if version else "*"
    own, base = Path(interpreter).parent.parent, Path(interpreter).resolve().parent.parent
    try:
        venv = (own / "pyvenv.cfg").read_text(errors="replace")
    except OSError:
        prefixes = [Path.home() / ".local", base]
    else:
        shares = re.search(r"include-system-site-packages\s*=\s*true", venv)
        prefixes = [own, base] if shares else [own]
    sites = [*extra_folders, *(site for each in prefixes for site in _site_folders(each, short))]
    found = (each.package for site in reversed(sites) for each in _pip_packages(site))
    pip = dict(filter(None, found))
    conda = dict(package for package, _ in _conda_records(base))
    return dict(sorted(pip.items())), conda
