"""Throwaway copies of environments, and commands that run in them."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import metadata
from itertools import product
from pathlib import Path

from memwhy.bisect import conda
from memwhy.bisect.environments import PYTHON, Environment, is_prefix
from memwhy.bisect.indexes.settings import Indexes
from memwhy.bisect.isolation.confinement import Protection
from memwhy.bisect.isolation.links import copy_tree
from memwhy.bisect.isolation.shield import Shield, Stage
from memwhy.bisect.tools import ACTIVATION_VARIABLES, Failed, run_uv

MAX_SCRIPT_BYTES = 1 << 20
# An installer links to the files in its cache, which the user's environment has links to as well.
_NO_LINKS = {"UV_LINK_MODE": "copy", "CONDA_ALWAYS_COPY": "true"}
_PARTS = ("bin", "lib", "libexec", "include", "share", "etc", "opt")


def files_of(package: metadata.Distribution) -> list[Path]:
    return [Path(os.path.normpath(str(file.locate()))) for file in package.files or ()]


def _is_in(file: Path, origin: Environment) -> bool:
    return file.resolve().is_relative_to(origin.prefix.resolve())


class Copy:
    """Every trial's environment has the same path, which its scripts have written in them."""

    def __init__(self, prefix: Path, checkouts: Mapping[Path, Path] | None = None) -> None:
        """A link into one of `checkouts` leads to that checkout's copy."""
        self.prefix = prefix
        self._checkouts = dict(checkouts or {})
        self._templates: dict[Path, Path] = {}

    @property
    def _site(self) -> Path:
        return next(self.prefix.glob("lib/*/site-packages"))

    def _copy_file(self, origin: Environment, source: Path, target: Path) -> None:
        is_program, is_listing = target.parent.name == "bin", target.suffix == ".pth"
        is_small = (is_program or is_listing) and source.stat().st_size < MAX_SCRIPT_BYTES
        text = source.read_bytes() if is_small else b""
        if (is_listing and is_small) or text.startswith(b"#!"):
            parts = _PARTS if is_prefix(origin.prefix) else ["bin/python"]
            for prefix, part in product(origin.spellings, parts):
                text = text.replace(os.fsencode(prefix / part), os.fsencode(self.prefix / part))
            target.write_bytes(text)
            shutil.copymode(source, target)
        elif is_program and source.is_symlink() and not _is_in(source, origin):
            target.symlink_to(source.resolve())  # it finds its libraries from where it really is
        else:
            shutil.copy2(source, target)

    def _copy(self, origin: Environment, source: Path, target: Path) -> None:
        parts = _PARTS if is_prefix(origin.prefix) else ()
        twins = {(origin.prefix / part).resolve(): self.prefix / part for part in parts}
        twins |= {self.prefix.parent: self.prefix.parent} | self._checkouts
        copy_tree(source, target, partial(self._copy_file, origin), twins)

    def add(self, package: metadata.Distribution, origin: Environment) -> None:
        """Copies its very files, so a local build or a private package needs no index."""
        site = Path(str(package.locate_file("")))
        if package.files is None:
            raise Failed(f"{package.name} does not list its files, so it cannot be copied")
        for file in filter(Path.is_file, files_of(package)):
            target = Path(os.path.normpath(self._site / os.path.relpath(file, site)))
            if target.parent.resolve().is_relative_to(self.prefix):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                self._copy_file(origin, file, target)

    def _make_venv(self, origin: Environment) -> None:
        # For an old Python, uv links to the very path that it is given, which the copy will cover.
        base = Path(str(origin.python)).resolve()
        run_uv(["venv", "-q", "--no-project", "--python", str(base), str(self.prefix)], _NO_LINKS)
        if is_prefix(origin.prefix) and _is_in(python := self.prefix / "bin/python", origin):
            python.unlink()
            shutil.copy2(base, python)
        for part in _PARTS if is_prefix(origin.prefix) else ():
            self._copy(origin, (origin.prefix / part).resolve(), self.prefix / part)
        for site in origin.sites:
            if not (is_prefix(origin.prefix) and site.is_relative_to(origin.prefix)):
                self._copy(origin, site.resolve(), self._site)
        for package in () if is_prefix(origin.prefix) else origin.pip.values():
            for script in files_of(package):
                if script.parent.name == "bin":
                    self._copy(origin, script, self.prefix / "bin" / script.name)

    def clear(self) -> None:
        shutil.rmtree(self.prefix, ignore_errors=True)

    def reset_to(self, origin: Environment) -> None:
        """The user's files are copied once, and only that copy is linked to."""
        self.clear()
        if origin.prefix not in self._templates:
            if origin.is_conda:
                conda.create(self.prefix, origin.conda)
                for package in origin.pip.values():
                    self.add(package, origin)
            else:
                self._make_venv(origin)
            template = self.prefix.with_suffix(f".template-{len(self._templates)}")
            shutil.rmtree(template, ignore_errors=True)  # an earlier `Copy` of this path left it
            self._templates[origin.prefix] = self.prefix.rename(template)
        template = self._templates[origin.prefix]
        shutil.copytree(template, self.prefix, symlinks=True, copy_function=os.link)

    def _uv_pip(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        python = f"{self.prefix}/bin/python"
        run_uv(["pip", *arguments, "-q", "--python", python], {**variables, **_NO_LINKS})

    def install(
        self, name: str, version: str, indexes: Indexes, beside: Iterable[str] | None
    ) -> None:
        """With what it needs, which may be among the packages `beside` it. With None, alone."""
        # A module that is compiled during a trial would raise its peak.
        flags = ["--compile-bytecode", *["--no-index"] * indexes.is_offline]
        flags += ["--no-deps"] * (beside is None)
        wanted = [f"{name}=={version}"]
        if indexes.pinned:
            (project := self.prefix.with_name("pins") / "pyproject.toml").parent.mkdir(
                exist_ok=True
            )
            project.write_text(indexes.project(wanted[0], beside or ()))
            wanted = ["-r", str(project)]
        self._uv_pip(["install", *flags, *wanted], indexes.for_uv)

    def remove(self, names: Sequence[str]) -> None:
        if names:
            self._uv_pip(["uninstall", *names], {})

    def cover(self, shield: Shield, origin: Environment) -> None:
        """Part by part, as an environment's folder may also hold the user's own files."""
        if not is_prefix(origin.prefix):
            for site in origin.sites:
                shield.cover(site, self._site)
            for name in (origin.python.name if origin.python else "python", "pip", "pip3"):
                if (self.prefix / "bin" / name).exists():
                    shield.moves[(origin.prefix / "bin" / name).resolve()] = (
                        self.prefix / "bin" / name
                    )
            return
        if not _is_in(Path.cwd(), origin):
            shield.guard(origin.prefix)
            shield.moves[origin.prefix.resolve()] = self.prefix
        for part in origin.prefix.iterdir():
            if not (self.prefix / part.name).exists():
                shield.moves.setdefault(part.resolve(), part.resolve())
            elif part.name == "pyvenv.cfg" or (part.is_dir() and part.name != "lib64"):
                shield.cover(part, self.prefix / part.name)

    def activation(self, path: str | None) -> dict[str, str | None]:
        is_conda = (self.prefix / "conda-meta").is_dir()
        return {
            **dict.fromkeys(ACTIVATION_VARIABLES),
            **_NO_LINKS,
            "CONDA_PREFIX" if is_conda else "VIRTUAL_ENV": str(self.prefix),
            "PATH": f"{self.prefix}/bin:{path or os.defpath}",
            # `uv run` would otherwise put the project's own versions back.
            "UV_PROJECT_ENVIRONMENT": str(self.prefix),
            "UV_NO_SYNC": "1",
        }

    def with_own_python(self, command: Sequence[str]) -> list[str]:
        """The copy has a `python` on PATH, but may lack one called `python3.9`."""
        return [
            f"{self.prefix}/bin/python"
            if PYTHON.fullmatch(os.path.basename(word)) and shutil.which(word) and {*word} & {*"/."}
            else word
            for word in command
        ]

    def stage(
        self, command: Sequence[str], origins: Iterable[Environment], protection: Protection
    ) -> Stage:
        shield = Shield(self.prefix.parent, protection)
        for origin in origins:
            self.cover(shield, origin)
        own = self.activation(shield.moved(os.environ.get("PATH", "")))
        return shield.stage(self.with_own_python(command), own)
