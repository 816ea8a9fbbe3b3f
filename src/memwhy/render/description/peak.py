"""Describes the job's peak: its time, lines and make-up, the room left, and what to request."""

import math
import re
from collections.abc import Iterator, Mapping

from memwhy import runtimes
from memwhy.model.naming import name_limit, name_processes, name_with_pid
from memwhy.model.recording import Process, Recording
from memwhy.model.report import PeakPart, Report, ReportedLimit, ReportedSite
from memwhy.render.description import sites, variables
from memwhy.render.description.clock import time_of_day
from memwhy.render.parts import Paragraph, Part, SourceLines
from memwhy.units import GIB, MIB, format_size

SHOWN_SITES, SHOWN_RANK_SIZES = 4, 5
LEAST_SHARE = 0.02  # of the peak, for a site or a kind of memory to be shown
LEAST_SITE_BYTES = 2 * MIB  # a smaller site rests on only a few samples
# Ranks are reported as uneven if the largest exceeds the smallest by both of these.
UNEVEN_FACTOR, LEAST_UNEVEN_BYTES = 1.5, 16 * MIB
ALIKE_FACTOR = 1.15  # ranks within this factor of each other are listed together
LEAST_EXCESS_SHARE = 0.25  # of the largest rank's excess, for a line to be named as its cause
# The words that follow a size, by the kind of memory.
_KIND_WORDS = {
    "traced": "traced to lines",
    "free-heap": "freed but not given back",
    "stacks": "of threads' stacks",
    "file": "of libraries and mapped files",
    "shared": "of shared memory",
    "reclaimable": "that the kernel may take back",
    "unexplained": "not traced",
    # The rest are only in comparisons.
    "instances": "from the number of instances",
    "resident": "of RSS",
    "swapped": "swapped out",
    "kernel": "of the kernel's own",
    "other": "of other kinds",
    "gpu": "of GPU memory",
    "gpu-tensors": "of tensors",
    "gpu-cache": "in the framework's cache",
    "gpu-other": "for the context and libraries",
}


def shown_sites(report: Report) -> list[ReportedSite]:
    """Return the peak's sites that are large enough to list."""
    least_bytes = max(LEAST_SITE_BYTES, LEAST_SHARE * (report.peak_bytes or 0))
    return [site for site in report.peak_sites[:SHOWN_SITES] if site.bytes >= least_bytes]


def _nearest_limit(report: Report) -> ReportedLimit | None:
    """Return the limit on host memory that the job came closest to.

    Limits on a runtime's heap are left out: it may fill with garbage, so its peak says nothing
    about the room left.
    """
    limits = [
        limit
        for limit in report.limits
        if limit.peak and limit.unit == "bytes" and limit.source not in ("gpu", "shm")
        if not (limit.title and limit.process)
    ]
    return min(limits, key=lambda limit: limit.value - (limit.peak or 0), default=None)


def _headroom_clause(report: Report) -> str:
    """Return a clause such as ", with 2 GiB to spare on the host", or ""."""
    if not (limit := _nearest_limit(report)):
        return ""
    room_bytes = limit.value - (limit.peak or 0)
    if room_bytes < 0:
        return f", {format_size(-room_bytes)} over the {name_limit(limit)}"
    peak_place = "on the host" if limit.source == "host" else f"under the {name_limit(limit)}"
    return f", with {format_size(room_bytes)} to spare {peak_place}"


def heap_words(recording: Recording) -> dict[str, str]:
    """Return the readable name of each runtime heap in the recording, by its internal name."""
    heaps = (heap for each in recording.processes.values() for heap in runtimes.heaps_of(each))
    return {heap.name: heap.words for heap in heaps}


def peak_line(report: Report, recording: Recording, shows_room: bool = True) -> Part:
    """Return the "Peak" line: its size, time and place, and with `shows_room` the room left."""
    time_s = report.peak_seconds
    moment = "" if time_s is None else f" at {time_of_day(recording, time_s)}"
    size = format_size(report.peak_bytes or 0)
    room = _headroom_clause(report) if shows_room else ""
    return Paragraph(f"{size}{moment}{variables.peak_place(report)}{room}", label="Peak")


def made_by(report: Report, verbose: bool) -> Iterator[Part]:
    """Yield the "Made by" list: the lines that allocated the peak."""
    if listed := list(report.peak_sites) if verbose else shown_sites(report):
        yield SourceLines(
            "Made by", sites.source_lines_of(listed, what=lambda each: sites.what_of(each, verbose))
        )


