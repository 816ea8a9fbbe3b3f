"""A throwaway copy of one of the user's virtual or conda environments.

`bisect` and `try` install other releases into the copy, and run the job there. The copy shares no
file with its original, so nothing that a trial writes can reach the user's environment.
"""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import metadata
from itertools import product
from pathlib import Path

from memwhy.bisect import conda
from memwhy.bisect.environments import PYTHON, UserEnvironment, is_prefix
from memwhy.bisect.indexes.settings import Indexes
from memwhy.bisect.isolation.confinement import Protection
from memwhy.bisect.isolation.links import copy_tree
from memwhy.bisect.isolation.sandbox import Sandbox, TrialSetup
from memwhy.bisect.tools import ACTIVATION_VARIABLES, TrialError, run_uv

# A larger file in bin/ is taken for a binary, and is not searched for the environment's path.
MAX_SCRIPT_BYTES = 1 << 20
# By default an installer hard-links to the files in its cache, which the user's environment shares.
_NO_LINKS = {"UV_LINK_MODE": "copy", "CONDA_ALWAYS_COPY": "true"}
# The folders that belong to an environment. Anything else beside them is the user's own.
_ENVIRONMENT_FOLDERS = ("bin", "lib", "libexec", "include", "share", "etc", "opt")


def files_of(package: metadata.Distribution) -> list[Path]:
    """Return the absolute paths of the files that an installed package lists."""
    return [Path(os.path.normpath(str(file.locate()))) for file in package.files or ()]


def _is_in(file: Path, origin: UserEnvironment) -> bool:
    return file.resolve().is_relative_to(origin.prefix.resolve())


