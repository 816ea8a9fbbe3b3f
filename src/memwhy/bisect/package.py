"""`bisect package`: the release of one package that brought the fault, or cured it."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from memwhy.bisect import conda, criterion, environments
from memwhy.bisect.copies import Copy
from memwhy.bisect.indexes.releases import final
from memwhy.bisect.indexes.releases import releases as list_releases
from memwhy.bisect.indexes.settings import Indexes, indexes_of
from memwhy.bisect.isolation.shield import Stage
from memwhy.bisect.search import Request, Search, trials_for
from memwhy.bisect.tools import Failed
from memwhy.bisect.workshop import Workshop, open_workshop
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Culprit, Direction

NEAREST_SHOWN = 3


class _Releases:
    """Oldest first. One without a wheel has to be built, so it is tried only if it must be."""

    def __init__(self, name: str, has_wheel: dict[str, bool], python: str) -> None:
        self._name, self._python = name, python
        self._known = {Version(text): text for text in has_wheel if _is_version(text)}
        self.has_wheel = has_wheel
        self.finals = [text for _, text in sorted(self._known.items()) if final(text)]
        if not self.finals:
            raise MemwhyError(
                f"no release of {name!r} was found for {python}. Check its spelling, and your "
                "index settings."
            )

    def find(self, text: str) -> str:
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
        inside = [text for text in self.finals if Version(old) < Version(text) < Version(new)]
        return [old, *inside, new]

    def outwards(self, start: str) -> Iterator[str]:
        """In strides that double, older and newer by turns, out to both ends."""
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
    """The good and the bad end. Unless it is said, a start with a problem is the bad one."""
    first = search.require(start)
    if is_good is None and first.report.verdict == "problem":
        is_good = False
    worse = None
    for other in others:
        side = search.look_at(other)
        if side and not is_good and criterion.learn(side, first):
            if (
                first.report.verdict != "problem"
                or type(criterion.learn(side, first)) is criterion.Problem
            ):
                return other, start
        elif side and is_good is not False and criterion.learn(first, side):
            worse = worse or (start, other)
            if is_good:
                break
    return worse


def _search(search: Search, name: str, releases: _Releases, good: str, bad: str) -> Bisection:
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


def _checked(name: str, condas: Sequence[str]) -> str:
    try:
        name = name if name in condas else canonicalize_name(name, validate=True)
    except InvalidName:
        raise MemwhyError(
            f"{name!r} is not the name of a package. Give versions with --good and --bad."
        ) from None
    return next((each for each in condas if canonicalize_name(each) == name), name)


def _origin(command: Sequence[str], name: str) -> environments.Environment:
    """A shell command may name the environment, and then that need not be the active one."""
    for each in environments.named_in(command) if not environments.python_in(command) else ():
        if name in each.conda or canonicalize_name(name) in each.pip:
            return each
    return environments.active(command)


class Package:
    """One package of the environment that a command runs in, and its releases."""

    def __init__(self, command: Sequence[str], name: str) -> None:
        self.origin = origin = _origin(command, name)
        self.name = name = _checked(name, list(origin.conda))
        self.is_condas = name in origin.conda and name not in origin.pip
        own = origin.conda[name] if self.is_condas else origin.pip.get(name)
        self.installed = own.version if own and _is_version(own.version) else None

    @cached_property
    def _indexes(self) -> Indexes:
        return indexes_of(self.origin.prefix)

    @cached_property
    def releases(self) -> _Releases:
        name, origin = self.name, self.origin
        try:
            if self.is_condas:
                found = dict.fromkeys(conda.releases(name, origin.conda), True)
            else:
                found = list_releases(name, origin.version, self._indexes)
        except Failed as error:
            raise MemwhyError(f"cannot list the releases of {name}: {error}.") from None
        python = (
            f"Python {'.'.join(map(str, origin.version[:2]))}" if origin.python else "this system"
        )
        own = {self.installed: True} if self.installed and found else {}
        return _Releases(name, found | own, python)

    def copy_in(self, shop: Workshop) -> Copy:
        return Copy(shop.scratch / "env")

    def stage(self, copy: Copy, version: str, command: Sequence[str], shop: Workshop) -> Stage:
        protection = shop.protection
        copy.reset_to(self.origin)
        if version != self.installed and self.is_condas:
            conda.install(copy.prefix, self.name, version, self.origin.conda)
        elif version != self.installed:
            copy.install(self.name, version, self._indexes, beside=self.origin.pip)
        return copy.stage(command, [self.origin], protection)


def bisect_package(request: Request, name: str, good: str | None, bad: str | None) -> Bisection:
    package = Package(request.command, name)
    name, origin, installed, releases = (
        package.name,
        package.origin,
        package.installed,
        package.releases,
    )
    good, bad = (text and releases.find(text) for text in (good, bad))
    start = bad or good or installed
    if not start:
        where = os.path.relpath(origin.prefix)
        raise MemwhyError(f"{name} is not installed in {where}. Give --good or --bad, or both.")
    if good and good == bad:
        raise MemwhyError(f"--good and --bad are both {good}. Give two releases.")
    with open_workshop(
        request.command,
        request.for_s,
        name,
        good,
        bad,
        origin.contents,
        allows_unprotected=request.allows_unprotected,
    ) as shop:
        copy = package.copy_in(shop)
        search = Search(
            request, shop, lambda version: package.stage(copy, version, request.command, shop)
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
