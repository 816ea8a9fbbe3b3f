"""Sorts paths by their holder, and describes each holder."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from memwhy.holder import SHARED, Holder
from memwhy.holders.heap import Sample
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import ELEMENTS, NATIVE, Path, Step, name_of, words_for

MAX_WORDS = 12
# Alike objects under this many names, such as a few servers' tables, are still one holder.
MOST_NAMES = 4
# A few of a container's entries are in use at any moment, and have other references for that.
LEAST_SHARED_SHARE = 0.2
T = TypeVar("T", bound=Hashable)


class Found(NamedTuple):
    sample: Sample
    path: Path
    cut: int = 0  # the holder's place among the steps

    @property
    def holder_name(self) -> str:
        """Empty unless something keeps it."""
        return name_of(self.path.steps[: self.cut + 1]) if self.path.state == "kept" else ""


def mark_of(steps: Sequence[Step], index: int) -> Hashable:
    """What a step is known by, whichever way it was reached: the last name, and the way from it."""
    first = index
    while (
        first
        and not steps[first].link.startswith(".")
        and not (first == index and steps[first].anchor)
    ):
        first -= 1
    owner = steps[first - 1] if first and not steps[first].anchor else None
    # Only its address tells one slot of a stack, or one unnamed global, from another.
    slot = steps[0].address if steps[first].is_native and not first else None
    own = [step.label[1:] if step.anchor else step.label for step in steps[first : index + 1]]
    return owner and owner.label[1:], slot, *own


def fans_out(paths: Iterable[Path]) -> Callable[[Path], int]:
    """For a path, the last step that is one and the same object on all paths that begin like it."""
    objects = defaultdict(set)
    for path in paths:
        start: Hashable = ()
        for step in path.steps:
            start = hash((start, step.label))
            objects[start].add(step.address)

    def cut(path: Path) -> int:
        start: Hashable = ()
        labels = [step.label for step in path.steps]
        for index, step in enumerate(path.steps):
            start = hash((start, step.label))
            is_chain = step.label in labels[index + 1 :] and step.link not in ELEMENTS
            if index and (len(objects[start]) > 1 or is_chain or step.type == NATIVE):
                return index - 1
        return len(labels) - 1

    return cut


def key_of(found: Found) -> Hashable:
    path = found.path
    if path.state == "kept":
        return mark_of(path.steps, found.cut)
    return path.state, path.trait if path.state == "unsure" else None


@dataclass
class Group:
    members: list[Found] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(found.sample.weight_bytes for found in self.members)

    @property
    def is_bounded(self) -> bool:
        """Whether its holder has a capacity."""
        path, cut = self.members[0].path, self.members[0].cut
        return path.state == "kept" and path.steps[cut].capacity is not None

    @property
    def has_one_name(self) -> bool:
        """Imports add things of one shape, such as docstrings, each under a name of its own."""
        named = grouped(self.members, lambda found: found.holder_name).values()
        return MOST_NAMES * max(group.bytes for group in named) >= self.bytes

    def _heaviest(self, of: Callable[[Found], T]) -> T:
        weights: Counter[T] = Counter()
        for found in self.members:
            weights[of(found)] += found.sample.weight_bytes
        return weights.most_common(1)[0][0]

    @property
    def typical(self) -> Found:
        """A member whose way from the holder on carries the most bytes, by its shortest path."""

        def way(found: Found) -> tuple[str, ...]:
            return tuple(words_for(found.path.steps[found.cut + (found.path.state == "kept") :]))

        usual = self._heaviest(way)
        alike = Group([found for found in self.members if way(found) == usual])
        size_bytes = alike._heaviest(lambda found: found.sample.size_bytes)
        sized = (found for found in alike.members if found.sample.size_bytes == size_bytes)
        return min(sized, key=lambda found: found.cut)


def grouped(
    members: Iterable[Found], key: Callable[[Found], Hashable] = key_of
) -> dict[Hashable, Group]:
    groups: dict[Hashable, Group] = defaultdict(Group)
    for found in members:
        groups[key(found)].members.append(found)
    return dict(groups)


def _words_of(found: Found) -> tuple[str, ...]:
    steps = found.path.steps
    if found.path.state == "kept":
        words = [found.holder_name, *words_for(steps[found.cut + 1 :])]
    else:
        words = [*filter(NATIVE.__ne__, [step.type for step in steps[:1]]), *words_for(steps[1:])]
    half = MAX_WORDS // 2
    return tuple(words if len(words) <= MAX_WORDS else [*words[:half], "...", *words[-half:]])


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


def holder_of(group: Group, package_of: Callable[[Found], str | None]) -> Holder:
    found = group.typical
    path, steps = found.path, found.path.steps
    holder = Holder(
        state=path.state,
        path=_words_of(found),
        types=tuple(dict.fromkeys(step.full_type for step in steps)),
        object_type=_object_type_of(path),
        block_bytes=found.sample.size_bytes,
        package=package_of(found),
        traits=tuple(dict.fromkeys(filter(None, _traits(path, found.cut)))),
    )
    if path.state == "kept" and (step := steps[found.cut]).entries is not None:
        holder = replace(holder, container_type=step.full_type.removeprefix("__main__."))
        if step.type not in UNCOUNTED:
            holder = replace(holder, entries=step.entries, capacity=step.capacity)
    shared = Group([each for each in group.members if each.path.trait == SHARED])
    if holder.capacity is not None and shared.bytes >= LEAST_SHARED_SHARE * group.bytes:
        holder = replace(holder, traits=(*holder.traits, SHARED))
    return holder
