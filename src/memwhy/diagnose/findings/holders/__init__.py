"""Gives each finding the holders that the walks found during its growth, and the cure that fits
them. It may import the model and accounting/."""

from memwhy.diagnose.findings.holders.attach import describe, with_counted, with_holders

__all__ = ["describe", "with_counted", "with_holders"]
