"""Findings about GPU memory: leaks, cache growth, hoarding and refused allocations.

They may import `findings.growth`, `accounting` and `series`.
"""
