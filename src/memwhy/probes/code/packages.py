"""Finds installed pip and conda packages by reading their metadata, with no interpreter started."""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memwhy.probes.code import origins


class InstalledPackage(NamedTuple):
    name: str
    version: str


class _Installed(NamedTuple):
    package: InstalledPackage
    files: str  # its RECORD: lines of "path,hash,size", each path relative to the site folder
    top_level: frozenset[str]


def _canonical(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


@functools.cache
def _pip_packages(site: str) -> list[_Installed]:
    # This import takes longer than the rest of most resolver batches, and few need it.
    from importlib import metadata

    installed = []
    for distribution in metadata.distributions(path=[site]):
        try:
            fields = distribution.metadata
            package = InstalledPackage(_canonical(fields["Name"]), fields["Version"] or "")
            files = "\n" + (distribution.read_text("RECORD") or "")
            top_level = frozenset((distribution.read_text("top_level.txt") or "").split())
        except (OSError, ValueError, TypeError, KeyError):
            continue  # a half-removed package
        installed.append(_Installed(package, files, top_level))
    return installed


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
    listed = (each for each in installed if f"\n{relative}," in each.files)
    # Debian's and conda's packages may have no RECORD.
    named = (
        each for each in installed if top in each.top_level or _canonical(top) == each.package.name
    )
    owner = next(listed, None) or next(named, None)
    return owner.package if owner else None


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
    pip = dict(each.package for site in reversed(sites) for each in _pip_packages(site))
    conda = dict(package for package, _ in _conda_records(base))
    return dict(sorted(pip.items())), conda
