"""Tests that a holder's retained size has only what that holder leads to."""

import sys

import pytest
from support.keepers import keeper

# The only pointer to a native block of 100 kB leads into its middle, and has nothing to do with
# `rows`.
JOB = """
import ctypes, sys

malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
table = (ctypes.c_void_p * 100)(ctypes.memset(malloc(100_000), 1, 100_000) + 4096)
rows = []
for _ in sys.stdin:
    rows += [b"r" * 1000 + b"%d" % number for number in range(20)]
    print(flush=True)
"""


def test_a_block_behind_an_unrelated_interior_pointer_is_not_retained():
    with keeper(sys.executable, "-c", JOB) as job:
        [holder] = job.holders()
    assert holder.retained_bytes == pytest.approx(holder.entries * 1056, rel=0.1)
