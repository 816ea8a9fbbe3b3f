"""The interface between the census and an allocator.

An allocator either reports areas that it manages, or recognises its blocks page by page. Memory
that no allocator recognises is counted as opaque.
"""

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
    """`struct finder` in scan/scan.h: C functions that recognise an allocator's blocks."""

    _fields_ = (("claim", c_void_p), ("block_end", c_void_p), ("layout", c_void_p))

    @classmethod
    def of(cls, layout: ctypes.Structure, claim: str, block_end: str | None = None) -> "PageFinder":
        """Make one from a layout and the names of functions in scan/. Keep the layout alive."""
        loops = (
            name and ctypes.cast(getattr(library(), name), c_void_p) for name in (claim, block_end)
        )
        return cls(*loops, ctypes.addressof(layout))


class Allocator:
    """One allocator, for the length of one census. A subclass overrides what it needs."""

    # For blocks that can only be recognised by their own headers. It is offered each page outside
    # all areas.
    page_finder: PageFinder | None = None

    def __init__(self, memory: Memory, scanner: Scanner) -> None:
        self.memory, self.scanner = memory, scanner

    def begin(self, regions: Sequence[Region]) -> None:
        """Prepare, before the census."""

    def areas(self, region: Region) -> Iterable[Area]:
        """Return the areas of a region that the allocator's own tables show, in address order."""
        return ()

    def add_blocks(self, area: Area) -> None:
        """Add the blocks of one of its areas to the census, in address order."""
        raise NotImplementedError

    def may_grow_to(self, region: Region) -> int:
        """Return how far its heap may have extended a region by the time that it is walked."""
        return region.end

    def finish(self) -> None:
        """After the census, mark as free the cached blocks that only seem to be in use."""

    def free_cached_again(self) -> None:
        """Do so again after the walk. Only an allocator with large caches needs this."""
