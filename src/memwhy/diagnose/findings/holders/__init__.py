"""The cure that fits a finding and its holders, and why a holder could not be found. It may import
the model, accounting/ and accounts/."""

from memwhy.diagnose.findings.holders.advice import describe, with_cure
from memwhy.diagnose.findings.holders.settled import with_holders

__all__ = ["describe", "with_cure", "with_holders"]
