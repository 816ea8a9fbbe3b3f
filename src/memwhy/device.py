"""The names and record types with which a process's CUDA memory is stored.

The recorder writes them and the diagnosis reads them. They are on disk, so never change them.
"""

from dataclasses import dataclass

from memwhy.holder import Count

PYTORCH, TENSORFLOW = "PyTorch", "TensorFlow"
# Each is formatted with the device's index in its process. The first names a gauge (a series of
# readings). The others are the kinds of allocation site for a framework's tensors, and for direct
# calls to the CUDA runtime.
USAGE_GAUGE, TENSOR_SITES, DIRECT_SITES = "cuda-{}", "tensor:{}", "cuda:{}"
USAGE_COLUMNS = ("used", "least", "most", "reserved", "interval")
UNKNOWN = -1
SITES_GAUGE = "device-sites"
# The topics of the notes (one-off records) whose bodies are the three classes below.
DEVICE, DEVICE_PEAK, DEVICE_REFUSAL = "cuda-device", "cuda-peak", "cuda-refusal"


@dataclass(frozen=True, kw_only=True)
class Device:
    """A CUDA device that a process uses. Of several notes with one index, the last applies."""

    index: int
    framework: str | None = None  # the framework whose allocator gave the figures
    uuid: str | None = None  # 32 hexadecimal digits
    is_traced: bool = False


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """A process's highest use of a device, and the allocation sites that held the memory."""

    index: int
    used_bytes: Count
    site_bytes: tuple[Count, ...]  # what each of the note's sites held then


@dataclass(frozen=True, kw_only=True)
class DeviceRefusal:
    """An allocation that failed on a device. The note's first site made the request."""

    index: int
    ago_s: float  # how long before the note was written
    count: int  # of the refusals so far
    size_bytes: Count
    used_bytes: Count
    reserved_bytes: Count | None
    site_bytes: tuple[Count, ...]  # what each of the note's sites held then
