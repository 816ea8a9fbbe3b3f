"""`bisect package`: finds the release of one package that brought the fault, or fixed it.

Each trial runs in a copy of the job's environment, with that release installed. If the user gives
no bounds, the search looks for them outwards from the installed release.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from memwhy.bisect import conda, criterion, environments
from memwhy.bisect.copies import EnvironmentCopy
from memwhy.bisect.indexes.releases import final_version
from memwhy.bisect.indexes.releases import releases as list_releases
from memwhy.bisect.indexes.settings import Indexes, indexes_of
from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.search import Request, Search, trials_for
from memwhy.bisect.tools import TrialError
from memwhy.bisect.workspace import Workspace, open_workspace
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Culprit, Direction

# An error about a release that does not exist lists this many on each side of it.
NEAREST_SHOWN = 3


class _Releases:
    """The releases of one package. `finals` are those that are no pre-release, oldest first.

    A release without a wheel has to be built, so it is tried only if it must be.
    """

    def __init__(self, name: str, has_wheel: dict[str, bool], python: str) -> None:
        self._name, self._python = name, python
        self._known = {Version(text): text for text in has_wheel if _is_version(text)}
        self.has_wheel = has_wheel
        self.finals = [text for _, text in sorted(self._known.items()) if final_version(text)]
        if not self.finals:
            raise MemwhyError(
                f"no release of {name!r} was found for {python}. Check its spelling, and your "
                "index settings."
            )

    def find(self, text: str) -> str:
        """Return the release that the user typed, as the index spells it."""
        if not _is_version(text):
            raise MemwhyError(f"{text!r} is not a version. Write it like {self.finals[-1]}.")
        if Version(text) not in self._known:
            older = [each for each in self.finals if Version(each) < Version(text)]
            near = [*older[-NEAREST_SHOWN:], *self.finals[len(older) :][:NEAREST_SHOWN]]
            raise MemwhyError(
                f"{self._name} has no release {text} for {self._python}. The nearest are "
                f"{', '.join(near)}."
            )
        return self._known[Version(text)]

    def between(self, old: str, new: str) -> list[str]:
        """Return `old`, the final releases after it, and `new`."""
        inside = [text for text in self.finals if Version(old) < Version(text) < Version(new)]
        return [old, *inside, new]

    def outwards(self, start: str) -> Iterator[str]:
        """Yield releases on both sides of `start` by turns, in strides that double."""
        ready = [text for text in self.finals if self.has_wheel[text]] or self.finals
        older = [text for text in reversed(ready) if Version(text) < Version(start)]
        newer = [text for text in ready if Version(text) > Version(start)]
        for power in range(len(ready).bit_length() + 1):
            for side in (older, newer):
                if len(side) > (1 << power) // 2:
                    yield side[min(1 << power, len(side)) - 1]


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _find_ends(
    search: Search, start: str, others: Iterator[str], is_good: bool | None
) -> tuple[str, str] | None:
    """Try `others` until one differs from `start`, and return the good and the bad end.

    `is_good` says which end `start` is, or is None if the user did not say. Then a start with a
    problem is the bad end, and otherwise a better release is preferred to a worse one. Returns None
    if no release differs.
    """
    first = search.require(start)
    if is_good is None and first.report.verdict == "problem":
        is_good = False
    worse = None
    for other in others:
        side = search.survey(other)
        if side and not is_good and criterion.learn(side, first):
            if (
                first.report.verdict != "problem"
                or type(criterion.learn(side, first)) is criterion.ProblemCriterion
            ):
                return other, start
        elif side and is_good is not False and criterion.learn(first, side):
            worse = worse or (start, other)
            if is_good:
                break
    return worse


def _search(search: Search, name: str, releases: _Releases, good: str, bad: str) -> Bisection:
    """Run the two ends, and then bisect the releases between them."""
    direction: Direction = "introduced" if Version(good) < Version(bad) else "fixed"
    values = releases.between(*sorted((good, bad), key=Version))
    search.trials_left = trials_for(len(values) - 1) + 2
    if ending := search.learn(good, bad):
        return ending
    low, high = search.narrow(
        values,
        "bad" if direction == "introduced" else "good",
        lambda value: releases.has_wheel.get(value, True),
    )
    suspects, pair = values[low + 1 : high + 1], (values[low], values[high])
    who = f"{name} {suspects[0]}"
    return search.answer(
        f"One of {who} to {suspects[-1]}" if len(suspects) > 1 else who,
        direction,
        [Culprit(name, version) for version in suspects],
        pair if direction == "introduced" else (pair[1], pair[0]),
        is_range=len(suspects) > 1,
    )


def _canonical_name(name: str, conda_names: Sequence[str]) -> str:
    """Return a name as conda spells it if it is in `conda_names`, and else as pip does."""
    try:
        name = name if name in conda_names else canonicalize_name(name, validate=True)
    except InvalidName:
        raise MemwhyError(
            f"{name!r} is not the name of a package. Give versions with --good and --bad."
        ) from None
    return next((each for each in conda_names if canonicalize_name(each) == name), name)


def _origin(command: Sequence[str], name: str) -> environments.UserEnvironment:
    """Return the environment that has the package.

    A shell command may name the environment, which then need not be the active one.
    """
    for each in environments.named_in(command) if not environments.python_in(command) else ():
        if name in each.conda or canonicalize_name(name) in each.pip:
            return each
    return environments.active(command)


class TargetPackage:
    """One package of the environment that a command runs in, and its releases."""

    def __init__(self, command: Sequence[str], name: str) -> None:
        self.origin = origin = _origin(command, name)
        self.name = name = _canonical_name(name, list(origin.conda))
        self.is_from_conda = name in origin.conda and name not in origin.pip
        own = origin.conda[name] if self.is_from_conda else origin.pip.get(name)
        self.installed = own.version if own and _is_version(own.version) else None

    @cached_property
    def _indexes(self) -> Indexes:
        return indexes_of(self.origin.prefix)

    @cached_property
    def releases(self) -> _Releases:
        name, origin = self.name, self.origin
        try:
            if self.is_from_conda:
                found = dict.fromkeys(conda.releases(name, origin.conda), True)
            else:
                found = list_releases(name, origin.version, self._indexes)
        except TrialError as error:
            raise MemwhyError(f"cannot list the releases of {name}: {error}.") from None
        python = (
            f"Python {'.'.join(map(str, origin.version[:2]))}" if origin.python else "this system"
        )
        own = {self.installed: True} if self.installed and found else {}
        return _Releases(name, found | own, python)

    def copy_in(self, workspace: Workspace) -> EnvironmentCopy:
        return EnvironmentCopy(workspace.scratch / "env")

    def setup(
        self, copy: EnvironmentCopy, version: str, command: Sequence[str], workspace: Workspace
    ) -> TrialSetup:
        """Install `version` in `copy`, and return how to run `command` there."""
        protection = workspace.protection
        copy.reset_to(self.origin)
        if version != self.installed and self.is_from_conda:
            conda.install(copy.prefix, self.name, version, self.origin.conda)
        elif version != self.installed:
            copy.install(self.name, version, self._indexes, beside=self.origin.pip)
        return copy.setup(command, [self.origin], protection)


def bisect_package(request: Request, name: str, good: str | None, bad: str | None) -> Bisection:
    """Search the releases of `name`. A bound that is None is searched for."""
    package = TargetPackage(request.command, name)
    name, origin, installed = package.name, package.origin, package.installed
    releases = package.releases
    good, bad = (text and releases.find(text) for text in (good, bad))
    start = bad or good or installed
    if not start:
        where = os.path.relpath(origin.prefix)
        raise MemwhyError(f"{name} is not installed in {where}. Give --good or --bad, or both.")
    if good and good == bad:
        raise MemwhyError(f"--good and --bad are both {good}. Give two releases.")
    with open_workspace(
        request.command,
        request.for_s,
        name,
        good,
        bad,
        origin.contents,
        allows_unprotected=request.allows_unprotected,
    ) as workspace:
        copy = package.copy_in(workspace)
        search = Search(
            request,
            workspace,
            lambda version: package.setup(copy, version, request.command, workspace),
        )
        if good and bad:
            return _search(search, name, releases, good, bad)
        others = releases.outwards(start)
        if good and installed and installed != good:
            others = iter([installed, *others])
        is_good = True if good else False if bad else None
        if ends := _find_ends(search, start, others, is_good):
            return _search(search, name, releases, *ends)
        word = "worse" if good else "better"
        return search.nothing(
            f"No release that was tried is {word} than {name} {start}: they do not differ in "
            f"memory, so {name} is probably not at fault."
        )
