"""Says what a report holds, once, as `parts`: the answer first, the evidence second, the next step
last. It draws nothing, and may import `diagnose`, `model` and `runtimes`."""

from memwhy.render.description.report import Description, describe

__all__ = ["Description", "describe"]
