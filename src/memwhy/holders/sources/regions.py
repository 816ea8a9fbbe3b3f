"""Sorts the mappings that are safe to read by what they hold."""

from enum import Enum, auto
from typing import NamedTuple

from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.smaps import LEAST_STACK_BYTES, MAX_GUARD_BYTES


class Use(Enum):
    HEAP = auto()  # the main heap, which `brk` manages
    ANONYMOUS = auto()
    STACK = auto()
    DATA = auto()  # a program's or a library's globals


class Region(NamedTuple):
    start: int
    end: int
    use: Use


def regions_of(memory: Memory, libraries: Libraries) -> list[Region]:
    """In order. A library's zeroed globals are anonymous memory, which the kernel lists as one
    with whatever was mapped next to it."""
    heap = memory.main_heap()
    found = [Region(*heap, Use.HEAP)] if heap else []
    data_ends = sorted(-(-each.end // PAGE_BYTES) * PAGE_BYTES for each in libraries.all)
    guard_end = file_end = 0
    for mapping in memory.mappings:
        start, end = mapping.start, mapping.end
        if mapping.permissions[0] != "r":
            guard_end = end if end - start <= MAX_GUARD_BYTES else 0
        elif mapping.is_private_file:
            found.append(Region(start, end, Use.DATA))
            file_end = end
        elif heap and mapping.path == "[heap]":
            found.append(Region(start, min(end, heap[0]), Use.DATA))
        elif mapping.is_anonymous and mapping.permissions[1] == "w":
            ends = (each for each in data_ends if start < each <= end) if start == file_end else ()
            data_end = max(ends, default=start)
            has_guard = start == guard_end and end - start >= LEAST_STACK_BYTES
            use = Use.STACK if has_guard or mapping.path == "[stack]" else Use.ANONYMOUS
            # madvise splits a mapping, as numpy's does just after the header of each large block.
            if use == Use.ANONYMOUS and found and found[-1][1:] == (data_end, use):
                data_end = start = found.pop().start
            found += [Region(start, data_end, Use.DATA), Region(data_end, end, use)]
    return sorted((each for each in found if each.start < each.end), key=lambda each: each.start)
