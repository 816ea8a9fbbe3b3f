"""Reads the JVM's Native Memory Tracking, from `jcmd PID VM.native_memory`. Only committed memory
counts, not reserved address space."""

import re

from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block

_ROW = re.compile(
    r"(?i)(?:(total):|[-*]? ?([a-z][a-z -]{0,40}?) \() ?reserved=[^,]+, committed=(\d+[kmg]?b?)"
)
_DETAIL = re.compile(r"\(.*\)|(?:malloc|mmap):.*|Native Memory Tracking:|\d+:")


@reader(Phase.TOOL, "committed=0")
def read(block: Block, parsed: Parsed) -> None:
    sample: dict[str, float] = {}
    for line in block:
        if row := _ROW.match(line.rest):
            size_bytes = binary_size(row[3], 1) or 0
            if row[1] or not sample or row[2] in parsed.remarks["categories"]:
                instance = parsed.instance("nmt", None, label="the JVM")
                instance.measure, parsed.remarks["categories"] = "committed", {}
                sample = instance.add(line.when, rss=size_bytes)
            if row[2]:
                parsed.remarks["categories"][row[2]] = size_bytes
                sample["rss"] = max(sample["rss"], sum(parsed.remarks["categories"].values()))
        if row or _DETAIL.fullmatch(line.rest):
            line.take()
