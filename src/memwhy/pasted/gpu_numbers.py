"""Relates the GPUs in PyTorch's errors to those that `nvidia-smi` lists.

PyTorch numbers only the GPUs in CUDA_VISIBLE_DEVICES, and by default orders them differently from
the driver. So two equal numbers prove nothing, and the figures have to match instead.
"""

from memwhy.pasted.evidence import Device, Evidence

# PyTorch's total leaves out what the driver reserves, and the two were not read at the same moment.
MATCH_SHARE = 0.05


def _is_same(seen: Device, listed: Device) -> bool:
    total_bytes = seen.total_bytes or 0
    slack_bytes = MATCH_SHARE * total_bytes
    if abs((listed.total_bytes or total_bytes) - total_bytes) > slack_bytes or not seen.samples:
        return False
    return any(
        abs(each["used"] - seen.samples[0]["used"]) <= slack_bytes for each in listed.samples
    )


def match_refusals(evidence: Evidence) -> None:
    """Adds PyTorch's view of its GPUs where the text has no other, or says which is which."""
    if not evidence.gpus:
        evidence.gpus |= evidence.refusing_gpus
        return
    for label, seen in evidence.refusing_gpus.items():
        matches = [name for name, listed in evidence.gpus.items() if _is_same(seen, listed)]
        if matches == [label]:
            continue
        if len(matches) == 1:
            which = f"By its figures, PyTorch's {label} is `nvidia-smi`'s {matches[0]}."
        else:
            which = f"The figures do not tell which of `nvidia-smi`'s GPUs is PyTorch's {label}."
        evidence.assume(
            which, "PyTorch numbers only the GPUs in CUDA_VISIBLE_DEVICES, starting from 0."
        )
