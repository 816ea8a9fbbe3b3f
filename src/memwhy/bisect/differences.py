"""The differences between two environments, and mixtures of the two."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from memwhy.bisect import conda, matchspec
from memwhy.bisect.copies import Copy, files_of
from memwhy.bisect.environments import CondaPackage, Environment
from memwhy.bisect.indexes.releases import final
from memwhy.bisect.indexes.settings import indexes_of
from memwhy.bisect.tools import Failed
from memwhy.model.comparison import Change

PYTHON = "python"


@dataclass(frozen=True)
class Piece:
    """A package or the interpreter, as one environment has it."""

    version: str
    build: str
    # Other packages, each with a test of whether one will do. It gets None for one that is absent.
    needs: list["_Need"]
    conda_build: str = ""


_Need = tuple[str, Callable[[Piece | None], bool]]


def _meets(wanted: SpecifierSet, piece: Piece | None) -> bool:
    return piece is not None and (not final(piece.version) or piece.version in wanted)


def _matches(wanted: str, is_optional: bool, piece: Piece | None) -> bool:
    return matchspec.matches(wanted, piece.version, piece.conda_build) if piece else is_optional


def _needs(package: metadata.Distribution, environment: Environment) -> Iterator[_Need]:
    numbers = list(map(str, environment.version))
    facts = {"python_version": ".".join(numbers[:2]), "python_full_version": ".".join(numbers)}
    for text in package.requires or ():
        try:
            need = Requirement(text)
        except InvalidRequirement:
            continue
        if not need.marker or need.marker.evaluate(facts | {"extra": ""}):
            yield canonicalize_name(need.name), partial(_meets, need.specifier)


def _conda_needs(package: CondaPackage, keeps_builds: bool) -> Iterator[_Need]:
    """If the solver is to choose other builds, these builds' bounds do not hold."""
    for spec in (*package.depends, *package.constrains):
        name, wanted = matchspec.split(spec)
        yield name, partial(_matches, wanted * keeps_builds, spec not in package.depends)


def _build(package: metadata.Distribution) -> str:
    """Two builds of one version differ in their files' hashes. Scripts hold their own path."""
    hashes = [
        f"{file} {file.hash.value}"
        for file in package.files or ()
        if file.hash and not str(file).startswith("..") and file.suffix != ".pyc"
        if not file.parts[0].endswith("-info")
    ]
    return hashlib.sha256("\n".join(sorted(hashes)).encode()).hexdigest()


def _pieces(environment: Environment, keeps_builds: bool) -> dict[str, Piece]:
    pieces = {
        name: Piece(each.version, each.url, [*_conda_needs(each, keeps_builds)], each.build)
        for name, each in environment.conda.items()
    }
    for name, package in environment.pip.items():
        pieces[name] = Piece(package.version, _build(package), [*_needs(package, environment)])
    if environment.python and not environment.is_conda:
        version = ".".join(map(str, environment.version))
        pieces[PYTHON] = Piece(version, os.path.realpath(environment.python), [])
    return pieces


def _loose_files(environment: Environment) -> dict[str, str]:
    """Modules and .pth files that were put in by hand."""
    owned = {file for package in environment.pip.values() for file in files_of(package)}
    owned |= {environment.prefix / f for each in environment.conda.values() for f in each.files}
    return {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:8]
        for site in environment.sites
        for pattern in ("*.py", "*.pth", "*.so")
        for file in site.glob(pattern)
        if file not in owned and file.is_file() and not file.name.startswith("_virtualenv")
    }


class Differences:
    def __init__(self, good: Environment, bad: Environment) -> None:
        self.good, self.bad = good, bad
        self._shares_abi = good.version[:2] == bad.version[:2]
        self.before, self.after = _pieces(good, self._shares_abi), _pieces(bad, self._shares_abi)

    @cached_property
    def names(self) -> list[str]:
        def identity(piece: Piece | None, name: str) -> object:
            return piece and (piece.version, (self._shares_abi or name == PYTHON) and piece.build)

        names = sorted(self.before.keys() | self.after.keys())
        return [
            name
            for name in names
            if identity(self.before.get(name), name) != identity(self.after.get(name), name)
        ]

    def is_rebuild(self, name: str) -> bool:
        old, new = self.before.get(name), self.after.get(name)
        return bool(old and new and old.version == new.version)

    def loose_changes(self) -> Iterator[Change]:
        old, new = _loose_files(self.good), _loose_files(self.bad)
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield Change("file", name, old.get(name), new.get(name))

    @cached_property
    def _forces(self) -> dict[str, set[str]]:
        """For each difference, the others that must be taken if it is."""
        forces = {name: set[str]() for name in self.names}
        for name in self.names:
            for other, will_do in self.after[name].needs if name in self.after else ():
                if other in forces and not will_do(self.before.get(other)):
                    forces[name].add(other)
            for other, will_do in self.before[name].needs if name in self.before else ():
                if other in forces and not will_do(self.after.get(other)):
                    forces[other].add(name)
        return forces

    def with_needs(self, taken: Collection[str]) -> frozenset[str]:
        """These from the bad environment, and whatever they cannot do without."""
        found, new = set[str](), set(taken)
        while new:
            found |= new
            new = {other for name in new for other in self._forces[name]} - found
        return frozenset(found)

    def without(self, taken: Collection[str], name: str) -> frozenset[str]:
        """A Python package may well do without what it declares. A library will not even load."""
        if not self.good.is_conda:
            return frozenset(taken) - {name}
        return frozenset(each for each in taken if name not in self.with_needs([each]))

    def owner_of(self, path: str) -> str | None:
        """The conda package that has this file, given from the environment's folder."""
        packages = (*self.bad.conda.items(), *self.good.conda.items())
        return next((name for name, each in packages if path in each.files), None)

    def build(self, copy: Copy, taken: Collection[str]) -> None:
        """The good environment, with `taken` as they are in the bad one."""

        def origin(name: str) -> Environment:
            return self.bad if name in taken else self.good

        base = origin(PYTHON)
        swapped = [name for name in self.names if origin(name) is not base]
        if base.is_conda:
            packages = {
                n: origin(n).conda[n] for n in self.before | self.after if n in origin(n).conda
            }
            copy.clear()
            (conda.create if self._shares_abi else conda.solve)(copy.prefix, packages)
            swapped = list(self.before | self.after)
        else:
            copy.reset_to(base)
            copy.remove([name for name in swapped if name in base.pip])
        for name in swapped:
            source = origin(name) if name in self.names else base
            if package := source.pip.get(name):
                if self._shares_abi or source is base:
                    copy.add(package, source)
                elif package.read_text("direct_url.json"):
                    # An index that is asked for it learns its name, and may have another by it.
                    raise Failed(f"{name} came from no index, so it cannot be had for this Python")
                else:
                    copy.install(name, package.version, indexes_of(self.bad.prefix), beside=None)
