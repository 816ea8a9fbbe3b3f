"""PyTorch's error when a GPU cannot meet a request, in each wording since 1.0, for CUDA or HIP.

The wording is that of c10/cuda/CUDACachingAllocator.cpp and CUDAMallocAsyncAllocator.cpp.
"""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Device, Kill, Party, Reader
from memwhy.pasted.sizes import SIZE, binary_size

_START = re.compile(
    r"\b(?:cuda|hip|xpu)(?: error:)? out of memory|allocation on device \d+ would exceed",
    re.IGNORECASE,
)
_FIGURES = {
    name: re.compile(pattern.replace("@", f"({SIZE})"), re.IGNORECASE)
    for name, pattern in {
        "asked": r"tried to allocate @|requested ?: @",
        "total": r"@ total capacity|total capaci?ty of @|device limit ?: @",
        "free": r"@ (?:is )?free(?! \()|free \(according to cuda\) ?: @",
        "allocated": r"@ (?:already allocated|is allocated by)|currently allocated ?: @",
        "reserved": r"@ reserved in total",
        "cached": r"@ (?:cached\)|is reserved by pytorch but)",
        "own": r"this process has @",
        "allowed": r"@ allowed",
    }.items()
}
_DEVICE = re.compile(r"\b(?:gpu|on device) (\d{1,4})\b", re.IGNORECASE)
_OTHER = re.compile(rf"process (\d{{1,9}}) has ({SIZE}) memory in use", re.IGNORECASE)
_RANK = re.compile(r"\[rank ?(\d{1,9})\]", re.IGNORECASE)
# A terminal or a mail wraps the message over up to this many lines.
MOST_LINES = 12


class Cuda(Reader):
    cues = ("out of memory",)

    def _message(self, line: str) -> str:
        """Goes on to the last line that adds a figure."""
        message, first = line, self.text.at
        whole, count = line, sum(bool(each.search(line)) for each in _FIGURES.values())
        for ahead, more in enumerate(self.text.ahead(MOST_LINES)[1:], 1):
            if not more.strip() or _START.search(more) or "pytorch_cuda_alloc" in whole.lower():
                break
            whole = f"{whole} {' '.join(more[:1000].split())}"
            if (found := sum(bool(each.search(whole)) for each in _FIGURES.values())) > count:
                message, count, self.text.at = whole, found, first + ahead
        return message

    def take(self, line: str) -> bool:
        if not _START.search(line):
            return False
        message = self._message(line)
        parts = {}
        for name, pattern in _FIGURES.items():
            found = pattern.search(message)
            if found and (size_bytes := binary_size(found[found.lastindex or 0])) is not None:
                parts[name] = size_bytes
        if not parts and not re.search(r"error|tried to", line, re.IGNORECASE):
            return False  # someone's words about it
        if "reserved" in parts and "allocated" in parts:
            parts["cached"] = max(0, parts["reserved"] - parts["allocated"])
        elif "allocated" in parts and "cached" in parts:
            parts["reserved"] = parts["allocated"] + parts["cached"]
        held = {
            Party(f"process {pid}", int(pid)): binary_size(size) or 0
            for pid, size in _OTHER.findall(message)
        }
        if "own" not in parts:
            # In a container the driver's pid is not the process's own, so it lists itself too.
            fitting = [each for each in held if held[each] >= parts.get("reserved", 0) * 0.99]
            if fitting:
                parts["own"] = held.pop(min(fitting, key=held.__getitem__))
        rank, device = _RANK.search(line), _DEVICE.search(message)
        place = f"GPU {device[1]}" if device else ""
        total_bytes, asked_bytes = parts.pop("total", None), parts.pop("asked", None)
        gpus = self.evidence.refusing_gpus
        if total_bytes and not (gpu := gpus.setdefault(place or "GPU 0", Device())).length:
            gpu.name, gpu.total_bytes = "as PyTorch saw it", total_bytes
            if "free" in parts:
                gpu.add(None, used=max(0, total_bytes - parts["free"]))
        death = Death(
            killer="cuda",
            source="gpu",
            limit_bytes=total_bytes or None,
            used_bytes=parts.get("allocated"),
            parts=parts,
            asked_bytes=asked_bytes,
            place=place,
        )
        self.evidence.kill(Kill(death, [Party(f"rank {rank[1]}" if rank else "the job")], held))
        return True
