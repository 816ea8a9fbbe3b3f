"""AMD and Intel GPUs, from the `fdinfo` of each descriptor that a process has on one."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from memwhy.probes import proc
from memwhy.probes.gpus.gpu import Device

NODES = "/dev/dri"
PCI_DEVICES = "/sys/bus/pci/devices"
# The card's own memory: amdgpu calls it vram, xe vram0 and i915 local0.
_OWN_MEMORY = re.compile(r"drm-(resident|memory)-((?:vram|local)\d*)")
_SIZE = re.compile(r"(\d+)(?: ([KMG])iB)?")


class Client(NamedTuple):
    address: str
    id: str
    driver: str
    size_bytes: int | None


def read_client(fdinfo: str) -> Client | None:
    pairs = (line.partition(":") for line in proc.text(proc.read(fdinfo) or b"").splitlines())
    fields = {name: value.strip() for name, _, value in pairs}
    if not fields.keys() >= {"drm-driver", "drm-pdev", "drm-client-id"}:
        return None
    regions = {}
    # `drm-memory-` is an older name for `drm-resident-`, and sorts before it.
    for name, value in sorted(fields.items()):
        if (region := _OWN_MEMORY.fullmatch(name)) and (size := _SIZE.fullmatch(value)):
            regions[region[2]] = int(size[1]) << 10 * " KMG".index(size[2] or " ")
    size_bytes = sum(regions.values()) if regions else None
    return Client(fields["drm-pdev"], fields["drm-client-id"], fields["drm-driver"], size_bytes)


def _device(client: Client, pci_devices: str) -> Device:
    def read(name: str) -> str:
        return proc.text(proc.read(f"{pci_devices}/{client.address}/{name}") or b"").strip()

    total, used = (read(f"mem_info_vram_{name}") for name in ("total", "used"))
    name = read("product_name") or client.driver
    device = Device(client.address, name, f"GPU {client.address}", is_drm=True)
    if total.isdecimal() and used.isdecimal():
        device.total_bytes, device.used_bytes = int(total), int(used)
        device.free_bytes = int(total) - int(used)
    return device


def devices(
    clients: Mapping[int, Iterable[Client]], pci_devices: str = PCI_DEVICES
) -> list[Device]:
    """A descriptor that was duplicated or inherited counts once, for the first pid that has it.
    An integrated GPU has no memory of its own, and is left out."""
    found: dict[str, Device] = {}
    seen = set()
    for pid, own in clients.items():
        for client in own:
            if client.size_bytes is None or client[:2] in seen:
                continue
            seen.add(client[:2])
            if client.address not in found:
                found[client.address] = _device(client, pci_devices)
            sizes = found[client.address].processes = found[client.address].processes or {}
            sizes[pid] = (sizes.get(pid) or 0) + client.size_bytes
    return list(found.values())