class EnvironmentCopy:
    """The environment at `prefix`, which is made anew for each trial.

    The path never changes, because an environment's scripts have it written in them.
    """

    def __init__(self, prefix: Path, checkouts: Mapping[Path, Path] | None = None) -> None:
        """`checkouts` maps a checkout to its clone.

        A link into one is made to lead to the other.
        """
        self.prefix = prefix
        self._checkouts = dict(checkouts or {})
        self._templates: dict[Path, Path] = {}

    @property
    def _site(self) -> Path:
        return next(self.prefix.glob("lib/*/site-packages"))

    def _copy_file(self, origin: UserEnvironment, source: Path, target: Path) -> None:
        """Copy one file. In a script or a .pth file, the origin's path becomes the copy's."""
        is_program, is_pth = target.parent.name == "bin", target.suffix == ".pth"
        is_small = (is_program or is_pth) and source.stat().st_size < MAX_SCRIPT_BYTES
        text = source.read_bytes() if is_small else b""
        if (is_pth and is_small) or text.startswith(b"#!"):
            parts = _ENVIRONMENT_FOLDERS if is_prefix(origin.prefix) else ["bin/python"]
            for prefix, part in product(origin.spellings, parts):
                text = text.replace(os.fsencode(prefix / part), os.fsencode(self.prefix / part))
            target.write_bytes(text)
            shutil.copymode(source, target)
        elif is_program and source.is_symlink() and not _is_in(source, origin):
            target.symlink_to(source.resolve())  # a program finds its libraries by its real path
        else:
            shutil.copy2(source, target)

    def _copy(self, origin: UserEnvironment, source: Path, target: Path) -> None:
        """Copy a tree. Links into the origin or a checkout are made to lead to their copies."""
        parts = _ENVIRONMENT_FOLDERS if is_prefix(origin.prefix) else ()
        copies = {(origin.prefix / part).resolve(): self.prefix / part for part in parts}
        copies |= {self.prefix.parent: self.prefix.parent} | self._checkouts
        copy_tree(source, target, partial(self._copy_file, origin), copies)

    def add(self, package: metadata.Distribution, origin: UserEnvironment) -> None:
        """Copy an installed package file by file, so that a local or private one needs no index."""
        site = Path(str(package.locate_file("")))
        if package.files is None:
            raise TrialError(f"{package.name} does not list its files, so it cannot be copied")
        for file in filter(Path.is_file, files_of(package)):
            target = Path(os.path.normpath(self._site / os.path.relpath(file, site)))
            if target.parent.resolve().is_relative_to(self.prefix):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                self._copy_file(origin, file, target)

    def _make_venv(self, origin: UserEnvironment) -> None:
        """Make a virtual environment with the origin's Python and all of its packages.

        The origin may be a system Python, of which only the packages and their scripts are copied.
        """
        # For an old Python, uv links to the path as it is given. That path must be resolved, as the
        # copy will be mounted over the origin's bin/.
        base = Path(str(origin.python)).resolve()
        run_uv(["venv", "-q", "--no-project", "--python", str(base), str(self.prefix)], _NO_LINKS)
        if is_prefix(origin.prefix) and _is_in(python := self.prefix / "bin/python", origin):
            python.unlink()
            shutil.copy2(base, python)
        for part in _ENVIRONMENT_FOLDERS if is_prefix(origin.prefix) else ():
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

    def reset_to(self, origin: UserEnvironment) -> None:
        """Make the copy the same as `origin`.

        The user's files are copied once, to a template. Each reset then hard-links to the template,
        which is fast.
        """
        self.clear()
        if origin.prefix not in self._templates:
            if origin.is_conda:
                conda.create(self.prefix, origin.conda)
                for package in origin.pip.values():
                    self.add(package, origin)
            else:
                self._make_venv(origin)
            template = self.prefix.with_suffix(f".template-{len(self._templates)}")
            shutil.rmtree(template, ignore_errors=True)  # left by an earlier copy at this path
            self._templates[origin.prefix] = self.prefix.rename(template)
        template = self._templates[origin.prefix]
        shutil.copytree(template, self.prefix, symlinks=True, copy_function=os.link)

    def _uv_pip(self, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        python = f"{self.prefix}/bin/python"
        run_uv(["pip", *arguments, "-q", "--python", python], {**variables, **_NO_LINKS})

    def install(
        self, name: str, version: str, indexes: Indexes, beside: Iterable[str] | None
    ) -> None:
        """Install one release from `indexes`. Raises `TrialError` if it does not install.

        `beside` names the environment's other packages, whose pins to an index must hold if the
        release needs another version of them. If `beside` is None, no dependency is installed.
        """
        # A module that is compiled during a trial would raise its peak.
        flags = ["--compile-bytecode"]
        if indexes.is_offline:
            flags.append("--no-index")
        if beside is None:
            flags.append("--no-deps")
        wanted = [f"{name}=={version}"]
        if indexes.pinned:
            project = self.prefix.with_name("pins") / "pyproject.toml"
            project.parent.mkdir(exist_ok=True)
            project.write_text(indexes.project(wanted[0], beside or ()))
            wanted = ["-r", str(project)]
        self._uv_pip(["install", *flags, *wanted], indexes.for_uv)

    def remove(self, names: Sequence[str]) -> None:
        if names:
            self._uv_pip(["uninstall", *names], {})

    def cover(self, sandbox: Sandbox, origin: UserEnvironment) -> None:
        """Have the sandbox show this copy in place of `origin`.

        That is done folder by folder, as an environment's folder may also hold the user's own
        files.
        """
        if not is_prefix(origin.prefix):
            for site in origin.sites:
                sandbox.cover(site, self._site)
            for name in (origin.python.name if origin.python else "python", "pip", "pip3"):
                if (self.prefix / "bin" / name).exists():
                    sandbox.redirects[(origin.prefix / "bin" / name).resolve()] = (
                        self.prefix / "bin" / name
                    )
            return
        if not _is_in(Path.cwd(), origin):
            sandbox.protect(origin.prefix)
            sandbox.redirects[origin.prefix.resolve()] = self.prefix
        for part in origin.prefix.iterdir():
            if not (self.prefix / part.name).exists():
                sandbox.redirects.setdefault(part.resolve(), part.resolve())
            elif part.name == "pyvenv.cfg" or (part.is_dir() and part.name != "lib64"):
                sandbox.cover(part, self.prefix / part.name)

    def activation(self, path: str | None) -> dict[str, str | None]:
        """Return the variables that activate the copy, ahead of `path`. None means unset."""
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
        """Return `command` with the copy's Python in place of any that PATH would not redirect.

        The copy has a `python` on PATH, but that does not catch `/usr/bin/python` or `python3.9`.
        """
        return [
            f"{self.prefix}/bin/python"
            if PYTHON.fullmatch(os.path.basename(word))
            and shutil.which(word)
            and ("/" in word or "." in word)
            else word
            for word in command
        ]

    def setup(
        self, command: Sequence[str], origins: Iterable[UserEnvironment], protection: Protection
    ) -> TrialSetup:
        """Return how to run `command` in this copy, with each of `origins` protected."""
        sandbox = Sandbox(self.prefix.parent, protection)
        for origin in origins:
            self.cover(sandbox, origin)
        variables = self.activation(sandbox.redirected(os.environ.get("PATH", "")))
        return sandbox.setup(self.with_own_python(command), variables)
