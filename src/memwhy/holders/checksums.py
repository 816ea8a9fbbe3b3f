"""Checksums that tell what has changed: a holder of growth must have, and a lost block cannot.

Native memory has no types, so an array's unused capacity cannot be told from its entries. But a
block that is the same as at the last walk had its pointers before the new blocks were born.
"""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from memwhy.holders.heap import HeapScanner, Kind, Node, Sample, Trail
from memwhy.holders.paths import Path
from memwhy.holders.sources.memory import Memory

MAX_SPANS, MAX_SPAN_BYTES = 16, 1 << 20
# One stale word keeps one block, which the agreement of two walks rules out.
LEAST_TARGETS = 2
# An allocator may keep the next block's header in a block's last bytes.
CHECKED_BYTES, NEXT_HEADER_BYTES = 256, 16

Span = tuple[int, int]  # an address and a size
Contents = Mapping[int, tuple[Span, int]]  # by block, a part of it and its checksum
StalePointers = Mapping[Span, Sequence[int]]  # in order


def _checksum(memory: Memory, span: Span) -> int:
    return zlib.crc32(memory.read(*span))


def contents_of(
    memory: Memory, heap: HeapScanner, samples: Iterable[Sample], type_offset: int
) -> Contents:
    """Without an object's reference count and the collector's links, which change by themselves."""
    found = {}
    for sample in samples:
        address, size_bytes = sample.address, heap.host_bytes(sample)
        start = object_ + type_offset if (object_ := heap.object_at(address)) else address
        span = start, min(address + size_bytes - NEXT_HEADER_BYTES - start, CHECKED_BYTES)
        found[address] = span, _checksum(memory, span)
    return found


def changed_among(memory: Memory, contents: Contents) -> set[int]:
    return {address for address, (span, crc) in contents.items() if _checksum(memory, span) != crc}


def _pointers_on(trail: Trail, path: Path) -> Iterator[tuple[Span, Node]]:
    """Each native block or global on the way, with the block that it points to."""
    if path.state != "kept":
        return
    if (root := path.steps[0]).size_bytes:
        yield (root.address, root.size_bytes), trail.nodes[0]
    for owner, node in zip(trail.nodes, trail.nodes[1:], strict=False):
        if owner.kind == Kind.RAW:
            yield (owner.address, owner.size_bytes), node


class Fingerprints:
    """Of the native memory that pointed to the most samples in one walk."""

    def __init__(self, memory: Memory, ways: Iterable[tuple[Trail, Path]]) -> None:
        self._memory = memory
        targets = defaultdict(set)
        for trail, path in ways:
            for span, target in _pointers_on(trail, path):
                targets[span].add(target.address)
        spans = sorted(targets, key=lambda span: -len(targets[span]))[:MAX_SPANS]
        self._sums = {
            span: _checksum(memory, span)
            for span in spans
            if span[1] <= MAX_SPAN_BYTES and len(targets[span]) >= LEAST_TARGETS
        }

    def stale_pointers(self, is_new: Callable[[int], bool]) -> StalePointers:
        """At a later walk, the pointers from old memory that has not changed to new blocks."""
        return {
            span: sorted(filter(is_new, set(self._memory.words(span[0], span[1] // 8))))
            for span, crc in self._sums.items()
            if not is_new(span[0]) and _checksum(self._memory, span) == crc
        }


def is_stale(trail: Trail, path: Path, stale: StalePointers) -> bool:
    """Whether the way passes one of those pointers. It may lead into the middle of a block."""
    return any(
        bisect_left(pointers, node.address) < bisect_left(pointers, node.address + node.size_bytes)
        for span, node in _pointers_on(trail, path)
        if (pointers := stale.get(span))
    )
