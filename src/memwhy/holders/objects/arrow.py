"""Arrow's buffers. Their bytes lie in Arrow's own pool, and their C++ objects in the heap."""

from collections.abc import Iterator

from memwhy.holders.heap import Heap
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory

# The class that owns a pool's block. A slice refers to one of these, and has no bytes of its own.
_POOL_BUFFER = b"N5arrow10PoolBufferE"
# `arrow::Buffer` has its vtable, some flags, and then its data, size and capacity.
_DATA_OFFSET = 16


def buffer_vtables(libraries: Libraries) -> list[int]:
    return [
        x
        for each in libraries.named("/libarrow.so")
        for x in libraries.vtables_of(each, _POOL_BUFFER)
    ]


def pooled_buffers(memory: Memory, heap: Heap, vtables: list[int]) -> Iterator[tuple[int, int]]:
    """The address and size of each buffer whose bytes are in no block that the census knows."""
    for address in heap.instances(vtables):
        data, size_bytes, room_bytes = memory.words(address + _DATA_OFFSET, 3)
        if 0 < size_bytes <= room_bytes < 1 << 48 and heap.is_opaque(data):
            yield address, size_bytes
