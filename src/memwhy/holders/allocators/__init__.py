"""Where blocks begin and end, and which of them are free: one `Allocator` a file."""

from memwhy.holders.allocators.glibc import Glibc
from memwhy.holders.allocators.interface import Allocator
from memwhy.holders.allocators.pymalloc import Pymalloc

ALLOCATORS: tuple[type[Allocator], ...] = (Glibc, Pymalloc)
