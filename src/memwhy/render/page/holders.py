"""Prepares the data of the page's holder map, for `assets/holders.js`: retained bytes by holder.

The map is drawn like a flame graph. Each stack is a process, a holder and the path to its objects,
and its two sizes are the retained bytes and their growth per second.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memwhy.diagnose.accounting.holders import key_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.report.retained import Holding, Retained, holdings_at_peak
from memwhy.model.naming import name_with_pid
from memwhy.model.report import Report
from memwhy.model.series import Series
from memwhy.render.description.clock import time_of_day
from memwhy.render.description.holders import holder_name
from memwhy.render.description.sites import leading, source_lines_of
from memwhy.render.mask import AnyMask
from memwhy.render.page.flames import IcicleData
from memwhy.render.parts import Paragraph, Section, SourceLines
from memwhy.render.text import printable
from memwhy.units import format_size

MOST_HOLDINGS, MOST_POINTS, SHOWN_SITES = 80, 120, 4


def _points(series: Series) -> list[list[float]]:
    """Return [times, values] for at most `MOST_POINTS` evenly chosen samples."""
    count = min(len(series), MOST_POINTS)
    rows = np.linspace(0, len(series) - 1, count).round().astype(int)
    return [series.start_s[rows].round(2).tolist(), series.low[rows].round().tolist()]


def _lines(holding: Holding) -> Section:
    """Return the lines that allocated a holder's objects.

    Their sizes are sampled, and cover only what was gained between two walks, so are given as
    shares.
    """
    sites = report_sites([(holding.process, holding.sites)])
    if not sites:
        why = "were too few to be sampled" if holding.process.traced else "were not traced"
        return [Paragraph(f"No lines are known, as its blocks {why}.", style="dim")]
    whole_bytes = sum(holding.sites.values())
    shown = leading(sites, SHOWN_SITES)
    return [
        SourceLines("Allocated", source_lines_of(shown, lambda size: f"{size / whole_bytes:.0%}"))
    ]


class HolderMaps:
    """The maps of one report: `graphs` has those of "now", "peak" and "gpu" that are not empty.

    `frames` is their shared table of nodes, and `first` names the map to open first.
    """

    def __init__(self, job: Job, report: Report, mask: AnyMask) -> None:
        self._job, self._mask = job, mask
        named = [holder for finding in report.findings for holder in finding.holders]
        self._main_holder_key = key_of(named[0]) if named else None
        self._main_holder_processes = {id_ for holder in named[:1] for id_ in holder.processes}
        self.frames: list[dict[str, Any]] = []
        # each holder's allocating lines, indexed by its frame's `lines`
        self.lines: list[Section] = []
        graphs = {
            "now": self._graph(self._latest(on_gpus=False), None),
            "peak": self._graph(holdings_at_peak(job, report), report.peak_bytes),
            "gpu": self._graph(self._latest(on_gpus=True), None),
        }
        self.graphs = {name: graph for name, graph in graphs.items() if graph["stacks"]}
        problems = [each for each in report.findings if each.severity == "problem"]
        is_of_gpu = any(each.memory == "gpu" for each in problems[:1])
        is_growing = any(each.bytes_per_second and each.holders for each in report.findings)
        wanted = "gpu" if is_of_gpu else "now" if is_growing else "peak"
        self.first = wanted if wanted in self.graphs else next(iter(self.graphs), None)

    def _latest(self, on_gpus: bool) -> list[Holding]:
        """Return what each holder retained when last seen, in the heaps or on the GPUs."""
        job = self._job
        if on_gpus:
            heaps = [Retained(job, share.process, share.device.index) for share in job.cuda_shares]
        else:
            heaps = [Retained(job, process) for process in job.processes if process.notes]
            heaps = [each for each in heaps if each]
            # A worker that was replaced is left out, unless the report's main holder was found in
            # it.
            lasting = [heap for heap in heaps if not is_bounded_by_its_life(job, heap.process)]
            heaps = [
                heap
                for heap in heaps
                if heap in lasting or heap.process.id in self._main_holder_processes
            ] or heaps[-1:]
        return [holding for each in heaps if each for holding in each.at(each.latest_s)]

    def _frame(self, name: str, **facts: Any) -> int:
        """Add a node to `frames`, and return its index."""
        self.frames.append({"name": printable(self._mask.text(name)), **facts})
        return len(self.frames) - 1

    def _holder_frame(self, holding: Holding) -> int:
        """Add a holder's node, with its details, lines and history, and return its index."""
        holder, rate = holding.holder, holding.bytes_per_second
        facts = [
            holder.container_type or holder.object_type,
            f"at most {holder.capacity:,} entries" if holder.capacity else "",
            f"gains {pace_phrase(self._job, rate, '')}" if rate else "not seen to grow",
            f"at {time_of_day(self._job.recording, holding.time_s)}",
        ]
        has_entries = len(holding.entries) > 1
        self.lines.append(self._mask.parts(_lines(holding)))
        return self._frame(
            holder_name(holder.state, holder.path),
            facts=printable(self._mask.text(", ".join(filter(None, facts)))),
            leads=key_of(holder) == self._main_holder_key,
            lines=len(self.lines) - 1,
            unit="entries" if has_entries else "retained",
            history=_points(holding.entries if has_entries else holding.sizes),
        )

    def _graph(self, holdings: Sequence[Holding], peak_bytes: int | None) -> IcicleData:
        """Return one map, with the fastest-growing holders first."""
        ranked = sorted(holdings, key=lambda each: (-each.bytes_per_second, -each.size_bytes))
        shown = ranked[:MOST_HOLDINGS]
        processes = dict.fromkeys(each.process for each in shown)
        is_several = len(self._job.processes) > 1
        roots = {each: [self._frame(name_with_pid(each))] for each in processes if is_several}
        stacks = []
        for each in shown:
            steps = each.holder.path[1:] if each.holder.state == "kept" else each.holder.path
            frames = [
                *roots.get(each.process, ()),
                self._holder_frame(each),
                *map(self._frame, steps),
            ]
            stacks.append((frames, [round(each.size_bytes), round(each.bytes_per_second)]))
        of = f"the {format_size(peak_bytes)} peak" if peak_bytes else "what these holders keep"
        return {"stacks": stacks, "whole": peak_bytes, "of": of}
