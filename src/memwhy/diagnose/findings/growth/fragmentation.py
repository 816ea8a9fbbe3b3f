"""`fragmentation`: free heap piles up while the live bytes do not."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import MAIN_SHARE, Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase, judge
from memwhy.diagnose.series.trend import Shape, Trend
from memwhy.model.report import Finding
from memwhy.units import format_size

# Every allocator keeps some slack. It is worth curing once it is this share of the process.
WASTE_SHARE = 0.25
# Growth that slows still counts while it keeps this share of its average pace.
STILL_GROWING_SHARE = 0.5
# Where the free heap does get used, the pace must be known to within this share.
EVEN_SHARE = 0.5

_CURES = {
    "the main heap": "Small live blocks pin the free space around them: set "
    "MALLOC_MMAP_THRESHOLD_=131072 so that large blocks are mapped apart and go back to the "
    "kernel, or call malloc_trim(0) now and then.",
    "per-thread arenas": "Each thread's arena keeps what that thread has freed: set "
    "MALLOC_ARENA_MAX=1 or 2 so that threads reuse each other's free space, or call "
    "malloc_trim(0) now and then.",
    "Python's arenas": "A few long-lived objects pin arenas that are otherwise empty: keep the "
    "survivors in an array or other compact form, or do each batch in a worker process.",
}


def is_still_growing(trend: Trend) -> bool:
    return trend.shape is Shape.GROWING or trend.late_rate >= STILL_GROWING_SHARE * trend.rate


def _place(growth: Growth) -> str:
    if growth.cause is Cause.FREE_PYMALLOC:
        return "Python's arenas"
    detail, stretch = growth.process.detail, Stretch.of(growth.trend)
    is_main = stretch.gain(detail.main_heap) >= stretch.gain(detail.thread_heaps)
    return "the main heap" if is_main else "per-thread arenas"


def _free_bytes(growth: Growth) -> float:
    heap, end_s = growth.process.heap, growth.trend.end_s
    if growth.cause is Cause.FREE_PYMALLOC:
        return heap.pymalloc.at(end_s) - heap.objects.at(end_s)
    return heap.free.between(growth.trend.start_s, end_s).peak


def _is_stuck(growth: Growth) -> bool:
    """A heap also ratchets up, by fits and starts, with each temporary that is the largest yet."""
    trend = growth.trend
    live = growth.process.heap.blocks.between(trend.start_s, trend.end_s)
    swing_bytes = float(live.high.max() - live.low.min()) if len(live) else 0
    is_reused = swing_bytes > MAIN_SHARE * trend.growth
    return trend.rate_error < trend.rate * (EVEN_SHARE if is_reused else 1)


def find(job: Job) -> Iterator[Finding]:
    found = [
        replace(growth, sites={})
        for growth in job.growths(Cause.FREE_HEAP, Cause.FREE_PYMALLOC)
        if not is_bounded_by_its_life(job, growth.process)
    ]
    for growths in by_cause(found, lambda growth: (growth.process.group, _place(growth))):
        place, free_bytes = _place(growths[0]), sum(map(_free_bytes, growths))
        summary = (
            f"{gain_phrase(growths, 'heap')} that is free but not given back: "
            f"{format_size(free_bytes)} lies unused in {place}."
        )
        finding = describe(
            job, growths, kind="fragmentation", memory="heap", summary=summary, advice=_CURES[place]
        )
        is_wasteful = free_bytes >= WASTE_SHARE * sum(growth.trend.level for growth in growths)
        is_growing = any(is_still_growing(growth.trend) for growth in growths)
        yield judge(
            job, growths, finding, is_wasteful and is_growing and any(map(_is_stuck, growths))
        )
