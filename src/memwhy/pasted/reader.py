"""Offers each line to every format. One that none takes is a title, a prompt or prose."""

import re
from collections.abc import Iterator, Mapping

import charset_normalizer

from memwhy.errors import MemwhyError
from memwhy.model.pasted import NO_HINTS, Hints
from memwhy.model.recording import Recording
from memwhy.pasted.assemble import to_recording
from memwhy.pasted.clock import Clock
from memwhy.pasted.evidence import Evidence, Format, Unclear
from memwhy.pasted.free import Free
from memwhy.pasted.meminfo import Meminfo
from memwhy.pasted.mprof import Mprof
from memwhy.pasted.nvidia_smi import NvidiaSmi
from memwhy.pasted.packages import Packages
from memwhy.pasted.pmap import Pmap
from memwhy.pasted.ps import Ps
from memwhy.pasted.series import SeriesTable
from memwhy.pasted.smaps import Smaps
from memwhy.pasted.top import Top
from memwhy.units import MIB, format_size

MAX_BYTES = 32 * MIB
# A command line can be longer than this, but its start says all that is used.
MAX_LINE_CHARS = 4096
# Given a free choice, the guess takes short ASCII with colour codes for UTF-16.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
FORMATS = (Mprof, Meminfo, Smaps, Pmap, NvidiaSmi, Free, Top, Ps, SeriesTable, Packages, Clock)
KNOWN = (
    "ps, top -b, pmap -x, free, /proc/meminfo, smaps, nvidia-smi, psrecord, mprof, a CSV series "
    "with a header, or a list of pip or conda packages"
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\u200b\ufeff]")
_QUOTING = re.compile(r"^(?: *>)+ ?|^`+(?=.+`$)|`+$")


def _lines(name: str, data: bytes) -> Iterator[str]:
    if len(data) > MAX_BYTES:
        raise MemwhyError(
            f"{name} is over the limit of {format_size(MAX_BYTES)} for pasted text. Give a part "
            "of it, or every tenth sample."
        )
    text = charset_normalizer.from_bytes(data, threshold=1, cp_isolation=ENCODINGS).best()
    for line in str(text or "").splitlines():
        yield _QUOTING.sub("", _COLOUR.sub("", line[:MAX_LINE_CHARS])).replace("\xa0", " ")


def _read(name: str, data: bytes, evidence: Evidence) -> None:
    formats: list[Format] = [each(evidence) for each in FORMATS]
    before, number = evidence.facts, 0
    try:
        for number, line in enumerate(_lines(name, data), 1):
            evidence.line_number = number
            if line.strip() and not any(each.take(line.strip(" ")) for each in formats):
                evidence.note_prose(line)
        number = 0
        for each in formats:
            each.end()
    except Unclear as error:
        where = f", line {error.line or number}" if error.line or number else ""
        raise MemwhyError(f"{name}{where}: {error}") from None
    if evidence.facts == before:
        cause = "is in no format that memwhy knows" if data.strip() else "is empty"
        raise MemwhyError(f"{name} {cause}. Give a recording's folder, or the output of {KNOWN}.")


def read_pasted(texts: Mapping[str, bytes], hints: Hints = NO_HINTS) -> Recording:
    """`texts` are named for messages. Together they describe one job."""
    evidence = Evidence()
    for name, data in texts.items():
        _read(name, data, evidence)
    return to_recording(evidence, ", ".join(texts))
