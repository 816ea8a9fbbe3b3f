"""Findings about GPU memory.
They may import `findings.growth`, `accounting` and `series`."""
