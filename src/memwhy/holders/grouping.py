"""Sorts the paths to sampled blocks by their holder."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from memwhy.holders.heap import Sample
from memwhy.holders.paths import ELEMENTS, NATIVE, Path, Step, name_of, words_for

# Alike objects under a few names are a holder each. Under more, they are things of one shape.
MOST_NAMES = 4
T = TypeVar("T", bound=Hashable)


class Found(NamedTuple):
    sample: Sample
    path: Path
    cut: int = 0  # the holder's place among the steps
    inner: int = 0  # that of an extension's own part which grew or keeps Python's objects

    @property
    def holder_name(self) -> str:
        """Empty unless something keeps it."""
        return name_of(self.path.steps[: self.cut + 1]) if self.path.state == "kept" else ""

    @property
    def holder_step(self) -> Step | None:
        return self.path.steps[self.cut] if self.path.state == "kept" else None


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


def containers_on(path: Path) -> Iterator[int]:
    """Their places among the steps."""
    steps = path.steps if path.state == "kept" else ()
    return (index for index, step in enumerate(steps) if step.entries is not None)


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


def outside_extensions(path: Path, cut: int) -> int:
    """Python code cannot touch what an extension keeps inside an object, so that is the holder."""
    return next((at for at in range(cut, 0, -1) if not path.steps[at].is_native), cut)


@dataclass
class Group:
    members: list[Found] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(found.sample.weight_bytes for found in self.members)

    @property
    def has_one_name(self) -> bool:
        """Imports add things of one shape, such as docstrings, each under a name of its own."""
        named = grouped(self.members, lambda found: found.holder_name).values()
        return MOST_NAMES * max(group.bytes for group in named) >= self.bytes

    def bytes_among(self, addresses: Iterable[int]) -> int:
        among = set(addresses)
        return Group([each for each in self.members if each.sample.address in among]).bytes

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

    @property
    def gate(self) -> tuple[Step, ...]:
        """The way to the last object, up to the holder, that all its paths pass. That is the one
        to weigh. Empty if they share only a module or a frame, which everything leads to."""
        ways = [each.path.steps[: each.cut + 1] for each in self.members if each.holder_step]
        shared = set.intersection(*({step.address for step in way} for way in ways or [()]))
        way = min(ways, key=len, default=())
        while way and not (way[-1].address in shared and way[-1].can_be_weighed):
            way = way[:-1]
        return way


def grouped(members: Iterable[Found], key: Callable[[Found], Hashable]) -> dict[Hashable, Group]:
    groups: dict[Hashable, Group] = defaultdict(Group)
    for found in members:
        groups[key(found)].members.append(found)
    return dict(groups)


class Sorter:
    """Gives each holder a key that is the same in every walk whose paths it was made from."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._names: dict[Hashable, set[str]] = defaultdict(set)
        self.grown: set[Hashable] = set()
        for path in paths:
            for index in containers_on(path):
                self._names[mark_of(path.steps, index)].add(name_of(path.steps[: index + 1]))

    def key_at(self, path: Path, index: int) -> Hashable:
        mark = mark_of(path.steps, index)
        has_few_names = 1 < len(self._names.get(mark, ())) <= MOST_NAMES
        return mark, name_of(path.steps[: index + 1]) if has_few_names else None

    def key_of(self, found: Found) -> Hashable:
        path = found.path
        if path.state == "kept":
            return self.key_at(path, found.cut)
        return path.state, path.trait if path.state == "unsure" else None

    def containers(self, paths: Iterable[Path]) -> dict[Hashable, dict[int, int]]:
        """By key, the entries of the container at each address."""
        found: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for path in paths:
            for index in containers_on(path):
                step = path.steps[index]
                found[self.key_at(path, index)][step.address] = step.entries or 0
        return found

    def note_growth(self, paths: Iterable[Path], paces: Mapping[int, float]) -> None:
        """A key has grown if most of its containers have gained entries."""
        self.grown = {
            key
            for key, containers in self.containers(paths).items()
            if 2 * sum(paces.get(address, 0) > 0 for address in containers) > len(containers)
        }

    def sort(self, samples: Iterable[Sample], paths: Mapping[int, Path]) -> list[Found]:
        """The holder is the innermost container that grew, or else where the paths part."""
        fan = fans_out(paths.values())

        def place(sample: Sample, path: Path) -> Found:
            grown = [each for each in containers_on(path) if self.key_at(path, each) in self.grown]
            if path.state != "kept":
                return Found(sample, path)
            inner = grown[-1] if grown else fan(path)
            cut = outside_extensions(path, inner)
            keeps_objects = not all(step.is_native for step in path.steps[inner:])
            return Found(sample, path, cut, inner if grown or keeps_objects else 0)

        return [place(each, paths[each.address]) for each in samples if each.address in paths]

    def groups(self, samples: Iterable[Sample], paths: Mapping[int, Path]) -> dict[Hashable, Group]:
        return grouped(self.sort(samples, paths), self.key_of)
