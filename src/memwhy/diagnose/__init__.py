"""Turns a recording into a report, with pure functions.

Data flows once through the subpackages and modules, in this order: series, estimate, accounting,
accounts, decide, judge, findings and report. They may import `model` and `runtimes`.
"""

from memwhy.diagnose.report.assemble import diagnose, diagnose_job

__all__ = ["diagnose", "diagnose_job"]
