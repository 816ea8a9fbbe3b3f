"""Findings about memory that grows, one cause a file.
They may import `accounting` and `series`."""
