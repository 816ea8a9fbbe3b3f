"""`/proc/meminfo`, whole or in part, on many lines or collapsed into one."""

import re

from memwhy.pasted.evidence import Evidence, Turn, reader
from memwhy.pasted.text import Block

_FIELD = re.compile(r"(?i)(?<![\w()])([\w()]+) ?: ?(\d{1,3}(?:[,. ]\d{3})+|\d{1,16}) ?ki?b\b")
_KINDS = {
    "total": ("memtotal",),
    "free": ("memfree",),
    "available": ("memavailable",),
    "shared": ("shmem",),
    "anonymous": ("anonpages",),
    "cached": ("cached", "buffers"),
    "kernel": ("sunreclaim", "kernelstack", "pagetables", "percpu"),
}
_NAMES = {name for names in _KINDS.values() for name in names}


def fields_of(line: str) -> list[tuple[str, int]]:
    """The one field that the line is, or those of a whole file that was collapsed into it."""
    found = _FIELD.findall(line)
    is_whole = _FIELD.fullmatch(line) or len(found) > 2
    return [(name.lower(), int(re.sub(r"\D", "", kib)) << 10) for name, kib in found if is_whole]


@reader(Turn.TOOL, *_NAMES)
def read(block: Block, evidence: Evidence) -> None:
    fields: dict[str, int] = {}
    for line in block:
        known = [field for field in fields_of(line.rest) if field[0] in _NAMES]
        for name, size_bytes in known:
            if name in fields or not fields:
                fields, sample = {}, evidence.hosts["meminfo"].add(line.when)
            fields[name] = size_bytes
            for kind, names in _KINDS.items():
                if names[0] in fields:
                    sample[kind] = sum(fields.get(each, 0) for each in names)
            if "cached" in sample:  # the kernel counts shared memory as cache
                sample["cached"] = max(0, sample["cached"] - fields.get("shmem", 0))
        if known or (fields and line.rest.lower().startswith("hugepages_")):
            line.take()
