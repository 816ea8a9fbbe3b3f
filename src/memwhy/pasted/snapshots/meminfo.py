"""Reads `/proc/meminfo`, whole or in part, on many lines or collapsed into one."""

import re

from memwhy.pasted.parsed import Parsed, Phase, reader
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


def kib_fields(line: str) -> list[tuple[str, int]]:
    """Return (name, bytes) for a line that is one `Name: N kB` field, or a whole collapsed file."""
    found = _FIELD.findall(line)
    is_whole = _FIELD.fullmatch(line) or len(found) > 2
    return [(name.lower(), int(re.sub(r"\D", "", kib)) << 10) for name, kib in found if is_whole]


@reader(Phase.TOOL, *_NAMES)
def read(block: Block, parsed: Parsed) -> None:
    fields: dict[str, int] = {}
    for line in block:
        known = [field for field in kib_fields(line.rest) if field[0] in _NAMES]
        for name, size_bytes in known:
            if name in fields or not fields:
                fields, sample = {}, parsed.hosts["meminfo"].add(line.when)
            fields[name] = size_bytes
            for kind, names in _KINDS.items():
                if names[0] in fields:
                    sample[kind] = sum(fields.get(each, 0) for each in names)
            if "cached" in sample:  # the kernel counts shared memory as cache
                sample["cached"] = max(0, sample["cached"] - fields.get("shmem", 0))
        if known or (fields and line.rest.lower().startswith("hugepages_")):
            line.take()
