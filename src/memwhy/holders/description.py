"""Turns a group of sampled paths into one `Holder`, with the names that the program's code uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from memwhy.holder import NO_GC, SHARED, STATIC_TABLE, Holder, Trait
from memwhy.holders.grouping import HolderGroup, SamplePath
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import NATIVE, Path, Step, words_for
from memwhy.probes.code import origins

# A longer path is shown with its middle left out.
MAX_WORDS = 12
# A global that is at least this large, and is no container, is taken for a static array.
TABLE_BYTES = 512
# A bounded container is marked as shared if other references keep this share of its entries. A few
# entries are in use at any moment, and have other references for that reason.
LEAST_SHARED_SHARE = 0.2
# The modules whose classes only wrap a container, which they keep in an attribute.
_WRAPPERS = (
    "queue",
    "asyncio.queues",
    "multiprocessing.queues",
    "weakref",
    "_weakrefset",
    "collections",
)

PackageOf = Callable[[SamplePath], str | None]


def _shortened(words: Sequence[str]) -> tuple[str, ...]:
    half = MAX_WORDS // 2
    return tuple(words if len(words) <= MAX_WORDS else [*words[:half], "...", *words[-half:]])


def _words_of(member: SamplePath) -> tuple[str, ...]:
    """Return a sample's path as it is shown: the holder's name, then the steps to the block."""
    steps = member.path.steps
    if member.path.state == "kept":
        return _shortened([member.holder_name, *words_for(steps[member.holder_index + 1 :])])
    first = filter(NATIVE.__ne__, [step.type for step in steps[:1]])
    return _shortened([*first, *words_for(steps[1:])])


def _object_type_of(path: Path) -> str | None:
    """Return the type that piles up: the last known type on a kept path, or else the first, which
    holds the rest of the lost blocks."""
    steps = path.steps if path.state == "kept" else path.steps[::-1]
    named = [s for s in steps if s.type != NATIVE and not (s.is_native and s.entries is not None)]
    return named[-1].type if named else None


def _is_private(path: Path, holder_index: int) -> bool:
    """Whether the standard library chose the container, so that the user cannot change it.

    The deque in a `Queue` is as much the user's as that queue is, and so is the `data` of a weak
    dictionary.
    """
    steps = path.steps[: holder_index + 1]
    if len(steps) > 1 and steps[-2].module in _WRAPPERS:
        steps = steps[:-1]
    named = next((x for x in reversed(steps) if x.link.startswith(".") or x.anchor), None)
    if named and named.type == "thread":
        return True
    file = named.maker() if named and named.maker and not named.is_native else None
    return bool(file) and origins.of_python_file(file or "") == origins.STANDARD


def _traits(path: Path, holder_index: int) -> Iterator[str | None]:
    """Yield the traits from which a cure is chosen. Some are None or repeated."""
    yield Trait.PRIVATE if path.state == "kept" and _is_private(path, holder_index) else None
    yield None if path.trait == SHARED else path.trait
    if any(
        x.entries is None and x.size_bytes >= TABLE_BYTES
        for x in path.steps[holder_index : holder_index + 1]
    ):
        yield STATIC_TABLE
    for step in path.steps[holder_index:]:
        yield Trait.NATIVE if step.is_native else Trait.PYTHON
        if step.trait != "no-gc":
            yield step.trait
        elif path.state == "cycle":
            yield NO_GC + step.full_type


def _with_container(holder: Holder, step: Step, type_name: str) -> Holder:
    """Return the holder with the type, the length and the capacity of the container at `step`."""
    if step.entries is None:
        # As for the linked list of a cachetools cache.
        return replace(holder, capacity=step.capacity)
    holder = replace(holder, container_type=type_name.removeprefix("__main__."))
    if step.type in UNCOUNTED:
        return holder
    return replace(holder, entries=step.entries, capacity=step.capacity)


def _in_pythons_terms(holder: Holder, member: SamplePath) -> Holder:
    """Return the holder with only Python's names in `path`. The route through an extension's C++
    classes goes to `native_path`."""
    step, rest = (
        member.path.steps[member.holder_index],
        member.path.steps[member.holder_index + 1 :],
    )
    below = tuple(each for each in rest if not each.is_native)
    has_classes = any(x.is_native and x.entries is None and x.type != NATIVE for x in rest)
    path = _shortened([member.holder_name, *words_for(below)])
    holder = replace(holder, path=path, native_path=holder.path if has_classes else ())
    # An object that is written in C may itself be a container, as an XML element is.
    first = next((each for each in rest if each.type != NATIVE), step)
    is_own = (
        step.entries is None and bool(step.module) and first.is_native and first.entries is not None
    )
    return _with_container(holder, first if is_own else step, step.full_type)


def holder_of(group: HolderGroup, package_of: PackageOf) -> Holder:
    """Describe a group by its typical member. The caller adds sizes and rates."""
    member = group.typical
    path, step = member.path, member.holder_step
    holder = Holder(
        state=path.state,
        path=_words_of(member),
        types=tuple(dict.fromkeys(each.full_type for each in path.steps)),
        object_type=_object_type_of(path),
        block_bytes=member.sample.size_bytes,
        package=package_of(member),
        traits=tuple(dict.fromkeys(filter(None, _traits(path, member.holder_index)))),
    )
    if step and step.is_native:
        holder = _with_container(holder, step, step.full_type)
    elif step:
        holder = _in_pythons_terms(holder, member)
    shared = HolderGroup([each for each in group.members if each.path.trait == SHARED])
    if holder.capacity is not None and shared.bytes >= LEAST_SHARED_SHARE * group.bytes > 0:
        holder = replace(holder, traits=(*holder.traits, SHARED))
    return holder
