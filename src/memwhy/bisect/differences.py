"""The packages in which two environments differ, and mixtures of the two, for `bisect env`.

A mixture is the good environment with some packages taken from the bad one. Taking one package may
force others along, to satisfy the dependencies of both sides.
"""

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
from memwhy.bisect.copies import EnvironmentCopy, files_of
from memwhy.bisect.environments import CondaPackage, UserEnvironment
from memwhy.bisect.indexes.releases import final_version
from memwhy.bisect.indexes.settings import indexes_of
from memwhy.bisect.tools import TrialError
from memwhy.model.comparison import Change

PYTHON = "python"


@dataclass(frozen=True)
class Component:
    """A package or the interpreter, as one environment has it."""

    version: str
    build: str
    # Each is another package's name, and a test of whether its version will do. The test is given
    # None if that package is absent.
    needs: list["_Requirement"]
    conda_build: str = ""


_Requirement = tuple[str, Callable[[Component | None], bool]]


def _meets(wanted: SpecifierSet, component: Component | None) -> bool:
    """Whether a package meets a pip requirement. A pre-release or an odd version always does."""
    return component is not None and (
        not final_version(component.version) or component.version in wanted
    )


def _matches(wanted: str, is_optional: bool, component: Component | None) -> bool:
    return (
        matchspec.matches(wanted, component.version, component.conda_build)
        if component
        else is_optional
    )


def _needs(package: metadata.Distribution, environment: UserEnvironment) -> Iterator[_Requirement]:
    """Yield the requirements of a pip package that apply in this environment."""
    numbers = list(map(str, environment.version))
    facts = {"python_version": ".".join(numbers[:2]), "python_full_version": ".".join(numbers)}
    for text in package.requires or ():
        try:
            need = Requirement(text)
        except InvalidRequirement:
            continue
        if not need.marker or need.marker.evaluate(facts | {"extra": ""}):
            yield canonicalize_name(need.name), partial(_meets, need.specifier)


def _conda_needs(package: CondaPackage, keeps_builds: bool) -> Iterator[_Requirement]:
    """Yield a conda package's `depends` and `constrains`.

    Unless `keeps_builds`, the solver will choose other builds, so the version bounds of these are
    dropped.
    """
    for spec in (*package.depends, *package.constrains):
        name, wanted = matchspec.split(spec)
        yield name, partial(_matches, wanted if keeps_builds else "", spec not in package.depends)


def _build_hash(package: metadata.Distribution) -> str:
    """Return a hash that tells two builds of one version apart, from the hashes of their files.

    Scripts are left out, since each has its environment's path in it.
    """
    hashes = [
        f"{file} {file.hash.value}"
        for file in package.files or ()
        if file.hash and not str(file).startswith("..") and file.suffix != ".pyc"
        if not file.parts[0].endswith("-info")
    ]
    return hashlib.sha256("\n".join(sorted(hashes)).encode()).hexdigest()


def _components(environment: UserEnvironment, keeps_builds: bool) -> dict[str, Component]:
    """Return the environment's packages and its interpreter, by name."""
    components = {
        name: Component(each.version, each.url, [*_conda_needs(each, keeps_builds)], each.build)
        for name, each in environment.conda.items()
    }
    for name, package in environment.pip.items():
        components[name] = Component(
            package.version, _build_hash(package), [*_needs(package, environment)]
        )
    if environment.python and not environment.is_conda:
        version = ".".join(map(str, environment.version))
        components[PYTHON] = Component(version, os.path.realpath(environment.python), [])
    return components


def _loose_files(environment: UserEnvironment) -> dict[str, str]:
    """Return a hash of each module and .pth file that no installed package owns."""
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
    """The differences between a good and a bad environment."""

    def __init__(self, good: UserEnvironment, bad: UserEnvironment) -> None:
        self.good, self.bad = good, bad
        self._shares_abi = good.version[:2] == bad.version[:2]
        self.before, self.after = (
            _components(good, self._shares_abi),
            _components(bad, self._shares_abi),
        )

    @cached_property
    def names(self) -> list[str]:
        """The packages that differ.

        Builds are compared only if both have one Python minor version.
        """

        def identity(component: Component | None, name: str) -> object:
            return component and (
                component.version,
                (self._shares_abi or name == PYTHON) and component.build,
            )

        names = sorted(self.before.keys() | self.after.keys())
        return [
            name
            for name in names
            if identity(self.before.get(name), name) != identity(self.after.get(name), name)
        ]

    def is_rebuild(self, name: str) -> bool:
        """Whether both environments have the same version of `name`."""
        old, new = self.before.get(name), self.after.get(name)
        return bool(old and new and old.version == new.version)

    def loose_changes(self) -> Iterator[Change]:
        """Yield the differences in files that were put in by hand, and so cannot be swapped."""
        old, new = _loose_files(self.good), _loose_files(self.bad)
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield Change("file", name, old.get(name), new.get(name))

    @cached_property
    def _forces(self) -> dict[str, set[str]]:
        """For each difference, the others that must be taken from the bad environment with it."""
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
        """Return `taken`, and every difference that it forces, directly or not."""
        found, new = set[str](), set(taken)
        while new:
            found |= new
            new = {other for name in new for other in self._forces[name]} - found
        return frozenset(found)

    def without(self, taken: Collection[str], name: str) -> frozenset[str]:
        """Return `taken` less `name` and, under conda, less whatever needs `name`.

        A Python package may well run without a dependency that it declares. A native library will
        not even load.
        """
        if not self.good.is_conda:
            return frozenset(taken) - {name}
        return frozenset(each for each in taken if name not in self.with_needs([each]))

    def owner_of(self, path: str) -> str | None:
        """Return the conda package that has this file. `path` is relative to the environment."""
        packages = (*self.bad.conda.items(), *self.good.conda.items())
        return next((name for name, each in packages if path in each.files), None)

    def build(self, copy: EnvironmentCopy, taken: Collection[str]) -> None:
        """Make `copy` the good environment, with `taken` as they are in the bad one."""

        def origin(name: str) -> UserEnvironment:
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
                    # Asking an index would give away the name, and might fetch a stranger's
                    # package of that name.
                    raise TrialError(
                        f"{name} came from no index, so it cannot be had for this Python"
                    )
                else:
                    copy.install(name, package.version, indexes_of(self.bad.prefix), beside=None)
