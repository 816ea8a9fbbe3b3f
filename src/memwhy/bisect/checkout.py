"""A throwaway clone of the user's repository, in which one commit after another is built."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

from memwhy.bisect import environments
from memwhy.bisect.copies import Copy
from memwhy.bisect.environments import Environment, is_prefix
from memwhy.bisect.isolation.confinement import Protection
from memwhy.bisect.isolation.links import copy_tree, in_copy, relink
from memwhy.bisect.isolation.shield import Shield, Stage, words_of
from memwhy.bisect.isolation.spellings import paths_in
from memwhy.bisect.tools import Failed, execute, last_words, output_of
from memwhy.probes.runtimes.identity import SEARCH_PATHS

MAX_UNNAMED_BYTES = 64 << 20
_LINK_MODE = "120000"
_INSTALLS = re.compile(r"\b(pip3?|uv|setup\.py|maturin|poetry|pdm|flit)\b")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", *SEARCH_PATHS)
# These name the user's own repository, as they do inside a hook.
_REPOSITORY = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")


def _without_repository(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _REPOSITORY.fullmatch(name)}


def git(folder: Path, *arguments: str | Path) -> str:
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", *arguments]
    return output_of(command, folder, _without_repository(dict(os.environ))).removesuffix("\n")


def _editable_folders(environment: Environment) -> Iterator[Path]:
    yield from (path for path in environment.path if not path.is_relative_to(environment.prefix))
    for package in environment.pip.values():
        source = json.loads(package.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlparse(source["url"]).path))
            yield project / "src" if (project / "src").is_dir() else project


def _related_folders(root: Path) -> list[Path]:
    """The repository's other worktrees, its git folder, and the project whose submodule it is."""
    listed = git(root, "worktree", "list", "--porcelain").split("\n")
    paths = [line.removeprefix("worktree ") for line in listed if line.startswith("worktree ")]
    paths += [
        git(root, "rev-parse", each)
        for each in ("--git-common-dir", "--show-superproject-working-tree")
    ]
    folders = {(root / path).resolve() for path in paths if path}
    return sorted(each for each in folders if each.is_dir() and not each.is_relative_to(root))


_Guarded = tuple[Environment, Copy | None]


