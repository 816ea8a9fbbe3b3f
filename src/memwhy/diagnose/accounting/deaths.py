"""Works out which limit, if any, each process died at.

A death counts only with evidence from the limit itself. A bare SIGKILL could have come from anyone,
and an OOM kill that the kernel counted could have hit another job's process.
"""

from collections.abc import Iterator, Mapping, Sequence
from signal import SIGBUS, SIGKILL
from typing import NamedTuple

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.limits import Ceiling
from memwhy.model.recording import Host, Process
from memwhy.model.series import Series
from memwhy.runtimes.curves import around
from memwhy.runtimes.interface import AFTER_REFUSAL_S, FULL_SHARE, NEAR_S

# A process may still be read for this long after the kernel has chosen to kill it.
DYING_S = 0.5
# The host is read again as soon as an end is noticed.
NOTICE_S = 0.05

Ceilings = Mapping[str, Ceiling]  # the limits on one process, by source


class DeathAtLimit(NamedTuple):
    """A process that died at a limit. It is not certain if the recording was cut off with it."""

    process: Process
    ceiling: Ceiling
    is_certain: bool = True


def _is_full(ceiling: Ceiling | None, time_s: float, more_bytes: float = 0) -> bool:
    """Whether use near that time, plus `more_bytes`, was just about at the limit."""
    if not (ceiling and ceiling.use):
        return False
    return around(ceiling.use, time_s).peak + more_bytes >= FULL_SHARE * ceiling.limit.value


def _first_reading_after(series: Series, time_s: float) -> int:
    """Return the index of the first reading after a process's end at `time_s`."""
    return min(int(series.end_s.searchsorted(time_s - NOTICE_S)), len(series) - 1)


def _kills_during(counts: Series, process: Process) -> int:
    """Return how far an OOM kill counter rose between a process's last reading and its end."""
    if not counts:
        return 0
    seen_s = process.memory.end_s[-1] if process.memory else process.start_s
    after = counts.high[_first_reading_after(counts, process.end_s)]
    return int(after - counts.at(min(seen_s, process.end_s) - DYING_S))


def _was_chosen(process: Process, others: Sequence[Process], kills: int, ceiling: Ceiling) -> bool:
    """Whether the process can have been among the `kills` victims of the OOM killer.

    The kernel kills the largest first, so there must be fewer larger candidates than kills. Those
    are the job's other killed processes, and a neighbour if more memory vanished than the job had.
    """
    ended = [each for each in others if abs(each.end_s - process.end_s) <= NEAR_S]
    larger = sum(
        each.signal == SIGKILL and each.peak_rss_bytes > process.peak_rss_bytes for each in ended
    )
    # The true peak is known only with the status.
    if ceiling.use and process.status is not None:
        left_bytes = ceiling.use.low[_first_reading_after(ceiling.use, process.end_s)]
        ours_bytes = sum(each.peak_rss_bytes for each in ended)
        larger += (
            FULL_SHARE * ceiling.limit.value - left_bytes - ours_bytes > process.peak_rss_bytes
        )
    return larger < kills


def _oom_kill_ceiling(host: Host, process: Process, ceilings: Ceilings) -> Ceiling | None:
    """Return the limit at which the OOM killer ended the process, if it did."""
    # A watched process's status is unknown, but its own cgroup's kill count is evidence enough.
    if process.signal != SIGKILL and process.status is not None:
        return None
    in_cgroup = _kills_during(host.usage.cgroup_oom_kills, process)
    on_host = _kills_during(host.usage.oom_kills, process) if process.signal else 0
    if not (in_cgroup or on_host):
        return None
    cgroup, end_s = ceilings.get("cgroup"), process.end_s
    ceiling = (
        ceilings.get("host") if not cgroup or _is_full(ceilings.get("host"), end_s) else cgroup
    )
    # Under cgroup v1 a kill counts only in the victim's own cgroup, which may lie below the
    # limit's.
    if ceiling is None or (ceiling is cgroup and not in_cgroup and not _is_full(cgroup, end_s)):
        return None
    ended = [each for each in host.processes if each.has_ended]
    return ceiling if _was_chosen(process, ended, in_cgroup or on_host, ceiling) else None


def _refusing_ceiling(process: Process, ceilings: Ceilings) -> Ceiling | None:
    """Return the limit that made an allocation fail just before the process ended, if any."""
    refusal = process.refusal
    if refusal is None or process.end_s - refusal.time_s > AFTER_REFUSAL_S:
        return None
    mappings, host = ceilings.get("mappings"), ceilings.get("host")
    if mappings and refusal.mappings >= FULL_SHARE * mappings.limit.value:
        return mappings
    if refusal.address_limit_bytes:
        return ceilings.get("address-space")
    return host if host and refusal.size_bytes > host.limit.value else None


def _filled_dev_shm(process: Process, ceiling: Ceiling | None) -> bool:
    """Whether /dev/shm was full when the process ended.

    Its own segments may have vanished with it before the next reading, so what it had mapped counts
    too.
    """
    seen_bytes = around(process.memory.shared, process.end_s).peak
    return _is_full(ceiling, process.end_s, max(0.0, process.last_shared_bytes - seen_bytes))


def _fatal_ceiling(host: Host, process: Process, ceilings: Ceilings) -> Ceiling | None:
    if process.signal == SIGBUS:
        return ceilings["shm"] if _filled_dev_shm(process, ceilings.get("shm")) else None
    has_failed = process.has_ended and process.status != 0
    if has_failed and (
        ceiling := _oom_kill_ceiling(host, process, ceilings)
        or _refusing_ceiling(process, ceilings)
    ):
        return ceiling
    bound = runtimes.fatal_bound(
        process, {s: each.bound for s, each in ceilings.items() if each.bound}
    )
    return ceilings[bound.limit.source] if bound else None


def _was_cut_off(job: Job, host: Host, cgroup: Ceiling | None) -> bool:
    """Whether the recording stops abruptly with the cgroup at its limit.

    Kubernetes and systemd may have the kernel kill a whole cgroup, including the recorder.
    """
    period = job.recording.period
    is_cut = "unfinished" in host.gaps and not host.is_live and (not period or period.has_end)
    if not (is_cut and cgroup and (last := around(cgroup.use, host.end_s))):
        return False
    # The last moments never reached the disk, so growth is assumed to have gone on through them.
    growth_bytes = max(0, last.high[-1] - last.low[0])
    swap = around(cgroup.swap_free, host.end_s)
    swap_bytes = max(0, 2 * swap.low[-1] - swap.high[0]) if swap else 0
    return _is_full(cgroup, host.end_s, growth_bytes - swap_bytes)


def deaths_on(job: Job, host: Host) -> Iterator[DeathAtLimit]:
    """Yield each process on the host that died at a limit."""
    by_process: dict[str | None, dict[str, Ceiling]] = {None: {}}
    for ceiling in job.ceilings:
        if ceiling.limit.host == host.name:
            by_process.setdefault(ceiling.limit.process, {})[ceiling.limit.source] = ceiling
    common = by_process[None]
    is_cut_off = _was_cut_off(job, host, common.get("cgroup"))
    for process in host.processes:
        if found := _fatal_ceiling(host, process, common | by_process.get(process.id, {})):
            yield DeathAtLimit(process, found)
        elif is_cut_off and not process.has_ended and process.end_s >= host.end_s - NEAR_S:
            yield DeathAtLimit(process, common["cgroup"], is_certain=False)
