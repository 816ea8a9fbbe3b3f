"""`filling-reserve`: memory that was allocated once is touched little by little."""

from collections.abc import Iterator

from memwhy import runtimes
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import (
    by_cause,
    describe,
    gain_phrase,
    total_or_none,
)
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.findings.growth.leak import growing_region
from memwhy.diagnose.findings.growth.shared import mapped_growth
from memwhy.model.report import Finding
from memwhy.units import format_size


def _full_segments(job: Job) -> Iterator[Finding]:
    for segment in (segment for host in job.hosts.values() for segment in host.segments):
        known = runtimes.segment(segment.name)
        if known and segment.resident_bytes >= known.full_share * segment.size_bytes > 0:
            yield Finding(
                severity="note",
                kind="filling-reserve",
                memory="shared",
                processes=segment.processes,
                growth_bytes=segment.resident_bytes,
                ceiling_bytes=segment.size_bytes,
                summary=f"{known.words} has filled {format_size(segment.resident_bytes)} of "
                f"its {format_size(segment.size_bytes)}.",
                advice=known.cure,
            )


def _finding(
    job: Job, growths: list[Growth], memory: str, what: str, advice: str
) -> Iterator[Finding]:
    ceiling = format_size(total_or_none(growth.ceiling_bytes for growth in growths) or 0)
    summary = (
        f"{gain_phrase(job, growths, 'memory')} by filling {what}, and will stop at {ceiling}."
    )
    finding = describe(
        job, growths, kind="filling-reserve", memory=memory, summary=summary, advice=advice
    )
    return judge(job, growths, finding)


def find(job: Job) -> Iterator[Finding]:
    yield from _full_segments(job)
    for growths in by_cause(job, job.growths(Cause.RESERVE)):
        advice = "This is no leak: plan for the buffer's full size, or allocate a smaller one."
        yield from _finding(job, growths, "heap", "a buffer that was allocated earlier", advice)
    shared = [g for p in job.processes if (g := mapped_growth(job, p)) and g.cause is Cause.RESERVE]
    for growths in by_cause(job, shared, lambda growth: growing_region(growth, "shared-region")):
        name = growing_region(growths[0], "shared-region") or ""
        advice = "This is no leak: the segment has a fixed size, and its pages count only once."
        if known := runtimes.segment(name):
            name, advice = known.words, known.cure
        # The processes share these pages, so the one that touches most stands for them all.
        most = max(growths, key=lambda growth: growth.trend.rate)
        yield from _finding(job, [most], "shared", name or "a shared segment", advice)
