"""Finds the counters of PyTorch's and TensorFlow's GPU allocators in a process's memory.

Both allocators' structs change from release to release. So each is found by searching for numbers
that are consistent with one another, and not at a fixed offset.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.device import PYTORCH, TENSORFLOW
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory

PYTORCH_LIBRARY = "/libc10_cuda"
_PYTORCH_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
# How far to search. The list of devices follows some tables of locks, and a device's statistics
# follow one lock.
_ALLOCATOR_WORDS, _DEVICE_WORDS, _MAX_DEVICES = 8192, 128, 64
# A `Stat` is (current, peak, allocated, freed). A `StatArray` has one for both pools together, and
# then one for each. The arrays of bytes in use and reserved follow four arrays of counts.
_STAT_WORDS, _ARRAY_WORDS = 4, 12
_BLOCKS, _SEGMENTS, _USED, _RESERVED = 0, 1, 4, 5
# PyTorch reserves device memory in multiples of this.
_SEGMENT_GRAIN_BYTES = 2 << 20

_TENSORFLOW_LIBRARY = "/libtensorflow_framework"
_BFC_CLASSES = ("_ZTVN10tensorflow15GPUBFCAllocatorE", "_ZTVN3tsl12BFCAllocatorE")
_BFC_NAME = re.compile(rb"GPU_(\d+)_bfc\0")
# How far to search TensorFlow's BFC allocator for its statistics, and those for its pool's size.
_BFC_WORDS, _BFC_POOL_WORDS = 384, 16


class GpuAllocatorTotals(NamedTuple):
    """One reading of a GPU allocator's counters."""

    used_bytes: int
    peak_bytes: int  # since the job last reset it
    reserved_bytes: int


class DeviceCounter(NamedTuple):
    """The addresses of one device's counters. The word after `used_at` has the peak."""

    device: int
    framework: str
    used_at: int
    reserved_at: int

    def read(self, memory: Memory) -> GpuAllocatorTotals | None:
        """Return the totals, or None if the allocator is gone or was caught in mid-update."""
        totals = GpuAllocatorTotals._make(
            (*memory.words(self.used_at, 2), memory.word(self.reserved_at))
        )
        is_sound = totals.used_bytes <= min(totals.peak_bytes, totals.reserved_bytes)
        return totals if is_sound and 0 < max(totals) < 1 << 48 else None


def _is_device_stats(words: Sequence[int]) -> bool:
    """Whether these words are consistent as the start of PyTorch's `DeviceStats`."""
    arrays = [words[at : at + _ARRAY_WORDS] for at in range(0, len(words), _ARRAY_WORDS)]
    adds_up = all(x[0] == x[_STAT_WORDS] + x[2 * _STAT_WORDS] <= x[1] for x in arrays)
    blocks, segments, used, reserved = (arrays[x] for x in (_BLOCKS, _SEGMENTS, _USED, _RESERVED))
    return (
        adds_up
        and 0 < blocks[1] < used[1] <= reserved[1]
        and segments[0] * _SEGMENT_GRAIN_BYTES <= reserved[0] > 0
        and reserved[0] % _SEGMENT_GRAIN_BYTES == 0
    )


def _stats_in(memory: Memory, allocator: int) -> int | None:
    """Return the address of the `DeviceStats` in one device's allocator, if it has any in use."""
    words, size = memory.words(allocator, _DEVICE_WORDS), (_RESERVED + 1) * _ARRAY_WORDS
    starts = (at for at in range(len(words) - size) if _is_device_stats(words[at : at + size]))
    return next((allocator + 8 * at for at in starts), None)


def pytorch_allocator(libraries: Libraries) -> int | None:
    """Return the address of the global that points to PyTorch's CUDA allocator, if it is loaded."""
    found = (each.exports(_PYTORCH_ALLOCATOR) for each in libraries.named(PYTORCH_LIBRARY))
    return next((address for exports in found for address in exports.values()), None)


def pytorch_counters(memory: Memory, variable: int) -> Iterator[DeviceCounter]:
    """Yield the counters of each device on which memory is reserved. `variable` is the result of
    `pytorch_allocator`. The `cudaMallocAsync` back end has none."""
    words = memory.words(memory.word(variable), _ALLOCATOR_WORDS)
    # Look for the three pointers of the `std::vector` that has an allocator for each device.
    for begin, end, room in zip(words, words[1:], words[2:], strict=False):
        if 0 < begin < end <= room <= begin + 8 * _MAX_DEVICES and memory.is_resident(begin):
            for device, allocator in enumerate(memory.words(begin, (end - begin) // 8)):
                if stats := _stats_in(memory, allocator):
                    used_at, reserved_at = (
                        stats + 8 * _ARRAY_WORDS * x for x in (_USED, _RESERVED)
                    )
                    yield DeviceCounter(device, PYTORCH, used_at, reserved_at)


def bfc_vtables(libraries: Libraries) -> list[int]:
    """Return the vtables by which the census finds TensorFlow's BFC allocators."""
    return libraries.vtables(_TENSORFLOW_LIBRARY, _BFC_CLASSES)


def _is_optional(words: Sequence[int], at: int) -> bool:
    """Whether `words[at]` starts a `std::optional<int64_t>` with a positive value."""
    return words[at] > 0 and words[at + 1] & 0xFF == 1


def bfc_counter(memory: Memory, allocator: int) -> DeviceCounter | None:
    """Return the counters of a BFC allocator, or None if it serves host memory.

    Its `AllocatorStats` has a count, the bytes in use, their peak, the largest block and the limit,
    and ends with the pool's size and its peak.
    """
    name = _BFC_NAME.search(memory.read(allocator, 8 * _BFC_WORDS))
    words = memory.words(allocator, _BFC_WORDS)
    for at in range(name.end() // 8, _BFC_WORDS - 2 * _BFC_POOL_WORDS) if name else ():
        used, peak, largest, limit = words[at : at + 4]
        is_stats = max(used, largest, 1) <= peak <= limit and limit in words[:at]
        if name and is_stats and _is_optional(words, at + 3):
            for pool in range(at + 5, at + 5 + _BFC_POOL_WORDS):
                is_pair = _is_optional(words, pool) and _is_optional(words, pool + 2)
                if is_pair and used <= words[pool] <= words[pool + 2] <= limit:
                    return DeviceCounter(
                        int(name[1]), TENSORFLOW, allocator + 8 * at, allocator + 8 * pool
                    )
    return None
