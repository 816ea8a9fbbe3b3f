"""`filling-reserve`: memory that was allocated once is touched little by little."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import (
    by_cause,
    describe,
    gain_phrase,
    judge,
    total_or_none,
)
from memwhy.diagnose.findings.growth.leak import growing_region
from memwhy.diagnose.findings.growth.shared import mapped_growth
from memwhy.model.report import Finding
from memwhy.units import format_size

RAY_ADVICE = (
    "Once it is full, Ray spills objects to disk: `ray memory` shows who holds references to them."
)
# Ray starts to spill at this share of its store.
RAY_FULL_SHARE = 0.8


def _full_object_stores(job: Job) -> Iterator[Finding]:
    for segment in (segment for host in job.hosts.values() for segment in host.segments):
        if (
            "/plasma" in segment.name
            and segment.resident_bytes >= RAY_FULL_SHARE * segment.size_bytes > 0
        ):
            yield Finding(
                severity="note",
                kind="filling-reserve",
                memory="shared",
                processes=segment.processes,
                growth_bytes=segment.resident_bytes,
                ceiling_bytes=segment.size_bytes,
                summary=f"Ray's object store has filled {format_size(segment.resident_bytes)} of "
                f"its {format_size(segment.size_bytes)}.",
                advice=RAY_ADVICE,
            )


def _finding(job: Job, growths: list[Growth], memory: str, what: str, advice: str) -> Finding:
    ceiling = format_size(total_or_none(growth.ceiling_bytes for growth in growths) or 0)
    summary = f"{gain_phrase(growths, 'memory')} by filling {what}, and will stop at {ceiling}."
    finding = describe(
        job, growths, kind="filling-reserve", memory=memory, summary=summary, advice=advice
    )
    # It is a problem only if a limit comes before the buffer's end.
    noted = judge(job, growths, finding, is_sure=False)
    return judge(job, growths, finding) if noted.limit else noted


def find(job: Job) -> Iterator[Finding]:
    yield from _full_object_stores(job)
    for growths in by_cause(job.growths(Cause.RESERVE)):
        advice = "This is no leak: plan for the buffer's full size, or allocate a smaller one."
        yield _finding(job, growths, "heap", "a buffer that was allocated earlier", advice)
    shared = [g for g in map(mapped_growth, job.processes) if g and g.cause is Cause.RESERVE]
    for growths in by_cause(shared, lambda growth: growing_region(growth, "shared-region")):
        name = growing_region(growths[0], "shared-region") or ""
        advice = "This is no leak: the segment has a fixed size, and its pages count only once."
        if "/plasma" in name:
            name, advice = "Ray's object store", RAY_ADVICE
        # The processes share these pages, so the one that touches most stands for them all.
        most = max(growths, key=lambda growth: growth.trend.rate)
        yield _finding(job, [most], "shared", name or "a shared segment", advice)
