"""What two walks agree on. Each reads a heap that changes under it, so neither is believed alone.

A holder counts if it took on new blocks in both spans. Its rate is net: what it retains now, less
what it retained before. Where it could not be weighed twice, the samples estimate that, by whether
those of the first span have stayed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from memwhy.holders.evidence import Walk, Weight
from memwhy.holders.grouping import Found, Group, Sorter
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import ANY_ELEMENT, STALE, Path

# The first span's rate may rest on few samples, so it only bounds the second's, by this factor.
RATE_SLACK = 2
# A value that is built anew each time, as by `+=` or `concat`, is a few large blocks.
REBUILT_BLOCKS, REBUILT_BYTES = 64, 32 << 10
# A container that replaces its entries varies in size by chance, but seldom by this share. A
# small cache does, as other holders come to share its entries or cease to.
LEAST_SWELLING, LEAST_CACHE_SWELLING_BYTES = 0.1, 1 << 20
# A weight counts if it includes this share of the holder's samples. Entries that were replaced
# since the census weigh nothing, which in a level container would pass for a change in size.
RETAINED_SHARE, LEVEL_RETAINED_SHARE = 0.5, 0.95
SLOT_BYTES = 8  # what an entry takes at least


@dataclass(kw_only=True)
class Growth:
    """One holder over the second span."""

    key: Hashable
    group: Group  # its samples in that span
    has_grown: bool  # in entries
    bytes_per_second: float = 0
    paces: tuple[float, ...] = ()  # of each of its containers, in entries a second
    gate: int = 0  # the address of the object that was weighed
    weight: Weight | None = None
    limit: int | None = None

    @property
    def is_level(self) -> bool:
        """Whether it is a container that has gained no entries."""
        return bool(self.paces) and not self.has_grown


def paces_of(first: Walk | None, second: Walk, sorter: Sorter) -> dict[int, float]:
    """Entries gained a second, by address. The census lists only Python's plain containers, so
    the lengths of others come from the paths."""
    paces: dict[int, float] = {}
    before = sorter.containers(first.paths.values() if first else ())
    apart_s = second.counted_s - first.counted_s if first else 0
    rebuilt: dict[int, float] = {}
    own = [second.paths[each.address] for each in second.samples if each.address in second.paths]
    # A native container is known only by its shape, so another address is another container.
    native = {step.address for path in own for step in path.steps if step.is_native}
    for key, now in sorter.containers(own).items():
        then = before.get(key, {})
        paces |= {each: (now[each] - then[each]) / apart_s for each in now.keys() & then.keys()}
        if len(now) == len(then) == 1 and now.keys().isdisjoint({*then, *native}):
            rebuilt |= dict.fromkeys(now, (sum(now.values()) - sum(then.values())) / apart_s)
    return paces | dict(second.paces) | rebuilt


def _without_tended(first: Walk, second: Walk) -> Walk:
    """What is lost cannot gain new parts. If it has, a pointer to it is kept out of sight."""
    heads = {path.steps[0].address for path in first.paths.values() if path.state == "lost"}
    heads.discard(0)  # a lost ring has none
    tended = (
        each.address
        for each in second.samples
        if (path := second.paths.get(each.address)) and path.state == "lost"
        if each.address != path.steps[0].address and path.steps[0].address in heads
    )
    return replace(second, paths={**second.paths, **dict.fromkeys(tended, Path("unsure"))})


def _rebuilt_bytes(old: Group, new: Group) -> int:
    sizes = [[found.sample.size_bytes for found in group.members] for group in (old, new)]
    is_few = all(len(each) <= REBUILT_BLOCKS and max(each) >= REBUILT_BYTES for each in sizes)
    is_kept = new.members[0].path.state == "kept"
    return sum(sizes[1]) - sum(sizes[0]) if is_few and is_kept else 0


def _weight_of(group: Group, weight: Weight | None, is_level: bool) -> Weight | None:
    """None if its blocks have another way to a root, or died before they were weighed."""
    least_bytes = group.bytes * (LEVEL_RETAINED_SHARE if is_level else RETAINED_SHARE)
    return weight if weight and group.bytes_among(weight.retained) >= least_bytes else None


def _main_ones(growths: Iterable[Growth]) -> list[Growth]:
    """An object's gain goes to the containers in it that grew, or else to its largest part."""
    by_gate = defaultdict(list)
    for growth in growths:
        by_gate[growth.gate if growth.weight else None].append(growth)
    found = by_gate.pop(None, [])
    for parts in by_gate.values():
        largest = max(parts, key=lambda each: (each.group.bytes, -each.group.typical.cut))
        found += [each for each in parts if each.has_grown] or [largest]
    return found


