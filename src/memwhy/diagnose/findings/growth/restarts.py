"""A series that hides who the process is may show a leak and its restarts as one curve."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.restarts import find_restarts
from memwhy.model.report import Finding
from memwhy.units import count_of, format_size


def find(job: Job) -> Iterator[Finding]:
    for process in job.processes:
        if not process.pid and (found := find_restarts(process.private)):
            is_timed = not job.recording.in_steps
            yield Finding(
                severity="note",
                kind=UNSETTLED,
                memory="heap",
                processes=(process.id,),
                began_seconds=found.first_s if is_timed else None,
                growth_bytes=round(found.high - found.low),
                bytes_per_second=found.rate if is_timed else None,
                summary=f"{process.label} gains {pace_phrase(job, found.rate, 'memory')} up to "
                f"{format_size(found.high)}, and has dropped back to {format_size(found.low)} "
                f"{count_of(found.count, 'time')}.",
                advice="That may be a leak that each restart cuts short. See whether the process "
                "was restarted or killed at those times.",
            )
