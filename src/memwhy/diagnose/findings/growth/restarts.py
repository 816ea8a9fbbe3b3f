"""Notes a sawtooth in a series that has no pid, such as a dashboard's export.

Such a series may show a leak and the restarts that cut it short as one curve.
"""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.restarts import find_restarts
from memwhy.model.report import Finding
from memwhy.units import count_of, format_size


def find(job: Job) -> Iterator[Finding]:
    """Yield a note for each such series that climbs and drops back repeatedly."""
    for process in job.processes:
        if not process.pid and (sawtooth := find_restarts(process.private)):
            yield Finding(
                severity=severity_of(UNSETTLED),
                kind=UNSETTLED,
                memory="heap",
                processes=(process.id,),
                began_seconds=sawtooth.first_s,
                growth_bytes=round(sawtooth.high - sawtooth.low),
                bytes_per_second=sawtooth.rate,
                summary=f"{process.label} gains {pace_phrase(job, sawtooth.rate, 'memory')} up to "
                f"{format_size(sawtooth.high)}, and has dropped back to "
                f"{format_size(sawtooth.low)} {count_of(sawtooth.count, 'time')}.",
                advice="That may be a leak that each restart cuts short. See whether the process "
                "was restarted or killed at those times.",
            )
