"""Describes a group of paths as one holder, in the words of the program's code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from memwhy.holder import SHARED, Holder
from memwhy.holders.grouping import Found, Group
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import NATIVE, Path, Step, name_of, words_for

MAX_WORDS = 12
# A few of a container's entries are in use at any moment, and have other references for that.
LEAST_SHARED_SHARE = 0.2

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


def _traits(path: Path, cut: int) -> Iterator[str | None]:
    yield None if path.trait == SHARED else path.trait
    for step in path.steps[cut:]:
        yield "native" if step.is_native else "python"
        if step.trait != "no-gc":
            yield step.trait
        elif path.state == "cycle":
            yield f"no-gc:{step.full_type}"


def _with_container(holder: Holder, step: Step, type_name: str) -> Holder:
    if step.entries is None:
        return holder
    holder = replace(holder, container_type=type_name.removeprefix("__main__."))
    if step.type in UNCOUNTED:
        return holder
    return replace(holder, entries=step.entries, capacity=step.capacity)


def _in_pythons_terms(holder: Holder, found: Found) -> Holder:
    """Python code cannot touch what an extension keeps inside its objects. So the path has only
    Python's names, and the whole way is kept beside it."""
    steps, cut = found.path.steps, found.cut
    above = tuple(step for step in steps[: cut + 1] if not step.is_native)
    below = tuple(step for step in steps[cut + 1 :] if not step.is_native)
    path = _shortened([name_of(above), *words_for(below)])
    classes = [step.type for step in steps if step.is_native and step.entries is None]
    has_classes = any(name != NATIVE for name in classes)
    holder = replace(holder, path=path, native_path=holder.path if has_classes else ())
    if not steps[cut].is_native:
        return _with_container(holder, steps[cut], steps[cut].full_type)
    # An object that is written in C may itself be the container, as an XML element is.
    is_own = all(step.type == NATIVE for step in steps[len(above) : cut])
    return _with_container(holder, steps[cut], above[-1].full_type) if is_own else holder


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
    if step and path.steps[0].is_native:
        holder = _with_container(holder, step, step.full_type)
    elif step:
        holder = _in_pythons_terms(holder, found)
    shared = Group([each for each in group.members if each.path.trait == SHARED])
    if holder.capacity is not None and shared.bytes >= LEAST_SHARED_SHARE * group.bytes > 0:
        holder = replace(holder, traits=(*holder.traits, SHARED))
    return holder
