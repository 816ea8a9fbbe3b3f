"""Reads AMD and Intel GPUs from the DRM `fdinfo` of each descriptor that a process has on one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from memwhy.probes import proc
from memwhy.probes.gpus import intel
from memwhy.probes.gpus.gpu import GpuSample

NODES = "/dev/dri"
PCI_DEVICES = "/sys/bus/pci/devices"
_FIGURE = re.compile(r"drm-(total|memory|resident)-([a-z]+\d*)")
# `drm-memory-` is an older name for `drm-resident-`. `drm-total-` has evicted buffers too.
_WORST_TO_BEST = ("total", "memory", "resident")
# The card's own memory: amdgpu calls it vram, xe vram0 and i915 local0.
_OWN_MEMORY = re.compile(r"(vram|local)\d*")
# Host memory that the driver allocates, and that is therefore in no process's RSS.
_HOST_MEMORY = re.compile(r"gtt|cpu|system\d*")
_SIZE = re.compile(r"(\d+)(?: ([KMG])iB)?")


class Client(NamedTuple):
    """One open DRM file. `address` is the card's PCI address, and `own_bytes` is its VRAM in
    use."""

    address: str
    id: str
    driver: str
    own_bytes: int | None
    host_bytes: int | None


def read_client(fdinfo: str) -> Client | None:
    """Parse the `fdinfo` file at this path, or return None if it is not a DRM client's."""
    pairs = (line.partition(":") for line in proc.text(proc.read(fdinfo) or b"").splitlines())
    fields = {name: value.strip() for name, _, value in pairs}
    if not fields.keys() >= {"drm-driver", "drm-pdev", "drm-client-id"}:
        return None
    figures = [
        (_WORST_TO_BEST.index(key[1]), key[2], int(size[1]) << 10 * " KMG".index(size[2] or " "))
        for name, value in fields.items()
        if (key := _FIGURE.fullmatch(name)) and (size := _SIZE.fullmatch(value))
    ]
    regions = {region: size_bytes for _, region, size_bytes in sorted(figures)}
    own, host = (
        [s for r, s in regions.items() if kind.fullmatch(r)] for kind in (_OWN_MEMORY, _HOST_MEMORY)
    )
    who = (fields["drm-pdev"], fields["drm-client-id"], fields["drm-driver"])
    return Client(*who, sum(own) if own else None, sum(host) if host else None)


def _device(client: Client, is_host_memory: bool, sizes: dict[int, int], folder: str) -> GpuSample:
    """Return one memory pool of a card. `sizes` is bytes by pid, and `folder` is in sysfs."""

    def read(name: str) -> str:
        return proc.text(proc.read(f"{folder}/{name}") or b"").strip()

    device = GpuSample(
        uuid=f"{client.address}/host" if is_host_memory else client.address,
        name=read("product_name") or client.driver,
        label=f"GPU {client.address}" + (" (host memory)" if is_host_memory else ""),
        processes=dict(sizes),
        is_drm=True,
        is_host_memory=is_host_memory,
    )
    pool = "gtt" if is_host_memory else "vram"
    total, used = (read(f"mem_info_{pool}_{name}") for name in ("total", "used"))
    if total.isdecimal() and used.isdecimal():  # only amdgpu has these
        device.total_bytes, device.used_bytes = int(total), int(used)
    elif not is_host_memory and (total_bytes := intel.total_bytes(client.driver, folder, NODES)):
        # Seeing other processes' use takes privileges, so this is a lower bound.
        device.total_bytes, device.used_bytes = total_bytes, sum(sizes.values())
    if device.total_bytes is not None and device.used_bytes is not None:
        device.free_bytes = max(0, device.total_bytes - device.used_bytes)
    return device


def devices(
    clients: Mapping[int, Iterable[Client]], pci_devices: str = PCI_DEVICES
) -> list[GpuSample]:
    """Return a device for each card's own memory, and one for the host memory that it uses.
    `clients` is keyed by pid. A duplicated or inherited descriptor counts once, for the first pid
    that has it."""
    firsts: dict[tuple[str, str], tuple[int, Client]] = {}
    for pid, own in clients.items():
        for client in own:
            firsts.setdefault(client[:2], (pid, client))
    pools: dict[tuple[str, bool], tuple[Client, Counter[int]]] = {}
    for pid, client in firsts.values():
        for is_host_memory, size_bytes in ((False, client.own_bytes), (True, client.host_bytes)):
            if size_bytes is not None:
                pool = pools.setdefault((client.address, is_host_memory), (client, Counter()))
                pool[1][pid] += size_bytes
    return [
        _device(client, is_host_memory, sizes, f"{pci_devices}/{address}")
        for (address, is_host_memory), (client, sizes) in pools.items()
    ]
