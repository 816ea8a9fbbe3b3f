"""Tells stale pointers from holders: a holder of growth must itself have changed.

Native memory has no types, so an array's unused capacity cannot be told from its entries. But a
block that is the same as at the last walk had its pointers before the new blocks were born.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from memwhy.holders.heap import Kind, Trail
from memwhy.holders.paths import Path
from memwhy.holders.sources.memory import Memory

MAX_SPANS, MAX_SPAN_BYTES = 16, 4 << 20
# One stale word keeps one block, which the agreement of two walks rules out.
LEAST_TARGETS = 2

Span = tuple[int, int]  # an address and a size


def _pointers(trail: Trail, path: Path) -> Iterator[tuple[Span, int]]:
    """Each native block or global on the way, with the block that it points to."""
    if path.state != "kept":
        return
    if (root := path.steps[0]).size_bytes:
        yield (root.address, root.size_bytes), trail.nodes[0].address
    for owner, node in zip(trail.nodes, trail.nodes[1:], strict=False):
        if owner.kind == Kind.RAW:
            yield (owner.address, owner.size_bytes), node.address


class Fingerprints:
    """Of the native memory that pointed to the most samples in one walk."""

    def __init__(self, memory: Memory, ways: Iterable[tuple[Trail, Path]]) -> None:
        self._memory = memory
        targets = defaultdict(set)
        for trail, path in ways:
            for span, target in _pointers(trail, path):
                targets[span].add(target)
        spans = sorted(targets, key=lambda span: -len(targets[span]))[:MAX_SPANS]
        self._sums = {
            span: self._sum(span)
            for span in spans
            if span[1] <= MAX_SPAN_BYTES and len(targets[span]) >= LEAST_TARGETS
        }

    def _sum(self, span: Span) -> int:
        return zlib.crc32(self._memory.read(*span))

    def stale_among(
        self, ways: Mapping[int, tuple[Trail, Path]], is_new: Callable[[int], bool]
    ) -> set[int]:
        """The samples of a later walk whose way leads from unchanged memory to a new block."""
        unchanged = {span for span, crc in self._sums.items() if self._sum(span) == crc}
        return {
            address
            for address, way in ways.items()
            if any(span in unchanged and is_new(target) for span, target in _pointers(*way))
        }