def part_words(part: PeakPart, heaps: Mapping[str, str]) -> str:
    """Return the words that follow a part's size. `heaps` is from `heap_words`."""
    if part.kind == "pool":
        return f"in the pool of {part.name or 'an allocator'}"
    if part.name:
        return f"of {heaps.get(part.name, part.name)}"
    return _KIND_WORDS.get(part.kind, f"of {part.kind}")


def made_of(report: Report, recording: Recording, verbose: bool) -> Iterator[Part]:
    """Yield the "Made of" line: the peak by kind of memory."""
    heaps = heap_words(recording)
    least_bytes = 1 if verbose else LEAST_SHARE * (report.peak_bytes or 0)
    shown = sorted(
        (each for each in report.peak_parts if each.bytes >= least_bytes),
        key=lambda each: -each.bytes,
    )
    words = [f"{format_size(part.bytes)} {part_words(part, heaps)}" for part in shown]
    rest_bytes = sum(part.bytes for part in report.peak_parts if part not in shown)
    if rest_bytes >= MIB:
        words.append(f"{format_size(rest_bytes)} of other kinds")
    if words:
        yield Paragraph(", ".join(words), label="Made of")


def _by_size(ranks: list[Process]) -> list[list[Process]]:
    """Group ranks of about the same peak, smallest first."""
    alike: list[list[Process]] = []
    for rank in sorted(ranks, key=lambda each: each.peak_rss_bytes):
        if not alike or rank.peak_rss_bytes > ALIKE_FACTOR * alike[-1][0].peak_rss_bytes:
            alike.append([])
        alike[-1].append(rank)
    return alike


def uneven_ranks(report: Report, recording: Recording) -> Iterator[Part]:
    """Yield the "Ranks" line, if some MPI ranks peak far above others."""
    ranks = [
        process
        for process in recording.processes.values()
        if process.peak_rss_bytes and re.fullmatch(r"(spawned )?rank \d+", process.label)
    ]
    if len(alike := _by_size(ranks)) < 2:
        return
    smallest, largest = alike[0][0], alike[-1][-1]
    excess_bytes = largest.peak_rss_bytes - smallest.peak_rss_bytes
    if excess_bytes < max(LEAST_UNEVEN_BYTES, (UNEVEN_FACTOR - 1) * smallest.peak_rss_bytes):
        return
    sizes = [f"{format_size(each[-1].peak_rss_bytes)} in {name_processes(each)}" for each in alike]
    if len(sizes) > SHOWN_RANK_SIZES:
        sizes[2:-2] = ["..."]
    text = f"peak at {'; '.join(sizes)}. The largest is {name_with_pid(largest)}"
    # A line that the smallest rank runs too cannot be what sets them apart.
    distinctive_sites = [
        each
        for each in report.peak_sites
        if largest.id in each.processes and smallest.id not in each.processes
    ]
    site = next(
        (each for each in distinctive_sites or report.peak_sites if largest.id in each.processes),
        None,
    )
    if site and site.caller and site.bytes >= LEAST_EXCESS_SHARE * excess_bytes:
        text += f", with most from {sites.place_name(site.caller)}"
    yield Paragraph(f"{text}.", label="Ranks")


def _whole_units(size_bytes: int) -> str:
    """Return a size such as "4G" or "300M", as Slurm and Kubernetes take it. It is rounded up."""
    return f"{size_bytes // GIB}G" if not size_bytes % GIB else f"{math.ceil(size_bytes / MIB)}M"


def request(report: Report, recording: Recording) -> Iterator[Part]:
    """Yield the "Ask for" line, with the options for Slurm and Kubernetes."""
    host_bytes, rank_bytes = report.request_bytes, report.request_per_rank_bytes
    if not host_bytes:
        return
    peak_place = " on each host" if len(report.hosts) > 1 else ""
    text = f"{format_size(host_bytes)}{peak_place}: `--mem={_whole_units(host_bytes)}` in Slurm"
    if not (rank_bytes or any("SLURM_JOB_ID" in p.launcher for p in recording.processes.values())):
        text += f", `memory: {_whole_units(host_bytes)}i` as a pod's limit"
    if rank_bytes:
        text += (
            f". Or {format_size(rank_bytes)} for each rank: "
            f"`--mem-per-cpu={_whole_units(rank_bytes)}`, "
            "divided by `--cpus-per-task` if you set that"
        )
    yield Paragraph(f"{text}. {report.request_explanation or ''}".strip(), label="Ask for")
