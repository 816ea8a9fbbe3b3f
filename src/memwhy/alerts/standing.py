"""How the job stands now: its report so far, and the figures that alerts go by."""

from dataclasses import dataclass

from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.job_ledger import parts_now
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, PeakPart, Report, ReportedLimit


@dataclass(frozen=True)
class Standing:
    report: Report
    parts: tuple[PeakPart, ...]
    uses: dict[ReportedLimit, float]  # as each limit counts, for those still in force
    running: frozenset[str]  # the ids of processes
    read_wall_s: float  # when the latest reading was taken
    is_live: bool

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.report.findings if each.severity == "problem"]

    @property
    def growing(self) -> list[Finding]:
        """The growth of a process that has since ended leads to no limit."""
        return [
            each
            for each in self.problems
            if each.bytes_per_second and (not each.processes or self.running & {*each.processes})
        ]

    @property
    def seconds_to_limit(self) -> float | None:
        times_s = (each.seconds_to_limit for each in self.growing)
        return min((time_s for time_s in times_s if time_s is not None), default=None)


def standing_of(recording: Recording) -> Standing:
    job = Job(recording)
    is_live = any(host.is_live for host in recording.hosts)
    # The last verdict is that of the whole run.
    running = frozenset(each.id for each in job.processes if not (is_live and each.has_ended))
    return Standing(
        report=diagnose_job(job),
        parts=parts_now(job),
        uses={
            each.limit: float(each.use.high[-1])
            for each in job.ceilings
            if len(each.use) and each.limit.process in (None, *running)
        },
        running=running,
        read_wall_s=recording.started_wall_s + recording.duration_s,
        is_live=is_live,
    )
