"""Offers each line to every reader. One that none takes is a title, a prompt, or skipped."""

import re
from collections.abc import Mapping
from dataclasses import replace

from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_and_cut, mask_text
from memwhy.model.pasted import NO_HINTS, Hints
from memwhy.model.recording import Recording
from memwhy.pasted.assemble import to_recording
from memwhy.pasted.deaths import cuda, kernel, kubectl_describe, ray, sacct, seff, slurmstepd
from memwhy.pasted.evidence import Evidence, Reader
from memwhy.pasted.series import jstat, log, mprof, prometheus, table
from memwhy.pasted.snapshots import (
    clock,
    docker_stats,
    free,
    kubectl_top,
    meminfo,
    nvidia_smi,
    packages,
    pmap,
    ps,
    smaps,
    smem,
    top,
)
from memwhy.pasted.text import Text
from memwhy.pasted.unclear import Unclear
from memwhy.units import MIB, format_size

MAX_BYTES = 32 * MIB
MAX_LINES = 2_000_000
# A command line can be longer than this, but its start says all that is used.
MAX_LINE_CHARS = 4096
# The surest of its lines comes first.
READERS: tuple[type[Reader], ...] = (
    kernel.Kernel,
    cuda.Cuda,
    ray.Ray,
    slurmstepd.Slurmstepd,
    seff.Seff,
    sacct.Sacct,
    kubectl_top.KubectlTop,
    docker_stats.DockerStats,
    jstat.Jstat,
    prometheus.Prometheus,
    mprof.Mprof,
    meminfo.Meminfo,
    smaps.Smaps,
    pmap.Pmap,
    nvidia_smi.NvidiaSmi,
    free.Free,
    smem.Smem,
    top.Top,
    ps.Ps,
    kubectl_describe.KubectlDescribe,
    table.Table,
    packages.Packages,
    log.Log,
    clock.Clock,
)
KNOWN = (
    "a kill's log, kubectl, docker stats, sacct, seff, ps, top, smem, free, jstat, nvidia-smi, "
    "or a CSV or a log with sizes over time"
)
_PROMPT = re.compile(r"(?:\(\S+\) )?(?:\[[^\]]*\]|\S*)[$#%❯] |PS \S+> ")  # noqa: RUF001
_FIGURES = re.compile(r"0[^0]+0")
# So many lines with figures above the first that is read may be a title and a date.
TITLE_LINES = 4
QUOTED_CHARS = 32


def _offer_lines(text: Text, readers: list[Reader]) -> list[int]:
    """Returns the numbers of the lines that have figures, and that no reader took."""
    skipped: list[int] = []
    takers: dict[str, Reader] = {}  # lines of one shape are nearly always one reader's
    while text.at < len(text.lines):
        shape = text.shapes[text.at]
        if line := " ".join(text.line[:MAX_LINE_CHARS].split()):
            likely = takers.get(shape)
            if not (likely and likely.take(line)):
                taker = next((r for r in readers if r is not likely and r.take(line)), None)
                if taker:
                    skipped *= bool(takers) or len(skipped) > TITLE_LINES
                    takers[shape] = taker
                else:
                    text.note_prose(line)
                    if _FIGURES.search(shape) and not _PROMPT.match(line):
                        skipped.append(text.line_number)
        text.at += 1
    return skipped


def _read(name: str, data: bytes, evidence: Evidence) -> list[str]:
    """Returns the lines that were skipped."""
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise MemwhyError(
            f"{name} is over the limit of {format_size(MAX_BYTES)} or {MAX_LINES:,} lines for "
            "pasted text. Give a part of it, or every tenth sample."
        )
    try:
        text, before = Text(data), evidence.facts
    except UnicodeError:
        raise MemwhyError(
            f"{name} starts as UTF-16, but is cut or damaged. Save it again."
        ) from None
    evidence.skipped, evidence.doubts = [], []
    try:
        readers = [
            each(text, evidence) for each in READERS if not each.cues or text.has(*each.cues)
        ]
        evidence.skipped += _offer_lines(text, readers)
        for each in readers:
            each.end()
        if evidence.doubts and evidence.facts == before:
            raise evidence.doubts[0]
    except Unclear as error:
        number = error.line or (text.line_number if text.at < len(text.lines) else 0)
        where = f", line {number}" * bool(number)
        raise MemwhyError(f"{name}{where}: {mask_text(str(error))}") from None
    if evidence.facts == before:
        cause = "is in no format that memwhy knows" if data.strip() else "is empty"
        raise MemwhyError(f"{name} {cause}. Give a recording's folder, or {KNOWN}.")
    return [text.lines[number - 1] for number in sorted({*evidence.skipped})]


def read_pasted(texts: Mapping[str, bytes], hints: Hints = NO_HINTS) -> Recording:
    """`texts` are named for messages. Together they describe one job."""
    evidence, names = Evidence(hints), ", ".join(texts)
    skipped = [line for name, data in texts.items() for line in _read(name, data, evidence)]
    try:
        recording = to_recording(evidence, names)
    except Unclear as error:
        raise MemwhyError(f"{names}: {mask_text(str(error))}") from None
    first = mask_and_cut(" ".join("".join(skipped[:1])[:MAX_LINE_CHARS].split()), QUOTED_CHARS)
    pasted = replace(recording.pasted, skipped_lines=len(skipped), first_skipped=first.strip())
    return replace(recording, pasted=pasted)
