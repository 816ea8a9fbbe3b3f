"""The job's live status: its report so far, and the further figures that alerts and metrics
need."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.job_ledger import parts_now
from memwhy.holder import Holder
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, PeakPart, Report, ReportedLimit


@dataclass(frozen=True)
class LiveStatus:
    """The result of one verdict on a recording that may still be growing."""

    report: Report
    parts: tuple[PeakPart, ...]  # the job's memory now, by kind
    uses: dict[ReportedLimit, float]  # the usage under each limit that is still in force
    running: frozenset[str]  # the ids of processes
    read_wall_s: float  # when the latest reading was taken
    is_live: bool
    # Each container's latest length, by process and holder.
    lengths: dict[tuple[str, Hashable], float]
    gpu_parts: dict[str, float] = field(default_factory=dict)  # by kind, over all its GPUs

    def entries_of(self, holder: Holder) -> float | None:
        """Return a container's latest length. The report has only the length at the last walk."""
        lengths = (self.lengths.get((id_, key_of(holder))) for id_ in holder.processes)
        return max(filter(None, lengths), default=holder.entries)

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.report.findings if each.severity == "problem"]

    def is_current(self, finding: Finding) -> bool:
        """Whether a finding is current: one of its processes still runs, or it was seen to pass
        from each worker to the next."""
        is_running = not finding.processes or not self.running.isdisjoint(finding.processes)
        return is_running or finding.carried_seconds is not None

    @property
    def growing(self) -> list[Finding]:
        """The current problems that are growth."""
        rising = (x for x in self.problems if x.bytes_per_second or x.memory == "descriptors")
        return [*filter(self.is_current, rising)]

    @property
    def seconds_to_limit(self) -> float | None:
        """The time until that growth first reaches a limit, if it does."""
        times_s = (each.seconds_to_limit for each in self.growing)
        return min((time_s for time_s in times_s if time_s is not None), default=None)


def _gpu_parts(job: Job, running: frozenset[str]) -> dict[str, float]:
    """Return the running processes' GPU memory now, split into tensors, cache and other."""
    parts = Counter[str]()
    for gpu in job.gpus:
        parts["other"] += sum(int(x.at(math.inf)) for id_, x in gpu.held.items() if id_ in running)
    for share in job.cuda_shares:
        if share.device.framework and share.process.id in running:
            used_bytes = int(share.usage.used.at(math.inf))
            cache_bytes = max(0, int(share.reserved.at(math.inf)) - used_bytes)
            parts.update(tensors=used_bytes, cache=cache_bytes)
            parts["other"] -= used_bytes + cache_bytes if share.driver else 0
    return {kind: size for kind, size in parts.items() if size > 0}


def live_status_of(recording: Recording) -> LiveStatus:
    """Diagnose a recording as it stands."""
    job = Job(recording)
    is_live = any(host.is_live for host in recording.hosts)
    # The last verdict is that of the whole run.
    running = frozenset(each.id for each in job.processes if not (is_live and each.has_ended))
    report = diagnose_job(job)
    named = {id_ for each in report.findings for x in each.holders for id_ in x.processes}
    return LiveStatus(
        report=report,
        parts=parts_now(job),
        uses={
            each.limit: float(each.use.high[-1])
            for each in job.ceilings
            if len(each.use) and each.limit.process in (None, *running)
        },
        running=running,
        read_wall_s=recording.started_wall_s + recording.duration_s,
        is_live=is_live,
        gpu_parts=_gpu_parts(job, running),
        lengths={
            (id_, key): float(lengths.entries.low[-1])
            for id_ in named
            for device in (None, *(x.device.index for x in job.cuda_shares if x.process.id == id_))
            for walk in walks_of(recording.processes[id_], device)
            for key, lengths in walk.entries.items()
            if lengths
        },
    )
