"""Differences between two runs. Nothing here reads the machine or prints.
It may import `diagnose` and `model`."""
