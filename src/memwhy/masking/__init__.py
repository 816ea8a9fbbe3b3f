"""Keeps secrets out. `secrets`, `commands` and `python_source` mask the likely ones as text comes
in. `harmless` masks all else that could be one, in what is made to be passed on. This package
imports nothing of memwhy's."""
