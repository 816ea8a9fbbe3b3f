"""Decides which step on the path to each sampled block is its holder, and groups samples by that.

The holder is the innermost container that grew, or else the step at which similar paths fork.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from memwhy.holders.heap import Sample
from memwhy.holders.paths import ELEMENTS, NATIVE, Path, Step, name_of, words_for

# Similar objects under up to this many names are a holder each. Under more, they are one holder.
MOST_NAMES = 4
T = TypeVar("T", bound=Hashable)


class SamplePath(NamedTuple):
    """A sampled block, its path from a root, and the step on that path that is its holder."""

    sample: Sample
    path: Path
    holder_index: int = 0  # among the path's steps
    # Inside an extension's object, the index of the native part that grew or keeps Python objects..
    inner_index: int = 0

    @property
    def holder_name(self) -> str:
        """The holder as an expression in code. Empty unless a root keeps the block."""
        return (
            name_of(self.path.steps[: self.holder_index + 1]) if self.path.state == "kept" else ""
        )

    @property
    def holder_step(self) -> Step | None:
        return self.path.steps[self.holder_index] if self.path.state == "kept" else None


def step_signature(steps: Sequence[Step], index: int) -> Hashable:
    """Return a key for a step that does not depend on the root by which it was reached. It consists
    of the last name on the path, that name's owner, and the steps from there on."""
    first = index
    while (
        first
        and not steps[first].link.startswith(".")
        and not (first == index and steps[first].anchor)
    ):
        first -= 1
    owner = steps[first - 1] if first and not steps[first].anchor else None
    # Only its address tells one stack slot, or one unnamed global, from another.
    slot = steps[0].address if steps[first].is_native and not first else None
    own = [step.label[1:] if step.anchor else step.label for step in steps[first : index + 1]]
    return owner and owner.label[1:], slot, *own


def containers_on(path: Path) -> Iterator[int]:
    """Yield the indexes of the steps that are containers."""
    steps = path.steps if path.state == "kept" else ()
    return (index for index, step in enumerate(steps) if step.entries is not None)


def fork_finder(paths: Iterable[Path]) -> Callable[[Path], int]:
    """Return a function that finds where a path forks from the others: the index of the last step
    that is the same object on all the paths with the same labels so far."""
    objects = defaultdict(set)
    for path in paths:
        start: Hashable = ()
        for step in path.steps:
            start = hash((start, step.label))
            objects[start].add(step.address)

    def fork_index(path: Path) -> int:
        start: Hashable = ()
        labels = [step.label for step in path.steps]
        for index, step in enumerate(path.steps):
            start = hash((start, step.label))
            is_chain = step.label in labels[index + 1 :] and step.link not in ELEMENTS
            if index and (len(objects[start]) > 1 or is_chain or step.type == NATIVE):
                return index - 1
        return len(labels) - 1

    return fork_index


def outside_extensions(path: Path, index: int) -> int:
    """Return the index of the last Python object up to `index`, or `index` if there is none. Python
    code cannot touch an extension's internals, so the object around them is the holder."""
    return next((at for at in range(index, 0, -1) if not path.steps[at].is_native), index)


