"""Describes a process's GPU memory: its split, and its tensors' lines and holders."""

from collections.abc import Iterator

from memwhy.model.recording import Recording
from memwhy.model.report import GpuShare, Report
from memwhy.render.contents import LEAST_SHARE, roles_phrase
from memwhy.render.description import sites
from memwhy.render.description.clock import time_of_day
from memwhy.render.parts import Paragraph, Part, SourceLines
from memwhy.units import format_size

SHOWN_SHARES, SHOWN_SITES, SHOWN_HOLDERS = 2, 3, 4


def _split(share: GpuShare) -> str:
    """Return the share's split into tensors, the framework's cache and the rest."""
    rest = "for the context and libraries" if share.framework else "in all"
    parts = (
        (share.tensor_bytes, "of tensors"),
        (share.cache_bytes, f"more in {share.framework}'s cache"),
        (share.other_bytes, rest),
    )
    return ", ".join(f"{format_size(size)} {words}" for size, words in parts if size is not None)


def _share_parts(share: GpuShare, recording: Recording, is_in_problem: bool) -> Iterator[Part]:
    name = recording.processes[share.process].label
    yield Paragraph(f"{name} on {share.label}, at its peak: {_split(share)}.", label="GPU")
    if is_in_problem:
        return
    if share.sites:
        yield SourceLines("Made by", sites.source_lines_of(sites.leading(share.sites, SHOWN_SITES)))
    if share.roles and share.looked_seconds is not None:
        moment = time_of_day(recording, share.looked_seconds)
        yield Paragraph(f"{roles_phrase(share.roles)} (at {moment})", label="Tensors")
    holders = [each for each in share.holders[:SHOWN_HOLDERS] if each.share >= LEAST_SHARE]
    if holders:
        named = (f"{format_size(each.retained_bytes or 0)} in {each.path[0]}" for each in holders)
        yield Paragraph(", ".join(named), label="Held")


def share_parts(report: Report, recording: Recording) -> Iterator[Part]:
    """Describe the largest GPU share of each role.

    A process whose lines a problem has already shown gets only its split.
    """
    problem_ids = {
        id_
        for each in report.findings
        if each.memory == "gpu" and each.severity == "problem" and each.sites
        for id_ in each.processes
    }
    ordered = sorted(report.gpu_shares, key=lambda share: share.known_bytes)
    largest = {recording.processes[share.process].group: share for share in ordered}
    for share in sorted(largest.values(), key=lambda each: -each.known_bytes)[:SHOWN_SHARES]:
        yield from _share_parts(share, recording, share.process in problem_ids)
