"""`outside-processes`: a pasted container's size is far above that of the processes in it."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.limits import FAR_ABOVE_BYTES, FAR_ABOVE_FACTOR
from memwhy.model.report import Finding
from memwhy.units import count_of, format_size


def find(job: Job) -> Iterator[Finding]:
    ids = job.recording.pasted.containers
    sizes = {process: process.rss.high[-1] for process in job.processes if len(process.memory)}
    inside = [size for process, size in sizes.items() if process.id not in ids]
    container = max((each for each in sizes if each.id in ids), key=sizes.__getitem__, default=None)
    if container is None or not inside:
        return
    whole_bytes, own_bytes = sizes[container], sum(inside)
    if whole_bytes < max(FAR_ABOVE_FACTOR * own_bytes, own_bytes + FAR_ABOVE_BYTES):
        return
    listed = f"{count_of(len(inside), 'process')} listed"
    start = "If the processes are its own, the" if len(ids) > 1 else "The"
    yield Finding(
        severity="note",
        kind="outside-processes",
        memory="file",
        processes=(container.id,),
        summary=f"{container.label} counts {format_size(whole_bytes)}, and the {listed} only "
        f"{format_size(own_bytes)}. {start} other {format_size(whole_bytes - own_bytes)} is "
        "page cache, tmpfs files or kernel memory, unless the list is incomplete.",
        advice="In the container, `cat /sys/fs/cgroup/memory.stat` tells which (under cgroup v1, "
        "`memory/memory.stat` and `memory/memory.kmem.usage_in_bytes`). The kernel takes back "
        "`file` and `slab_reclaimable` before it kills anything, but not `shmem`, `sock` or "
        "`slab_unreclaimable`.",
    )
