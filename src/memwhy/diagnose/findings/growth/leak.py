"""`leak` of heap: the same sites keep gaining, at a pace that is not slowing, to the end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import MAIN_SHARE, SETTLING_SHARE, Cause, Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase, judge
from memwhy.diagnose.findings.next_steps import longer_run, way_to_stacks
from memwhy.diagnose.series.trend import Shape
from memwhy.model.report import Finding, ReportedSite
from memwhy.model.sites import Site

SMALL_GROWTH_ERROR_SHARE = 0.25
FEW_STACKS = 6
UNEVEN_SHARE = 0.1
_MALLOC_REGIONS = {"[heap]": "malloc's main heap", "[thread heaps]": "malloc's thread heaps"}
LOADER = "a job that is still loading looks the same"


def advice_for(sites: Sequence[ReportedSite]) -> str:
    site = sites[0]
    if any(frame.function == "Unsafe_AllocateMemory0" for frame in site.stack):
        return (
            "These are direct buffers, outside the Java heap: find what keeps its ByteBuffers "
            f"reachable, and set -XX:MaxDirectMemorySize to fail early; {LOADER}."
        )
    packages = list(dict.fromkeys(each.package for each in sites[:3] if each.package))
    if site.package:
        return (
            f"The blocks were allocated inside {' and '.join(packages)}, but whoever allocates a "
            "block may not be the one who keeps it: check that your code drops or closes the "
            f"results, then try other releases of the libraries involved; {LOADER}."
        )
    if any(frame.library is None and frame.file for frame in site.stack):
        return (
            "Find what keeps these objects: a list, dict or cache with no bound, or a library "
            f"that they are passed to, which need not be where they were allocated; {LOADER}."
        )
    return (
        "Find what should free these blocks, which need not be the code that allocated them; "
        f"{LOADER}."
    )


def growing_region(growth: Growth, kind: str) -> str | None:
    regions = growth.process.regions
    stretch = Stretch.of(growth.trend)
    gains = {
        regions.sites[c].name: stretch.gain(regions.series([c])) for c in regions.columns(kind)
    }
    name = max(gains, key=gains.__getitem__, default=None)
    return name if name and gains[name] >= MAIN_SHARE * growth.trend.growth else None


def _unexplained(job: Job, growths: Sequence[Growth]) -> Finding:
    growth = growths[0]
    region = growing_region(growth, "anonymous-region")
    is_malloc = region in _MALLOC_REGIONS
    where = f", in {_MALLOC_REGIONS.get(region, region.strip('[]'))}" if region else ""
    has_sites = (
        len(growth.process.heap.blocks.between(growth.trend.start_s, growth.trend.end_s)) > 1
    )
    if growth.process.traced and (has_sites or not len(growth.process.heap)):
        summary = f"{gain_phrase(growths, 'private memory')} that no traced call explains{where}."
        advice = (
            "It comes from raw system calls, from an allocator that bypasses libc, or from pages "
            "of a private file mapping that are written to, and these cannot be told apart: "
            "`strace -f -k -e trace=mmap,brk` shows who maps it."
        )
    else:
        what = "RSS" if "rss-only" in growth.process.gaps else "private memory"
        summary = f"{gain_phrase(growths, what)}{where}."
        advice = (
            "With no stacks, a leak cannot be told from fragmentation or from a job that is "
            f"still loading: {way_to_stacks(job, growth.process)} to get the line."
        )
    finding = describe(job, growths, kind="leak", memory="heap", summary=summary, advice=advice)
    arenas = Stretch.of(growth.trend).gain(growth.process.heap.pymalloc)
    is_allocators = is_malloc or arenas > 0 or "foreign-malloc" in growth.process.gaps
    is_settling = growth.trend.total_growth < SETTLING_SHARE * growth.trend.level
    if growth.process.traced and is_allocators and is_settling:
        return replace(
            finding,
            kind="grew",
            summary=f"{gain_phrase(growths, 'heap')}, though its live blocks do not.",
            advice=f"The allocator is probably still settling: {longer_run(job)} to be sure.",
            sites=(),
        )
    # With no site to vouch for it, the pace itself must be clear.
    most_error = SMALL_GROWTH_ERROR_SHARE if is_settling else 1
    is_clear = any(each.trend.rate_error < most_error * each.trend.rate for each in growths)
    return judge(job, growths, finding, is_clear)


def is_diffuse(sites: Mapping[Site, float]) -> bool:
    """A leak repeats a few stacks. Code that builds a large structure goes through many."""
    sizes = sorted(size for site, size in sites.items() if not site.is_folded)
    return sum(sizes[-FEW_STACKS:]) < MAIN_SHARE * sum(sites.values())


def _is_ordinary_work(job: Job, growth: Growth) -> bool:
    """A compiler grows from all over its code, and then it is done."""
    has_finished = growth.process.status == 0 and job.host_of(growth.process).stopped_s is None
    # A leaked Python object graph has many stacks too, but it grows evenly, or from a user's line.
    is_python = any(frame.is_python for site in growth.sites for frame in site.stack)
    is_uneven = growth.trend.rate_error > UNEVEN_SHARE * growth.trend.rate
    is_tool = is_uneven and not any(site.caller for site in growth.sites)
    return is_diffuse(growth.sites) and has_finished and (is_tool or not is_python)


def _explained(job: Job, growths: Sequence[Growth]) -> Finding:
    sites = report_sites((growth.process, growth.sites) for growth in growths)
    if not sites:
        return _unexplained(job, growths)
    summary = f"{gain_phrase(growths, 'heap')}."
    finding = describe(
        job, growths, kind="leak", memory="heap", summary=summary, advice=advice_for(sites)
    )
    if all(_is_ordinary_work(job, growth) for growth in growths):
        return replace(
            finding,
            kind="grew",
            summary=f"{gain_phrase(growths, 'heap')} from many places, up to a normal end.",
            advice="That is how a compiler or a batch job works: it is a leak only if the same "
            "growth goes on when the input is made larger and nothing needs to be kept.",
        )
    return judge(job, growths, finding)


def find(job: Job) -> Iterator[Finding]:
    def going_on(cause: Cause) -> list[Growth]:
        return [
            growth
            for growth in job.growths(cause)
            if growth.trend.shape is Shape.GROWING
            and not is_bounded_by_its_life(job, growth.process)
        ]

    for growths in by_cause(going_on(Cause.SITES)):
        yield _explained(job, growths)
    for growths in by_cause(going_on(Cause.UNEXPLAINED), lambda growth: growth.process.group):
        yield _unexplained(job, growths)
