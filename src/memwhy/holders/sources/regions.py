"""Classifies the mappings that are safe to read as heap, anonymous memory, stacks or globals."""

from enum import Enum, auto
from typing import NamedTuple

from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.smaps import LEAST_STACK_BYTES, MAX_GUARD_BYTES


class RegionUse(Enum):
    """What a region holds."""

    HEAP = auto()  # the main heap, which `brk` manages
    ANONYMOUS = auto()
    STACK = auto()
    DATA = auto()  # a program's or a library's globals


class Region(NamedTuple):
    """A range of addresses with one use. It may span several mappings, or be part of one."""

    start: int
    end: int
    use: RegionUse


def regions_of(memory: Memory, libraries: Libraries) -> list[Region]:
    """Return the process's regions, in address order.

    A library's `.bss` is anonymous memory, which the kernel merges with whatever is mapped next to
    it, so it is split off here.
    """
    heap = memory.main_heap()
    found = [Region(*heap, RegionUse.HEAP)] if heap else []
    data_ends = sorted(-(-each.end // PAGE_BYTES) * PAGE_BYTES for each in libraries.all)
    guard_end = file_end = 0
    for mapping in memory.mappings:
        start, end = mapping.start, mapping.end
        if mapping.permissions[0] != "r":
            guard_end = end if end - start <= MAX_GUARD_BYTES else 0
        elif mapping.is_private_file:
            found.append(Region(start, end, RegionUse.DATA))
            file_end = end
        elif heap and mapping.path == "[heap]":
            found.append(Region(start, min(end, heap[0]), RegionUse.DATA))
        elif mapping.is_anonymous and mapping.permissions[1] == "w":
            ends = (each for each in data_ends if start < each <= end) if start == file_end else ()
            data_end = max(ends, default=start)
            has_guard = start == guard_end and end - start >= LEAST_STACK_BYTES
            use = RegionUse.STACK if has_guard or mapping.path == "[stack]" else RegionUse.ANONYMOUS
            # madvise splits a mapping, as numpy's does just after the header of each large block.
            if use == RegionUse.ANONYMOUS and found and found[-1][1:] == (data_end, use):
                data_end = start = found.pop().start
            found += [Region(start, data_end, RegionUse.DATA), Region(data_end, end, use)]
    return sorted((each for each in found if each.start < each.end), key=lambda each: each.start)
