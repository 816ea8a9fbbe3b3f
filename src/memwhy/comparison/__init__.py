"""Compares two runs, for `compare`, `check`, `bisect`, `try` and the pytest plugin.

Start at `verdict.compare`, which takes two `side.Side`s. Nothing here reads the machine or prints.
The package may import `diagnose` and `model`.
"""
