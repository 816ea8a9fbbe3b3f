"""Divides what one census found among its holders.

Each block belongs to the root that is nearest to it, so it is counted once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

from memwhy.holder import Holder, Role, Snapshot
from memwhy.holders import grouping
from memwhy.holders.description import holder_of
from memwhy.holders.device_heap import DeviceHeap
from memwhy.holders.grouping import Found, Group, Sorter
from memwhy.holders.heap import Sample
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.pytorch import role_of
from memwhy.holders.paths import Step
from memwhy.holders.walk import HeapWalk

LISTED = 10
LEAST_SHARE = 0.005
STORAGE_SAMPLES = 400
_OWNERS = ("module", "class", "frame")


def with_paths(look: HeapWalk, samples: Sequence[Sample]) -> list[Found]:
    """Walks to the samples. The holder of each is where its path parts from others like it."""
    paths = look.paths([sample.address for sample in samples])
    cut = grouping.fans_out(paths.values())
    pairs = ((each, paths[each.address]) for each in samples if each.address in paths)
    return [
        Found(x, path, grouping.outside_extensions(path, cut(path)) if path.state == "kept" else 0)
        for x, path in pairs
    ]


def by_holder(members: Sequence[Found]) -> list[Group]:
    """Largest first. Things of one shape, such as every function's code, each have a name."""
    placed = (found for found in members if found.path.state != "unsure")
    key_of = Sorter(()).key_of
    groups = grouping.grouped(placed, lambda found: (key_of(found), found.holder_name))
    return sorted(groups.values(), key=lambda group: -group.bytes)


def _variable_on(look: HeapWalk, steps: Sequence[Step]) -> int:
    """The place of the first step that users have a name for. An instance of their own class is
    passed for the attribute that has the memory."""
    for place, (step, following) in enumerate(pairwise(steps)):
        is_owner = step.type in _OWNERS or (look.python and look.python.is_users_object(step))
        is_named = following.link.startswith(".") and not following.link.startswith("._")
        if place and not (is_owner and (is_named or step.type in _OWNERS)):
            return place
    return max(0, len(steps) - 1)


def _is_believable(found: Found) -> bool:
    """A library's native state is full of stale pointers to blocks that are now another's."""
    steps = found.path.steps
    is_in_library = steps[0].type == "module" and bool(steps[0].anchor and steps[0].anchor.name)
    return not (is_in_library and any(step.is_native for step in steps))


def by_variable(look: HeapWalk, samples: Sequence[Sample], least_bytes: float = 0) -> list[Found]:
    """Walks to the samples that something keeps. The holder of each is the variable that leads to
    it. Naming takes longest, so a root that leads to under `least_bytes` is left out."""
    trails = look.quick_trails([sample.address for sample in samples])
    modules = look.roots.modules if look.roots else {}
    by_root = defaultdict(list)
    for sample in samples:
        if trail := trails.get(sample.address):
            # A module and its dict come before the variable.
            by_root[trail.root, trail.nodes[2:3] if trail.root in modules else ()].append(sample)
    large = (x for x in by_root.values() if sum(each.weight_bytes for each in x) >= least_bytes)
    chosen = [sample for group in large for sample in group]
    paths = look.paths_of({each.address: trails[each.address] for each in chosen})
    pairs = ((each, paths[each.address]) for each in chosen if paths[each.address].state == "kept")
    found = (Found(sample, path, _variable_on(look, path.steps)) for sample, path in pairs)
    return [*filter(_is_believable, found)]


def by_name(members: Sequence[Found]) -> list[Group]:
    """Largest first."""
    groups = grouping.grouped(members, lambda found: found.holder_name).values()
    return sorted(groups, key=lambda group: -group.bytes)


def described(
    inquiry: Inquiry, look: HeapWalk, group: Group, size_bytes: int, whole_bytes: int
) -> Holder:
    holder = holder_of(group, lambda found: inquiry.package_of(look, found))
    return replace(holder, retained_bytes=size_bytes, share=round(size_bytes / whole_bytes, 3))


def largest_holders(
    inquiry: Inquiry, look: HeapWalk, groups: Sequence[Group], scale: float = 1
) -> Iterator[Holder]:
    """`scale` turns the samples' weights into bytes."""
    whole_bytes = max(1, look.heap.totals.live_bytes)
    for group in groups[:LISTED]:
        if (size_bytes := int(group.bytes * scale)) > LEAST_SHARE * whole_bytes:
            yield described(inquiry, look, group, size_bytes, whole_bytes)


def tensors_of(inquiry: Inquiry, room_bytes: int | None) -> Snapshot:
    """Who holds the tensors on the inquiry's device now. Raises `Unreadable`."""
    look = inquiry.census(room_bytes)
    with closing(look.heap) as heap:
        assert isinstance(heap, DeviceHeap)
        members = by_variable(look, heap.sample(STORAGE_SAMPLES, None))
        look.memory.forget()
        # A step's temporaries die during the walk, and others take their addresses.
        kept = [each for each in members if heap.is_unchanged(each.sample.address)]
        roles = Counter[str]()
        for found in kept:
            roles[role_of(found.path.steps)] += found.sample.weight_bytes
        size_bytes = heap.totals.live_bytes
        roles[Role.OTHER] += max(0, size_bytes - roles.total())
        holders = tuple(largest_holders(inquiry, look, by_name(kept)))
    return Snapshot(size_bytes=size_bytes, holders=holders, roles=dict((+roles).most_common()))
