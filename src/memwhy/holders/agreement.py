"""Compares two successive walks, and works out how fast each holder grows.

Each walk reads a heap that changes under it, so neither is believed alone. A walk covers a span,
the time since the census before it, and a holder counts only if it gained blocks in both spans.

A holder's rate is net: what it retains now, less what it retained before. If it could not be
weighed in both walks, the rate is estimated from how many of the first span's samples it still
holds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from memwhy.holder import ANY_ELEMENT
from memwhy.holders.evidence import RetainedSize, WalkEvidence
from memwhy.holders.grouping import HolderGroup, HolderSorter, SamplePath
from memwhy.holders.objects.native import UNCOUNTED
from memwhy.holders.paths import STALE, Path

# The first span's rate may rest on few samples, so it only caps the second's, at this multiple.
RATE_SLACK = 2
# A value that is rebuilt each time, as by `+=` or `concat`, is at most this many blocks, of which
# one has at least these bytes.
REBUILT_BLOCKS, REBUILT_BYTES = 64, 32 << 10
# A container that replaces its entries varies in size by chance, but seldom by this share. A small
# cache does, as other holders start or stop sharing its entries, so it must also gain these bytes.
LEAST_SIZE_GAIN_SHARE, LEAST_CACHE_GAIN_BYTES = 0.1, 1 << 20
# A retained size is trusted if it includes this share of the holder's samples. A container of
# constant length needs more: entries that were replaced since the census weigh nothing, which would
# pass for a change in size.
RETAINED_SHARE, CONSTANT_LENGTH_RETAINED_SHARE = 0.5, 0.95
SLOT_BYTES = 8  # the least that an entry takes: one pointer


@dataclass(kw_only=True)
class HolderGrowth:
    """How one holder changed over the second span."""

    key: Hashable
    group: HolderGroup  # the holder's samples in that span
    has_grown: bool  # whether it gained entries
    bytes_per_second: float = 0
    entry_rates: tuple[float, ...] = ()  # entries gained per second, by each of its containers
    gate: int = 0  # the address of the object that was weighed
    weight: RetainedSize | None = None
    limit: int | None = None  # inferred from an attribute beside the container

    @property
    def has_constant_length(self) -> bool:
        """Whether the holder is a container that gained no entries."""
        return bool(self.entry_rates) and not self.has_grown


def entry_rates_of(
    first: WalkEvidence | None, second: WalkEvidence, sorter: HolderSorter
) -> dict[int, float]:
    """Return the entries that each container gained per second, by address.

    The census lists only Python's plain containers, so the lengths of others come from the paths. A
    Python container that was replaced by another under the same name counts as one.
    """
    entry_rates: dict[int, float] = {}
    before = sorter.containers(first.paths.values() if first else ())
    apart_s = second.counted_s - first.counted_s if first else 0
    rebuilt: dict[int, float] = {}
    own = [second.paths[each.address] for each in second.samples if each.address in second.paths]
    # A native container is recognised only by its layout, so at another address it is taken for
    # another container.
    native = {step.address for path in own for step in path.steps if step.is_native}
    for key, now in sorter.containers(own).items():
        then = before.get(key, {})
        entry_rates |= {
            each: (now[each] - then[each]) / apart_s for each in now.keys() & then.keys()
        }
        if len(now) == len(then) == 1 and now.keys().isdisjoint({*then, *native}):
            rebuilt |= dict.fromkeys(now, (sum(now.values()) - sum(then.values())) / apart_s)
    return entry_rates | dict(second.entry_rates) | rebuilt


def _doubt_growing_lost(first: WalkEvidence, second: WalkEvidence) -> WalkEvidence:
    """Return `second`, with new parts of a structure that was already lost marked as unsure. An
    unreachable structure that still grows has a pointer that the walk missed."""
    heads = {path.steps[0].address for path in first.paths.values() if path.state == "lost"}
    heads.discard(0)  # a lost ring has no head
    extended = (
        each.address
        for each in second.samples
        if (path := second.paths.get(each.address)) and path.state == "lost"
        if each.address != path.steps[0].address and path.steps[0].address in heads
    )
    return replace(second, paths={**second.paths, **dict.fromkeys(extended, Path("unsure"))})


def _rebuilt_bytes(old: HolderGroup, new: HolderGroup) -> int:
    """Return the change in size of a value that is rebuilt each time, or 0 if this is none."""
    sizes = [[member.sample.size_bytes for member in group.members] for group in (old, new)]
    is_few = all(len(each) <= REBUILT_BLOCKS and max(each) >= REBUILT_BYTES for each in sizes)
    is_kept = new.members[0].path.state == "kept"
    return sum(sizes[1]) - sum(sizes[0]) if is_few and is_kept else 0


def _trusted_weight(
    group: HolderGroup, weight: RetainedSize | None, has_constant_length: bool
) -> RetainedSize | None:
    """Return `weight` if it includes enough of the group's samples. It does not if they have
    another path to a root, or died before they were weighed."""
    least_bytes = group.bytes * (
        CONSTANT_LENGTH_RETAINED_SHARE if has_constant_length else RETAINED_SHARE
    )
    return weight if weight and group.bytes_among(weight.retained) >= least_bytes else None


def _main_growths(growths: Iterable[HolderGrowth]) -> list[HolderGrowth]:
    """Of the holders that were weighed as one object, keep the containers that gained entries, or
    else the largest holder. The object's gain goes to those."""
    by_gate = defaultdict(list)
    for growth in growths:
        by_gate[growth.gate if growth.weight else None].append(growth)
    found = by_gate.pop(None, [])
    for parts in by_gate.values():
        largest = max(parts, key=lambda each: (each.group.bytes, -each.group.typical.holder_index))
        found += [each for each in parts if each.has_grown] or [largest]
    return found