class Agreement:
    """`second.paths` has the first's samples too."""

    def __init__(self, first: Walk, second: Walk) -> None:
        self.first, self.second = first, _without_tended(first, second)
        self.sorter = sorter = Sorter([*first.paths.values(), *self.second.paths.values()])
        self._paces = paces_of(first, self.second, sorter)
        own = (self.second.paths.get(each.address) for each in second.samples)
        sorter.note_growth(filter(None, own), self._paces)
        self._olds = sorter.groups(first.samples, first.paths)
        self._again = {each.sample: each for each in sorter.sort(first.samples, self.second.paths)}
        self.groups = sorter.groups(second.samples, self.second.paths)

    def _has_stayed(self, then: Found) -> bool:
        """A chain whose newest link escaped both walks would seem lost, but with another head."""
        now = self._again.get(then.sample)
        if now is None or self.sorter.key_of(then) != self.sorter.key_of(now):
            return False
        return then.path.state != "lost" or then.path.steps[0].address == now.path.steps[0].address

    def _estimate(self, growth: Growth) -> float:
        old, new = self._olds[growth.key], growth.group
        if growth.is_level:
            return 0  # a new entry that takes an old one's address would seem to have stayed
        stayed = Group([each for each in old.members if self._has_stayed(each)])
        if old.members[0].path.state == "lost" and 2 * stayed.bytes < old.bytes:
            return 0  # what is really lost stays so
        # A queue may have passed the old blocks on, and a list has moved its own to grow.
        kept_bytes = old.bytes if growth.has_grown else stayed.bytes
        rate = min(self.second.rate(new.bytes), RATE_SLACK * self.first.rate(kept_bytes))
        if not stayed.members or len(new.members) == 1:
            rebuilt = self.second.rate(_rebuilt_bytes(old, new))
            rate = min(rate, rebuilt) if rate and rebuilt > 0 else max(rate, rebuilt)
        return rate

    def _earlier_weight(self, growth: Growth, now: Weight) -> Weight | None:
        """Of the same object, or of the one that the same variable had."""
        weights = self.first.weights
        named = [address for address, each in weights.items() if each.name == now.name]
        is_variable = len(named) == 1 and ANY_ELEMENT not in now.name
        address = named[0] if is_variable else growth.gate
        return _weight_of(self._olds[growth.key], weights.get(address), growth.is_level)

    def _net(self, growth: Growth, net_bytes: float, now: Weight) -> float:
        """The rate that a change in weight stands for."""
        gross_bytes, step = growth.group.bytes, growth.group.gate[-1]
        # More than the process gained was there before, and had another holder then.
        net_bytes = min(net_bytes, RATE_SLACK * sum(x.weight_bytes for x in self.second.samples))
        if self._paces.get(growth.gate, 0) > 0:
            slots = 0 if step.type in UNCOUNTED else SLOT_BYTES * self._paces[growth.gate]
            return max(self.second.rate(net_bytes), slots)
        if step.entries is None:
            # A native pointer may be stale, or malloc's own to blocks that were freed since.
            is_native = any(each.is_native for each in growth.group.gate)
            most = RATE_SLACK * self._estimate(growth) if is_native else math.inf
            return min(self.second.rate(net_bytes), most)
        is_cache = step.capacity is not None or self.second.removals.get(growth.gate, False)
        if is_cache or 2 * net_bytes < gross_bytes:
            least_bytes = max(
                LEAST_SWELLING * now.size_bytes, LEAST_CACHE_SWELLING_BYTES * is_cache
            )
            net_bytes *= net_bytes >= least_bytes
        most_bytes = net_bytes if growth.has_grown else RATE_SLACK * gross_bytes
        return self.second.rate(min(net_bytes, most_bytes))

    def _candidates(self) -> Iterator[Growth]:
        for key, new in self.groups.items():
            has_grown = key in self.sorter.grown
            # Most of the first kind died during the walk, and are no evidence of growth.
            if key in (("unsure", None), ("unsure", STALE)):
                continue
            if key in self._olds and (
                has_grown or Group(self._olds[key].members + new.members).has_one_name
            ):
                steps = filter(None, (found.holder_step for found in new.members))
                containers = {step.address for step in steps} & self._paces.keys()
                address = gate[-1].address if (gate := new.gate) else 0
                growth = Growth(
                    key=key,
                    group=new,
                    has_grown=has_grown,
                    paces=tuple(self._paces[each] for each in containers),
                    gate=address,
                )
                growth.weight = _weight_of(new, self.second.weights.get(address), growth.is_level)
                yield growth

    def _limit_of(self, growth: Growth) -> int | None:
        """An integer that changes is a counter, whatever its name."""
        then, now = (walk.weights.get(growth.gate) for walk in (self.first, self.second))
        return now.limit if then and now and then.limit == now.limit else None

    def growths(self) -> list[Growth]:
        """Each holder that gained. What one inside another gained counts for the inner alone."""
        growths = _main_ones(self._candidates())
        growths.sort(key=lambda each: each.weight.size_bytes if each.weight else 0)
        gross: Counter[int] = Counter()
        for growth in growths:
            gross[growth.gate] += growth.group.bytes + 1
        span_s = self.second.end_s - self.second.start_s
        for growth in growths:
            now, growth.limit = growth.weight, self._limit_of(growth)
            if now and (then := self._earlier_weight(growth, now)):
                inner = (g for g in growths if g.gate != growth.gate and g.gate in now.retained)
                inner_bytes = span_s * sum(max(0, each.bytes_per_second) for each in inner)
                share = (growth.group.bytes + 1) / gross[growth.gate]
                net_bytes = share * (now.size_bytes - then.size_bytes - inner_bytes)
                growth.bytes_per_second = self._net(growth, net_bytes, now)
            else:
                growth.bytes_per_second = self._estimate(growth)
        # It has taken both walks to tell a stale pointer already.
        if (key := ("unsure", STALE)) in self.groups:
            stale = Growth(key=key, group=self.groups[key], has_grown=False)
            growths.append(replace(stale, bytes_per_second=self.second.rate(stale.group.bytes)))
        return [each for each in growths if each.bytes_per_second > 0]
