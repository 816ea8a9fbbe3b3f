"""Foretells the peak of a larger run from small ones. Nothing here reads the machine or prints.
It may import `comparison`, `diagnose` and `model`."""
