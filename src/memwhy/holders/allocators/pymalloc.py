"""pymalloc, CPython's allocator for small objects.

Each pool holds blocks of one size behind a header. This module gives the layout of that header, and
scan/pools.c recognises pools by it.
"""

import ctypes

from memwhy.holders.allocators.interface import Allocator, PageFinder
from memwhy.holders.scanner import Scanner, words_struct
from memwhy.holders.sources.memory import Memory


class _PoolLayout(ctypes.Structure):
    """`struct pool_layout` in scan/pools.c. The first five fields are offsets in CPython's
    `pool_header`."""

    _fields_ = words_struct(
        *("used", "first_free", "size_class", "fresh_offset", "last_offset"),
        *("header_bytes", "class_step_bytes", "max_block_bytes"),
    )


_LAYOUT = _PoolLayout(0, 8, 36, 40, 44, header_bytes=48, class_step_bytes=16, max_block_bytes=512)


class Pymalloc(Allocator):
    def __init__(self, memory: Memory, scanner: Scanner) -> None:
        super().__init__(memory, scanner)
        self.page_finder = PageFinder.of(_LAYOUT, "claim_pool")
