"""Reports a Python process's memory by variable, and which variables it could do without.

The recorder asks for this when the process is near its peak.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from memwhy.holder import Allocation, Snapshot
from memwhy.holders import shares
from memwhy.holders.device_heap import spread_over
from memwhy.holders.grouping import HolderGroup, SamplePath
from memwhy.holders.heap import Sample
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.unneeded import unneeded_among
from memwhy.holders.walk import HeapWalk

# Few samples keep the walk short, so that it ends before the peak does.
SAMPLES, TRACED_SAMPLES = 160, 160


def _traced_sites(inquiry: Inquiry, walk: HeapWalk) -> dict[int, tuple[int, int]]:
    """Choose some of the tracer's samples, and return their site hashes and weights by address."""
    live = {each.address: each for each in walk.heap.blocks_of(inquiry.live_samples())}
    chosen = spread_over({x: each.weight_bytes for x, each in live.items()}, TRACED_SAMPLES)
    return {each.address: (live[each.address].site_hash, each.weight_bytes) for each in chosen}


def _allocations(
    groups: Sequence[HolderGroup], traced: Sequence[SamplePath], sites: dict[int, tuple[int, int]]
) -> Iterator[Allocation]:
    """Yield where each holder's memory was allocated. An allocation's `site` is still a hash here,
    which the recorder turns into a place in the code."""
    by_name: dict[str, Counter[int]] = defaultdict(Counter)
    for member in traced:
        site, size_bytes = sites[member.sample.address]
        by_name[member.holder_name][site] += size_bytes
    for index, group in enumerate(groups):
        for site, size_bytes in by_name[group.members[0].holder_name].most_common(shares.LISTED):
            yield Allocation(holder=index, site=site, size_bytes=size_bytes)


def variables_of(inquiry: Inquiry, room_bytes: int | None, started_ns: int) -> Snapshot:
    """Return the process's largest variables. Raises `Unreadable`.

    `started_ns` is when the process began, on the wall clock. A source file that has changed since
    is not used to advise a `del`.
    """
    size_bytes = inquiry.memory.resident_bytes()
    walk = inquiry.census(room_bytes)
    with closing(walk.heap):
        samples, sites = walk.heap.sample(SAMPLES, None), _traced_sites(inquiry, walk)
        own = {each.address for each in samples}
        others = [Sample(address, 0, 0) for address in sites.keys() - own]
        kept = shares.by_variable(walk, [*samples, *others], shares.LEAST_SHARE * size_bytes)
        groups = shares.by_name([each for each in kept if each.sample.weight_bytes])
        groups = [x for x in groups[: shares.LISTED] if x.bytes > shares.LEAST_SHARE * size_bytes]
        holders = tuple(
            shares.describe_holder(inquiry, walk, x, x.bytes, size_bytes) for x in groups
        )
        traced = [each for each in kept if each.sample.address in sites]
        try:
            unneeded = [*unneeded_among(walk, groups, size_bytes, started_ns)]
        except Unreadable:
            # This second traversal needs more memory than the first. The holders stand without it.
            unneeded = []
        snapshot = Snapshot(size_bytes=size_bytes, holders=holders, unneeded=tuple(unneeded))
        return replace(snapshot, allocations=tuple(_allocations(groups, traced, sites)))
