"""Detects interleaved samples: several processes or GPUs in rotation, with nothing to name them."""

import numpy as np

from memwhy.model.series import Array

MAX_STREAMS = 16
# Separating the streams correctly must cut their total variation by at least this factor.
SPLIT_FACTOR = 5


def variation(sizes: Array) -> float:
    return float(np.nansum(np.abs(np.diff(sizes))))


def count_streams(sizes: Array) -> int:
    """Return how many streams seem to be interleaved, which is nearly always 1."""
    whole = variation(sizes)
    for count in range(2, min(MAX_STREAMS, len(sizes) // 3) + 1):
        if SPLIT_FACTOR * sum(variation(sizes[first::count]) for first in range(count)) < whole:
            return count
    return 1
