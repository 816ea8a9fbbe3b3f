"""Tells when the samples of several things come in turn, with nothing to say whose each is."""

import numpy as np

from memwhy.model.series import Array

MOST_TURNS = 16
# Taken apart rightly, the samples move at least this many times less.
CALMER_FACTOR = 5


def movement(sizes: Array) -> float:
    return float(np.nansum(np.abs(np.diff(sizes))))


def count_turns(sizes: Array) -> int:
    """How many things seem to take turns, which is nearly always 1."""
    whole = movement(sizes)
    for count in range(2, min(MOST_TURNS, len(sizes) // 3) + 1):
        if CALMER_FACTOR * sum(movement(sizes[first::count]) for first in range(count)) < whole:
            return count
    return 1
