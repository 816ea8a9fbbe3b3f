"""Reads a process's heap from outside, and finds what keeps its blocks and what grows. It never
stops or writes to the process. It may import the probes, and judges nothing.

Three seams keep the walk apart from what it walks: `sources/` supplies bytes, `allocators/` finds
blocks in them, and `objects/` decodes the blocks. `scan/` has the inner loops, in C.
"""
