"""Reads a process's heap from outside, and finds what keeps its blocks alive and what grows.

Nothing here stops or writes to the process. The package may import the probes, and gives no
verdicts. `sources/` supplies bytes, `allocators/` finds blocks in them, and `objects/` decodes the
blocks. `scan/` has the inner loops, in C.

The terms used throughout:

- A census lists every block, and counts objects by type (`heap.py`).
- A walk traverses the heap from its roots to a sample of the blocks (`walk.py`).
- A holder is the variable, container or object that keeps some of those blocks alive.
- To weigh a holder is to measure the bytes that only it retains (`weighing.py`).
- A span is the time between two censuses. Growth must show in two spans (`agreement.py`).

The ways in are `contents.py` (what a process holds now), `gains.py` and `inquiry.py` (what grows),
`peak.py` (memory by variable) and `cores.py` (core files).
"""
