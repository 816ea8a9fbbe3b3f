"""What findings about growth have in common: their words and their figures."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import format_rate, format_size

SIMILAR_RATE_FACTOR = 1.25


def main_line(growth: Growth) -> Hashable:
    """None if no line stands out: which of many is the largest is then mere chance."""
    lines = by_line(growth.sites)
    line = max(lines, key=lines.__getitem__, default=None)
    return line if line and lines[line] > sum(lines.values()) / 5 else None


def by_cause(
    job: Job, growths: Iterable[Growth], key: Callable[[Growth], Hashable] | None = None
) -> list[list[Growth]]:
    """Processes share a finding if the same line leads in each or, with none, the same role.
    Those whose growth ends with their own life are left out."""
    groups = defaultdict(list)
    for growth in growths:
        if not is_bounded_by_its_life(job, growth.process):
            cause = key(growth) if key else main_line(growth) or growth.process.group
            groups[cause].append(growth)
    return list(groups.values())


def pace_phrase(job: Job, rate: float, what: str) -> str:
    if job.recording.in_steps:
        return f"{format_size(rate)} of {what} a step"
    return format_rate(rate, job.recording.duration_s, of=what)


def gain_phrase(job: Job, growths: Sequence[Growth], what: str) -> str:
    """Such as "rank 0 gains 2 MiB/s of heap", or "ranks 0-1 each gain ..."."""
    names = name_processes([growth.process for growth in growths], with_pid=True)
    rates = [growth.trend.rate for growth in growths]
    if len({growth.process for growth in growths}) == 1:
        share = sum(growth.share for growth in growths)
        part = f" ({share:.0%} of its growth)" * (share < 0.9)
        return f"{names} gains {pace_phrase(job, sum(rates), what)}{part}"
    if max(rates) > SIMILAR_RATE_FACTOR * min(rates):
        return f"{names} gain {pace_phrase(job, sum(rates), what)} between them"
    return f"{names} each gain {pace_phrase(job, sum(rates) / len(rates), what)}"


def size_phrase(sizes: Sequence[float]) -> str:
    """Such as "40 MiB", or "40 MiB each"."""
    return format_size(sum(sizes) / len(sizes)) + " each" * (len(sizes) > 1)


def total_or_none(values: Iterable[float | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(sum(known)) if known else None


def largest_sites(growth: Growth) -> list[Site]:
    """The first is of the largest line, however many stacks that line's bytes are spread over."""
    lines, sizes = by_line(growth.sites), growth.sites
    first = max(sizes, key=lambda site: (lines[line_of(site)], sizes[site]), default=None)
    return sorted(sizes, key=lambda site: (site is first, sizes[site]), reverse=True)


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
        growth_bytes=round(sum(growth.trend.growth for growth in growths)),
        bytes_per_step=per_step if all(steps) else None,
        ceiling_bytes=total_or_none(growth.ceiling_bytes for growth in growths),
        unexplained_bytes=total_or_none(growth.unexplained_bytes for growth in growths),
        summary=summary,
        advice=advice,
        sites=report_sites((growth.process, growth.sites) for growth in growths),
    )
    if job.recording.in_steps:
        return replace(finding, bytes_per_step=rate)
    return replace(
        finding,
        began_seconds=min(growth.trend.onset_s for growth in growths),
        bytes_per_second=rate,
        rate_interval=(max(0.0, rate - error), rate + error),
    )
