"""Chooses the cure that fits a finding's holders, and explains why a holder could not be found.

A holder is what keeps leaked memory alive, such as a list or a cache. This package may import the
model, `accounting` and `accounts`.
"""

from memwhy.diagnose.findings.holders.advice import describe_holders, with_cure
from memwhy.diagnose.findings.holders.settled import with_holders

__all__ = ["describe_holders", "with_cure", "with_holders"]
