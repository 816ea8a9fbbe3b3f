"""Turns what two walks agree on into holders: one for each cause, the fastest first."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from memwhy.holder import SAME_OBJECTS, Holder, Trait
from memwhy.holders.agreement import Agreement, Growth
from memwhy.holders.description import PackageOf, holder_of
from memwhy.holders.evidence import Walk
from memwhy.holders.paths import Path

# A smaller share may be a handful of stale pointers.
LEAST_SHARE = 0.05
MAX_HOLDERS = 6
# A second holder keeps this share of what the first does. Less may be just a key that both use.
LEAST_SHARED_SHARE = 0.25


@dataclass
class Ranked:
    holder: Holder
    growth: Growth
    # Its own key, and those of the weak containers whose entries it keeps alive.
    keys: set[Hashable] = field(default_factory=set)

    @property
    def container(self) -> int | None:
        """Its address, if the holder is one container."""
        steps = {each.address for found in self.growth.group.members if (each := found.holder_step)}
        return steps.pop() if len(steps) == 1 and self.holder.entries is not None else None

    def add_trait(self, trait: str) -> None:
        self.holder = replace(self.holder, traits=(*self.holder.traits, trait))


def _described(growth: Growth, walk: Walk, package_of: PackageOf) -> Ranked:
    holder = replace(
        holder_of(growth.group, package_of),
        bytes_per_second=growth.bytes_per_second,
        retained_bytes=growth.weight.size_bytes if growth.weight else None,
    )
    ranked = Ranked(holder, growth, {growth.key})
    if holder.entries is not None and growth.has_grown and growth.paces:
        holder = replace(holder, entries_per_second=sum(growth.paces) / len(growth.paces))
    if (container := ranked.container) is None:
        holder = replace(holder, capacity=None)  # each has its own, and their number is not known
    else:
        holder = replace(holder, has_removals=walk.removals.get(container))
        if holder.capacity is None and growth.limit:
            holder = replace(holder, capacity=growth.limit, is_capacity_inferred=True)
    ranked.holder = holder
    return ranked


def _keeper_of(weak: Ranked, others: Sequence[Ranked], agreement: Agreement) -> Ranked | None:
    """Who keeps the objects on whose life a weak container's entries depend."""
    referents = set(agreement.second.referents.get(weak.growth.gate, ()))
    for other in sorted(others, key=lambda each: each.holder.capacity is not None):
        kept = {found.sample.address for found in other.growth.group.members}
        weight = other.growth.weight
        if weight and weak.growth.gate not in weight.retained:
            kept |= weight.retained
        if 2 * len(referents & kept) >= len(referents) > 0:
            return other
    return None


def _without_weak(ranked: list[Ranked], agreement: Agreement) -> list[Ranked]:
    """A weak container keeps nothing, unless its own values keep its keys."""
    referents = agreement.second.referents
    weak = [each for each in ranked if each.growth.gate in referents]
    strong = [each for each in ranked if each.growth.gate not in referents]
    unexplained = []
    for each in weak:
        own = each.growth.weight.retained if each.growth.weight else frozenset()
        if keeper := _keeper_of(each, strong, agreement):
            sizes = (keeper.holder.retained_bytes, each.holder.retained_bytes)
            keeper.keys |= each.keys
            keeper.holder = replace(
                keeper.holder,
                bytes_per_second=keeper.holder.rate + each.holder.rate,
                retained_bytes=None if None in sizes else sum(filter(None, sizes)),
            )
        elif own.intersection(referents[each.growth.gate]):
            each.add_trait(Trait.OWN_KEYS)
            unexplained.append(each)
        else:
            each.add_trait(Trait.WEAK)
            unexplained.append(each)
    return strong + unexplained


