"""One side of a comparison, and what one instance of each of its roles costs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.composition import (
    SETTLED_SHARE,
    memory_by_kind,
    own_cost_bytes,
    settled_s,
)
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.peak import held_at, held_at_own_peak
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.judge import growing_accounts
from memwhy.diagnose.series.rate import Shape
from memwhy.model.recording import Process, Recording
from memwhy.model.series import median
from memwhy.model.sites import Site

# With fewer readings than this a process has no level to speak of, only a peak.
LEAST_READINGS, LEAST_LIFE_S = 8, 1.5
# The accounts of a process's private memory, without the work that runs only once.
_GROWING_KINDS = (
    *(Kind.TRACED, Kind.HOLDER, Kind.RESERVE, Kind.UNEXPLAINED),
    *(Kind.STACKS, Kind.RUNTIME, Kind.FREE_HEAP, Kind.FREE_ARENAS),
)


class Role:
    def __init__(self, job: Job, processes: Sequence[Process], size: int) -> None:
        self.name = processes[0].group
        self.size = size
        self.is_run = job.recording.mode == "run"
        self.in_steps = job.recording.in_steps
        # Recycled workers that had barely started would pull the median down.
        longest_s = max(process.end_s - process.start_s for process in processes)
        self.processes = [p for p in processes if p.end_s - p.start_s >= longest_s / 4]
        self._gpus = job.gpus
        self._accounts = [
            account
            for account in growing_accounts(job)
            if account.process in self.processes and account.rate.shape is not Shape.UNEVEN
            if account.kind in _GROWING_KINDS and not account.cuda
        ]

    @property
    def is_brief(self) -> bool:
        readings = median(len(process.memory) for process in self.processes)
        return self.is_run and (readings < LEAST_READINGS or self.life_s < LEAST_LIFE_S)

    @property
    def life_s(self) -> float:
        return median(process.end_s - process.start_s for process in self.processes)

    @property
    def rate(self) -> float:
        """The mean growth of an instance, per second or per step."""
        return sum(account.rate.mid for account in self._accounts) / len(self.processes)

    @property
    def has_kinds(self) -> bool:
        return all(len(p.memory) and "rss-only" not in p.gaps for p in self.processes)

    def time_s(self, process: Process, age_s: float | None) -> float:
        return min(settled_s(process), process.start_s + (np.inf if age_s is None else age_s))

    def kinds(self, process: Process, sharers: int, age_s: float | None) -> dict[str, float]:
        """PSS would change with the number of instances, and with whatever else on the host
        maps the same libraries. So shared pages are divided alike on both sides."""
        time_s, memory = self.time_s(process, age_s), process.memory
        kinds = dict[str, float](memory_by_kind(process, time_s))
        kinds["file"] = memory.file.at(time_s) / sharers
        shared = kinds.get("shared", 0) * (self.size if len(process.detail) else 1)
        kinds["shared"] = shared / sharers
        if process.is_fork and len(process.detail):
            pss_bytes = process.detail.anonymous_pss.at(time_s)
            inherited = max(0.0, pss_bytes - own_cost_bytes(process, time_s))
            kinds["heap"] += inherited * ((self.size + 1) / (sharers + 1) - 1)
        elif len(process.detail):  # read less often than the sizes, and so out of date
            anonymous = memory.anonymous.at(time_s)
            kinds["heap"] += anonymous - process.detail.anonymous_pss.at(time_s)
        return kinds

    def levels(self, sharers: int, age_s: float | None, by_rss: bool) -> list[float]:
        if by_rss:
            return [p.rss.at(self.time_s(p, age_s)) for p in self.processes]
        return [sum(self.kinds(p, sharers, age_s).values()) for p in self.processes]

    def peaks(self) -> list[float]:
        return [process.peak_rss_bytes for process in self.processes]

    def gpu_levels(self, age_s: float | None) -> list[float]:
        return [
            sum(g.held[p.id].at(self.time_s(p, age_s)) for g in self._gpus if p.id in g.held)
            for p in self.processes
        ]

    @cached_property
    def swing_bytes(self) -> float:
        """How far an instance goes back and forth once it has settled."""

        def swing(process: Process) -> float:
            span_s, end_s = SETTLED_SHARE * (process.end_s - process.start_s), settled_s(process)
            late = process.private.between(end_s - span_s, end_s)
            falls = np.maximum.accumulate(late.high) - late.low if len(late) else [0]
            return float(np.percentile(falls, 75))

        return median(map(swing, self.processes))

    def held(self, process: Process, at_peak: bool, age_s: float | None) -> dict[Site, float]:
        if at_peak:
            return with_pools(held_at_own_peak(process))
        return held_at(process, self.time_s(process, age_s))

    def site_rates(self) -> dict[Site, float]:
        rates: dict[Site, float] = defaultdict(float)
        for account in (each for each in self._accounts if each.kind is not Kind.STACKS):
            for site, size in account.sites.items():
                span_s = account.rate.end_s - account.rate.start_s
                rates[site] += size / span_s / len(self.processes)
        return rates


class Side:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.job = Job(recording)
        self.report = diagnose_job(self.job)

    @property
    def is_fleeting(self) -> bool:
        """Whether its largest process came and went too fast to get a record of its own."""
        brief = [each.peak_rss_bytes for host in self.recording.hosts for each in host.brief]
        kept = [each.peak_rss_bytes for each in self.job.processes]
        return max(brief, default=0) > max(kept, default=0)

    @cached_property
    def roles(self) -> dict[str, Role]:
        processes = defaultdict(list)
        for process in self.job.processes:
            if process.peak_rss_bytes or any(process.id in gpu.held for gpu in self.job.gpus):
                processes[process.group].append(process)
        sizes = {group.name: group.size for group in self.report.groups}
        return {name: Role(self.job, found, sizes[name]) for name, found in processes.items()}
