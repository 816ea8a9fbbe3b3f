"""`bisect env`: finds a smallest set of differences between two environments that has the fault.

Each trial runs in a mixture: the good environment, with some packages as they are in the bad one.
The search tries first the packages whose code is on the stacks that changed.
"""

import posixpath
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from memwhy.bisect import conda, environments
from memwhy.bisect.copies import EnvironmentCopy
from memwhy.bisect.differences import PYTHON, Differences
from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.search import Request, Search, trials_for
from memwhy.bisect.workspace import open_workspace
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Change, Culprit, Outcome

# The names of trials. The user sees them, and `bisect_env` parses a mixture's name to build it.
GOOD, BAD, MIXED = "the good environment", "the bad environment", "good, with bad's "


def _trial_name(differences: Differences, taken: Collection[str]) -> str:
    """Return the name of the trial that takes these packages. Mere dependencies come last."""
    names = sorted(taken, key=lambda name: (-len(differences.with_needs([name])), name))
    return MIXED + ", ".join(names) if taken else GOOD


def _smallest_bad_set(
    search: Search, differences: Differences, order: list[str]
) -> frozenset[str] | None:
    """Return a minimal set of differences that is bad, or None if no mixture is.

    Bisection over prefixes of `order` finds the last difference that is needed. That one is kept,
    and the search repeats on the differences before it.
    """

    def value(names: Collection[str]) -> str:
        return _trial_name(differences, differences.with_needs(names))

    def test(names: Collection[str]) -> Outcome:
        return search.test(value(names))

    needed: list[str] = []
    while order and test(needed) != "bad":
        values = [value([*needed, *order[:count]]) for count in range(len(order) + 1)]
        low, high = search.narrow(values, "bad")
        if search.test(values[high]) != "bad":
            return None
        needed, order = needed + order[low:high], order[:low]
    found = differences.with_needs(needed)
    # A package that came along only as a declared dependency may play no part in the fault.
    harmless: list[frozenset[str]] = []
    for name in sorted(found, key=lambda x: (-len(differences.without(found, x)), x in needed, x)):
        search.trials_left = len(found)
        rest = differences.without(found, name)
        if rest and not any(rest <= each for each in harmless):
            outcome = search.test(_trial_name(differences, rest))
            if outcome == "good":
                harmless.append(rest)
            elif outcome == "bad":
                found = rest
    return found if found and search.test(_trial_name(differences, found)) == "bad" else None


def _untested(differences: Differences, good: Side, bad: Side, prefix: Path) -> Iterator[Change]:
    """Yield the differences that no mixture can swap, such as settings and system libraries."""
    yield from differences.loose_changes()
    sides = good.recording, bad.recording
    paths = {path for each in sides for p in each.processes.values() for path in p.libraries}
    outside = {posixpath.basename(path) for path in paths if not path.startswith(f"{prefix}/")}
    for change in compare(good, bad).changes:
        files = f"{change.before}, {change.after}".split(", ")
        is_library = change.kind in ("library", "mpi", "cuda") and outside.intersection(files)
        if is_library or change.kind in ("setting", "system"):
            yield change


def _culprit(differences: Differences, name: str) -> Culprit:
    old, new = differences.before.get(name), differences.after.get(name)
    detail = f"was {old.version}" if old else "was not installed"
    if differences.is_rebuild(name):
        detail = "another build of the same version"
    return Culprit(name, new.version if new else None, detail)


def _suspects(search: Search, differences: Differences, prefix: Path) -> list[str]:
    """Return the differences on the stacks that changed, the nearest to the allocation first."""
    comparison = compare(search.side_of(GOOD), search.side_of(BAD))
    frames = [frame for site in comparison.sites for frame in site.stack if not frame.folded]
    paths = dict.fromkeys(frame.library or frame.file or "" for frame in frames)
    names = [differences.owner_of(path.removeprefix(f"{prefix}/")) for path in paths]
    names += [each.name for each in comparison.changes if each.on_changed_stack]
    return [name for name in dict.fromkeys(names) if name in differences.names]


