"""Pure functions from a recording to a report, which passes once through its rooms:
series, estimate, accounting, accounts, decide, judge, findings and report.
They may import `model` and `runtimes`."""

from memwhy.diagnose.report.assemble import diagnose, diagnose_job

__all__ = ["diagnose", "diagnose_job"]
