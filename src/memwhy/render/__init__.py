"""Turns results into terminal text, an HTML page, JSON or another tool's format.

`description` lays a report out as `parts`, which `terminal` and `page` then draw. Nothing here
reaches a verdict. This package may import `comparison`, `diagnose` and `model`.
"""
