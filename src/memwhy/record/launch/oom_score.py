"""Makes a helper process the OOM killer's first choice, where that spares the job."""

import os

from memwhy.probes import proc


def _is_killed_as_group() -> bool:
    """Whether `memory.oom.group` is set, as Kubernetes does. The kernel then kills its victim's
    whole cgroup, so a preferred helper would make the job the first to go when the host runs
    short."""
    memberships = os.fsdecode(proc.read("/proc/self/cgroup") or b"").splitlines()
    path = next((line[3:] for line in memberships if line.startswith("0::")), "/")
    # A container may have its own cgroup mounted as the top, so every level is tried.
    names = path.split("/")
    folders = ["/".join(["/sys/fs/cgroup", *names[:count]]) for count in range(len(names) + 1)]
    return any(proc.read(f"{folder}/memory.oom.group") == b"1\n" for folder in folders)


def prefer_as_victim() -> None:
    """Raise this process's OOM score to the maximum, unless its death would end the job too."""
    # Kubernetes may group a whole pod, above what a container can see, and systemd's
    # OOMPolicy stops a service when any of its processes is killed.
    is_managed = "KUBERNETES_SERVICE_HOST" in os.environ or b".service\n" in (
        proc.read("/proc/self/cgroup") or b""
    )
    if is_managed or _is_killed_as_group():
        return
    try:
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
    except OSError:
        pass
