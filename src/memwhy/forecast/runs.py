"""The small runs: whether each can be built on, and what its lines held at its peak."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from memwhy.comparison import standing
from memwhy.comparison.side import Side
from memwhy.comparison.sites import line_key
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.peak import held_at_own_peak, holders
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.report.request import worst_bytes as worst_bytes
from memwhy.errors import MemwhyError
from memwhy.model.recording import Process
from memwhy.model.report import GpuShare
from memwhy.model.sites import Site

Held = list[tuple[Process, Mapping[Site, float]]]


@dataclass
class Peak:
    """What no line holds is the rest of `total_bytes`."""

    total_bytes: float
    lines: dict[Hashable, Held] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, total_bytes: float, held: Iterable[tuple[Process, Mapping[Site, float]]]) -> "Peak":
        peak = cls(total_bytes)
        for process, sizes in held:
            for site, size in with_pools(sizes).items():
                if site.place and not site.is_import:
                    peak.lines[line_key(site)].append((process, {site: size}))
        return peak

    def line_bytes(self, line: Hashable) -> float:
        return sum(size for _, sizes in self.lines.get(line, ()) for size in sizes.values())


@dataclass(frozen=True)
class Run:
    source: str
    side: Side
    size: float | None = None

    @property
    def ranks(self) -> Sequence[Process]:
        return [
            p for p in self.side.job.processes if p.label.startswith(("rank ", "spawned rank "))
        ]

    @property
    def rank_count(self) -> int:
        return len({rank.label for rank in self.ranks})

    def job_peak(self) -> Peak:
        job = self.side.job
        hosts = job.hosts.values()
        held = [each for host in hosts for each in holders(host, job.peaks[host.name])]
        return Peak.of(sum(worst_bytes(job, host) for host in hosts), held)

    def largest_ranks_peak(self) -> Peak:
        rank = max(self.ranks, key=lambda each: each.peak_rss_bytes)
        return Peak.of(rank.peak_rss_bytes, [(rank, held_at_own_peak(rank))])

    @cached_property
    def _largest_share(self) -> tuple[CudaShare, GpuShare]:
        shares = zip(self.side.job.cuda_shares, self.side.report.gpu_shares, strict=True)
        if largest := max(shares, key=lambda pair: pair[1].needed_bytes, default=None):
            return largest
        raise MemwhyError(f"{self.source!r} has no GPU memory that was traced or counted.")

    @property
    def gpu_total_bytes(self) -> int | None:
        gpu = self._largest_share[0].gpu
        return gpu.total_bytes if gpu else None

    def gpu_peak(self) -> Peak:
        """Of the process that needs most. A framework's cache makes way, so it is left out."""
        share, reported = self._largest_share
        return Peak.of(reported.needed_bytes, [(share.process, share.held_at_peak())])

    def check(self) -> None:
        """Only the peak of a whole run, which does not depend on its length, has a law."""
        report = self.side.report
        why = standing.doubt(self.side)
        if self.side.recording.mode != "run" or not report.peak_bytes:
            why = "It has no peak to go by. Record the job with `memwhy run`."
        elif why:
            why += f" {standing.way_out(self.side)}"
        elif report.verdict == "problem":
            why = f"{report.summary} Cure that first: see `memwhy report`."
        elif report.ending.how != "success" and report.verdict != "healthy":
            why = "It was cut short before its memory had settled. Let it finish."
        if why:
            raise MemwhyError(f"{self.source!r} cannot be built on. {why}")
