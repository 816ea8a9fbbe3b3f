"""A container with a capacity is no leak. It is a problem only if a limit comes first."""

from collections.abc import Sequence
from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.holders.choice import Seen
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.units import format_size

# If more than the rest of the growth is elsewhere, the container's limit is not the process's.
LEAST_SHARE = 0.85
# A process that is this much above its ceiling already has shown it to be wrong.
OVERSHOOT_FACTOR = 1.15


def _ceiling_bytes(seen: Seen) -> float | None:
    held = seen.holders[0]
    if held.capacity is None or held.entries is None or (held.entries_per_second or 0) <= 0:
        return None
    seconds = (held.capacity - held.entries) / (held.entries_per_second or 1)
    rss = seen.process.rss
    ceiling_bytes = rss.at(seen.time_s) + seconds * held.bytes_per_second
    return ceiling_bytes if rss.low[-1] <= OVERSHOOT_FACTOR * ceiling_bytes else None


def with_ceiling(job: Job, finding: Finding, seen: Sequence[Seen]) -> Finding:
    ceilings = [ceiling for each in seen if (ceiling := _ceiling_bytes(each))]
    holder = finding.holders[0]
    if len(ceilings) < len(seen) or holder.share < LEAST_SHARE:
        return finding
    each_bytes = sum(ceilings) / len(ceilings)
    processes = [job.recording.processes[id_] for id_ in finding.processes]
    time_s, reached = seen[0].time_s, None
    for host in {process.host for process in processes}:
        there = [process for process in processes if process.host == host]
        to_come = sum(max(0, each_bytes - process.rss.at(time_s)) for process in there)
        if (limit := job.tightest(host, time_s, there)) and to_come >= limit.room_at(time_s):
            reached = limit.limit.id
    summary = (
        f"{name_processes(processes, with_pid=True)} will grow to about {format_size(each_bytes)}"
        f"{' each' * (len(processes) > 1)}, as `{holder.path[0]}` fills to its limit of "
        f"{holder.capacity:,} entries."
    )
    return replace(
        finding,
        kind="filling-reserve",
        severity="problem" if reached else "note",
        ceiling_bytes=round(each_bytes * len(processes)),
        limit=(finding.limit or reached) if reached else None,
        seconds_to_limit=finding.seconds_to_limit if reached else None,
        summary=summary,
    )
