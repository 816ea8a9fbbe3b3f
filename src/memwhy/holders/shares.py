"""Divides what one census found among its holders.

Each block belongs to the root that is nearest to it, so it is counted once.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from memwhy.holder import Holder, Role, Snapshot
from memwhy.holders import grouping
from memwhy.holders.description import holder_of
from memwhy.holders.device_heap import DeviceHeap
from memwhy.holders.grouping import Found, Group, Sorter
from memwhy.holders.heap import Sample
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.pytorch import role_of
from memwhy.holders.walk import Look

LISTED = 10
LEAST_SHARE = 0.005
STORAGE_SAMPLES = 400


def with_paths(look: Look, samples: Sequence[Sample]) -> list[Found]:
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


def largest_holders(
    inquiry: Inquiry, look: Look, groups: Sequence[Group], scale: float = 1
) -> Iterator[Holder]:
    """`scale` turns the samples' weights into bytes."""
    whole_bytes = max(1, look.heap.totals.live_bytes)
    for group in groups[:LISTED]:
        if (size_bytes := int(group.bytes * scale)) > LEAST_SHARE * whole_bytes:
            holder = holder_of(group, lambda found: inquiry.package_of(look, found))
            share = round(size_bytes / whole_bytes, 3)
            yield replace(holder, retained_bytes=size_bytes, share=share)


def _at_variable(found: Found) -> Found:
    """A model has a holder for each layer. What users know is the variable that has the model."""
    steps = found.path.steps
    anchors = [at for at, step in enumerate(steps[: found.cut + 1]) if step.anchor]
    has_module = any(step.module.startswith(("torch.nn.", "torch.optim.")) for step in steps)
    if not (anchors and has_module):
        return found
    first = next(at for at, step in enumerate(steps) if step.module.startswith("torch."))
    inner = [at for at, step in enumerate(steps) if step.link in ("._modules", "._parameters")]
    cut = min([found.cut, first, *(at - 1 for at in inner)])
    return found._replace(cut=max(cut, min(found.cut, anchors[-1] + 1)))


def tensors_of(inquiry: Inquiry, room_bytes: int | None) -> Snapshot:
    """Who holds the tensors on the inquiry's device now. Raises `Unreadable`."""
    look = inquiry.census(room_bytes)
    with closing(look.heap) as heap:
        assert isinstance(heap, DeviceHeap)
        members = with_paths(look, heap.sample(STORAGE_SAMPLES, None))
        look.memory.forget()
        # A step's temporaries die during the walk, and would seem to have been lost.
        kept = [
            _at_variable(each)
            for each in members
            if each.path.state == "kept" and heap.is_unchanged(each.sample.address)
        ]
        roles = Counter[str]()
        for found in kept:
            roles[role_of(found.path.steps)] += found.sample.weight_bytes
        size_bytes = heap.totals.live_bytes
        roles[Role.OTHER] += max(0, size_bytes - roles.total())
        holders = tuple(largest_holders(inquiry, look, by_holder(kept)))
    return Snapshot(size_bytes=size_bytes, holders=holders, roles=dict((+roles).most_common()))
