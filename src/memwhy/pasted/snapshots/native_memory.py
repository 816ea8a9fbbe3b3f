"""The JVM's Native Memory Tracking, from `jcmd PID VM.native_memory`. What it has committed counts,
and not the addresses that it has reserved."""

import re

from memwhy.pasted.evidence import Evidence, Turn, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block

_ROW = re.compile(
    r"(?i)(?:(total):|[-*]? ?([a-z][a-z -]{0,40}?) \() ?reserved=[^,]+, committed=(\d+[kmg]?b?)"
)
_DETAIL = re.compile(r"\(.*\)|(?:malloc|mmap):.*|Native Memory Tracking:|\d+:")


@reader(Turn.TOOL, "committed=0")
def read(block: Block, evidence: Evidence) -> None:
    sample: dict[str, float] = {}
    for line in block:
        if row := _ROW.match(line.rest):
            size_bytes = binary_size(row[3], 1) or 0
            if row[1] or not sample or row[2] in evidence.remarks["categories"]:
                instance = evidence.instance("nmt", None, label="the JVM")
                instance.measure, evidence.remarks["categories"] = "committed", {}
                sample = instance.add(line.when, rss=size_bytes)
            if row[2]:
                evidence.remarks["categories"][row[2]] = size_bytes
                sample["rss"] = max(sample["rss"], sum(evidence.remarks["categories"].values()))
        if row or _DETAIL.fullmatch(line.rest):
            line.take()
