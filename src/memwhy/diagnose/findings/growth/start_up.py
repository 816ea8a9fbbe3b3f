"""Imports, class loading and compilation are no leak, however slow. Nor have they levelled off."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.growth import Cause
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.model.report import Finding

_DOUBT = "as it is still starting up", "Loading code is no leak: {} to see what comes after it."


def find(job: Job) -> Iterator[Finding]:
    loading = [growth for growth in job.growths(Cause.START_UP) if not growth.trend.idle_s]
    for growths in by_cause(job, loading, lambda growth: growth.process.group):
        finding = describe(
            job,
            growths,
            kind="levelled-off",
            memory="heap",
            summary=f"{gain_phrase(job, growths, 'heap')} for its own code.",
            advice="Loading and compiling code ends by itself: allow for it in the job's limit.",
        )
        for judged in judge(job, growths, finding, _DOUBT):
            if judged.severity == "problem":
                yield replace(judged, kind=UNSETTLED)
            elif judged.kind == UNSETTLED:
                yield judged
