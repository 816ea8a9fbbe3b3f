"""Checks the recordings that inside.sh made. Usage: check.py FOLDER"""

import sys

from memwhy.diagnose import diagnose
from memwhy.store.reader import read_recording
from memwhy.units import MIB


def report_of(name):
    return diagnose(read_recording([f"{sys.argv[1]}/{name}"]))


for name in ("v1-kill", "v2-kill"):
    report = report_of(name)
    death = report.findings[0]
    assert [x.value for x in report.limits if x.source == "cgroup"] == [500 * MIB], report.limits
    assert (death.kind, death.limit.partition(":")[0]) == ("out-of-memory", "cgroup"), death.summary
    assert (len(death.victims), len(death.processes)) == (1, 2), death.summary
    assert death.sites[0].caller.function == "grow", death.sites[0].caller

leak = report_of("throttled").findings[0]
assert (leak.kind, leak.limit.partition(":")[0]) == ("leak", "cgroup-high"), leak.summary

report = report_of("huge")
assert 384 * MIB < report.peak_bytes < 440 * MIB, report.peak_bytes / MIB

holder = report_of("yama").findings[0].holders[0]
assert holder.path[0] == "kept in leak()", holder
print("the reports are right")
