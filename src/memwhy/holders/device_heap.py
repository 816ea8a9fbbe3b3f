"""A census of the host's heap that measures PyTorch's tensors on one GPU instead of host bytes.

A tensor's data is on the device, and its `StorageImpl` is a small block on the host. So the walk
goes to that block, and counts it as the device's bytes. Views share a storage, and count once.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from memwhy.holders.heap import HeapScanner, HeapTotals, Sample, TrailNode
from memwhy.holders.objects.device_counters import pytorch_allocator, pytorch_counters
from memwhy.holders.objects.pytorch import STORAGE_BYTES, Storage, Storages
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.holders.sources.regions import Region
from memwhy.probes.tracer.table import LiveSample

# cuBLAS's workspaces and the like come from the allocator too, and have no `StorageImpl`.
UNSTORED_BYTES = 256 << 20
# The storages and the allocator's total may differ by this factor: storages come and go during a
# census, and a block may be larger than its storage.
AGREEMENT_FACTOR = 2


def spread_over(sizes: Mapping[int, int], count: int) -> list[Sample]:
    """Choose about `count` blocks, evenly spaced by bytes, and weight each to stand for the others.
    `sizes` is by address. Large blocks are all taken, at their own size."""
    if len(sizes) <= count:
        return [Sample(address, size, size) for address, size in sorted(sizes.items()) if size]
    blocks, step_bytes = sorted(sizes.items()), max(1, sum(sizes.values()) // count)
    large = [Sample(address, size, size) for address, size in blocks if size >= step_bytes]
    small = [each for each in blocks if each[1] < step_bytes]
    edges = pairwise(accumulate((size for _, size in small), initial=step_bytes // 2))
    chosen = (
        x for x, (a, b) in zip(small, edges, strict=True) if a // step_bytes < b // step_bytes
    )
    return sorted([*large, *(Sample(*each, step_bytes) for each in chosen)])


class DeviceHeap(HeapScanner):
    """A `HeapScanner` whose totals, samples and retained sizes are those of GPU storages."""

    def __init__(
        self, memory: Memory, libraries: Libraries, device: int, budget_bytes: int
    ) -> None:
        super().__init__(memory, libraries, budget_bytes)
        self._device = device
        self._reader = Storages(memory, libraries)
        self._allocator = pytorch_allocator(libraries)
        self.storages: dict[int, Storage] = {}  # by the address of each `StorageImpl`
        self.list_instances(self._reader.vtables)

    def _allocator_figures(self) -> list[int]:
        """Return the allocator's own bytes in use and their peak, or nothing if unknown."""
        self._memory.forget()
        counters = pytorch_counters(self._memory, self._allocator) if self._allocator else ()
        found = (each.read(self._memory) for each in counters if each.device == self._device)
        return [size for totals in found if totals for size in totals[:2]]

    def count(self, regions: Sequence[Region]) -> None:
        """Take the census. Raises `Unreadable` if the storages disagree widely with the allocator's
        own figures."""
        before = self._allocator_figures()
        super().count(regions)
        found = ((x, self._reader.read(x)) for x in self.instances(self._reader.vtables))
        self.storages = {x: each for x, each in found if each and each.device == self._device}
        size_bytes, allocator_figures = self.totals.live_bytes, before + self._allocator_figures()
        is_too_small = AGREEMENT_FACTOR * size_bytes + UNSTORED_BYTES < min(
            allocator_figures, default=0
        )
        if is_too_small or size_bytes > AGREEMENT_FACTOR * max(
            allocator_figures, default=size_bytes
        ):
            raise Unreadable("storages")

    @property
    def totals(self) -> HeapTotals:
        size_bytes = sum(each.size_bytes for each in self.storages.values())
        return HeapTotals(len(self.storages), size_bytes, 0, 0, super().totals.swapped_pages)

    def sample(
        self, count: int, since: HeapScanner | None, with_opaque: bool = False
    ) -> list[Sample]:
        earlier = since.storages if isinstance(since, DeviceHeap) else {}
        new = {x: each.size_bytes for x, each in self.storages.items() if earlier.get(x) != each}
        return spread_over(new, count)

    def weigh(self, gate: int, addresses: Sequence[int]) -> tuple[int, set[int]]:
        _, retained = super().weigh(gate, [*addresses, *self.storages])
        size_bytes = sum(self.storages[x].size_bytes for x in retained & self.storages.keys())
        return size_bytes, retained.intersection(addresses)

    def has_weight(self, address: int) -> bool:
        return address in self.storages

    def is_unchanged(self, address: int) -> bool:
        """Whether a storage of the census is still there."""
        return self._reader.read(address) == self.storages[address]

    def host_bytes(self, sample: Sample) -> int:
        return STORAGE_BYTES

    def data_bytes(self, node: TrailNode) -> int:
        return self.storages[node.address].size_bytes if node.address in self.storages else 0

    def blocks_of(self, samples: Iterable[LiveSample]) -> list[LiveSample]:
        owners = {each.data: address for address, each in self.storages.items()}
        return [
            each._replace(address=owners[each.address])
            for each in samples
            if each.address in owners
        ]
