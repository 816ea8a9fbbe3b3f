"""Reads PyTorch's GPU out-of-memory error, in each wording since 1.0, for CUDA or HIP.

The wording is that of c10/cuda/CUDACachingAllocator.cpp and CUDAMallocAsyncAllocator.cpp.
"""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Kill, Parsed, Party, Phase, reader
from memwhy.pasted.sizes import SIZE, binary_size, size_patterns, sizes_in
from memwhy.pasted.text import Block, Line, squeeze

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
MAX_LINES = 12


def _message(line: Line) -> tuple[str, int]:
    """Rejoin a wrapped message, up to the last line that adds a size. Return it and its lines."""
    message, whole, count = line.whole, line.whole, 1
    for ahead, more in enumerate(line.ahead(MAX_LINES)[1:], 2):
        if not more.strip() or _START.search(more) or "pytorch_cuda_alloc" in whole.lower():
            break
        whole = f"{whole} {squeeze(more[:1000])}"
        if len(sizes_in(whole, _FIGURES)) > len(sizes_in(message, _FIGURES)):
            message, count = whole, ahead
    return message, count


@reader(Phase.MESSAGE, "out of memory")
def read(block: Block, parsed: Parsed) -> None:
    for line in (each for each in block if _START.search(each.whole)):
        message, count = _message(line)
        parts = sizes_in(message, _FIGURES)
        if not parts and not re.search(r"error|tried to", line.whole, re.IGNORECASE):
            continue  # prose that only mentions the error
        block.text.take(range(line.at, line.at + count))
        if "reserved" in parts and "allocated" in parts:
            parts["cached"] = max(0, parts["reserved"] - parts["allocated"])
        elif "allocated" in parts and "cached" in parts:
            parts["reserved"] = parts["allocated"] + parts["cached"]
        others = _OTHER.findall(message)
        held = {Party(f"process {pid}", int(pid)): binary_size(size) or 0 for pid, size in others}
        # In a container the driver sees another pid, so the failing process lists itself too.
        fitting = [each for each in held if held[each] >= parts.get("reserved", 0) * 0.99]
        if fitting and "own" not in parts:
            parts["own"] = held.pop(min(fitting, key=held.__getitem__))
        rank, device = _RANK.search(line.whole), _DEVICE.search(message)
        place = f"GPU {device[1]}" if device else ""
        total_bytes, asked_bytes = parts.pop("total", None), parts.pop("asked", None)
        sizes = total_bytes or None, parts.get("allocated"), asked_bytes
        death = Death("cuda", "gpu", *sizes, parts=parts, place=place)
        parsed.kills.append(Kill(death, [Party(f"rank {rank[1]}" if rank else "the job")], held))
