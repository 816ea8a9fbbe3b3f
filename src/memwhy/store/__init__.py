"""Writes, reads and merges recordings. docs/format.md describes the files.
It may import `model`, but knows nothing of findings."""
