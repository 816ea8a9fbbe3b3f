"""What is recorded of a process's CUDA devices. The names and fields are on disk."""

from dataclasses import dataclass

from memwhy.holder import Count

PYTORCH, TENSORFLOW = "PyTorch", "TensorFlow"
# Each of these takes the device's number in its process. The first is a gauge, and the others are
# the kinds of site for a framework's tensors and for direct calls to the CUDA runtime.
USAGE_GAUGE, TENSOR_SITES, DIRECT_SITES = "cuda-{}", "tensor:{}", "cuda:{}"
USAGE_COLUMNS = ("used", "least", "most", "reserved", "interval")
UNKNOWN = -1
SITES_GAUGE = "device-sites"
# The topics of the notes whose bodies follow.
DEVICE, DEVICE_PEAK, DEVICE_REFUSAL = "cuda-device", "cuda-peak", "cuda-refusal"


@dataclass(frozen=True, kw_only=True)
class Device:
    """The last note for a number counts."""

    index: int
    framework: str | None = None  # whose allocator the figures are of
    uuid: str | None = None  # 32 hexadecimal digits
    is_traced: bool = False


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    index: int
    used_bytes: Count
    site_bytes: tuple[Count, ...]  # what each of the note's sites held then


@dataclass(frozen=True, kw_only=True)
class DeviceRefusal:
    """The note's first site made the request."""

    index: int
    ago_s: float
    count: int  # of the refusals so far
    size_bytes: Count
    used_bytes: Count
    reserved_bytes: Count | None
    site_bytes: tuple[Count, ...]  # what each of the note's sites held then
