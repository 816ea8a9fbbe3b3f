"""A throwaway clone of the user's repository, in which `bisect git` builds each commit.

A trial needs more than the commit: the untracked files that its command names, submodules, and a
copy of each Python environment that its build might install into. `Checkout` gathers those, and
returns a command that runs with the user's own files protected.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

from memwhy.bisect import environments
from memwhy.bisect.copies import EnvironmentCopy
from memwhy.bisect.environments import UserEnvironment, is_prefix
from memwhy.bisect.isolation.confinement import Protection
from memwhy.bisect.isolation.links import copy_tree, in_copy, relink
from memwhy.bisect.isolation.sandbox import Sandbox, TrialSetup, words_of
from memwhy.bisect.isolation.shell_paths import paths_in
from memwhy.bisect.tools import TrialError, execute, output_of, output_tail
from memwhy.probes.runtimes.identity import SEARCH_PATHS

# An untracked file in the working folder is copied up to this size, even if no command names it.
MAX_UNNAMED_BYTES = 64 << 20
_LINK_MODE = "120000"  # git's file mode for a symbolic link
# A command that matches this may install into a Python environment.
_INSTALLER = re.compile(r"\b(pip3?|uv|setup\.py|maturin|poetry|pdm|flit)\b")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", *SEARCH_PATHS)
# These variables would point git at the user's own repository. They are set inside a git hook.
_REPOSITORY_VARIABLES = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")


def _without_repository(environment: dict[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if not _REPOSITORY_VARIABLES.fullmatch(name)
    }


def git(folder: Path, *arguments: str | Path) -> str:
    """Run git in `folder`, with no hooks, and return its output. Raises `TrialError` on failure."""
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *arguments]
    return output_of(command, folder, _without_repository(dict(os.environ))).removesuffix("\n")


def _editable_folders(environment: UserEnvironment) -> Iterator[Path]:
    """Yield the source folders that the environment imports from outside itself."""
    yield from (path for path in environment.path if not path.is_relative_to(environment.prefix))
    sites = reversed(environment.sites)
    for file in (file for site in sites for file in sorted(site.glob("*-info/direct_url.json"))):
        source = json.loads(file.read_bytes() or b"{}")
        if source.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlparse(source["url"]).path))
            yield project / "src" if (project / "src").is_dir() else project


def _related_folders(root: Path) -> list[Path]:
    """Return the repository's other worktrees, its git folder and any superproject."""
    listed = git(root, "worktree", "list", "--porcelain").split("\n")
    paths = [line.removeprefix("worktree ") for line in listed if line.startswith("worktree ")]
    paths += [
        git(root, "rev-parse", each)
        for each in ("--git-common-dir", "--show-superproject-working-tree")
    ]
    folders = {(root / path).resolve() for path in paths if path}
    return sorted(each for each in folders if each.is_dir() and not each.is_relative_to(root))


# An environment, and its copy. The copy is None if the original is only made read-only.
_EnvironmentAndCopy = tuple[UserEnvironment, EnvironmentCopy | None]


