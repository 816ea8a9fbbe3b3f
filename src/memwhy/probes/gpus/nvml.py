"""Reads NVIDIA GPUs through NVML, which opens no CUDA context.

A driver call may hang or crash its caller, so only a helper process imports this.
"""

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from memwhy.probes.gpus.gpu import NVML_LIBRARY, GpuPoll, GpuSample

_NO_GPU = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
# The list of processes can outgrow its buffer from one call to the next.
TRIES, SPARE_ENTRIES = 3, 16
# An entry starts with a pid and its bytes. Drivers 535.43 to 535.86 made it 32 bytes long without
# a new name for the call, and others have been seen to use the first version's 16.
_ENTRY, ENTRY_SIZES = struct.Struct("=I4xQ"), (24, 32, 16)
# A pid or a size from these values up is implausible, and shows that the entry size is wrong.
PID_END, SIZE_END, NOT_AVAILABLE = 1 << 23, 1 << 50, (1 << 64) - 1
UNWRITTEN = b"\xa5"


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(NVML_LIBRARY)


def _entries(data: bytes, count: int) -> list[tuple[int, int | None]] | None:
    """Parse (pid, bytes) entries, trying each known entry size. At a wrong size, the second entry
    has an implausible pid or amount of memory."""
    for entry_bytes in ENTRY_SIZES:
        found = [_ENTRY.unpack_from(data, n * entry_bytes) for n in range(count)]
        if all(0 < pid < PID_END and not SIZE_END <= size < NOT_AVAILABLE for pid, size in found):
            return [(pid, None if size == NOT_AVAILABLE else size) for pid, size in found]
    return None


def _query_processes(name: str, handle: object) -> list[tuple[int, int | None]] | None:
    """Call the NVML function `name` for a list of processes, or return None if it fails. This
    bypasses pynvml, which knows only one entry size."""
    call, count = getattr(_library(), name, None), ctypes.c_uint(0)
    for _ in range(TRIES if call else 0):
        count.value = 2 * count.value + SPARE_ENTRIES
        buffer = ctypes.create_string_buffer(UNWRITTEN * count.value * max(ENTRY_SIZES))
        status = call and call(handle, ctypes.byref(count), buffer)
        if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            return None if status else _entries(buffer.raw, count.value)
    return None


def _processes(handle: object) -> dict[int, int | None] | None:
    """Return bytes by pid, or None if the driver gives no list. A process that both computes and
    draws is in two lists with the same memory, and counts once."""
    found: dict[int, int | None] = {}
    for kind in ("Compute", "Graphics", "MPSCompute"):
        lists = (
            _query_processes(f"nvmlDeviceGet{kind}RunningProcesses_v{n}", handle) for n in (3, 2)
        )
        listed = next((each for each in lists if each is not None), None)
        if listed is None and kind == "Compute":
            return None
        for pid, size_bytes in listed or ():
            found[pid] = max(filter(None, (found.get(pid), size_bytes)), default=size_bytes)
    return found


def _device(handle: object, label: str, minor: int | None) -> GpuSample:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:  # as where it shares the host's memory
            raise
    return GpuSample(
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle) or label,
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        label=label,
        minor=minor,
        total_bytes=memory.total if memory else None,
        used_bytes=memory.used if memory else None,
        free_bytes=memory.free if memory else None,
        processes=_processes(handle),
    )


def _instances(index: int) -> Iterator[GpuSample]:
    """Yield the GPU with this index, or each of its MIG instances."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield _device(handle, f"GPU {index}", minor)
        return
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if instance := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, number):
            yield _device(instance, f"GPU {index} MIG {number}", minor)


def start() -> int | None:
    """Initialise NVML. Return the number of GPUs, or None if a driver is present but fails."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        return 0 if error.value in _NO_GPU else None


def read(count: int) -> GpuPoll:
    """Read the first `count` GPUs, after `start`."""
    reading = GpuPoll(time.monotonic(), [])
    for index in range(count):
        try:
            reading.devices += _instances(index)
        except pynvml.NVMLError as error:
            # A scheduler denies access to other jobs' GPUs, which is not a failure.
            reading.has_failed |= error.value != pynvml.NVML_ERROR_NO_PERMISSION
    return reading
