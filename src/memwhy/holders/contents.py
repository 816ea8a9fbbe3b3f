"""What is in a process now: what keeps the most, and the commonest types.

Each block belongs to the root that is nearest to it, so it is counted once.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from memwhy.holder import Holder
from memwhy.holders import grouping
from memwhy.holders.description import holder_of
from memwhy.holders.grouping import Found, Group, Sorter
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.managed import managed_runtime
from memwhy.holders.paths import NATIVE
from memwhy.holders.walk import Look
from memwhy.model.contents import ProcessContents, TypeTotal
from memwhy.probes import cgroup, proc

# A holder of a tenth of the heap is then measured to within about a tenth.
SAMPLES = 1000
LISTED = 10
LEAST_SHARE = 0.005
FREE_SHARE = 0.5  # of the memory that is left, the walk may take this


def room_bytes() -> int | None:
    rooms = [proc.read_meminfo().get("MemAvailable")]
    ours = cgroup.find("/proc/self")
    if ours and ours.limit_bytes and (usage := ours.usage()):
        rooms.append(ours.limit_bytes - usage[1])
    return min((int(FREE_SHARE * room) for room in rooms if room is not None), default=None)


def managed_heap_of(inquiry: Inquiry) -> str | None:
    """The runtime that has the process's objects, unless they are Python's."""
    return None if inquiry.python_roots() else managed_runtime(inquiry.libraries)


def _types(look: Look, members: Sequence[Found]) -> Iterator[TypeTotal]:
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for shape in sorted(look.shapes.counted() if look.shapes else (), key=lambda each: -each.bytes)[
        :LISTED
    ]:
        if shape.count:
            name = look.type_name(shape.address)
            counts[name] += shape.count
            sizes[name] += shape.bytes
    for sample, path, *_ in members:
        last = path.steps[-1] if path.steps else None
        if last and last.is_native and last.address == sample.address and last.type != NATIVE:
            counts[last.type] += round(sample.weight_bytes / sample.size_bytes)
            sizes[last.type] += sample.weight_bytes
    return (TypeTotal(name, counts[name], size) for name, size in sizes.most_common(LISTED))


def _by_holder(members: Sequence[Found]) -> list[Group]:
    """Things of one shape, such as the code of every function, have each its own name."""
    placed = (found for found in members if found.path.state != "unsure")
    key_of = Sorter(()).key_of
    groups = grouping.grouped(placed, lambda found: (key_of(found), found.holder_name))
    return [*groups.values()]


def _holders(
    inquiry: Inquiry, look: Look, groups: Sequence[Group], scale: float
) -> Iterator[Holder]:
    for group in groups:
        holder = holder_of(group, lambda found: inquiry.package_of(look, found))
        size_bytes = int(group.bytes * scale)
        share = round(size_bytes / max(1, look.heap.totals.live_bytes), 3)
        yield replace(holder, retained_bytes=size_bytes, share=share)


def contents_of(pid: int) -> ProcessContents:
    """Raises `Unreadable`."""
    with Inquiry(pid) as inquiry:
        managed_heap = managed_heap_of(inquiry)
        look = inquiry.census(room_bytes())
        with closing(look.heap):
            totals = look.heap.totals
            # A runtime's own tables say nothing of what the program keeps.
            samples = [] if managed_heap else look.heap.sample(SAMPLES, None)
            paths = look.paths([sample.address for sample in samples])
            cut = grouping.fans_out(paths.values())
            pairs = [(sample, paths[sample.address]) for sample in samples]
            members = [
                Found(
                    s,
                    path,
                    grouping.outside_extensions(path, cut(path)) if path.state == "kept" else 0,
                )
                for s, path in pairs
            ]
            sampled_bytes = sum(sample.weight_bytes for sample in samples)
            scale = totals.live_bytes / max(1, sampled_bytes)
            ranked = sorted(_by_holder(members), key=lambda group: -group.bytes)
            large = [each for each in ranked[:LISTED] if each.bytes > LEAST_SHARE * sampled_bytes]
            holders = tuple(_holders(inquiry, look, large, scale))
            types = tuple(_types(look, members))
        placed_bytes = min(totals.live_bytes, round(scale * sum(each.bytes for each in ranked)))
        stat = proc.read_stat(pid)
        return ProcessContents(
            pid=pid,
            name=stat.name if stat else "",
            managed_heap=managed_heap,
            rss_bytes=inquiry.resident_bytes()[0],
            live_bytes=totals.live_bytes + totals.opaque_bytes,
            free_bytes=totals.free_bytes,
            holders=holders,
            other_bytes=placed_bytes - sum(each.retained_bytes or 0 for each in holders),
            unplaced_bytes=totals.live_bytes - placed_bytes + totals.opaque_bytes,
            types=types,
        )
