"""The job at its largest: when, made of what, how near a limit, and what to ask a scheduler for."""

import math
import re
from collections.abc import Iterator, Mapping

from memwhy import runtimes
from memwhy.model.naming import name_limit, name_processes, name_with_pid
from memwhy.model.recording import Process, Recording
from memwhy.model.report import PeakPart, Report, ReportedLimit, ReportedSite
from memwhy.render.description import sites, variables
from memwhy.render.description.clock import time_of_day
from memwhy.render.parts import Paragraph, Part, Places
from memwhy.units import GIB, MIB, format_size

SHOWN_SITES, SHOWN_RANK_SIZES = 4, 5
LEAST_SHARE = 0.02  # of the peak, for a site or a part to be worth a word
LEAST_SITE_BYTES = 2 * MIB  # less is only a few samples
# Ranks differ much if the largest is this far above the smallest, and are alike within the other.
UNEVEN_FACTOR, LEAST_UNEVEN_BYTES, ALIKE_FACTOR = 1.5, 16 * MIB, 1.15
_PARTS = {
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
    least_bytes = max(LEAST_SITE_BYTES, LEAST_SHARE * (report.peak_bytes or 0))
    return [site for site in report.peak_sites[:SHOWN_SITES] if site.bytes >= least_bytes]


def _nearest_limit(report: Report) -> ReportedLimit | None:
    """A runtime's heap is let fill with garbage, so its peak says nothing of the room left."""
    limits = [
        limit
        for limit in report.limits
        if limit.peak and limit.unit == "bytes" and limit.source not in ("gpu", "shm")
        if not (limit.title and limit.process)
    ]
    return min(limits, key=lambda limit: limit.value - (limit.peak or 0), default=None)


def _room(report: Report) -> str:
    if not (limit := _nearest_limit(report)):
        return ""
    room_bytes = limit.value - (limit.peak or 0)
    if room_bytes < 0:
        return f", {format_size(-room_bytes)} over the {name_limit(limit)}"
    where = "on the host" if limit.source == "host" else f"under the {name_limit(limit)}"
    return f", with {format_size(room_bytes)} to spare {where}"


def heap_words(recording: Recording) -> dict[str, str]:
    """What users call each of the runtimes' own heaps."""
    heaps = (heap for each in recording.processes.values() for heap in runtimes.heaps_of(each))
    return {heap.name: heap.words for heap in heaps}


def when(report: Report, recording: Recording, has_room: bool = True) -> Part:
    time_s = report.peak_seconds
    moment = "" if time_s is None else f" at {time_of_day(recording, time_s)}"
    return Paragraph(
        format_size(report.peak_bytes or 0)
        + moment
        + variables.where(report)
        + _room(report) * has_room,
        label="Peak",
    )


def made_by(report: Report, verbose: bool) -> Iterator[Part]:
    if found := list(report.peak_sites) if verbose else shown_sites(report):
        yield Places("Made by", sites.places_of(found, what=lambda x: sites.what_of(x, verbose)))


def part_words(part: PeakPart, heaps: Mapping[str, str]) -> str:
    """To follow its size. `heaps` has what users call the runtimes' heaps."""
    if part.kind == "pool":
        return f"in the pool of {part.name or 'an allocator'}"
    if part.name:
        return f"of {heaps.get(part.name, part.name)}"
    return _PARTS.get(part.kind, f"of {part.kind}")


def made_of(report: Report, recording: Recording, verbose: bool) -> Iterator[Part]:
    heaps = heap_words(recording)
    least_bytes = 1 if verbose else LEAST_SHARE * (report.peak_bytes or 0)
    shown = sorted((x for x in report.peak_parts if x.bytes >= least_bytes), key=lambda x: -x.bytes)
    words = [f"{format_size(part.bytes)} {part_words(part, heaps)}" for part in shown]
    rest_bytes = sum(part.bytes for part in report.peak_parts if part not in shown)
    words += [f"{format_size(rest_bytes)} of other kinds"] * (rest_bytes >= MIB)
    if words:
        yield Paragraph(", ".join(words), label="Made of")


def _by_size(ranks: list[Process]) -> list[list[Process]]:
    alike: list[list[Process]] = []
    for rank in sorted(ranks, key=lambda each: each.peak_rss_bytes):
        if not alike or rank.peak_rss_bytes > ALIKE_FACTOR * alike[-1][0].peak_rss_bytes:
            alike.append([])
        alike[-1].append(rank)
    return alike


def uneven_ranks(report: Report, recording: Recording) -> Iterator[Part]:
    ranks = [
        process
        for process in recording.processes.values()
        if process.peak_rss_bytes and re.fullmatch(r"(spawned )?rank \d+", process.label)
    ]
    if len(alike := _by_size(ranks)) < 2:
        return
    least, largest = alike[0][0], alike[-1][-1]
    excess_bytes = largest.peak_rss_bytes - least.peak_rss_bytes
    if excess_bytes < max(LEAST_UNEVEN_BYTES, (UNEVEN_FACTOR - 1) * least.peak_rss_bytes):
        return
    sizes = [f"{format_size(each[-1].peak_rss_bytes)} in {name_processes(each)}" for each in alike]
    if len(sizes) > SHOWN_RANK_SIZES:
        sizes[2:-2] = ["..."]
    text = f"peak at {'; '.join(sizes)}. The largest is {name_with_pid(largest)}"
    # A line that the smallest rank runs as heavily cannot be what sets them apart.
    own = [
        x for x in report.peak_sites if largest.id in x.processes and least.id not in x.processes
    ]
    site = next((x for x in own or report.peak_sites if largest.id in x.processes), None)
    if site and site.caller and site.bytes >= excess_bytes / 4:
        text += f", with most from {sites.place_name(site.caller)}"
    yield Paragraph(f"{text}.", label="Ranks")


def _whole_units(size_bytes: int) -> str:
    """As Slurm and Kubernetes take them, and never rounded down."""
    return f"{size_bytes // GIB}G" if not size_bytes % GIB else f"{math.ceil(size_bytes / MIB)}M"


def request(report: Report, recording: Recording) -> Iterator[Part]:
    whole, each = report.request_bytes, report.request_per_rank_bytes
    if not whole:
        return
    where = " on each host" * (len(report.hosts) > 1)
    text = f"{format_size(whole)}{where}: `--mem={_whole_units(whole)}` in Slurm"
    if not (each or any("SLURM_JOB_ID" in p.launcher for p in recording.processes.values())):
        text += f", `memory: {_whole_units(whole)}i` as a pod's limit"
    if each:
        text += (
            f". Or {format_size(each)} for each rank: `--mem-per-cpu={_whole_units(each)}`, "
            "divided by `--cpus-per-task` if you set that"
        )
    yield Paragraph(f"{text}. {report.request_explanation or ''}".strip(), label="Ask for")