class Agreement:
    """Two successive walks of a process. `second.paths` has the first walk's samples too."""

    def __init__(self, first: WalkEvidence, second: WalkEvidence) -> None:
        self.first, self.second = first, _doubt_growing_lost(first, second)
        self.sorter = sorter = HolderSorter([*first.paths.values(), *self.second.paths.values()])
        self._entry_rates = entry_rates_of(first, self.second, sorter)
        own = (self.second.paths.get(each.address) for each in second.samples)
        sorter.note_growth(filter(None, own), self._entry_rates)
        self._first_groups = sorter.groups(first.samples, first.paths)
        self._first_samples_now = {
            each.sample: each for each in sorter.sort(first.samples, self.second.paths)
        }
        self.groups = sorter.groups(second.samples, self.second.paths)

    def _has_stayed(self, then: SamplePath) -> bool:
        """Whether a sample of the first walk still has the same holder.

        A lost block must also have the same head. A live chain whose newest link escaped both walks
        would seem lost too, but with another head.
        """
        now = self._first_samples_now.get(then.sample)
        if now is None or self.sorter.key_of(then) != self.sorter.key_of(now):
            return False
        return then.path.state != "lost" or then.path.steps[0].address == now.path.steps[0].address

    def _estimated_rate(self, growth: HolderGrowth) -> float:
        """Estimate a holder's bytes per second from its samples, for lack of two retained sizes."""
        old, new = self._first_groups[growth.key], growth.group
        if growth.has_constant_length:
            return 0  # a new entry at an old one's address would seem to have stayed
        stayed = HolderGroup([each for each in old.members if self._has_stayed(each)])
        if old.members[0].path.state == "lost" and 2 * stayed.bytes < old.bytes:
            return 0  # blocks that are really lost stay lost
        # A container that gained entries need not keep its old blocks: a queue passes them on, and
        # a list reallocates its array.
        kept_bytes = old.bytes if growth.has_grown else stayed.bytes
        rate = min(self.second.rate(new.bytes), RATE_SLACK * self.first.rate(kept_bytes))
        if not stayed.members or len(new.members) == 1:
            rebuilt = self.second.rate(_rebuilt_bytes(old, new))
            rate = min(rate, rebuilt) if rate and rebuilt > 0 else max(rate, rebuilt)
        return rate

    def _earlier_weight(self, growth: HolderGrowth, now: RetainedSize) -> RetainedSize | None:
        """Return the first walk's weight of the same object, or of the same variable's object."""
        weights = self.first.weights
        named = [address for address, each in weights.items() if each.name == now.name]
        is_variable = len(named) == 1 and ANY_ELEMENT not in now.name
        address = named[0] if is_variable else growth.gate
        return _trusted_weight(
            self._first_groups[growth.key], weights.get(address), growth.has_constant_length
        )

    def _net_rate(self, growth: HolderGrowth, net_bytes: float, now: RetainedSize) -> float:
        """Turn a change of `net_bytes` in a holder's retained size into bytes per second."""
        gross_bytes, step = growth.group.bytes, growth.group.gate[-1]
        # Any gain beyond the whole process's existed before, under another holder.
        net_bytes = min(net_bytes, RATE_SLACK * sum(x.weight_bytes for x in self.second.samples))
        if self._entry_rates.get(growth.gate, 0) > 0:
            slots = 0 if step.type in UNCOUNTED else SLOT_BYTES * self._entry_rates[growth.gate]
            return max(self.second.rate(net_bytes), slots)
        if step.entries is None:
            # A native pointer may be stale, or may be malloc's own link to blocks freed since.
            is_native = any(each.is_native for each in growth.group.gate)
            most = RATE_SLACK * self._estimated_rate(growth) if is_native else math.inf
            return min(self.second.rate(net_bytes), most)
        is_cache = step.capacity is not None or self.second.removals.get(growth.gate, False)
        if is_cache or 2 * net_bytes < gross_bytes:
            floor_bytes = LEAST_CACHE_GAIN_BYTES if is_cache else 0
            if net_bytes < max(LEAST_SIZE_GAIN_SHARE * now.size_bytes, floor_bytes):
                net_bytes = 0
        most_bytes = net_bytes if growth.has_grown else RATE_SLACK * gross_bytes
        return self.second.rate(min(net_bytes, most_bytes))

    def _candidates(self) -> Iterator[HolderGrowth]:
        """Yield the holders that have samples in both spans, as yet without a rate."""
        for key, new in self.groups.items():
            has_grown = key in self.sorter.grown
            # Unsure blocks with no trait mostly died during the walk, and are no evidence of
            # growth. `growths` adds those behind stale pointers.
            if key in (("unsure", None), ("unsure", STALE)):
                continue
            if key in self._first_groups and (
                has_grown or HolderGroup(self._first_groups[key].members + new.members).has_one_name
            ):
                steps = filter(None, (member.holder_step for member in new.members))
                containers = {step.address for step in steps} & self._entry_rates.keys()
                address = gate[-1].address if (gate := new.gate) else 0
                growth = HolderGrowth(
                    key=key,
                    group=new,
                    has_grown=has_grown,
                    entry_rates=tuple(self._entry_rates[each] for each in containers),
                    gate=address,
                )
                growth.weight = _trusted_weight(
                    new, self.second.weights.get(address), growth.has_constant_length
                )
                yield growth

    def _stable_limit(self, growth: HolderGrowth) -> int | None:
        """Return the inferred limit if both walks read the same value. An integer that changes is a
        counter, whatever its name."""
        then, now = (walk.weights.get(growth.gate) for walk in (self.first, self.second))
        return now.limit if then and now and then.limit == now.limit else None

    def growths(self) -> list[HolderGrowth]:
        """Return each holder that gained bytes. A nested holder's gain counts for it alone."""
        growths = _main_growths(self._candidates())
        growths.sort(key=lambda each: each.weight.size_bytes if each.weight else 0)
        gross: Counter[int] = Counter()
        for growth in growths:
            gross[growth.gate] += growth.group.bytes + 1
        span_s = self.second.end_s - self.second.start_s
        for growth in growths:
            now, growth.limit = growth.weight, self._stable_limit(growth)
            if now and (then := self._earlier_weight(growth, now)):
                inner = (g for g in growths if g.gate != growth.gate and g.gate in now.retained)
                inner_bytes = span_s * sum(max(0, each.bytes_per_second) for each in inner)
                share = (growth.group.bytes + 1) / gross[growth.gate]
                net_bytes = share * (now.size_bytes - then.size_bytes - inner_bytes)
                growth.bytes_per_second = self._net_rate(growth, net_bytes, now)
            else:
                growth.bytes_per_second = self._estimated_rate(growth)
        # A stale pointer is only detected by comparing two walks, so it needs no second span.
        if (key := ("unsure", STALE)) in self.groups:
            stale = HolderGrowth(key=key, group=self.groups[key], has_grown=False)
            growths.append(replace(stale, bytes_per_second=self.second.rate(stale.group.bytes)))
        return [each for each in growths if each.bytes_per_second > 0]
