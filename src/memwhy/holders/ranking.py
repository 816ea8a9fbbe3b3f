"""Turns the growth that two walks agree on into a list of holders: one per cause, fastest first."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from memwhy.holder import SAME_OBJECTS, Holder, Trait
from memwhy.holders.agreement import Agreement, HolderGrowth
from memwhy.holders.description import PackageOf, holder_of
from memwhy.holders.evidence import WalkEvidence
from memwhy.holders.paths import Path

# A holder with a smaller share of the growth may be just a handful of stale pointers.
LEAST_SHARE = 0.05
MAX_HOLDERS = 6
# A second holder of the same objects retains this share of what the first does. Less may be just a
# key that both use.
LEAST_SHARED_SHARE = 0.25


@dataclass
class RankedHolder:
    """A holder as it is reported, with the measurements behind it."""

    holder: Holder
    growth: HolderGrowth
    # The holder's own key, and the keys of other holders whose growth was merged into it.
    keys: set[Hashable] = field(default_factory=set)

    @property
    def container(self) -> int | None:
        """The holder's address, if it is a single container."""
        steps = {
            each.address for member in self.growth.group.members if (each := member.holder_step)
        }
        return steps.pop() if len(steps) == 1 and self.holder.entries is not None else None

    def add_trait(self, trait: str) -> None:
        self.holder = replace(self.holder, traits=(*self.holder.traits, trait))


def _describe(growth: HolderGrowth, evidence: WalkEvidence, package_of: PackageOf) -> RankedHolder:
    holder = replace(
        holder_of(growth.group, package_of),
        bytes_per_second=growth.bytes_per_second,
        retained_bytes=growth.weight.size_bytes if growth.weight else None,
    )
    ranked = RankedHolder(holder, growth, {growth.key})
    if holder.entries is not None and growth.has_grown and growth.entry_rates:
        holder = replace(
            holder, entries_per_second=sum(growth.entry_rates) / len(growth.entry_rates)
        )
    if (container := ranked.container) is None:
        # The capacity is per container, and their number is unknown.
        holder = replace(holder, capacity=None)
    else:
        holder = replace(holder, has_removals=evidence.removals.get(container))
        if holder.capacity is None and growth.limit:
            holder = replace(holder, capacity=growth.limit, is_capacity_inferred=True)
    ranked.holder = holder
    return ranked


def _keeper_of(
    weak: RankedHolder, others: Sequence[RankedHolder], agreement: Agreement
) -> RankedHolder | None:
    """Return the holder of the objects on whose life a weak container's entries depend."""
    referents = set(agreement.second.referents.get(weak.growth.gate, ()))
    for other in sorted(others, key=lambda each: each.holder.capacity is not None):
        kept = {member.sample.address for member in other.growth.group.members}
        weight = other.growth.weight
        if weight and weak.growth.gate not in weight.retained:
            kept |= weight.retained
        if 2 * len(referents & kept) >= len(referents) > 0:
            return other
    return None


def _without_weak(ranked: list[RankedHolder], agreement: Agreement) -> list[RankedHolder]:
    """Merge each weak container into the holder that keeps its entries alive. If there is none, it
    stays, with a trait that says whether its own values keep its keys alive."""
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


def _has_same_objects(later: HolderGrowth, earlier: HolderGrowth, evidence: WalkEvidence) -> bool:
    """Whether two holders, neither inside the other, retain mostly the same samples."""
    if not (later.weight and earlier.weight) or later.gate == earlier.gate:
        return False
    if later.gate in earlier.weight.retained or earlier.gate in later.weight.retained:
        return False
    one, other = later.weight.retained, earlier.weight.retained
    own_bytes, others_bytes, shared_bytes = (
        sum(each.weight_bytes for each in evidence.samples if each.address in among)
        for among in (one, other, one & other)
    )
    return shared_bytes >= max(1, own_bytes / 2, LEAST_SHARED_SHARE * others_bytes)


def _second_holder(
    ranked: RankedHolder, agreement: Agreement, package_of: PackageOf
) -> RankedHolder | None:
    """Return another holder of the same objects, if both walks found one. A holder that is not a
    growing container, such as a linked list, shows only as a second path."""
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
            found = RankedHolder(holder, HolderGrowth(key=key, group=groups[key], has_grown=False))
            found.add_trait(SAME_OBJECTS)
            return found
    return None


def _significant(ranked: Sequence[RankedHolder]) -> Iterator[RankedHolder]:
    """Yield the holders with a large enough share of the growth.

    A container that gained entries is compared with the unbounded holders only. It is no stale
    pointer, and a cache that is still filling must not hide it.
    """
    rate = sum(each.holder.rate for each in ranked)
    unbounded_rate = sum(each.holder.rate for each in ranked if each.holder.capacity is None)
    for each in ranked:
        whole_rate = unbounded_rate if each.growth.has_grown else rate
        if each.holder.rate >= max(1.0, LEAST_SHARE * whole_rate):
            yield each


def rank(
    agreement: Agreement, package_of: PackageOf, has_weight: Callable[[int], bool] = bool
) -> list[RankedHolder]:
    """Return the holders that grow, fastest first.

    Where several keep the same objects, an unbounded one leads, and the others follow it with the
    trait `SAME_OBJECTS`. A holder counts only if `has_weight` is true for the address of a block
    that it gained.
    """
    evidence = agreement.second
    ranked = [
        _describe(growth, evidence, package_of)
        for growth in agreement.growths()
        if any(has_weight(each.sample.address) for each in growth.group.members)
    ]
    ranked = _without_weak(ranked, agreement)
    ranked.sort(key=lambda each: (each.holder.capacity is not None, -each.growth.group.bytes))
    leaders: list[RankedHolder] = []
    followers: dict[Hashable, list[RankedHolder]] = {}
    for each in ranked:
        same = (
            other for other in leaders if _has_same_objects(each.growth, other.growth, evidence)
        )
        if leader := next(same, None):
            each.add_trait(SAME_OBJECTS)
            leader.keys |= each.keys
            followers[leader.growth.key].append(each)
        else:
            leaders.append(each)
            followers[each.growth.key] = []
    found: list[RankedHolder] = []
    for leader in sorted(_significant(leaders), key=lambda each: -each.holder.rate)[:MAX_HOLDERS]:
        second = [*filter(None, [_second_holder(leader, agreement, package_of)])]
        found += [leader, *(followers[leader.growth.key] or second)]
    return found


def allocations_of(
    ranked: Sequence[RankedHolder], agreement: Agreement, traced: Iterable[tuple[Path, int, int]]
) -> Counter[tuple[int, int]]:
    """Return bytes by the index of a holder and the hash of an allocation site.

    `traced` has the path, the site and the weight of each of the tracer's samples. A block belongs
    to the innermost holder on its path.
    """
    indexes = {key: index for index in reversed(range(len(ranked))) for key in ranked[index].keys}
    found: Counter[tuple[int, int]] = Counter()
    for path, site, weight_bytes in traced:
        depths = reversed(range(len(path.steps))) if path.state == "kept" else ()
        keys = [agreement.sorter.key_at(path, depth) for depth in depths] or [(path.state, None)]
        if (key := next((each for each in keys if each in indexes), None)) is not None:
            found[indexes[key], site] += weight_bytes
    return found
