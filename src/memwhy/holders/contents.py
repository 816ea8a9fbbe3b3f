"""What is in a process now: what keeps the most, and the commonest types."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from memwhy.holders import shares
from memwhy.holders.grouping import Found
from memwhy.holders.heap import Totals
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.objects.device_counters import pytorch_allocator, pytorch_counters
from memwhy.holders.objects.managed import managed_runtime
from memwhy.holders.paths import NATIVE
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.walk import HeapWalk
from memwhy.model.allocators import advice_on_allocators
from memwhy.model.contents import GpuContents, ProcessContents, TypeTotal
from memwhy.model.report import BlindSpot
from memwhy.probes import cgroup, proc
from memwhy.units import format_size

# A holder of a tenth of the heap is then measured to within about a tenth.
SAMPLES = 1000
LISTED = 10
NOTABLE_SHARE, LEAST_OPAQUE_BYTES = 0.2, 16 << 20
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


def _types(look: HeapWalk, members: Sequence[Found]) -> Iterator[TypeTotal]:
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


def _on_gpus(inquiry: Inquiry) -> Iterator[GpuContents]:
    variable = pytorch_allocator(inquiry.libraries)
    pytorchs = [*pytorch_counters(inquiry.memory, variable)] if variable else []
    for counter in (*pytorchs, *inquiry.device_counters):
        if not (totals := counter.read(inquiry.memory)):
            continue
        found = GpuContents(
            device=counter.device,
            framework=counter.framework,
            tensor_bytes=totals.used_bytes,
            reserved_bytes=totals.reserved_bytes,
        )
        if counter in pytorchs:
            with Inquiry(inquiry.memory, device=counter.device) as own, suppress(Unreadable):
                tensors = shares.tensors_of(own, room_bytes())
                found = replace(found, roles=tensors.roles, holders=tensors.holders)
        yield found


def _blind_spots(inquiry: Inquiry, totals: Totals) -> Iterator[BlindSpot]:
    if totals.opaque_bytes > max(LEAST_OPAQUE_BYTES, NOTABLE_SHARE * totals.live_bytes):
        yield BlindSpot(
            f"{format_size(totals.opaque_bytes)} was mapped directly, or by an allocator whose "
            "blocks cannot be told apart.",
            advice_on_allocators(each.path for each in inquiry.libraries.all),
        )


def read_contents(inquiry: Inquiry, pid: int, name: str) -> tuple[ProcessContents, Totals]:
    """Raises `Unreadable`."""
    managed_heap = managed_heap_of(inquiry)
    look = inquiry.census(room_bytes())
    with closing(look.heap):
        totals = look.heap.totals
        # A runtime's own tables say nothing of what the program keeps.
        samples = [] if managed_heap else look.heap.sample(SAMPLES, None)
        members = shares.with_paths(look, samples)
        scale = totals.live_bytes / max(1, sum(sample.weight_bytes for sample in samples))
        ranked = shares.by_holder(members)
        holders = tuple(shares.largest_holders(inquiry, look, ranked, scale))
        types = tuple(_types(look, members))
    placed_bytes = min(totals.live_bytes, round(scale * sum(each.bytes for each in ranked)))
    return ProcessContents(
        pid=pid,
        name=name,
        managed_heap=managed_heap,
        rss_bytes=inquiry.memory.resident_bytes(),
        live_bytes=totals.live_bytes + totals.opaque_bytes,
        free_bytes=totals.free_bytes,
        holders=holders,
        other_bytes=placed_bytes - sum(each.retained_bytes or 0 for each in holders),
        unplaced_bytes=totals.live_bytes - placed_bytes + totals.opaque_bytes,
        types=types,
        gpus=tuple(_on_gpus(inquiry)),
        blind_spots=() if managed_heap else tuple(_blind_spots(inquiry, totals)),
    ), totals


def contents_of(pid: int) -> ProcessContents:
    """Raises `Unreadable`."""
    with Inquiry(pid) as inquiry:
        stat = proc.read_stat(pid)
        return read_contents(inquiry, pid, stat.name if stat else "")[0]
