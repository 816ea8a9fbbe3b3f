"""Finds and describes the user's virtual and conda environments. Nothing here changes one."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from memwhy.bisect.isolation.shell_paths import paths_in
from memwhy.bisect.tools import TrialError, output_of
from memwhy.errors import MemwhyError

PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_QUERY = "import json, sys; print(json.dumps([sys.executable, sys.version_info[:3], sys.path]))"


@dataclass(frozen=True)
class CondaPackage:
    """An installed conda package, from its record in conda-meta."""

    version: str
    build: str
    url: str
    depends: tuple[str, ...]
    constrains: tuple[str, ...]  # on packages that need not be there
    files: tuple[str, ...]

    @property
    def channel(self) -> str:
        return self.url.rsplit("/", 2)[0]


def is_prefix(folder: Path) -> bool:
    """Whether `folder` is a virtual or conda environment."""
    return (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()


@dataclass(frozen=True)
class UserEnvironment:
    """A virtual environment, a conda environment, or a system Python."""

    prefix: Path
    python: Path | None = None  # a conda environment need not have one
    version: tuple[int, ...] = ()  # of its Python
    path: tuple[Path, ...] = ()  # its Python's `sys.path`

    @property
    def is_conda(self) -> bool:
        return (self.prefix / "conda-meta").is_dir()

    @property
    def sites(self) -> list[Path]:
        """The site-packages and dist-packages folders, in the order of import."""
        return [each for each in self.path if each.name.endswith("-packages") and each.is_dir()]

    @cached_property
    def spellings(self) -> set[Path]:
        """The prefix as it was given, as it resolves, and as the environment's scripts spell it."""
        activate = self.prefix / "bin/activate"
        text = os.fsdecode(activate.read_bytes()) if activate.is_file() else ""
        real = self.prefix.resolve()
        parts = [part for path in paths_in(text) for part in path if part.place == real]
        return {self.prefix, real, *(Path(text[each.start : each.end]) for each in parts)}

    @cached_property
    def conda(self) -> dict[str, CondaPackage]:
        """The packages that conda installed, by name."""
        records = [json.loads(path.read_bytes()) for path in self.prefix.glob("conda-meta/*.json")]
        return {
            each["name"]: CondaPackage(
                *(each["version"], each["build"], each.get("url") or ""),
                depends=tuple(each.get("depends", ())),
                constrains=tuple(each.get("constrains") or ()),
                files=tuple(each.get("files", ())),
            )
            for each in records
        }

    @cached_property
    def pip(self) -> dict[str, metadata.Distribution]:
        """The Python packages that conda did not install, by canonical name."""
        from_conda = {
            part
            for package in self.conda.values()
            for file in package.files
            for part in file.split("/")
            if part.endswith((".dist-info", ".egg-info"))
        }
        found = [
            metadata.Distribution.at(folder)
            for site in reversed(self.sites)
            for folder in sorted(site.glob("*.*-info"))
            if folder.name not in from_conda
        ]
        return {
            canonicalize_name(name): each
            for each in found
            if (each.read_text("METADATA") or each.read_text("PKG-INFO")) and (name := each.name)
        }

    @property
    def contents(self) -> list[tuple[str, str]]:
        """Each package's name and release, which change whenever the environment does."""
        pip = [(name, package.version) for name, package in self.pip.items()]
        return sorted([*pip, *((name, package.url) for name, package in self.conda.items())])


def _describe(python: Path) -> UserEnvironment:
    """Run `python`, and describe its environment from what it reports."""
    try:
        executable, version, path = json.loads(output_of([python, "-E", "-B", "-c", _QUERY]))
    except (TrialError, ValueError) as error:
        raise MemwhyError(f"{python} does not run: {error}. Repair that environment.") from None
    python = Path(executable)
    return UserEnvironment(python.parent.parent, python, tuple(version), tuple(map(Path, path[1:])))


def find(name: str) -> UserEnvironment:
    """Return the environment that `name` gives: its folder, its Python's path or its conda name."""
    given = Path(name).expanduser().absolute()
    roots = [os.environ.get(each, "") for each in ("MAMBA_ROOT_PREFIX", "CONDA_PREFIX")]
    roots += [Path(os.environ.get("CONDA_EXE", "/")).parent.parent.as_posix()]
    roots += ["~/.conda", "~/micromamba", "~/.local/share/mamba"]
    places = [given.parent.parent] if given.is_file() else [given]
    places += [Path(root, "envs", name).expanduser() for root in roots if root and "/" not in name]
    prefix = next(filter(is_prefix, places), None) if name else None
    if prefix is None:
        cause = "it has no pyvenv.cfg or conda-meta" if given.exists() else "it does not exist"
        raise MemwhyError(
            f"{name!r} is not a virtual or conda environment: {cause}. Give its folder."
        )
    prefix = Path(os.path.normpath(prefix))
    has_python = (prefix / "bin/python").exists() or (prefix / "pyvenv.cfg").exists()
    return _describe(prefix / "bin/python") if has_python else UserEnvironment(prefix)


def python_in(command: Sequence[str]) -> str | None:
    """Return the first word of `command` that names a Python interpreter."""
    return next((word for word in command if PYTHON.fullmatch(os.path.basename(word))), None)


def named_in(texts: Sequence[str]) -> list[UserEnvironment]:
    """Return the environments that paths in these words or shell commands lead into."""
    places = [part.place for text in texts for path in paths_in(text) for part in path]
    return [find(str(place)) for place in dict.fromkeys(places) if is_prefix(place)]


def activated() -> list[Path]:
    """Return the prefixes of the environments that are active, by their variables or by PATH."""
    python = shutil.which("python") or shutil.which("python3")
    folders = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    folders.append(python and os.path.dirname(os.path.dirname(python)))
    found = (Path(folder).resolve() for folder in folders if folder)
    return list(dict.fromkeys(filter(is_prefix, found)))


def active(command: Sequence[str]) -> UserEnvironment:
    """Return the environment that `command` would run in."""
    typed = [word for word in (python_in(command), command[0], "python", "python3") if word]
    found = [Path(os.path.abspath(path)) for word in typed if (path := shutil.which(word))]
    pythons = [path for path in found if PYTHON.fullmatch(path.name)]
    if "/" in typed[0] and pythons and PYTHON.fullmatch(os.path.basename(typed[0])):
        return _describe(pythons[0])
    prefixes = [path.parent.parent for path in found[:1]]
    prefixes += [Path(os.environ[n]) for n in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(n)]
    if prefix := next(filter(is_prefix, prefixes), None):
        return find(str(prefix))
    if not pythons:
        raise MemwhyError("there is no `python` on PATH. Activate the job's environment first.")
    return _describe(pythons[0])


def fingerprint(command: Sequence[str]) -> object:
    """Return what is installed where `command` would run, or None if there is no Python."""
    try:
        return active(command).contents
    except MemwhyError:
        return None
