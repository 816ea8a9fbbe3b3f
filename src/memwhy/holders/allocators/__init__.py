"""Finds where a heap's blocks begin and end, and which of them are free: one allocator a file."""

from memwhy.holders.allocators.glibc import Glibc
from memwhy.holders.allocators.interface import Allocator
from memwhy.holders.allocators.jemalloc import Jemalloc
from memwhy.holders.allocators.mimalloc import Mimalloc2, Mimalloc3
from memwhy.holders.allocators.pymalloc import Pymalloc
from memwhy.holders.allocators.slabs import Slabs
from memwhy.holders.allocators.tcmalloc import Tcmalloc
from memwhy.holders.scanner import Scanner
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory


def allocators_for(memory: Memory, libraries: Libraries, scanner: Scanner) -> list[Allocator]:
    """Return the allocators for one census, in the order in which they are offered each page."""
    owners = [kind(memory, libraries) for kind in (Jemalloc, Tcmalloc, Mimalloc2, Mimalloc3)]
    return [Slabs(memory, scanner, owners), Glibc(memory, scanner), Pymalloc(memory, scanner)]