class Checkout:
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
        self._extras = list(self._untracked())
        self._related = _related_folders(root)

    def _copy_environments(self) -> tuple[Environment | None, dict[Path, _Guarded]]:
        """The job's own, and all that it can reach. One that need only be read has no copy."""
        texts = [*self._command, self._build or ""]
        used = environments.named_in(texts)
        is_python = "VIRTUAL_ENV" in os.environ or _INSTALLS.search(" ".join(texts))
        if environments.python_in(self._command) or (is_python and not used):
            used.insert(0, environments.active(self._command))
        may_install = bool(self._build or _INSTALLS.search(" ".join(self._command)))
        has_mounts = self._protection is Protection.MOUNTS
        found: dict[Path, _Guarded] = {}
        # A makefile may install into the active one, though nothing here names it.
        for origin in [*used, *(environments.at(str(each)) for each in environments.activated())]:
            prefix, copy = origin.prefix.resolve(), None
            is_used = origin in used or prefix.is_relative_to(self._root)
            can_be_read_only = has_mounts and prefix != self._root
            needs_copy = (is_used and may_install) if can_be_read_only else (is_used or may_install)
            if needs_copy and prefix not in found:
                place = self._scratch / f"env{len(found) or ''}"
                copy = Copy(place, {self._root: self.folder})
                copy.reset_to(origin)
            found.setdefault(prefix, (origin, copy))
        return used[0] if used else None, found

    def _clone(self) -> None:
        git(self._scratch, "clone", "--quiet", "--shared", "--no-checkout", self._root, self.folder)
        git(self.folder, "config", "remote.origin.pushurl", os.devnull)
        # It borrows the user's objects. Where its own files cover those, they are mounted here.
        (self._scratch / "objects").mkdir()
        with (self.folder / ".git/objects/info/alternates").open("a") as alternates:
            print(self._scratch / "objects", file=alternates)
        self._objects = (
            self._root / git(self._root, "rev-parse", "--git-path", "objects")
        ).resolve()

    def _is_source(self, path: Path) -> bool:
        """In the repository, and not in an environment that is kept there."""
        inside = [each for each in (path, *path.parents) if each.is_relative_to(self._root)]
        return bool(inside) and not any(map(is_prefix, inside[:-1]))

    def _untracked(self) -> Iterator[Path]:
        """The script that shows the fault is often not committed, and neither is its input."""
        here = Path.cwd()
        loose = git(here, "ls-files", "-z", "--others", "--exclude-standard", "--directory")
        for path in (here / name for name in loose.split("\0")):
            if path.is_file() and path.stat().st_size <= MAX_UNNAMED_BYTES:
                yield path
        built = words_of([self._build or ""])
        texts = [*self._command, self._build or ""]
        spelled = [str(path[-1].place) for text in texts for path in paths_in(text)]
        for word in sorted({*words_of(texts), *spelled}):
            path = Path(os.path.abspath(word))
            # A build folder has the user's paths written in it.
            is_built = any(os.path.realpath(each) == os.path.realpath(path) for each in built)
            is_input = os.path.isfile(path) or (os.path.isdir(path) and not is_built)
            is_own = self._is_source(path) and ".git" not in path.relative_to(self._root).parts
            if is_input and is_own and not git(here, "ls-files", path):
                yield path

    def _moved(self, path: Path) -> Path:
        return self.folder / path.relative_to(self._root)

    def _anchored(self, word: str) -> str:
        """A relative path that leaves the checkout would lead nowhere from the copy."""
        is_outside = os.path.exists(word) and not self._is_source(Path(os.path.abspath(word)))
        return os.path.abspath(word) if is_outside else word

    def _add_extras(self) -> None:
        def copy_file(source: Path, target: Path) -> None:
            shutil.copy(source, target)
            os.utime(target, (0, 0))  # if it is a product of the build, it is out of date

        for path in self._extras:
            target = self._moved(path)
            # A commit may have a link where the user now has a folder.
            if not os.path.lexists(target) and target.resolve().is_relative_to(self.folder):
                copy_tree(path, target, copy_file, {self._scratch: self._scratch})

    def _bend_links(self, shield: Shield) -> None:
        """A link that was committed may have the path of the user's checkout in it."""
        listed = git(self.folder, "ls-files", "-z", "--stage", "--recurse-submodules").split("\0")
        for name in (line.partition("\t")[2] for line in listed if line.startswith(_LINK_MODE)):
            link = self.folder / name
            if not link.resolve().is_relative_to(self.folder):
                place = ((self._root / name).parent / link.readlink()).resolve()
                relink(link, in_copy(place, shield.moves) or place)

    def _add_submodules(self) -> None:
        if not (self.folder / ".gitmodules").is_file():
            return
        modules = Path(git(self._root, "rev-parse", "--absolute-git-dir"), "modules")
        for key in git(self.folder, "config", "-f", ".gitmodules", "--name-only", "-l").split("\n"):
            name = key.removeprefix("submodule.").removesuffix(".url")
            if key.endswith(".url") and (modules / name).is_dir():
                git(self.folder, "config", key, modules / name)
                allowed = ("-c", "protocol.file.allow=always")  # it is the user's own copy
                path = git(self.folder, "config", "-f", ".gitmodules", f"submodule.{name}.path")
                git(self.folder, *allowed, "submodule", "update", "--init", "--force", "--", path)
        git(self.folder, "submodule", "update", "--init", "--recursive", "--force")

    def _shield(self) -> Shield:
        shield = Shield(self._scratch, self._protection, checkout=self._root)
        for folder in self._related:
            shield.guard(folder)
        for prefix, (origin, copy) in self._environments.items():
            place = self._moved(prefix) if self._root in prefix.parents else None
            if prefix == self._root:
                continue
            if copy:
                copy.cover(shield, origin)
            # The Python that it was made from may be kept in the checkout too.
            base = origin.python.resolve().parent.parent if origin.python else prefix
            if self._root in base.parents and base not in self._environments:
                shield.guard(base)
            for folder in () if copy else [prefix] if is_prefix(prefix) else origin.sites:
                shield.guard(folder)
            # One that is kept in the checkout is at the same place in the checkout's copy.
            if place and copy and not os.path.lexists(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(copy.prefix)
            if place:
                shield.mounts = [m for m in shield.mounts if not Path(m[1]).is_relative_to(prefix)]
            if place and not copy:
                shield.mounts += [(str(prefix), str(each), False) for each in (prefix, place)]
        shield.cover(self._root, self.folder)
        shield.mounts.append((str(self._objects), str(self._scratch / "objects"), False))
        return shield

    def _stage(self, shield: Shield, command: Sequence[str]) -> Stage:
        own: dict[str, str | None] = dict.fromkeys(filter(_REPOSITORY.fullmatch, os.environ))
        paths = {name: os.environ[name].split(":") for name in os.environ.keys() & _SEARCH_PATHS}
        # An editable install points at the user's checkout, and would hide the commit under trial.
        editable = map(Path.resolve, _editable_folders(self._origin)) if self._origin else ()
        if folders := [str(each) for each in editable if self._is_source(each)]:
            paths["PYTHONPATH"] = [*folders, *paths.get("PYTHONPATH", [])]
        own |= {name: shield.moved(":".join(map(self._anchored, paths[name]))) for name in paths}
        copy = self._environments[self._origin.prefix.resolve()][1] if self._origin else None
        if copy:
            own |= copy.activation(own.get("PATH"))
            command = copy.with_own_python(command)
        folder = self._moved(Path.cwd())
        folder.mkdir(parents=True, exist_ok=True)
        return shield.stage([*map(self._anchored, command)], own | {"PWD": str(folder)}, folder)

    def prepare(self, commit: str) -> Stage:
        git(self.folder, "checkout", "--quiet", "--force", "--detach", commit)
        self._add_submodules()
        self._bend_links(shield := self._shield())
        self._add_extras()
        stage = self._stage(shield, self._command)
        if self._build:
            build = self._stage(shield, ["/bin/sh", "-c", self._build])
            enter = build.confinement.enter
            built = execute(build.command, build.folder, build.environment, False, enter)
            if built.returncode:
                words = build.confinement.explained(last_words(built.stderr))
                raise Failed(f"the build failed: {words or built.returncode}")
        return stage
