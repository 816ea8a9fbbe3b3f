"""Whether the driver shows who holds a GPU's memory."""

import numpy as np

from memwhy.model.gpu import Gpu
from memwhy.units import MIB

# Less than a CUDA context takes.
UNCLAIMED_BYTES = 100 * MIB


def is_hidden(gpu: Gpu) -> bool:
    """Whether the job may hold memory here that is charged to none of its processes."""
    if gpu.shows_opening and not gpu.opened:
        return False
    if gpu.held:
        return not gpu.shows_opening and bool(gpu.opened.keys() - gpu.held.keys())
    unclaimed = [gpu.used.at(t) - gpu.outside.at(t) for t in gpu.used.start_s] or [0]
    is_withheld = bool(gpu.opened) and (not gpu.shows_opening or max(unclaimed) > UNCLAIMED_BYTES)
    return gpu.is_list_unclear or is_withheld or bool(np.ptp(unclaimed) > UNCLAIMED_BYTES)
