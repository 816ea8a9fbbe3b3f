"""What the census asks of an allocator. Memory that none of them recognises is opaque."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_void_p
from typing import NamedTuple

from memwhy.holders.scanner import Scanner, library
from memwhy.holders.sources.memory import Memory
from memwhy.holders.sources.regions import Region


class Area(NamedTuple):
    """A range that an allocator is known to manage. Its blocks lie from `first` up to `top`."""

    start: int
    end: int
    first: int
    top: int


class PageFinder(ctypes.Structure):
    """`struct finder` in scan/scan.h: loops that recognise an allocator's blocks in place."""

    _fields_ = (("claim", c_void_p), ("block_end", c_void_p), ("layout", c_void_p))

    @classmethod
    def of(cls, layout: ctypes.Structure, claim: str, block_end: str | None = None) -> "PageFinder":
        loops = (
            name and ctypes.cast(getattr(library(), name), c_void_p) for name in (claim, block_end)
        )
        return cls(*loops, ctypes.addressof(layout))


class Allocator:
    """It serves one census, and overrides what it needs."""

    # For blocks that only their own headers give away. It is offered each page outside all areas.
    page_finder: PageFinder | None = None

    def __init__(self, memory: Memory, scanner: Scanner) -> None:
        self.memory, self.scanner = memory, scanner

    def begin(self, regions: Sequence[Region]) -> None:
        """Comes before the census."""

    def areas(self, region: Region) -> Iterable[Area]:
        """Those in the region that its own tables show, in order."""
        return ()

    def add_blocks(self, area: Area) -> None:
        """Adds to the census the blocks of one of its areas, in the order of their addresses."""
        raise NotImplementedError

    def may_grow_to(self, region: Region) -> int:
        """How far one of its heaps may have extended this region by the time that it is walked."""
        return region.end

    def finish(self) -> None:
        """Follows the census, to mark as free the blocks that only seem to be in use."""

    def free_cached_again(self) -> None:
        """Follows the walk, if its caches can hold many blocks."""
