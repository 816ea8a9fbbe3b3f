"""Arithmetic on curves. It knows nothing of memory.
It may import `model.series`, and no other room."""
