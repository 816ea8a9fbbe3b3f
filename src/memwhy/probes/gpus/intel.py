"""Reads the size of an Intel card's own memory, which its mainline drivers give only by an
ioctl."""

import fcntl
import functools
import glob
import os
import struct
from array import array
from collections.abc import Callable

from memwhy.probes import proc

# From include/uapi/drm/xe_drm.h and i915_drm.h.
XE_DEVICE_QUERY, XE_MEM_REGIONS = 0xC0286440, 1
I915_QUERY, I915_MEMORY_REGIONS = 0xC0106479, 4
DEVICE_CLASS = 1
# In both drivers a region starts with its class, and has its size at byte 8.
_REGION = struct.Struct("=H6xQ72x")
# Intel's out-of-tree builds of the drivers have these sysfs files instead.
_FILES = ("tile*/physical_vram_size_bytes", "drm/card*/lmem_total_bytes")


def _ask_xe(fd: int, size: int, address: int) -> int:
    query = bytearray(struct.pack("=QIIQ16x", 0, XE_MEM_REGIONS, size, address))
    fcntl.ioctl(fd, XE_DEVICE_QUERY, query)
    return int(struct.unpack_from("=I", query, 12)[0])


def _ask_i915(fd: int, size: int, address: int) -> int:
    item = array("B", struct.pack("=QiIQ", I915_MEMORY_REGIONS, size, 0, address))
    fcntl.ioctl(fd, I915_QUERY, bytearray(struct.pack("=IIQ", 1, 0, item.buffer_info()[0])))
    return max(0, int(struct.unpack_from("=i", item, 8)[0]))  # a negative one is an error


# By driver: the query, which returns the answer's size, and the size of the answer's header.
_DRIVERS: dict[str, tuple[Callable[[int, int, int], int], int]] = {
    "xe": (_ask_xe, 8),
    "i915": (_ask_i915, 16),
}


def _queried_bytes(driver: str, node: str) -> int:
    """Return the sum of the card's memory regions. A first query, of size 0, sizes the buffer."""
    ask, header_bytes = _DRIVERS[driver]
    fd = os.open(node, os.O_RDONLY)
    try:
        answer = array("B", bytes(ask(fd, 0, 0)))
        ask(fd, len(answer), answer.buffer_info()[0])
    finally:
        os.close(fd)
    regions = _REGION.iter_unpack(answer[header_bytes:])
    return sum(size for kind, size in regions if kind == DEVICE_CLASS and size < 1 << 63)


@functools.cache
def total_bytes(driver: str, device_folder: str, nodes: str) -> int | None:
    """Return the card's memory, or None if unknown. `device_folder` is its folder in sysfs, and
    `nodes` is the folder of DRM device nodes."""
    paths = (path for name in _FILES for path in glob.glob(f"{device_folder}/{name}"))
    sizes = [(proc.read(path) or b"0").strip() for path in paths]
    try:
        found = sum(int(size, 0) for size in sizes)
        for node in glob.glob("renderD*", root_dir=f"{device_folder}/drm"):
            if driver in _DRIVERS and not found:
                found = _queried_bytes(driver, f"{nodes}/{node}")
    except (OSError, ValueError, struct.error):
        return None
    return found or None
