"""Reports what a process holds now: its largest holders and its largest types.

This is the work behind `memwhy ps --holders`, and behind a report on one core file.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from memwhy.holders import shares
from memwhy.holders.grouping import SamplePath
from memwhy.holders.heap import HeapTotals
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

# With this many samples, a holder of a tenth of the heap is measured to within about a tenth.
SAMPLES = 1000
LISTED = 10
# Unexplained memory is reported as a blind spot if it exceeds both this share of the heap and these
# bytes.
NOTABLE_SHARE, LEAST_OPAQUE_BYTES = 0.2, 16 << 20
FREE_SHARE = 0.5  # the walk may take this share of the memory that is still available


def room_bytes() -> int | None:
    """Return how much memory a walk may take, given the host's and our own cgroup's."""
    rooms = [proc.read_meminfo().get("MemAvailable")]
    ours = cgroup.find("/proc/self")
    if ours and ours.limit_bytes and (usage := ours.usage()):
        rooms.append(ours.limit_bytes - usage[1])
    return min((int(FREE_SHARE * room) for room in rooms if room is not None), default=None)


def managed_heap_of(inquiry: Inquiry) -> str | None:
    """Return the name of the runtime that manages the process's objects. None for
    Python and for native programs."""
    return None if inquiry.python_roots() else managed_runtime(inquiry.libraries)


def _largest_types(walk: HeapWalk, members: Sequence[SamplePath]) -> Iterator[TypeTotal]:
    """Return the types with the most bytes. Python's are counted exactly, and C++ classes are
    estimated from the samples."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    shapes = walk.shapes.counted() if walk.shapes else []
    for shape in sorted(shapes, key=lambda each: -each.bytes)[:LISTED]:
        if shape.count:
            name = walk.type_name(shape.address)
            counts[name] += shape.count
            sizes[name] += shape.bytes
    for sample, path, *_ in members:
        last = path.steps[-1] if path.steps else None
        if last and last.is_native and last.address == sample.address and last.type != NATIVE:
            counts[last.type] += round(sample.weight_bytes / sample.size_bytes)
            sizes[last.type] += sample.weight_bytes
    return (TypeTotal(name, counts[name], size) for name, size in sizes.most_common(LISTED))


def _gpu_contents(inquiry: Inquiry) -> Iterator[GpuContents]:
    """Yield each GPU allocator's totals, and for PyTorch the holders of its tensors too."""
    variable = pytorch_allocator(inquiry.libraries)
    pytorch_devices = [*pytorch_counters(inquiry.memory, variable)] if variable else []
    for counter in (*pytorch_devices, *inquiry.device_counters):
        if not (totals := counter.read(inquiry.memory)):
            continue
        found = GpuContents(
            device=counter.device,
            framework=counter.framework,
            tensor_bytes=totals.used_bytes,
            reserved_bytes=totals.reserved_bytes,
        )
        if counter in pytorch_devices:
            with Inquiry(inquiry.memory, device=counter.device) as on_device, suppress(Unreadable):
                tensors = shares.tensors_of(on_device, room_bytes())
                found = replace(found, roles=tensors.roles, holders=tensors.holders)
        yield found


def _blind_spots(inquiry: Inquiry, totals: HeapTotals) -> Iterator[BlindSpot]:
    if totals.opaque_bytes > max(LEAST_OPAQUE_BYTES, NOTABLE_SHARE * totals.live_bytes):
        yield BlindSpot(
            f"{format_size(totals.opaque_bytes)} was mapped directly, or by an allocator whose "
            "blocks cannot be told apart.",
            advice_on_allocators(each.path for each in inquiry.libraries.all),
        )


def read_contents(inquiry: Inquiry, pid: int, name: str) -> tuple[ProcessContents, HeapTotals]:
    """Walk the heap once, and return its contents and the census's totals. Raises `Unreadable`."""
    managed_heap = managed_heap_of(inquiry)
    walk = inquiry.census(room_bytes())
    with closing(walk.heap):
        totals = walk.heap.totals
        # A managed runtime's native blocks say nothing about what the program keeps.
        samples = [] if managed_heap else walk.heap.sample(SAMPLES, None)
        members = shares.with_paths(walk, samples)
        scale = totals.live_bytes / max(1, sum(sample.weight_bytes for sample in samples))
        ranked = shares.by_holder(members)
        holders = tuple(shares.largest_holders(inquiry, walk, ranked, scale))
        types = tuple(_largest_types(walk, members))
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
        gpus=tuple(_gpu_contents(inquiry)),
        blind_spots=() if managed_heap else tuple(_blind_spots(inquiry, totals)),
    ), totals


def contents_of(pid: int) -> ProcessContents:
    """Return what a live process holds now. Raises `Unreadable`."""
    with Inquiry(pid) as inquiry:
        stat = proc.read_stat(pid)
        return read_contents(inquiry, pid, stat.name if stat else "")[0]
