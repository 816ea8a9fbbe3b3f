"""How the job stands now: its report so far, and the figures that alerts go by."""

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
class Standing:
    report: Report
    parts: tuple[PeakPart, ...]
    uses: dict[ReportedLimit, float]  # as each limit counts, for those still in force
    running: frozenset[str]  # the ids of processes
    read_wall_s: float  # when the latest reading was taken
    is_live: bool
    lengths: dict[tuple[str, Hashable], float]  # the latest, by process and holder
    gpu_parts: dict[str, float] = field(default_factory=dict)  # by kind, over all its GPUs

    def entries_of(self, holder: Holder) -> float | None:
        """A report has a container's length as the last walk found it."""
        lengths = (self.lengths.get((id_, key_of(holder))) for id_ in holder.processes)
        return max(filter(None, lengths), default=holder.entries)

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.report.findings if each.severity == "problem"]

    def goes_on(self, finding: Finding) -> bool:
        """False if its processes have ended, unless it was seen to pass from one to the next."""
        is_running = not finding.processes or not self.running.isdisjoint(finding.processes)
        return is_running or finding.carried_seconds is not None

    @property
    def growing(self) -> list[Finding]:
        rising = (x for x in self.problems if x.bytes_per_second or x.memory == "descriptors")
        return [*filter(self.goes_on, rising)]

    @property
    def seconds_to_limit(self) -> float | None:
        times_s = (each.seconds_to_limit for each in self.growing)
        return min((time_s for time_s in times_s if time_s is not None), default=None)


def _gpu_parts(job: Job, running: frozenset[str]) -> dict[str, float]:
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


def standing_of(recording: Recording) -> Standing:
    job = Job(recording)
    is_live = any(host.is_live for host in recording.hosts)
    # The last verdict is that of the whole run.
    running = frozenset(each.id for each in job.processes if not (is_live and each.has_ended))
    report = diagnose_job(job)
    named = {id_ for each in report.findings for x in each.holders for id_ in x.processes}
    return Standing(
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
