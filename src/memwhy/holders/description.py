"""Describes a group of paths as one holder, in the words of the program's code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from memwhy.holder import NO_GC, SHARED, STATIC_TABLE, Holder, Trait
from memwhy.holders.grouping import Found, Group
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import NATIVE, Path, Step, words_for
from memwhy.probes.code import origins

MAX_WORDS = 12
TABLE_BYTES = 512
# A few of a container's entries are in use at any moment, and have other references for that.
LEAST_SHARED_SHARE = 0.2
# The modules whose classes are only containers, with their entries in an attribute.
_WRAPPERS = (
    "queue",
    "asyncio.queues",
    "multiprocessing.queues",
    "weakref",
    "_weakrefset",
    "collections",
)

PackageOf = Callable[[Found], str | None]


def _shortened(words: Sequence[str]) -> tuple[str, ...]:
    half = MAX_WORDS // 2
    return tuple(words if len(words) <= MAX_WORDS else [*words[:half], "...", *words[-half:]])


def _words_of(found: Found) -> tuple[str, ...]:
    steps = found.path.steps
    if found.path.state == "kept":
        return _shortened([found.holder_name, *words_for(steps[found.cut + 1 :])])
    first = filter(NATIVE.__ne__, [step.type for step in steps[:1]])
    return _shortened([*first, *words_for(steps[1:])])


def _object_type_of(path: Path) -> str | None:
    """What piles up: of lost blocks the one that holds the rest, of others the last with a type."""
    steps = path.steps if path.state == "kept" else path.steps[::-1]
    named = [s for s in steps if s.type != NATIVE and not (s.is_native and s.entries is not None)]
    return named[-1].type if named else None


def _is_private(path: Path, cut: int) -> bool:
    """Whether the standard library chose the container. The deque in a `Queue` is as much the
    user's as that queue is, and a weak dictionary's `data` as that dictionary."""
    steps = path.steps[: cut + 1]
    if len(steps) > 1 and steps[-2].module in _WRAPPERS:
        steps = steps[:-1]
    named = next((x for x in reversed(steps) if x.link.startswith(".") or x.anchor), None)
    if named and named.type == "thread":
        return True
    file = named.maker() if named and named.maker and not named.is_native else None
    return bool(file) and origins.of_python_file(file or "") == origins.STANDARD


def _traits(path: Path, cut: int) -> Iterator[str | None]:
    yield Trait.PRIVATE if path.state == "kept" and _is_private(path, cut) else None
    yield None if path.trait == SHARED else path.trait
    if any(x.entries is None and x.size_bytes >= TABLE_BYTES for x in path.steps[cut : cut + 1]):
        yield STATIC_TABLE
    for step in path.steps[cut:]:
        yield Trait.NATIVE if step.is_native else Trait.PYTHON
        if step.trait != "no-gc":
            yield step.trait
        elif path.state == "cycle":
            yield NO_GC + step.full_type


def _with_container(holder: Holder, step: Step, type_name: str) -> Holder:
    if step.entries is None:
        return replace(holder, capacity=step.capacity)  # as of the links of a cachetools cache
    holder = replace(holder, container_type=type_name.removeprefix("__main__."))
    if step.type in UNCOUNTED:
        return holder
    return replace(holder, entries=step.entries, capacity=step.capacity)


def _in_pythons_terms(holder: Holder, found: Found) -> Holder:
    """The path has only Python's names. The way through an extension's classes goes beside it."""
    step, rest = found.path.steps[found.cut], found.path.steps[found.cut + 1 :]
    below = tuple(each for each in rest if not each.is_native)
    has_classes = any(x.is_native and x.entries is None and x.type != NATIVE for x in rest)
    path = _shortened([found.holder_name, *words_for(below)])
    holder = replace(holder, path=path, native_path=holder.path if has_classes else ())
    # An object that is written in C may itself be a container, as an XML element is.
    first = next((each for each in rest if each.type != NATIVE), step)
    is_own = (
        step.entries is None and bool(step.module) and first.is_native and first.entries is not None
    )
    return _with_container(holder, first if is_own else step, step.full_type)


def holder_of(group: Group, package_of: PackageOf) -> Holder:
    found = group.typical
    path, step = found.path, found.holder_step
    holder = Holder(
        state=path.state,
        path=_words_of(found),
        types=tuple(dict.fromkeys(each.full_type for each in path.steps)),
        object_type=_object_type_of(path),
        block_bytes=found.sample.size_bytes,
        package=package_of(found),
        traits=tuple(dict.fromkeys(filter(None, _traits(path, found.cut)))),
    )
    if step and step.is_native:
        holder = _with_container(holder, step, step.full_type)
    elif step:
        holder = _in_pythons_terms(holder, found)
    shared = Group([each for each in group.members if each.path.trait == SHARED])
    if holder.capacity is not None and shared.bytes >= LEAST_SHARED_SHARE * group.bytes > 0:
        holder = replace(holder, traits=(*holder.traits, SHARED))
    return holder