def _blamed(differences: Differences, found: frozenset[str], suspects: list[str]) -> list[set[str]]:
    """Return the sets of packages in `found` that are to blame.

    The fault needs each set. A set with several members is one that no trial could split.
    """
    rests = {name: differences.without(found, name) for name in sorted(found)}
    blamed = []
    # A package that was only brought along as a dependency, and is harmless alone, is not blamed.
    for rest in dict.fromkeys(rests.values()):
        if not any(rest < other for other in rests.values()):
            tied = {name for name in found if rests[name] == rest}
            # A package that was only rebuilt against a library is less suspect than that library.
            changed = {name for name in tied if not differences.is_rebuild(name)} or tied
            blamed.append(set([name for name in suspects if name in changed][:1]) or changed)
    return blamed


def _search(search: Search, differences: Differences, prefix: Path) -> Bisection:
    """Search for the culprits, once the two ends are known to differ."""
    suspects = _suspects(search, differences, prefix)
    order = sorted(dict.fromkeys([*suspects, *differences.names]), key=lambda name: name == PYTHON)
    guess = [name for name in order if name in suspects][:1]
    if guess and search.test(_trial_name(differences, differences.with_needs(guess))) == "bad":
        order = guess
    found = _smallest_bad_set(search, differences, order)
    if found is None:
        return search.nothing(
            "The bad environment's packages do not bring the fault into the good one, or could "
            "not be put into it, so the cause may lie in what could not be swapped."
        )
    sets = _blamed(differences, found, suspects)
    blamed = sorted(name for each in sets for name in each)
    culprits = [_culprit(differences, name) for name in blamed]
    values = [_trial_name(differences, differences.without(found, name)) for name in blamed]
    rests = {value: search.test(value) for value in values}
    neighbour = next((value for value, outcome in rests.items() if outcome == "good"), GOOD)
    is_range = "skipped" in rests.values() or len(blamed) > len(sets)
    names = [f"{c.name} {c.value}" if c.value else f"the removal of {c.name}" for c in culprits]
    who = f"{' and '.join(names)} together" if len(names) > 1 else "".join(names)
    if is_range:
        who = f"One or more of {', '.join(names)}"
    result = search.answer(
        who, "introduced", culprits, (neighbour, _trial_name(differences, found)), is_range
    )
    if others := ", ".join(sorted(found.difference(blamed))):
        return replace(result, summary=f"{result.summary} It cannot be swapped without {others}.")
    return result


def bisect_env(request: Request, good_name: str, bad_name: str) -> Bisection:
    """Search between two environments, each given by its folder or its conda name."""
    good, bad = environments.find(good_name), environments.find(bad_name)
    if good.prefix.samefile(bad.prefix):
        raise MemwhyError(f"{good_name!r} and {bad_name!r} are one environment. Give two.")
    if good.is_conda != bad.is_conda:
        raise MemwhyError(
            "a conda environment and a virtual one cannot be mixed. Record the job in each, and "
            "use `memwhy compare`."
        )
    if good.is_conda:
        conda.tool()
    differences = Differences(good, bad)
    identity = good.prefix, good.contents, bad.prefix, bad.contents
    with open_workspace(
        request.command, request.for_s, *identity, allows_unprotected=request.allows_unprotected
    ) as workspace:
        copy = EnvironmentCopy(workspace.scratch / "env")

        def prepare(value: str) -> TrialSetup:
            if value in (GOOD, BAD):
                copy.reset_to(good if value == GOOD else bad)
            else:
                differences.build(copy, value.removeprefix(MIXED).split(", "))
            return copy.setup(request.command, [good, bad], workspace.protection)

        search = Search(request, workspace, prepare)
        search.trials_left = trials_for(len(differences.names)) + 3
        result = search.learn(GOOD, BAD) or _search(search, differences, copy.prefix)
        untested = _untested(differences, search.side_of(GOOD), search.side_of(BAD), copy.prefix)
        return replace(result, untested=tuple(untested))