@dataclass
class HolderGroup:
    """The samples that have one holder."""

    members: list[SamplePath] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(member.sample.weight_bytes for member in self.members)

    @property
    def has_one_name(self) -> bool:
        """Whether a few names account for the group's bytes. Imports add objects of one shape, such
        as docstrings, each under a name of its own, and those are no leak."""
        named = grouped(self.members, lambda member: member.holder_name).values()
        return MOST_NAMES * max(group.bytes for group in named) >= self.bytes

    def bytes_among(self, addresses: Iterable[int]) -> int:
        """Return the weight of the members that are at these addresses."""
        among = set(addresses)
        return HolderGroup([each for each in self.members if each.sample.address in among]).bytes

    def _heaviest(self, key_of: Callable[[SamplePath], T]) -> T:
        """Return the key under which the members have the most bytes."""
        weights: Counter[T] = Counter()
        for member in self.members:
            weights[key_of(member)] += member.sample.weight_bytes
        return weights.most_common(1)[0][0]

    @property
    def typical(self) -> SamplePath:
        """The member that best represents the group. It has the route below the holder and the
        block size that carry the most bytes, and of those the shortest path."""

        def route(member: SamplePath) -> tuple[str, ...]:
            first = member.holder_index + 1 if member.path.state == "kept" else member.holder_index
            return tuple(words_for(member.path.steps[first:]))

        usual = self._heaviest(route)
        alike = HolderGroup([member for member in self.members if route(member) == usual])
        size_bytes = alike._heaviest(lambda member: member.sample.size_bytes)
        sized = (member for member in alike.members if member.sample.size_bytes == size_bytes)
        return min(sized, key=lambda member: member.holder_index)

    @property
    def gate(self) -> tuple[Step, ...]:
        """The route to the object to weigh: the last one, up to the holder, that all paths pass.
        Empty if they share only a module or a frame, which everything leads to."""
        routes = [
            each.path.steps[: each.holder_index + 1] for each in self.members if each.holder_step
        ]
        shared = set.intersection(*({step.address for step in route} for route in routes or [()]))
        route = min(routes, key=len, default=())
        while route and not (route[-1].address in shared and route[-1].can_be_weighed):
            route = route[:-1]
        return route


def grouped(
    members: Iterable[SamplePath], key: Callable[[SamplePath], Hashable]
) -> dict[Hashable, HolderGroup]:
    groups: dict[Hashable, HolderGroup] = defaultdict(HolderGroup)
    for member in members:
        groups[key(member)].members.append(member)
    return dict(groups)


class HolderSorter:
    """Assigns samples to holders. A holder's key is the same in all the walks whose `paths` are
    given here."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._names: dict[Hashable, set[str]] = defaultdict(set)
        self.grown: set[Hashable] = set()
        for path in paths:
            for index in containers_on(path):
                self._names[step_signature(path.steps, index)].add(name_of(path.steps[: index + 1]))

    def key_at(self, path: Path, index: int) -> Hashable:
        """Return the key of the holder at a step. Containers with few names get one each."""
        signature = step_signature(path.steps, index)
        has_few_names = 1 < len(self._names.get(signature, ())) <= MOST_NAMES
        return signature, name_of(path.steps[: index + 1]) if has_few_names else None

    def key_of(self, member: SamplePath) -> Hashable:
        """Return the key of a sample's holder. Blocks with no holder are keyed by their state."""
        path = member.path
        if path.state == "kept":
            return self.key_at(path, member.holder_index)
        return path.state, path.trait if path.state == "unsure" else None

    def containers(self, paths: Iterable[Path]) -> dict[Hashable, dict[int, int]]:
        """Return the length of each container on the paths, by its key and then its address."""
        found: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for path in paths:
            for index in containers_on(path):
                step = path.steps[index]
                found[self.key_at(path, index)][step.address] = step.entries or 0
        return found

    def note_growth(self, paths: Iterable[Path], entry_rates: Mapping[int, float]) -> None:
        """Set `grown` to the keys most of whose containers have gained entries."""
        self.grown = {
            key
            for key, containers in self.containers(paths).items()
            if 2 * sum(entry_rates.get(address, 0) > 0 for address in containers) > len(containers)
        }

    def sort(self, samples: Iterable[Sample], paths: Mapping[int, Path]) -> list[SamplePath]:
        """Find each sample's holder: the innermost container that grew, or where paths fork."""
        fork_index = fork_finder(paths.values())

        def locate(sample: Sample, path: Path) -> SamplePath:
            grown = [each for each in containers_on(path) if self.key_at(path, each) in self.grown]
            if path.state != "kept":
                return SamplePath(sample, path)
            inner = grown[-1] if grown else fork_index(path)
            holder_index = outside_extensions(path, inner)
            keeps_objects = not all(step.is_native for step in path.steps[inner:])
            return SamplePath(sample, path, holder_index, inner if grown or keeps_objects else 0)

        return [locate(each, paths[each.address]) for each in samples if each.address in paths]

    def groups(
        self, samples: Iterable[Sample], paths: Mapping[int, Path]
    ) -> dict[Hashable, HolderGroup]:
        return grouped(self.sort(samples, paths), self.key_of)
