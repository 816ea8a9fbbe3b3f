"""Which limit, if any, a process died at.

A death counts only with evidence from the limit itself. A bare SIGKILL may have been anyone's.
"""

from memwhy.diagnose.accounting.job import Job
from memwhy.model.recording import Process
from memwhy.model.report import ReportedLimit
from memwhy.model.series import Series

SIGBUS, SIGKILL = 7, 9
# Evidence must come this close to the death: the host is read once a second.
NEAR_S = 2.5
# A program may take a while to print its error and shut down after a refusal.
AFTER_REFUSAL_S = 10
FULL_SHARE = 0.95
# A JVM collects in full, more than once, before it gives up; and then its heap is mostly live.
JAVA_FULL_SHARE, JAVA_LAST_COLLECTIONS = 0.5, 2


def _around(series: Series, time_s: float) -> Series:
    first_s = float(series.start_s[series.index_at(time_s - NEAR_S)]) if len(series) else 0
    return series.between(first_s, time_s + NEAR_S)


def _rise(series: Series, time_s: float) -> float:
    near = _around(series, time_s)
    return float(near.high.max() - near.low.min()) if len(near) else 0


def _limit(job: Job, process: Process, source: str) -> ReportedLimit | None:
    limits = (ceiling.limit for ceiling in job.ceilings if ceiling.limit.host == process.host)
    return next((x for x in limits if x.source == source and x.process in (None, process.id)), None)


def _is_full(job: Job, limit: ReportedLimit | None, time_s: float, more_bytes: float = 0) -> bool:
    use = next((ceiling.use for ceiling in job.ceilings if ceiling.limit is limit), None)
    return bool(
        limit and use and _around(use, time_s).peak + more_bytes >= FULL_SHARE * limit.value
    )


def _killer(job: Job, process: Process) -> str | None:
    end_s, usage = process.end_s, job.host_of(process).usage
    in_cgroup, on_host = (_rise(c, end_s) for c in (usage.cgroup_oom_kills, usage.oom_kills))
    # How a watched process ended is not known, but its own cgroup's count is evidence enough.
    if process.signal != SIGKILL and not (process.status is None and in_cgroup):
        return None
    if in_cgroup or on_host:
        cgroup = _limit(job, process, "cgroup")
        is_hosts = not cgroup or _is_full(job, _limit(job, process, "host"), end_s)
        # Under v1 a kill counts only in the victim's own cgroup, which may lie below the limit's.
        is_cgroups = in_cgroup or _is_full(job, cgroup, end_s)
        return "host" if is_hosts else "cgroup" if is_cgroups else None
    is_rays = process.group.startswith("ray::") and _is_full(
        job, _limit(job, process, "ray"), end_s
    )
    return "ray" if is_rays else None


def _refuser(job: Job, process: Process) -> str | None:
    refusal = process.refusal
    if refusal is None or process.end_s - refusal.time_s > AFTER_REFUSAL_S:
        return None
    mappings, host = _limit(job, process, "mappings"), _limit(job, process, "host")
    if mappings and refusal.mappings >= FULL_SHARE * mappings.value:
        return "mappings"
    if refusal.address_limit_bytes:
        return "address-space"
    return "host" if host and refusal.size_bytes > host.value else None


def _filled_dev_shm(job: Job, process: Process) -> bool:
    """Its own segments may have gone with it, so what it had mapped counts as well."""
    seen_bytes = _around(process.memory.shared, process.end_s).peak
    unseen_bytes = max(0.0, process.last_shared_bytes - seen_bytes)
    return _is_full(job, _limit(job, process, "shm"), process.end_s, unseen_bytes)


def _filled_java_heap(process: Process) -> bool:
    heap, end_s = process.jvm, process.end_s
    live_bytes = _around(heap.old_used, end_s).peak
    is_full = live_bytes >= JAVA_FULL_SHARE * heap.maximum.peak
    return is_full and _rise(heap.full_collections, end_s) >= JAVA_LAST_COLLECTIONS


def fatal_limit(job: Job, process: Process) -> ReportedLimit | None:
    if not process.has_ended or process.status == 0:
        return None
    if process.signal == SIGBUS:
        source = "shm" if _filled_dev_shm(job, process) else None
    elif process.status and _filled_java_heap(process):
        source = "java-heap"
    else:
        source = _killer(job, process) or _refuser(job, process)
    return _limit(job, process, source) if source else None
