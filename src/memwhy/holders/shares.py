"""Divides the memory in one census among its holders.

Each block belongs to the root that is nearest to it, so it is counted once. contents.py, cores.py
and peak.py build their reports from these functions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

from memwhy.holder import Holder, Snapshot, TensorRole
from memwhy.holders import grouping
from memwhy.holders.description import holder_of
from memwhy.holders.device_heap import DeviceHeap
from memwhy.holders.grouping import HolderGroup, HolderSorter, SamplePath
from memwhy.holders.heap import Sample
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.pytorch import role_of
from memwhy.holders.paths import Step
from memwhy.holders.walk import HeapWalk

LISTED = 10
# A holder of less than this share of the heap is not listed.
LEAST_SHARE = 0.005
STORAGE_SAMPLES = 400
# Steps of these types only contain variables, and are never the holder themselves.
_SCOPES = ("module", "class", "frame")


def with_paths(walk: HeapWalk, samples: Sequence[Sample]) -> list[SamplePath]:
    """Walk to the samples. The holder of each is the step at which similar paths fork."""
    paths = walk.paths([sample.address for sample in samples])
    fork_index = grouping.fork_finder(paths.values())
    pairs = ((each, paths[each.address]) for each in samples if each.address in paths)
    return [
        SamplePath(
            x,
            path,
            grouping.outside_extensions(path, fork_index(path)) if path.state == "kept" else 0,
        )
        for x, path in pairs
    ]


def by_holder(members: Sequence[SamplePath]) -> list[HolderGroup]:
    """Group samples by holder, largest first. Objects of one shape under many names, such as every
    function's code, form a group for each name."""
    placed = (member for member in members if member.path.state != "unsure")
    key_of = HolderSorter(()).key_of
    groups = grouping.grouped(placed, lambda member: (key_of(member), member.holder_name))
    return sorted(groups.values(), key=lambda group: -group.bytes)


def _variable_index(walk: HeapWalk, steps: Sequence[Step]) -> int:
    """Return the index of the first step that users have a name for. An instance of one of their
    own classes is skipped in favour of the attribute that holds the memory."""
    for place, (step, following) in enumerate(pairwise(steps)):
        is_owner = step.type in _SCOPES or (walk.python and walk.python.is_users_object(step))
        is_named = following.link.startswith(".") and not following.link.startswith("._")
        if place and not (is_owner and (is_named or step.type in _SCOPES)):
            return place
    return max(0, len(steps) - 1)


def _is_believable(member: SamplePath) -> bool:
    """False for a path through a library's native state, which is full of stale pointers to blocks
    that something else now owns. Also false for one from a bare dict, which is what is left of a
    module while Python shuts down."""
    steps = member.path.steps
    if steps[0].type == "dict" and not steps[0].anchor:
        return False
    is_in_library = steps[0].type == "module" and bool(steps[0].anchor and steps[0].anchor.name)
    return not (is_in_library and any(step.is_native for step in steps))


def by_variable(
    walk: HeapWalk, samples: Sequence[Sample], least_bytes: float = 0
) -> list[SamplePath]:
    """Walk to the samples that Python's roots keep. The holder of each is the variable that leads
    to it.

    Naming paths takes the most time, so a root that leads to under `least_bytes` is left out.
    """
    trails = walk.quick_trails([sample.address for sample in samples])
    modules = walk.roots.modules if walk.roots else {}
    by_root = defaultdict(list)
    for sample in samples:
        if trail := trails.get(sample.address):
            # A module and its dict come before the variable.
            by_root[trail.root, trail.nodes[2:3] if trail.root in modules else ()].append(sample)
    large = (x for x in by_root.values() if sum(each.weight_bytes for each in x) >= least_bytes)
    chosen = [sample for group in large for sample in group]
    paths = walk.paths_of({each.address: trails[each.address] for each in chosen})
    pairs = ((each, paths[each.address]) for each in chosen if paths[each.address].state == "kept")
    found = (SamplePath(sample, path, _variable_index(walk, path.steps)) for sample, path in pairs)
    return [*filter(_is_believable, found)]


def by_name(members: Sequence[SamplePath]) -> list[HolderGroup]:
    """Group samples by the name of their holder, largest first."""
    groups = grouping.grouped(members, lambda member: member.holder_name).values()
    return sorted(groups, key=lambda group: -group.bytes)


def describe_holder(
    inquiry: Inquiry, walk: HeapWalk, group: HolderGroup, size_bytes: int, whole_bytes: int
) -> Holder:
    """Return a group as a `Holder` that retains `size_bytes` out of `whole_bytes`."""
    holder = holder_of(group, lambda found: inquiry.package_of(walk, found))
    return replace(holder, retained_bytes=size_bytes, share=round(size_bytes / whole_bytes, 3))


def largest_holders(
    inquiry: Inquiry, walk: HeapWalk, groups: Sequence[HolderGroup], scale: float = 1
) -> Iterator[Holder]:
    """Yield the first few groups as holders. `scale` turns sample weights into bytes."""
    whole_bytes = max(1, walk.heap.totals.live_bytes)
    for group in groups[:LISTED]:
        if (size_bytes := int(group.bytes * scale)) > LEAST_SHARE * whole_bytes:
            yield describe_holder(inquiry, walk, group, size_bytes, whole_bytes)


def tensors_of(inquiry: Inquiry, room_bytes: int | None) -> Snapshot:
    """Return who holds the tensors on the inquiry's device now. Raises `Unreadable`."""
    walk = inquiry.census(room_bytes)
    with closing(walk.heap) as heap:
        assert isinstance(heap, DeviceHeap)
        members = by_variable(walk, heap.sample(STORAGE_SAMPLES, None))
        walk.memory.forget()
        # A training step's temporaries die during the walk, and others reuse their addresses.
        kept = [each for each in members if heap.is_unchanged(each.sample.address)]
        roles = Counter[str]()
        for member in kept:
            roles[role_of(member.path.steps)] += member.sample.weight_bytes
        size_bytes = heap.totals.live_bytes
        roles[TensorRole.OTHER] += max(0, size_bytes - roles.total())
        holders = tuple(largest_holders(inquiry, walk, by_name(kept)))
    return Snapshot(size_bytes=size_bytes, holders=holders, roles=dict((+roles).most_common()))
