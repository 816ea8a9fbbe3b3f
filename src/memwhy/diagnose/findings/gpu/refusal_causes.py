"""Explains a CUDA out-of-memory error from the figures in PyTorch's message.

The usual causes are a full GPU, a fragmented cache and another process, and each has its own cure.
The keys of `Death.parts` are: "allocated" (live tensors), "cached" (reserved and unused),
"reserved" (their sum), "own" (the whole process), "free" (on the device) and "allowed" (the
process's cap).
"""

from memwhy.diagnose.accounting.job import Job
from memwhy.model.pasted import Death
from memwhy.units import GIB, format_size

# A cache or another process under this share of the GPU is not why it is full.
SIGNIFICANT_SHARE = 0.08
# The CUDA context and its libraries take up to about this, which old errors do not show.
CONTEXT_BYTES = 1.5 * GIB
_USE_LESS = (
    "Use a smaller batch, mixed precision or activation checkpointing. If it fails only after many "
    "steps, look for tensors that are kept, such as a loss stored without `.item()`."
)


def _outside_bytes(death: Death) -> float:
    """Return a lower bound on the bytes that other processes hold on the GPU."""
    parts, total = death.parts, death.limit_bytes
    if death.held or not total or "free" not in parts or not parts.keys() & {"own", "reserved"}:
        return sum(death.held.values())
    own = parts["own"] if "own" in parts else parts["reserved"] + CONTEXT_BYTES
    return max(0, total - parts["free"] - own)


def _blame_other_process(job: Job, death: Death) -> tuple[str, str]:
    """Return the cause and the cure where another process holds the memory."""
    parts = death.parts
    if death.held:
        largest = max(death.held, key=death.held.__getitem__)
        more = f", and others {format_size(sum(death.held.values()) - death.held[largest])}"
        who = f"Another process (pid {job.recording.processes[largest].pid}) holds "
        who += format_size(death.held[largest]) + (more if len(death.held) > 1 else "")
    else:
        rest = (death.limit_bytes or 0) - parts["free"] - parts.get("own", parts.get("reserved", 0))
        who = f"Another process holds up to {format_size(rest)}"
    own = parts.get("own", parts.get("reserved"))
    return (
        f"{who}{f'; this one has {format_size(own)}' if own else ''}.",
        "`nvidia-smi` shows who shares the GPU. End that process, or choose another GPU with "
        "CUDA_VISIBLE_DEVICES.",
    )


def cause_of(job: Job, death: Death, is_expandable: bool = False) -> tuple[str, str]:
    """Return a sentence on the cause, and the cure.

    `is_expandable` says that `expandable_segments` was on, which rules out fragmentation.
    """
    parts, total, asked = death.parts, death.limit_bytes or 0, death.asked_bytes or 0
    free, cached, outside = parts.get("free", 0), parts.get("cached", 0), _outside_bytes(death)
    tensors = format_size(parts.get("allocated", 0))
    if "allocated" not in parts or not (total or death.used_bytes):
        return (
            "The error does not say who holds the memory.",
            "`nvidia-smi` shows whether another process is there. If none is, use a smaller batch.",
        )
    if asked > total > 0:
        return "That is more than the whole GPU.", "Check that tensor's shape, or make it in parts."
    if "allowed" in parts and asked <= free:
        return (
            f"It is allowed only {format_size(parts['allowed'])}, and tensors hold {tensors}.",
            "Raise the share that is given to `torch.cuda.set_per_process_memory_fraction`.",
        )
    needed = max(SIGNIFICANT_SHARE * total, asked - free)
    if asked > free and outside >= max(needed, cached):
        return _blame_other_process(job, death)
    fits = " The request would have fitted in the cache, but not in one piece."
    if asked > free and cached >= needed and not is_expandable:
        return (
            f"Tensors hold {tensors}, and {format_size(cached)} more is in PyTorch's cache, "
            "fragmented into pieces that are too small." + (fits if cached >= asked else ""),
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` (before PyTorch 2.1, "
            "`max_split_size_mb:128`).",
        )
    if asked < free - SIGNIFICANT_SHARE * total:
        return (
            "The driver refused although it showed room.",
            "Another process may have taken it just then. On Windows and WSL, also check the "
            "host's own memory and its page file. `set_per_process_memory_fraction` does this too.",
        )
    has_others = outside >= SIGNIFICANT_SHARE * total
    others = f" Other processes hold {format_size(outside)}." if has_others else ""
    if others and outside > parts["allocated"]:
        return _blame_other_process(job, death)
    full = "The GPU is full" if free < SIGNIFICANT_SHARE * total else "That does not fit"
    return (
        f"{full}: tensors hold {tensors}.{others}{fits if cached >= asked > 0 else ''}",
        _USE_LESS,
    )


def explain_refusal(job: Job, death: Death) -> tuple[str, str]:
    """Return the summary and the cure for a pasted error."""
    (victim,) = (job.recording.processes[id_] for id_ in death.victims)
    asked = format_size(death.asked_bytes) if death.asked_bytes else "memory"
    free = f"{format_size(death.parts['free'])} free of " if "free" in death.parts else ""
    room = f", which had {free}{format_size(death.limit_bytes)}" if death.limit_bytes else ""
    who = "PyTorch" if victim.label == "the job" else f"PyTorch in {victim.label}"
    cause, cure = cause_of(job, death)
    return f"{who} was refused {asked} on {death.place or 'the GPU'}{room}. {cause}", cure
