"""`leak` of heap: live blocks pile up, or private memory does and nothing else explains it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import Cause, Growth, has_sites_during
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import FREE_HEAP, ledger_of
from memwhy.diagnose.accounting.lines import MAIN_SHARE
from memwhy.diagnose.accounting.pools import cure_for
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase, largest_sites
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.findings.next_steps import UNSETTLED, way_to_stacks
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.report import Finding
from memwhy.model.sites import Site

FEW_STACKS = 6
_MALLOC_REGIONS = {"[heap]": "malloc's main heap", "[thread heaps]": "malloc's thread heaps"}
_OTHER_MALLOC = re.compile(r"/lib(jemalloc|tcmalloc|mimalloc)[^/]*$")
_ORDINARY_WORK = (
    "up to a normal end",
    "A compiler or a batch job works like that. It is a leak only if a larger input makes it grow "
    "further while nothing needs to be kept.",
)


def _advice(growth: Growth) -> str:
    sites = largest_sites(growth)
    if sites[0].kind == "pool" and (name := sites[0].name):
        return f"{name} takes this from a pool of its own, so it has no line. {cure_for(name)}"
    if known := runtimes.advice_for(growth.process, sites):
        return known
    if (sites[0].block_bytes or 0) > MAIN_SHARE * growth.sites[sites[0]]:
        return (
            "This line makes one value larger and larger, as `+=` or a `concat` in a loop does. "
            "Write it out and start a new one now and then, or keep only its latest part."
        )
    if any(frame.is_python for frame in sites[0].stack):
        return (
            "What this line makes is never let go. Look for a list, dict or cache with no bound "
            "that it is put into, in your code or in a library that you pass it to."
        )
    return "What is allocated here is never freed. Free it where its last user is done with it."


def growing_region(growth: Growth, kind: str) -> str | None:
    regions = growth.process.regions
    stretch = Stretch.of(growth.trend)
    gains = {
        regions.sites[c].name: stretch.gain(regions.series([c])) for c in regions.columns(kind)
    }
    name = max(gains, key=gains.__getitem__, default=None)
    return name if name and gains[name] >= MAIN_SHARE * growth.trend.growth else None


def _unexplained(job: Job, growths: Sequence[Growth]) -> Iterator[Finding]:
    growth, process = growths[0], growths[0].process
    region = growing_region(growth, "anonymous-region")
    where = f", in {_MALLOC_REGIONS.get(region, region.strip('[]'))}" if region else ""
    is_rss = not job.recording.pasted or job.recording.pasted.measure == "RSS"
    what = ("RSS" if is_rss else "memory") if "rss-only" in process.gaps else "private memory"
    is_traced = process.traced and (
        has_sites_during(process, growth.trend) or not len(process.heap)
    )
    is_measured = region in _MALLOC_REGIONS and FREE_HEAP in ledger_of(process).claims
    is_malloc = region in _MALLOC_REGIONS or any(map(_OTHER_MALLOC.search, process.libraries))
    to_lines = way_to_stacks(job, process)
    summary = f"{gain_phrase(job, growths, what)}{where}."
    advice = f"There are no stacks to say which line takes it: {to_lines} to get the line."
    if is_traced:
        summary = f"{gain_phrase(job, growths, what)} that no traced call explains{where}."
        advice = (
            "It comes from raw system calls, from an allocator that bypasses libc, or from writes "
            "to a private file mapping. `strace -f -k -e trace=mmap,brk` shows who maps it."
        )
        is_in_arenas = Stretch.of(growth.trend).gain(process.heap.pymalloc) > 0
        growths = [replace(each, is_slack=is_malloc or is_in_arenas) for each in growths]
    advice = runtimes.advice_for(process, []) or advice
    finding = describe(job, growths, kind="leak", memory="heap", summary=summary, advice=advice)
    for judged in judge(job, growths, finding):
        if is_malloc and not (is_traced or is_measured) and judged.severity == "problem":
            unsure = f"This may be a leak or fragmentation: {to_lines} to tell them apart."
            yield replace(judged, kind=UNSETTLED, advice=unsure)
        else:
            yield judged


def is_diffuse(sites: Mapping[Site, float]) -> bool:
    """A leak repeats a few stacks. Code that builds a large structure goes through many."""
    sizes = sorted(size for site, size in sites.items() if not site.is_folded)
    return sum(sizes[-FEW_STACKS:]) < MAIN_SHARE * sum(sites.values())


def _is_ordinary_work(job: Job, growth: Growth) -> bool:
    """A compiler grows unevenly as it goes through its stages, and then it is done. A leak on a
    busy machine may too, but shows at most one of these other signs."""
    signs = (
        not any(site.caller and site.caller.line for site in growth.sites),
        not growth.process.python,
        is_diffuse(growth.sites),
    )
    is_uneven = growth.trend.rate_error > MINOR_SHARE * growth.trend.rate
    return is_uneven and job.has_succeeded(growth.process) and sum(signs) > 1


def _explained(job: Job, growths: Sequence[Growth]) -> Iterator[Finding]:
    summary, advice = f"{gain_phrase(job, growths, 'heap')}.", _advice(growths[0])
    if pinned := growths[0].pinned_share:
        summary += f" {pinned:.0%} of that is free space, which the leaked blocks pin."
    finding = describe(job, growths, kind="leak", memory="heap", summary=summary, advice=advice)
    is_ordinary = all(_is_ordinary_work(job, growth) for growth in growths)
    return judge(job, growths, finding, _ORDINARY_WORK if is_ordinary else None)


def find(job: Job) -> Iterator[Finding]:
    for growths in by_cause(job, job.growths(Cause.SITES)):
        yield from _explained(job, growths)
    for growths in by_cause(job, job.growths(Cause.UNEXPLAINED), lambda each: each.process.group):
        yield from _unexplained(job, growths)
