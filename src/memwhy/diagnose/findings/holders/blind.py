"""Builds the blind spots that say why the holder of a leak is unknown, and how to find it.

Holders come from heap walks, which read a process's memory from outside. A walk that fails records
a cause, which is looked up here.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from memwhy import runtimes
from memwhy.diagnose.accounting.holders import walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.holder import WALKED, topic_on
from memwhy.model.allocators import advice_on_allocators
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot, Finding

_IN_CONTAINERS = (
    "start the container with `--cap-add SYS_PTRACE`, or in Kubernetes add `SYS_PTRACE` to "
    "`securityContext.capabilities.add`"
)
# For each cause that a walk can record: the reason, and the remedy.
CAUSES = {
    "other-user": (
        "it belongs to another user",
        "Run memwhy as that user, or with `sudo`.",
    ),
    "yama": (
        "this system lets only a process's ancestors read its memory (`ptrace_scope` is 1)",
        "Run memwhy with `sudo`, or start the job with `memwhy run`. In a container, "
        f"{_IN_CONTAINERS}.",
    ),
    "yama-admin": (
        "this system lets only root read another process's memory (`ptrace_scope` is 2)",
        f"Run memwhy with `sudo`. In a container, {_IN_CONTAINERS}.",
    ),
    "yama-off": (
        "this system lets no one read another process's memory (`ptrace_scope` is 3)",
        "Only a reboot with a lower `kernel.yama.ptrace_scope` changes that.",
    ),
    "not-dumpable": (
        "it has changed its user or protects its memory, so only root may read it",
        f"Run memwhy with `sudo`. In a container, {_IN_CONTAINERS}.",
    ),
    "no-capability": (
        "memwhy lacks the capability to read its memory",
        f"Run memwhy with `sudo` on the host, or {_IN_CONTAINERS}.",
    ),
    "no-pagemap": (
        "this kernel does not say which of its pages are safe to read",
        "Run the job outside a sandbox such as gVisor.",
    ),
    "python": (
        "its Python is not one whose objects memwhy knows",
        "Run it on CPython 3.7 to 3.15. A free-threaded build must be of 3.14 or later.",
    ),
    "too-large": (
        "too little memory was free to walk its heap safely",
        "Leave room under the limit for a fifth of the process's size and 100 MiB, or record it "
        "earlier in its growth.",
    ),
    "torn": (
        "its heap changed too fast to be read, or is damaged",
        "Let it work for longer, to give the walk another try.",
    ),
    "waiting": (
        "the recording ended before its heap had been walked twice",
        "Let it work for longer, or while the machine is less busy.",
    ),
    "disagreed": (
        "no two walks of its heap agreed on a holder of this growth",
        "Let it work for longer, to give the walk more tries.",
    ),
    "stale": (
        "the only pointers to its new blocks are older than they are, so the blocks may be lost",
        "Check that the line which allocates them frees them on every path.",
    ),
    "failed": (
        "the helper that walks its heap failed or was killed",
        "Record it again. If this repeats, please report it.",
    ),
    "not-built": (
        "this memwhy was installed without its compiled parts",
        "Install it again, from a wheel or with a C compiler at hand.",
    ),
    "allocator": (
        "the memory that it gains belongs to an allocator whose blocks cannot be told apart",
        "",  # the remedy depends on which allocator is loaded
    ),
    "storages": (
        "the tensors that were found in it do not add up to what its allocator has in use",
        "This PyTorch may lay its storages out in a new way: please report it. "
        "`torch.cuda.memory._record_memory_history()` gives a snapshot from inside the job.",
    ),
    "swapped": (
        "part of its heap is in swap, which memwhy does not read back",
        "Record it again with swap off, or while it still fits in memory.",
    ),
}

# These causes apply only to a finding about a growing heap.
_GROWTH_ONLY_CAUSES = ("waiting", "disagreed")


def _causes(process: Process, finding: Finding, device: int | None) -> Iterator[str]:
    """Yield keys of `CAUSES` for the process's heap, or for its tensors on a CUDA `device`."""
    prefix = f"{topic_on(WALKED, device)}:"
    gaps = [gap.removeprefix(prefix) for gap in process.gaps if gap.startswith(prefix)]
    if runtimes.heaps_of(process):  # `unjudged_heaps` covers a runtime's own heaps
        yield from (gap for gap in gaps if gap != "waiting")
        return
    yield from gaps
    for walk in walks_of(process, device)[-1:]:
        unsure = (
            holder for holder in (finding.holders or walk.holders)[:1] if holder.state == "unsure"
        )
        yield from [trait for holder in unsure for trait in holder.traits if trait in CAUSES] or [
            "disagreed"
        ]


def blind_spots(job: Job, findings: Iterable[Finding]) -> Iterator[BlindSpot]:
    """Yield one blind spot for each cause that hides the holder of a problem or of unsettled
    growth.

    Other failed walks are not reported: a job that only loads its data is walked too.
    """
    affected: dict[str, list[Process]] = defaultdict(list)
    for finding in findings:
        needs_holder = finding.severity == "problem" or (
            finding.kind == UNSETTLED and job.is_long_enough
        )
        if not needs_holder or (finding.holders and finding.holders[0].state != "unsure"):
            continue
        is_walkable = finding.memory in ("heap", "gpu") and finding.kind in ("leak", UNSETTLED)
        for process in map(job.recording.processes.__getitem__, finding.processes):
            own_devices = [each.device.index for each in job.cuda_shares if each.process is process]
            devices: Iterable[int | None] = own_devices if finding.memory == "gpu" else [None]
            for cause in (x for device in devices for x in _causes(process, finding, device)):
                if (is_walkable or cause not in _GROWTH_ONLY_CAUSES) and process not in affected[
                    cause
                ]:
                    affected[cause].append(process)
    for cause, (why, remedy) in CAUSES.items():
        if affected[cause]:
            names = name_processes(affected[cause])
            advice = remedy or advice_on_allocators(affected[cause][0].libraries)
            yield BlindSpot(f"What keeps the memory of {names} is not known: {why}.", advice)
