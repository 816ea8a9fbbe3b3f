"""Who holds a Python process's memory now, by variable, and which variables it could do without."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from memwhy.holder import Allocation, Snapshot
from memwhy.holders import shares
from memwhy.holders.device_heap import spread_over
from memwhy.holders.grouping import Found, Group
from memwhy.holders.heap import Sample
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.unneeded import unneeded_among
from memwhy.holders.walk import HeapWalk

SAMPLES, TRACED_SAMPLES = 160, 160


def _traced(inquiry: Inquiry, look: HeapWalk) -> dict[int, tuple[int, int]]:
    """Some of the tracer's samples. By address, each one's site and its weight."""
    live = {each.address: each for each in look.heap.blocks_of(inquiry.live_samples())}
    chosen = spread_over({x: each.weight_bytes for x, each in live.items()}, TRACED_SAMPLES)
    return {each.address: (live[each.address].site_hash, each.weight_bytes) for each in chosen}


def _allocations(
    groups: Sequence[Group], traced: Sequence[Found], sites: dict[int, tuple[int, int]]
) -> Iterator[Allocation]:
    """Here an allocation's `site` is a hash, which the recorder turns into a place."""
    by_name: dict[str, Counter[int]] = defaultdict(Counter)
    for found in traced:
        site, size_bytes = sites[found.sample.address]
        by_name[found.holder_name][site] += size_bytes
    for place, group in enumerate(groups):
        for site, size_bytes in by_name[group.members[0].holder_name].most_common(shares.LISTED):
            yield Allocation(holder=place, site=site, size_bytes=size_bytes)


def variables_of(inquiry: Inquiry, room_bytes: int | None, started_ns: int) -> Snapshot:
    """The process loaded no code before `started_ns`, on the wall clock. Raises `Unreadable`."""
    size_bytes = inquiry.memory.resident_bytes()
    look = inquiry.census(room_bytes)
    with closing(look.heap):
        samples, sites = look.heap.sample(SAMPLES, None), _traced(inquiry, look)
        own = {each.address for each in samples}
        others = [Sample(address, 0, 0) for address in sites.keys() - own]
        kept = shares.by_variable(look, [*samples, *others], shares.LEAST_SHARE * size_bytes)
        groups = shares.by_name([each for each in kept if each.sample.weight_bytes])
        groups = [x for x in groups[: shares.LISTED] if x.bytes > shares.LEAST_SHARE * size_bytes]
        holders = tuple(shares.described(inquiry, look, x, x.bytes, size_bytes) for x in groups)
        traced = [each for each in kept if each.sample.address in sites]
        unneeded = [*unneeded_among(look, groups, size_bytes, started_ns)]
        snapshot = Snapshot(size_bytes=size_bytes, holders=holders, unneeded=tuple(unneeded))
        return replace(snapshot, allocations=tuple(_allocations(groups, traced, sites)))
