"""Turns a report into text, a page or another tool's format. Nothing here reaches a verdict.
It may import `comparison`, `diagnose` and `model`."""
