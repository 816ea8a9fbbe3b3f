"""The small runs that a forecast is made from: whether each is usable, and its peak by line."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from memwhy.comparison import validity
from memwhy.comparison.side import Side
from memwhy.comparison.sites import line_key
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.peak import held_at_own_peak, sites_at_host_peak
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.report.request import worst_bytes
from memwhy.errors import MemwhyError
from memwhy.model.recording import Process
from memwhy.model.report import GpuShare
from memwhy.model.sites import Site

_SizesByProcess = list[tuple[Process, Mapping[Site, float]]]


@dataclass
class PeakByLine:
    """A peak, and the live bytes of each line at that moment. The lines need not add up to it."""

    total_bytes: float
    lines: dict[Hashable, _SizesByProcess] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(
        cls, total_bytes: float, held: Iterable[tuple[Process, Mapping[Site, float]]]
    ) -> "PeakByLine":
        """Group the sites in `held` by line.

        Imports, and sites with no line, are left in the remainder.
        """
        peak = cls(total_bytes)
        for process, sizes in held:
            for site, size in with_pools(sizes).items():
                if site.place and not site.is_import:
                    peak.lines[line_key(site)].append((process, {site: size}))
        return peak

    def line_bytes(self, line: Hashable) -> float:
        return sum(size for _, sizes in self.lines.get(line, ()) for size in sizes.values())


@dataclass(frozen=True)
class SmallRun:
    """One small run. `source` is its name as the user typed it, and `size` its problem size."""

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

    def job_peak(self) -> PeakByLine:
        job = self.side.job
        hosts = job.hosts.values()
        held = [each for host in hosts for each in sites_at_host_peak(host, job.peaks[host.name])]
        return PeakByLine.of(sum(worst_bytes(job, host) for host in hosts), held)

    def largest_ranks_peak(self) -> PeakByLine:
        rank = max(self.ranks, key=lambda each: each.peak_rss_bytes)
        return PeakByLine.of(rank.peak_rss_bytes, [(rank, held_at_own_peak(rank))])

    @cached_property
    def _largest_share(self) -> tuple[CudaShare, GpuShare]:
        """The process and GPU with the greatest need, as accounted and as reported."""
        shares = zip(self.side.job.cuda_shares, self.side.report.gpu_shares, strict=True)
        if largest := max(shares, key=lambda pair: pair[1].needed_bytes, default=None):
            return largest
        raise MemwhyError(f"{self.source!r} has no GPU memory that was traced or counted.")

    @property
    def gpu_total_bytes(self) -> int | None:
        gpu = self._largest_share[0].gpu
        return gpu.total_bytes if gpu else None

    def gpu_peak(self) -> PeakByLine:
        """Return the GPU peak of the process that needs most.

        A framework's cache is left out, since it is given up when memory runs short.
        """
        share, reported = self._largest_share
        return PeakByLine.of(reported.needed_bytes, [(share.process, share.held_at_peak())])

    def check(self) -> None:
        """Raise `MemwhyError` unless the run is whole and has no problem.

        Only a peak that does not depend on the run's length follows a law.
        """
        report = self.side.report
        why = validity.why_invalid(self.side)
        if self.side.recording.mode != "run" or not report.peak_bytes:
            why = "It has no peak to go by. Record the job with `memwhy run`."
        elif why:
            why += f" {validity.way_out(self.side)}"
        elif report.verdict == "problem":
            why = f"{report.summary} Cure that first: see `memwhy report`."
        elif report.ending.how != "success" and report.verdict != "healthy":
            why = "It was cut short before its memory had settled. Let it finish."
        if why:
            raise MemwhyError(f"{self.source!r} cannot be built on. {why}")
