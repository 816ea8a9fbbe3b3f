"""NVIDIA GPUs, through NVML. It opens no CUDA context.

A driver call may hang or crash its caller, so only a helper process imports this.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from memwhy.probes.gpus.gpu import Device, Reading

_NO_GPU = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
# The list can outgrow its buffer between the call that counts and the call that fills.
TRIES = 3


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    for _ in range(TRIES):
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                break
    return None


def _processes(handle: object) -> dict[int, int | None] | None:
    """A process that both computes and draws is in two lists, with the same memory."""
    found: dict[int, int | None] = {}
    for kind in ("Compute", "Graphics", "MPSCompute"):
        calls = (getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v{n}") for n in (3, 2))
        lists = (_optional(call, handle) for call in calls)
        listed = next((each for each in lists if each is not None), None)
        if listed is None and kind == "Compute":
            return None
        for process in listed or ():
            sizes = [size for size in (found.get(process.pid), process.usedGpuMemory) if size]
            found[process.pid] = max(sizes, default=process.usedGpuMemory)
    return found


def _device(handle: object, label: str, minor: int | None) -> Device:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:  # as where it shares the host's memory
            raise
    return Device(
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle) or label,
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        label=label,
        minor=minor,
        total_bytes=memory.total if memory else None,
        used_bytes=memory.used if memory else None,
        free_bytes=memory.free if memory else None,
        processes=_processes(handle),
    )


def _instances(index: int) -> Iterator[Device]:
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
    """The number of GPUs, or None if there is a driver and it will not say."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        return 0 if error.value in _NO_GPU else None


def read(count: int) -> Reading:
    reading = Reading(time.monotonic(), [])
    for index in range(count):
        try:
            reading.devices += _instances(index)
        except pynvml.NVMLError as error:
            # A scheduler keeps other jobs' GPUs from us, and those are no loss.
            reading.has_failed |= error.value != pynvml.NVML_ERROR_NO_PERMISSION
    return reading