class Checkout:
    """The clone of the repository at `root`, kept in `scratch` and reused for every trial."""

    def __init__(
        self,
        root: Path,
        scratch: Path,
        protection: Protection,
        command: Sequence[str],
        build: str | None,
    ) -> None:
        self._protection = protection
        self.folder = scratch / "checkout" / re.sub(r"[^\w.-]", "_", root.name, flags=re.ASCII)
        self._root, self._scratch, self._command, self._build = root, scratch, command, build
        self._clone()
        self._origin, self._environments = self._copy_environments()
        self._untracked_paths = list(self._untracked())
        self._related = _related_folders(root)

    def _copy_environments(self) -> tuple[UserEnvironment | None, dict[Path, _EnvironmentAndCopy]]:
        """Return the job's environment, and every environment within its reach, by prefix.

        Copying is slow, so an environment that can be mounted read-only is copied only if a trial
        may install into it.
        """
        texts = [*self._command, self._build or ""]
        used = environments.named_in(texts)
        is_python = "VIRTUAL_ENV" in os.environ or _INSTALLER.search(" ".join(texts))
        if environments.python_in(self._command) or (is_python and not used):
            used.insert(0, environments.active(self._command))
        may_install = bool(self._build or _INSTALLER.search(" ".join(self._command)))
        has_mounts = self._protection is Protection.MOUNTS
        found: dict[Path, _EnvironmentAndCopy] = {}
        # A makefile may install into the active environment, though no command names it.
        for origin in [*used, *(environments.find(str(each)) for each in environments.activated())]:
            prefix, copy = origin.prefix.resolve(), None
            is_used = origin in used or prefix.is_relative_to(self._root)
            can_be_read_only = has_mounts and prefix != self._root
            needs_copy = (is_used and may_install) if can_be_read_only else (is_used or may_install)
            if needs_copy and prefix not in found:
                place = self._scratch / f"env{len(found) or ''}"
                copy = EnvironmentCopy(place, {self._root: self.folder})
                copy.reset_to(origin)
            found.setdefault(prefix, (origin, copy))
        return used[0] if used else None, found

    def _clone(self) -> None:
        git(self._scratch, "clone", "--quiet", "--shared", "--no-checkout", self._root, self.folder)
        git(self.folder, "config", "remote.origin.pushurl", os.devnull)
        # The clone borrows the user's git objects. In a trial the clone is mounted over them, so
        # they are mounted again at this second path.
        (self._scratch / "objects").mkdir()
        with (self.folder / ".git/objects/info/alternates").open("a") as alternates:
            print(self._scratch / "objects", file=alternates)
        objects = git(self._root, "rev-parse", "--git-path", "objects")
        self._objects = (self._root / objects).resolve()

    def _is_source(self, path: Path) -> bool:
        """Whether `path` is in the repository, and not in an environment that is kept there."""
        inside = [each for each in (path, *path.parents) if each.is_relative_to(self._root)]
        return bool(inside) and not any(map(is_prefix, inside[:-1]))

    def _untracked(self) -> Iterator[Path]:
        """Yield the untracked files and folders that a trial needs.

        The script that shows the fault is often not committed, and neither is its input.
        """
        here = Path.cwd()
        untracked = git(here, "ls-files", "-z", "--others", "--exclude-standard", "--directory")
        for path in (here / name for name in untracked.split("\0")):
            if path.is_file() and path.stat().st_size <= MAX_UNNAMED_BYTES:
                yield path
        built = words_of([self._build or ""])
        texts = [*self._command, self._build or ""]
        spelled = [str(path[-1].place) for text in texts for path in paths_in(text)]
        for word in sorted({*words_of(texts), *spelled}):
            path = Path(os.path.abspath(word))
            # A folder that `--build` names is left out: its files have the user's paths in them.
            is_built = any(os.path.realpath(each) == os.path.realpath(path) for each in built)
            is_input = os.path.isfile(path) or (os.path.isdir(path) and not is_built)
            is_own = self._is_source(path) and ".git" not in path.relative_to(self._root).parts
            if is_input and is_own and not git(here, "ls-files", path):
                yield path

    def _in_clone(self, path: Path) -> Path:
        return self.folder / path.relative_to(self._root)

    def _absolute_if_outside(self, word: str) -> str:
        """Make a path absolute if it leaves the checkout, as from the clone it would dangle."""
        is_outside = os.path.exists(word) and not self._is_source(Path(os.path.abspath(word)))
        return os.path.abspath(word) if is_outside else word

    def _copy_untracked(self) -> None:
        """Copy the untracked files into the clone, unless the commit has its own."""

        def copy_file(source: Path, target: Path) -> None:
            shutil.copy(source, target)
            os.utime(target, (0, 0))  # so that make rebuilds it, if it is a product of the build

        for path in self._untracked_paths:
            target = self._in_clone(path)
            # A commit may have a link where the user now has a folder.
            if not os.path.lexists(target) and target.resolve().is_relative_to(self.folder):
                copy_tree(path, target, copy_file, {self._scratch: self._scratch})

    def _repoint_links(self, sandbox: Sandbox) -> None:
        """Repoint committed links that lead out of the clone, perhaps into the user's checkout."""
        listed = git(self.folder, "ls-files", "-z", "--stage", "--recurse-submodules").split("\0")
        for name in (line.partition("\t")[2] for line in listed if line.startswith(_LINK_MODE)):
            link = self.folder / name
            if not link.resolve().is_relative_to(self.folder):
                place = ((self._root / name).parent / link.readlink()).resolve()
                relink(link, in_copy(place, sandbox.redirects) or place)

    def _add_submodules(self) -> None:
        """Check out the submodules, from the user's own clones of them where those exist."""
        if not (self.folder / ".gitmodules").is_file():
            return
        modules = Path(git(self._root, "rev-parse", "--absolute-git-dir"), "modules")
        for key in git(self.folder, "config", "-f", ".gitmodules", "--name-only", "-l").split("\n"):
            name = key.removeprefix("submodule.").removesuffix(".url")
            if key.endswith(".url") and (modules / name).is_dir():
                git(self.folder, "config", key, modules / name)
                allowed = ("-c", "protocol.file.allow=always")  # safe: the source is the user's own
                path = git(self.folder, "config", "-f", ".gitmodules", f"submodule.{name}.path")
                git(self.folder, *allowed, "submodule", "update", "--init", "--force", "--", path)
        git(self.folder, "submodule", "update", "--init", "--recursive", "--force")

    def _sandbox(self) -> Sandbox:
        """Return a sandbox that shows each copy in place of its original, and protects the rest."""
        sandbox = Sandbox(self._scratch, self._protection, checkout=self._root)
        for folder in self._related:
            sandbox.protect(folder)
        for prefix, (origin, copy) in self._environments.items():
            place = self._in_clone(prefix) if self._root in prefix.parents else None
            if prefix == self._root:
                continue
            if copy:
                copy.cover(sandbox, origin)
            # The Python that the environment was made from may be kept in the checkout too.
            base = origin.python.resolve().parent.parent if origin.python else prefix
            if self._root in base.parents and base not in self._environments:
                sandbox.protect(base)
            for folder in () if copy else [prefix] if is_prefix(prefix) else origin.sites:
                sandbox.protect(folder)
            # An environment that is kept in the checkout must be at the same place in the clone.
            if place and copy and not os.path.lexists(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(copy.prefix)
            if place:
                sandbox.mounts = [
                    m for m in sandbox.mounts if not Path(m[1]).is_relative_to(prefix)
                ]
            if place and not copy:
                sandbox.mounts += [(str(prefix), str(each), False) for each in (prefix, place)]
        sandbox.cover(self._root, self.folder)
        sandbox.mounts.append((str(self._objects), str(self._scratch / "objects"), False))
        return sandbox

    def _setup(self, sandbox: Sandbox, command: Sequence[str]) -> TrialSetup:
        """Return how to run `command` in the clone, from the twin of the working folder."""
        variables: dict[str, str | None] = dict.fromkeys(
            filter(_REPOSITORY_VARIABLES.fullmatch, os.environ)
        )
        paths = {name: os.environ[name].split(":") for name in os.environ.keys() & _SEARCH_PATHS}
        # An editable install points at the user's checkout, and would hide the commit under trial.
        editable = map(Path.resolve, _editable_folders(self._origin)) if self._origin else ()
        if folders := [str(each) for each in editable if self._is_source(each)]:
            paths["PYTHONPATH"] = [*folders, *paths.get("PYTHONPATH", [])]
        variables |= {
            name: sandbox.redirected(":".join(map(self._absolute_if_outside, paths[name])))
            for name in paths
        }
        copy = self._environments[self._origin.prefix.resolve()][1] if self._origin else None
        if copy:
            variables |= copy.activation(variables.get("PATH"))
            command = copy.with_own_python(command)
        folder = self._in_clone(Path.cwd())
        folder.mkdir(parents=True, exist_ok=True)
        return sandbox.setup(
            [*map(self._absolute_if_outside, command)], variables | {"PWD": str(folder)}, folder
        )

    def prepare(self, commit: str) -> TrialSetup:
        """Check out and build `commit`, and return how to run the job on it.

        Raises `TrialError` if the commit does not build.
        """
        git(self.folder, "checkout", "--quiet", "--force", "--detach", commit)
        self._add_submodules()
        self._repoint_links(sandbox := self._sandbox())
        self._copy_untracked()
        setup = self._setup(sandbox, self._command)
        if self._build:
            build = self._setup(sandbox, ["/bin/sh", "-c", self._build])
            enter = build.confinement.enter
            built = execute(build.command, build.folder, build.environment, False, enter)
            if built.returncode:
                words = build.confinement.explained(output_tail(built.stderr))
                raise TrialError(f"the build failed: {words or built.returncode}")
        return setup
