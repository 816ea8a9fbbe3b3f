"""PyTorch's error when a GPU cannot meet a request, in each wording since 1.0, for CUDA or HIP.

The wording is that of c10/cuda/CUDACachingAllocator.cpp and CUDAMallocAsyncAllocator.cpp.
"""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Evidence, Kill, Party, Turn, reader
from memwhy.pasted.sizes import SIZE, binary_size, size_patterns, sizes_in
from memwhy.pasted.text import Block, Line, squeezed

_START = re.compile(
    r"(?i)\b(?:cuda|hip|xpu)(?: error:)? out of memory|allocation on device \d+ would exceed"
)
_FIGURES = size_patterns(
    asked=r"tried to allocate @|requested ?: @",
    total=r"@ total capacity|total capaci?ty of @|device limit ?: @",
    free=r"@ (?:is )?free(?! \()|free \(according to cuda\) ?: @",
    allocated=r"@ (?:already allocated|is allocated by)|currently allocated ?: @",
    reserved=r"@ reserved in total",
    cached=r"@ (?:cached\)|is reserved by pytorch but)",
    own=r"this process has @",
    allowed=r"@ allowed",
)
_DEVICE = re.compile(r"\b(?:gpu|on device) (\d{1,4})\b", re.IGNORECASE)
_OTHER = re.compile(rf"process (\d{{1,9}}) has ({SIZE}) memory in use", re.IGNORECASE)
_RANK = re.compile(r"\[rank ?(\d{1,9})\]", re.IGNORECASE)
# A terminal or a mail wraps the message over up to this many lines.
MOST_LINES = 12


def _message(line: Line) -> tuple[str, int]:
    """It goes on to the last line that adds a figure. Returns also how many lines it has."""
    message, whole, count = line.whole, line.whole, 1
    for ahead, more in enumerate(line.ahead(MOST_LINES)[1:], 2):
        if not more.strip() or _START.search(more) or "pytorch_cuda_alloc" in whole.lower():
            break
        whole = f"{whole} {squeezed(more[:1000])}"
        if len(sizes_in(whole, _FIGURES)) > len(sizes_in(message, _FIGURES)):
            message, count = whole, ahead
    return message, count


@reader(Turn.MESSAGE, "out of memory")
def read(block: Block, evidence: Evidence) -> None:
    for line in (each for each in block if _START.search(each.whole)):
        message, count = _message(line)
        parts = sizes_in(message, _FIGURES)
        if not parts and not re.search(r"error|tried to", line.whole, re.IGNORECASE):
            continue  # someone's words about it
        block.text.take(range(line.at, line.at + count))
        if "reserved" in parts and "allocated" in parts:
            parts["cached"] = max(0, parts["reserved"] - parts["allocated"])
        elif "allocated" in parts and "cached" in parts:
            parts["reserved"] = parts["allocated"] + parts["cached"]
        others = _OTHER.findall(message)
        held = {Party(f"process {pid}", int(pid)): binary_size(size) or 0 for pid, size in others}
        # In a container the driver's pid is not the process's own, so it lists itself too.
        fitting = [each for each in held if held[each] >= parts.get("reserved", 0) * 0.99]
        if fitting and "own" not in parts:
            parts["own"] = held.pop(min(fitting, key=held.__getitem__))
        rank, device = _RANK.search(line.whole), _DEVICE.search(message)
        place = f"GPU {device[1]}" if device else ""
        total_bytes, asked_bytes = parts.pop("total", None), parts.pop("asked", None)
        sizes = total_bytes or None, parts.get("allocated"), asked_bytes
        death = Death("cuda", "gpu", *sizes, parts=parts, place=place)
        evidence.kills.append(Kill(death, [Party(f"rank {rank[1]}" if rank else "the job")], held))