def _has_same_objects(later: Growth, earlier: Growth, walk: Walk) -> bool:
    if not (later.weight and earlier.weight) or later.gate == earlier.gate:
        return False
    if later.gate in earlier.weight.retained or earlier.gate in later.weight.retained:
        return False
    one, other = later.weight.retained, earlier.weight.retained
    own_bytes, others_bytes, shared_bytes = (
        sum(each.weight_bytes for each in walk.samples if each.address in among)
        for among in (one, other, one & other)
    )
    return shared_bytes >= max(1, own_bytes / 2, LEAST_SHARED_SHARE * others_bytes)


def _second_holder(ranked: Ranked, agreement: Agreement, package_of: PackageOf) -> Ranked | None:
    """One that is no growing container, such as a linked list, shows only as a second path."""
    first, second, sorter = agreement.first, agreement.second, agreement.sorter
    samples = [each.sample for each in ranked.growth.group.members]
    groups = sorter.groups(samples, second.detours)
    known = sorter.groups(first.samples, first.detours).keys() - {ranked.growth.key}
    count = sum(len(group.members) for group in groups.values())
    for key in known & groups.keys():
        if 2 * len(groups[key].members) > count:
            holder = replace(
                holder_of(groups[key], package_of), bytes_per_second=ranked.holder.rate
            )
            found = Ranked(holder, Growth(key=key, group=groups[key], has_grown=False))
            found.add_trait(SAME_OBJECTS)
            return found
    return None


def _large(ranked: Sequence[Ranked]) -> Iterator[Ranked]:
    """A container that gained entries is no stale pointer, and a filling cache must not hide it."""
    rate = sum(each.holder.rate for each in ranked)
    unbounded_rate = sum(each.holder.rate for each in ranked if each.holder.capacity is None)
    for each in ranked:
        whole_rate = unbounded_rate if each.growth.has_grown else rate
        if each.holder.rate >= max(1.0, LEAST_SHARE * whole_rate):
            yield each


def rank(
    agreement: Agreement, package_of: PackageOf, has_weight: Callable[[int], bool] = bool
) -> list[Ranked]:
    """Fastest first. Where several keep the same objects, an unbounded one stands for them all,
    and the others follow it with the trait `SAME_OBJECTS`. A holder counts only if
    `has_weight` is true of the address of a block that it gained."""
    walk = agreement.second
    ranked = [
        _described(growth, walk, package_of)
        for growth in agreement.growths()
        if any(has_weight(each.sample.address) for each in growth.group.members)
    ]
    ranked = _without_weak(ranked, agreement)
    ranked.sort(key=lambda each: (each.holder.capacity is not None, -each.growth.group.bytes))
    leaders: list[Ranked] = []
    followers: dict[Hashable, list[Ranked]] = {}
    for each in ranked:
        same = (other for other in leaders if _has_same_objects(each.growth, other.growth, walk))
        if leader := next(same, None):
            each.add_trait(SAME_OBJECTS)
            leader.keys |= each.keys
            followers[leader.growth.key].append(each)
        else:
            leaders.append(each)
            followers[each.growth.key] = []
    found: list[Ranked] = []
    for leader in sorted(_large(leaders), key=lambda each: -each.holder.rate)[:MAX_HOLDERS]:
        second = [*filter(None, [_second_holder(leader, agreement, package_of)])]
        found += [leader, *(followers[leader.growth.key] or second)]
    return found


def allocations_of(
    ranked: Sequence[Ranked], agreement: Agreement, traced: Iterable[tuple[Path, int, int]]
) -> Counter[tuple[int, int]]:
    """Bytes by a holder's place and a site, from the path, the site and the weight of each of the
    tracer's samples. A block belongs to the innermost holder on its path."""
    places = {key: place for place in reversed(range(len(ranked))) for key in ranked[place].keys}
    found: Counter[tuple[int, int]] = Counter()
    for path, site, weight_bytes in traced:
        cuts = reversed(range(len(path.steps))) if path.state == "kept" else ()
        keys = [agreement.sorter.key_at(path, cut) for cut in cuts] or [(path.state, None)]
        if (key := next((each for each in keys if each in places), None)) is not None:
            found[places[key], site] += weight_bytes
    return found
