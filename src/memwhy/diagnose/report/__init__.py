"""Gathers a job's findings into a `Report`, with the verdict, the blind spots and the inventories.

`assemble` is the entry point. This package may import every other part of `diagnose`.
"""
