"""What findings about growth have in common: their figures, and when they are a problem."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from memwhy.diagnose.accounting import limits
from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.growth import MAIN_SHARE, Growth
from memwhy.diagnose.accounting.job import ENOUGH_STEPS, Job
from memwhy.diagnose.accounting.lifetimes import MAJOR_LIFE_SHARE, died
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.next_steps import longer_run
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import DAY_S, HOUR_S, MIB, format_rate, format_size

# Growth is a problem if it has added this share to the job, or would double it within the hour.
ADDED_SHARE = 0.25
# Projecting seconds to hours multiplies any settling, so it takes this much growth to do so.
LEAST_PROJECTED_BYTES = 2 * MIB
# Growth must have lasted this long, or the shorter time if that is most of the process's life.
LASTING_S, LASTING_MOST_OF_LIFE_S = 8, 5
# In a long job, a process that has only just begun to grow may be starting a new stage.
LASTING_SHARE_OF_JOB = 0.1
SIMILAR_RATE_FACTOR = 1.25
_RAY_DAEMON = re.compile(
    r"/ray/(core/src|dashboard|autoscaler|_private/(log_monitor|runtime_env))"
    r"|^ray(::DashboardAgent|::RuntimeEnvAgent|-dashboard)"
)


def has_lasted(job: Job, growth: Growth) -> bool:
    trend, process = growth.trend, growth.process
    lasted_s = trend.end_s - trend.onset_s
    if process.in_steps:
        return lasted_s >= MAJOR_LIFE_SHARE * (trend.end_s - process.start_s)
    if job.has_enough_steps and job.steps_during(trend) >= ENOUGH_STEPS * MAJOR_LIFE_SHARE:
        return (
            lasted_s >= MAJOR_LIFE_SHARE * (trend.end_s - process.start_s) or lasted_s >= LASTING_S
        )
    is_most_of_life = lasted_s >= MAJOR_LIFE_SHARE * (trend.end_s - process.start_s)
    is_long = lasted_s >= (LASTING_MOST_OF_LIFE_S if is_most_of_life else LASTING_S)
    return is_long and (
        lasted_s >= LASTING_SHARE_OF_JOB * job.host_of(process).end_s or died(process)
    )


def _wall_time_left_s(job: Job, growth: Growth) -> float:
    end = growth.process.settings.get("SLURM_JOB_END_TIME", "")
    if not end.isdecimal():
        return DAY_S
    return int(end) - job.recording.started_wall_s - growth.trend.end_s


def _is_jvms_own(site: Site) -> bool:
    is_asked_for = any(
        (frame.function or "").startswith(("Unsafe_", "Java_", "jni_")) for frame in site.stack
    )
    return not is_asked_for and any(
        (f.library or "").endswith("/libjvm.so") for f in site.stack[:1]
    )


def _is_housekeeping(growth: Growth) -> bool:
    """Ray's daemons fill bounded histories, and a JVM compiles code, for far longer than a
    recording lasts. Their pace says nothing of the next hour."""
    jvm_bytes = sum(size for site, size in growth.sites.items() if _is_jvms_own(site))
    is_jvms_own = jvm_bytes > MAIN_SHARE * sum(growth.sites.values())
    return is_jvms_own or bool(_RAY_DAEMON.search(" ".join(growth.process.command[:3])))


def _matters(job: Job, growths: Sequence[Growth], seconds_to_limit: float | None) -> bool:
    hosts = {growth.process.host for growth in growths}
    job_bytes = sum(job.peaks[host].size_bytes or 0 for host in hosts)
    if gpus := {growth.gpu for growth in growths if growth.gpu}:
        job_bytes = int(
            sum(sum(held.peak for held in g.held.values()) or g.used.peak for g in gpus)
        )
    added_bytes = sum(growth.trend.total_growth for growth in growths)
    if added_bytes >= ADDED_SHARE * (job_bytes - added_bytes):
        return True
    if job.recording.in_steps or all(map(_is_housekeeping, growths)):
        return False
    rate = sum(growth.trend.rate for growth in growths)
    is_near = seconds_to_limit is not None and seconds_to_limit <= _wall_time_left_s(
        job, growths[0]
    )
    return added_bytes >= LEAST_PROJECTED_BYTES and (rate * HOUR_S >= job_bytes or is_near)


def main_line(growth: Growth) -> Hashable:
    lines = by_line(growth.sites)
    return max(lines, key=lines.__getitem__, default=None)


def by_cause(
    growths: Iterable[Growth], key: Callable[[Growth], Hashable] | None = None
) -> list[list[Growth]]:
    """Processes share a finding if the same line leads in each or, with none, the same role."""
    groups = defaultdict(list)
    for growth in growths:
        groups[key(growth) if key else main_line(growth) or growth.process.group].append(growth)
    return list(groups.values())


def subject(growths: Sequence[Growth], verb: str) -> str:
    """Such as "rank 0 gains" or "ranks 0-1 gain"."""
    names = name_processes([growth.process for growth in growths])
    return f"{names} {verb}{'s' * (len({growth.process for growth in growths}) == 1)}"


def _per_step(size_bytes: float) -> str:
    return f"{format_size(size_bytes)}/step"


def gain_phrase(growths: Sequence[Growth], what: str) -> str:
    pace = _per_step if growths[0].process.in_steps else format_rate
    rates = [growth.trend.rate for growth in growths]
    if len(rates) == 1:
        return f"{subject(growths, 'gain')} {pace(rates[0])} of {what}"
    if max(rates) > SIMILAR_RATE_FACTOR * min(rates):
        return f"{subject(growths, 'gain')} {pace(sum(rates))} of {what} between them"
    return f"{subject(growths, 'each gain')} {pace(sum(rates) / len(rates))} of {what}"


def total_or_none(values: Iterable[float | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(sum(known)) if known else None


def describe(
    job: Job, growths: Sequence[Growth], *, kind: str, memory: str, summary: str, advice: str
) -> Finding:
    """A note with the figures of this growth."""
    rate = sum(growth.trend.rate for growth in growths)
    # Processes in step with each other err together, so the errors add up in full.
    error = sum(growth.trend.rate_error for growth in growths)
    steps = [job.steps_during(growth.trend) for growth in growths]
    per_step = sum(g.trend.growth / count for g, count in zip(growths, steps, strict=True) if count)
    finding = Finding(
        severity="note",
        kind=kind,
        memory=memory,
        processes=tuple(dict.fromkeys(growth.process.id for growth in growths)),
        began_seconds=None if job.recording.in_steps else min(g.trend.onset_s for g in growths),
        growth_bytes=round(sum(growth.trend.growth for growth in growths)),
        bytes_per_second=rate,
        rate_interval=(max(0.0, rate - error), rate + error),
        bytes_per_step=per_step if all(steps) else None,
        ceiling_bytes=total_or_none(growth.ceiling_bytes for growth in growths),
        unexplained_bytes=total_or_none(growth.unexplained_bytes for growth in growths),
        summary=summary,
        advice=advice,
        sites=report_sites((growth.process, growth.sites) for growth in growths),
    )
    if job.recording.in_steps:
        return replace(finding, bytes_per_second=None, rate_interval=None, bytes_per_step=rate)
    return finding


def judge(job: Job, growths: Sequence[Growth], finding: Finding, is_sure: bool = True) -> Finding:
    """Add the time to the limit, and decide whether growth that goes on is a problem."""
    ceilings = [] if job.recording.in_steps else job.ceilings
    if reached := limits.nearest(ceilings, growths, finding.memory):
        ceiling, seconds = reached
        left = [
            g.ceiling_bytes - g.process.rss.at(g.trend.end_s) for g in growths if g.ceiling_bytes
        ]
        if finding.kind != "filling-reserve" or seconds * (finding.bytes_per_second or 0) < sum(
            left
        ):
            finding = replace(finding, limit=ceiling.limit.id, seconds_to_limit=seconds)
    if not is_sure or not _matters(job, growths, finding.seconds_to_limit):
        return finding
    if any(has_lasted(job, growth) for growth in growths):
        return replace(finding, severity="problem")
    lasted = job.length(max(growth.trend.end_s - growth.trend.onset_s for growth in growths))
    return replace(
        finding,
        summary=f"{finding.summary.removesuffix('.')}, but only for the last {lasted}.",
        advice=f"That may be a new stage of the job: {longer_run(job)} to settle it.",
    )


def size_phrase(sizes: Sequence[float]) -> str:
    """Such as "40 MiB", or "40 MiB each"."""
    return format_size(sum(sizes) / len(sizes)) + " each" * (len(sizes) > 1)
