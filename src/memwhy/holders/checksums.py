"""Uses checksums of memory, taken at two times, to reject false leaks and stale pointers.

A block that is really lost cannot change. A holder of new blocks must have changed: native memory
has no types, so an array's unused capacity looks like its entries, but a block that is the same as
at the last walk had its pointers before the new blocks were allocated.
"""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from memwhy.holders.heap import BlockKind, HeapScanner, Sample, Trail, TrailNode
from memwhy.holders.paths import Path
from memwhy.holders.sources.memory import Memory

# These bound the memory that is read for fingerprints, in number of ranges and in size.
MAX_RANGES, MAX_RANGE_BYTES = 16, 1 << 20
# A single stale word keeps a single block, which the comparison of two walks already rules out.
LEAST_TARGETS = 2
CHECKED_BYTES = 256  # at the start of a block
# An allocator may keep the next block's header in a block's last bytes.
NEXT_HEADER_BYTES = 16

Range = tuple[int, int]  # an address and a size
BlockChecksums = Mapping[int, tuple[Range, int]]  # by block, the range that was read and its CRC
StalePointers = Mapping[Range, Sequence[int]]  # by range, the sorted values of its stale pointers


def _checksum(memory: Memory, range_: Range) -> int:
    return zlib.crc32(memory.read(*range_))


def checksums_of(
    memory: Memory, heap: HeapScanner, samples: Iterable[Sample], type_offset: int
) -> BlockChecksums:
    """Return a checksum of the start of each sample's block. It leaves out an object's refcount and
    GC links, which change even in a lost object."""
    found = {}
    for sample in samples:
        address, size_bytes = sample.address, heap.host_bytes(sample)
        start = object_ + type_offset if (object_ := heap.object_at(address)) else address
        range_ = start, min(address + size_bytes - NEXT_HEADER_BYTES - start, CHECKED_BYTES)
        found[address] = range_, _checksum(memory, range_)
    return found


def changed_among(memory: Memory, contents: BlockChecksums) -> set[int]:
    """Return the addresses of the blocks whose checksums no longer match."""
    return {
        address for address, (range_, crc) in contents.items() if _checksum(memory, range_) != crc
    }


def _pointers_on(trail: Trail, path: Path) -> Iterator[tuple[Range, TrailNode]]:
    """Yield each native block or global on a path, with the block that it points to."""
    if path.state != "kept":
        return
    if (root := path.steps[0]).size_bytes:
        yield (root.address, root.size_bytes), trail.nodes[0]
    for owner, node in zip(trail.nodes, trail.nodes[1:], strict=False):
        if owner.kind == BlockKind.RAW:
            yield (owner.address, owner.size_bytes), node


class Fingerprints:
    """Checksums of the native blocks and globals that pointed to the most samples in one walk."""

    def __init__(self, memory: Memory, routes: Iterable[tuple[Trail, Path]]) -> None:
        self._memory = memory
        targets = defaultdict(set)
        for trail, path in routes:
            for range_, target in _pointers_on(trail, path):
                targets[range_].add(target.address)
        ranges = sorted(targets, key=lambda range_: -len(targets[range_]))[:MAX_RANGES]
        self._sums = {
            range_: _checksum(memory, range_)
            for range_ in ranges
            if range_[1] <= MAX_RANGE_BYTES and len(targets[range_]) >= LEAST_TARGETS
        }

    def stale_pointers(self, is_new: Callable[[int], bool]) -> StalePointers:
        """At a later walk, return the pointers to new blocks from old memory that is unchanged."""
        return {
            range_: sorted(filter(is_new, set(self._memory.words(range_[0], range_[1] // 8))))
            for range_, crc in self._sums.items()
            if not is_new(range_[0]) and _checksum(self._memory, range_) == crc
        }


def is_stale(trail: Trail, path: Path, stale: StalePointers) -> bool:
    """Whether a path passes one of the stale pointers, even into the middle of a block."""
    return any(
        bisect_left(pointers, node.address) < bisect_left(pointers, node.address + node.size_bytes)
        for range_, node in _pointers_on(trail, path)
        if (pointers := stale.get(range_))
    )
