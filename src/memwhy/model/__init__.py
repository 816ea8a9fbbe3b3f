"""Frozen, typed data: what was recorded, and what was found.
It does no I/O, and imports only `units` and `errors`."""
