"""Tells whether a GPU's driver hides which processes hold its memory, as it may in a container."""

import numpy as np

from memwhy.model.gpu import Gpu
from memwhy.model.series import Series
from memwhy.units import MIB

# Unattributed memory matters from this size on, which is less than any CUDA context takes.
UNCLAIMED_BYTES = 100 * MIB


def unclaimed(gpu: Gpu) -> Series:
    """Return the memory in use on a GPU, less what is known to be held outside the job."""
    used = gpu.used
    others = np.array([gpu.outside.at(time_s) for time_s in used.start_s])
    return Series(used.start_s, used.end_s, used.low - others, used.high - others)


def is_hidden(gpu: Gpu) -> bool:
    """Whether the job may hold memory on this GPU that is charged to none of its processes."""
    if gpu.shows_opening and not gpu.opened:
        return False
    if gpu.held:
        return not gpu.shows_opening and bool(gpu.opened.keys() - gpu.held.keys())
    if not gpu.opened and not gpu.is_list_unclear:
        return False  # the driver gave its list, and the job was never on it
    sizes = unclaimed(gpu).low.tolist() or [0]
    is_withheld = bool(gpu.opened) and (not gpu.shows_opening or max(sizes) > UNCLAIMED_BYTES)
    return gpu.is_list_unclear or is_withheld or bool(np.ptp(sizes) > UNCLAIMED_BYTES)
