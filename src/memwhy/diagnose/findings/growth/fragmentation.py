"""`fragmentation`: free heap piles up while the live bytes do not."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lines import MAIN_SHARE
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.series.floor import deepest_fall
from memwhy.diagnose.series.trend import Shape
from memwhy.model.report import Finding
from memwhy.units import format_size

_CURES = {
    "the main heap": "Small live blocks pin the free space around them. Set "
    "`MALLOC_MMAP_THRESHOLD_=131072` so that large blocks go back to the kernel, or call "
    "`malloc_trim(0)` now and then.",
    "per-thread arenas": "Each thread's arena keeps what that thread has freed. Set "
    "`MALLOC_ARENA_MAX=1` or 2 so that threads reuse each other's free space, or call "
    "`malloc_trim(0)` now and then.",
    "Python's arenas": "A few long-lived objects pin arenas that are otherwise empty. Keep the "
    "survivors in an array or other compact form, or do each batch in a worker process.",
    "the allocator's pools": "The allocator keeps what was freed, or a few live blocks pin its "
    "pages. Allocate long-lived blocks apart from passing ones, or have it give pages back sooner.",
}
_RATCHET = (
    "by fits and starts",
    "A heap also steps up with each temporary block that is the largest yet: {} to see it stop.",
)


def as_going_on(growth: Growth) -> Growth:
    """Growth that only a whole copy or heap bounds still counts at half its pace."""
    trend = growth.trend
    if trend.shape is Shape.SLOWING and trend.late_rate >= MAIN_SHARE * trend.rate:
        return replace(growth, trend=replace(trend, shape=Shape.GROWING))
    return growth


def _place(growth: Growth) -> str:
    if growth.cause is Cause.FREE_PYMALLOC:
        return "Python's arenas"
    if "foreign-malloc" in growth.process.gaps:
        return "the allocator's pools"
    detail, stretch = growth.process.detail, Stretch.of(growth.trend)
    is_main = stretch.gain(detail.main_heap) >= stretch.gain(detail.thread_heaps)
    return "the main heap" if is_main else "per-thread arenas"


def _is_stuck(growth: Growth) -> bool:
    """Where the free heap does get used, its pace must be even."""
    trend = growth.trend
    live = growth.process.heap.blocks.between(trend.start_s, trend.end_s)
    is_reused = deepest_fall(live.high) > MAIN_SHARE * trend.growth
    return trend.sure_pace > is_reused * trend.rate / 2 if trend.steps is None else not is_reused


def find(job: Job) -> Iterator[Finding]:
    found = map(as_going_on, job.growths(Cause.FREE_HEAP, Cause.FREE_PYMALLOC))
    for growths in by_cause(job, found, lambda growth: (growth.process.group, _place(growth))):
        place = _place(growths[0])
        size = format_size(sum(growth.trend.total_growth for growth in growths))
        how = " (inferred, as its live blocks do not grow)" * growths[0].is_inferred
        summary = (
            f"{gain_phrase(job, growths, 'heap')} that is free but not given back{how}: "
            f"{size} lies unused in {place}."
        )
        finding = describe(
            job, growths, kind="fragmentation", memory="heap", summary=summary, advice=_CURES[place]
        )
        is_stuck = any(map(_is_stuck, growths))
        # A job that ends well with such a heap has shown its largest temporary.
        if is_stuck or not all(job.has_succeeded(growth.process) for growth in growths):
            yield from judge(job, growths, finding, None if is_stuck else _RATCHET)
