"""Lays a report out as `parts`, once, for the terminal, the page and the Markdown summary to draw.

The answer comes first, the evidence second and the next step last. `describe` is the entry point.
This package draws nothing, and may import `diagnose`, `model` and `runtimes`.
"""

from memwhy.render.description.report import Description, describe

__all__ = ["Description", "describe"]
