"""Frozen, typed data: what was recorded, and what was found.

This package does no I/O, and imports only top-level modules such as `units` and `holder`.
"""
