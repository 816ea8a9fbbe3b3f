"""The types that every GPU probe returns, and checks for NVIDIA's driver and device nodes."""

import os
import re

from msgspec import Struct

from memwhy.probes import proc

NVML_LIBRARY = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = ("/usr/lib64", "/usr/lib", f"/usr/lib/{os.uname().machine}-linux-gnu")
_NVIDIA_NODE = re.compile(r"/dev/nvidia(\d+)")
WSL_NODE = "/dev/dxg"


class GpuSample(Struct):
    """One GPU, or one MIG instance, at one moment. A figure that the driver withholds is None."""

    uuid: str
    name: str
    label: str
    minor: int | None = None  # of its node in /dev
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None  # what the driver reserves is neither used nor free
    processes: dict[int, int | None] | None = None  # bytes by pid
    is_drm: bool = False
    is_host_memory: bool = False  # host memory that the GPU uses, such as AMD's GTT


class GpuPoll(Struct):
    """All GPUs at one moment of the monotonic clock."""

    time_s: float
    devices: list[GpuSample]
    has_failed: bool = False  # some GPU is there, and could not be read


def has_nvml() -> bool:
    """True if the loader would find NVML. It is not loaded here, since that can crash the
    caller."""
    folders = (*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *_LIBRARY_FOLDERS)
    is_in_folder = any(os.path.exists(os.path.join(folder, NVML_LIBRARY)) for folder in folders)
    return is_in_folder or NVML_LIBRARY.encode() in (proc.read("/etc/ld.so.cache") or b"")


def has_nvidia_nodes() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists(WSL_NODE)


def open_devices(folder: str) -> dict[str, str]:
    """Return the paths in /dev that a process has open, by descriptor. `folder` is /proc/PID."""
    try:
        links = {fd: proc.read_link(f"{folder}/fd/{fd}") for fd in os.listdir(f"{folder}/fd")}
    except OSError:
        return {}
    return {fd: path for fd, path in links.items() if path and path.startswith("/dev/")}


def cuda_minors(paths: set[str]) -> set[int | None]:
    """Return the minor numbers of the GPUs that CUDA has open, given a process's open `paths`. None
    stands for any GPU. A mere monitor opens no nvidia-uvm, and so has none."""
    if WSL_NODE in paths:
        return {None}
    nodes = filter(None, map(_NVIDIA_NODE.fullmatch, paths))
    return {int(node[1]) for node in nodes} if "/dev/nvidia-uvm" in paths else set()
