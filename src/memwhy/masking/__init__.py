"""Keeps secrets out of recordings and reports.

`secrets`, `commands` and `python_source` mask likely secrets as text is recorded (a denylist).
`harmless` masks everything not known to be safe (an allowlist), for output that is meant to be
shared. This package imports nothing else of memwhy's.
"""
