"""Lets a helper be the one that the kernel kills, where that spares the job."""

import os

from memwhy.probes import proc


def _would_take_the_job_along() -> bool:
    """With `memory.oom.group`, which Kubernetes sets, the kernel kills its victim's whole cgroup.

    A volunteer would then make the job the first to go when the host runs short.
    """
    memberships = os.fsdecode(proc.read("/proc/self/cgroup") or b"").splitlines()
    path = next((line[3:] for line in memberships if line.startswith("0::")), "/")
    # A container may have its own cgroup mounted as the top, so every level is tried.
    names = path.split("/")
    folders = ["/".join(["/sys/fs/cgroup", *names[:count]]) for count in range(len(names) + 1)]
    return any(proc.read(f"{folder}/memory.oom.group") == b"1\n" for folder in folders)


def volunteer() -> None:
    """If memory runs out, the kernel should take this process before any of the job's."""
    # Kubernetes may group a whole pod, above what a container can see, and systemd's
    # OOMPolicy stops a service when any of its processes is killed.
    is_managed = "KUBERNETES_SERVICE_HOST" in os.environ or b".service\n" in (
        proc.read("/proc/self/cgroup") or b""
    )
    if is_managed or _would_take_the_job_along():
        return
    try:
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
    except OSError:
        pass
