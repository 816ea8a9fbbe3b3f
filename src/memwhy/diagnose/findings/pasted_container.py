"""Builds the `outside-processes` note: a container in pasted text uses far more than its processes.

The difference is page cache, tmpfs or kernel memory, which a cgroup counts and RSS does not.
"""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.limits import FAR_ABOVE_BYTES, FAR_ABOVE_FACTOR
from memwhy.diagnose.decide import severity_of
from memwhy.model.report import Finding
from memwhy.units import count_of, format_size


def find(job: Job) -> Iterator[Finding]:
    """Yield the note, if the largest container is far above the sum of the listed processes."""
    container_ids = job.recording.pasted.containers
    sizes = {process: process.rss.high[-1] for process in job.processes if len(process.memory)}
    process_sizes = [size for process, size in sizes.items() if process.id not in container_ids]
    container = max(
        (each for each in sizes if each.id in container_ids), key=sizes.__getitem__, default=None
    )
    if container is None or not process_sizes:
        return
    container_bytes, processes_bytes = sizes[container], sum(process_sizes)
    if container_bytes < max(FAR_ABOVE_FACTOR * processes_bytes, processes_bytes + FAR_ABOVE_BYTES):
        return
    listed = f"{count_of(len(process_sizes), 'process')} listed"
    start = "If the processes are its own, the" if len(container_ids) > 1 else "The"
    yield Finding(
        severity=severity_of("outside-processes"),
        kind="outside-processes",
        memory="file",
        processes=(container.id,),
        summary=f"{container.label} counts {format_size(container_bytes)}, and the {listed} only "
        f"{format_size(processes_bytes)}. {start} other "
        f"{format_size(container_bytes - processes_bytes)} is page cache, tmpfs files or kernel "
        "memory, unless the list is incomplete.",
        advice="In the container, `cat /sys/fs/cgroup/memory.stat` tells which (under cgroup v1, "
        "`memory/memory.stat` and `memory/memory.kmem.usage_in_bytes`). The kernel takes back "
        "`file` and `slab_reclaimable` before it kills anything, but not `shmem`, `sock` or "
        "`slab_unreclaimable`.",
    )
