"""Reads the entries for CUDA devices in a tracer's table. tracer/gpu/devices.c writes them."""

import struct
from typing import NamedTuple

from memwhy.probes.tracer.table import MAX_BYTES, TracerTable

MAX_DEVICES = 32
_DEVICES = 832  # the offset of the first entry
_DEVICE = struct.Struct("<16Q16s")
_EXTREMES = struct.Struct("<2Q")


class DeviceEntry(NamedTuple):
    """The tracer's counters for one device."""

    is_open: int
    has_totals: int  # the next two are an allocator's own figures, and not estimates
    used_bytes: int
    reserved_bytes: int
    least_bytes: int  # this and the next are the extremes since the last `take_devices`
    most_bytes: int
    sampled_bytes: int
    peak_bytes: int
    peak_epoch: int
    waiting_site: int
    refusals: int  # the count of failed allocations; the next five describe the latest
    refusal_ns: int
    refused_bytes: int
    refusal_used_bytes: int
    refusal_reserved_bytes: int
    refused_site: int  # the slot of the site that asked
    uuid: bytes


def take_devices(table: TracerTable, mask: int) -> dict[int, DeviceEntry]:
    """Return the devices that have a bit in the header's mask, by number, and reset their extremes.
    A device with impossible figures is left out."""
    found = {}
    for index in (each for each in range(MAX_DEVICES) if mask >> each & 1):
        start = _DEVICES + index * _DEVICE.size
        device = DeviceEntry._make(_DEVICE.unpack(table.read(start, _DEVICE.size)))
        now = _EXTREMES.pack(device.used_bytes, device.used_bytes)
        table.write(start + 8 * DeviceEntry._fields.index("least_bytes"), now)
        if max(device._replace(refusal_ns=0, refused_bytes=0)[:-1]) < MAX_BYTES:
            found[index] = device
    return found


def interval_bytes(table: TracerTable) -> int:
    """Return the mean distance between samples of device memory."""
    data = table.read(_DEVICES + MAX_DEVICES * _DEVICE.size, 8)
    return min(int.from_bytes(data, "little"), MAX_BYTES)
