"""Builds the `levelled-off` note: memory grew, and then stopped, was released or was recycled.

This explains a rise that a user might take for a leak, and names the lines that made it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line, gains_over, sizes_in_row
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import TRACED, UNEXPLAINED, Kind, LedgerPart, ledger_of
from memwhy.diagnose.accounting.lifetimes import has_finished, is_recycled
from memwhy.diagnose.accounting.lines import start_up_sites
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import name_line, report_sites
from memwhy.diagnose.accounting.spikes import without_spike
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import NOTABLE_BYTES, size_phrase
from memwhy.diagnose.judge import growing_accounts
from memwhy.diagnose.series.floor import MIN_STEPS, is_majority
from memwhy.diagnose.series.phases import working_life
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedSite
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site

# Every program grows as it starts, so this first share of its life is ignored.
IGNORED_SHARE = 0.05
# The top of a rise is this percentile of the samples, so that a spike does not count.
TOP_PERCENTILE = 95
# Memory counts as given back if it later falls by this share of the rise.
GIVEN_BACK_SHARE = 0.4
# Lines with this share of the largest line's bytes swap ranks by chance, so two processes that have
# any of them in common share a note.
TIED_SHARE = 0.8

# For each way that a rise can end: the end of the summary, and the start of the advice.
_ENDINGS = {
    "stopped": ("and then stopped", "That rise is over."),
    "slowed": ("and then slowed to a creep", "That rise is over."),
    "given back": ("and gave it back", "It does not pile up, but a limit must allow for it."),
    "recycled": (
        "before being replaced",
        "Replacing the workers bounds this; one that lived longer might go on growing.",
    ),
    "finished": ("and then finished", "It gave the memory back when it ended."),
    "freed": ("and then freed most of it", "The allocator keeps the freed memory for later use."),
    "offered": (
        "and offered it back to the kernel",
        "No cure is needed: the kernel takes these pages when memory is short.",
    ),
    "collected": (
        "as its runtime filled its own heap",
        "A heap grows so whether or not anything leaks. Only what its collections leave can tell, "
        "and the verdict rests on that.",
    ),
}
# Further advice by ending, given only if the allocating line is known.
_CURES = {
    "stopped": "To use less, keep less of what {line} makes.",
    "slowed": "To use less, keep less of what {line} makes.",
    "freed": "To use less, have {line} hold less at one time.",
}


@dataclass(frozen=True)
class _EndedRise:
    """One process's rise in private memory, with what each site gained.

    `ending` is a key of `_ENDINGS`.
    """

    process: Process
    first_bytes: float
    top_bytes: float
    sites: dict[Site, float]
    ending: str
    memory: str = "heap"


def _late_fall_bytes(life: Series) -> float:
    """Return the largest drop below an earlier high, in the second half of the series.

    The first half is left out, because a dip on the way up does not give memory back.
    """
    falls = np.maximum.accumulate(life.low) - life.low
    return float(falls[life.start_s >= (life.start_s[0] + life.start_s[-1]) / 2].max())


def _ending(job: Job, process: Process, life: Series, growth_bytes: float) -> str:
    """Return the key of `_ENDINGS` that fits the process's fate and the shape of its `life`."""
    if is_recycled(job, process):
        return "recycled"
    if has_finished(job, process):
        return "finished"
    return "given back" if _late_fall_bytes(life) > GIVEN_BACK_SHARE * growth_bytes else "stopped"


def _main_part(process: Process, span_s: Array, growth_bytes: float) -> LedgerPart:
    """Return the kind of memory that took most of the growth between the two times in `span_s`."""
    gains = ((part, last - first) for part, (first, last) in ledger_of(process).at(span_s).items())
    return next((part for part, gain in gains if is_majority(gain, growth_bytes)), UNEXPLAINED)


def _site_gains(process: Process, from_s: float, to_s: float) -> dict[Site, float]:
    """Return the private bytes that each site gained between two times, where it gained any."""
    before = sizes_in_row(process.sites, process.sites.index_at(from_s))
    gains = gains_over(before, held_at(process, to_s))
    return {site: size for site, size in gains.items() if site.kind != "shared"}


def _find_rise(job: Job, process: Process) -> _EndedRise | None:
    """Return the process's rise from its low to its top, or None if that is small or mostly
    imports."""
    start_s = process.start_s + IGNORED_SHARE * (process.end_s - process.start_s)
    sizes = without_spike(process, job.work_of(process).in_service(process.private))
    life = working_life(sizes).between(start_s, np.inf)
    if len(life) < MIN_STEPS:
        return None
    top_bytes = float(np.percentile(life.high, TOP_PERCENTILE))
    top_index = int(np.argmax(life.high >= top_bytes))
    low_index = int(np.argmin(life.low[: top_index + 1]))
    growth_bytes = top_bytes - float(life.low[low_index])
    if growth_bytes < NOTABLE_BYTES:
        return None
    first_bytes, from_s = float(life.low[low_index]), float(life.start_s[low_index])
    part = _main_part(process, life.start_s[[low_index, top_index]], growth_bytes)
    if part.kind is Kind.RUNTIME and part.name:
        return _EndedRise(process, first_bytes, top_bytes, {}, "collected", part.name)
    if part.kind is Kind.RECLAIMABLE:
        return _EndedRise(process, first_bytes, top_bytes, {}, "offered")
    sites = _site_gains(process, from_s, float(life.end_s[top_index]))
    ending, site_table = _ending(job, process, life, growth_bytes), process.sites
    traced = ledger_of(process).claims.get(TRACED, Series()).between(from_s, life.end_s[top_index])
    # If the live blocks at the top do not explain the rise, most were freed by then and the
    # allocator kept the pages. The sites at the traced peak made the rise.
    if len(traced) and not is_majority(sum(sites.values()), min(growth_bytes, np.ptp(traced.high))):
        sites = _site_gains(process, from_s, float(traced.end_s[np.argmax(traced.high)]))
        ending = "freed" if ending == "stopped" else ending
    import_sites = start_up_sites(site_table)
    imported_bytes = sum(size for site, size in sites.items() if site in import_sites)
    if (
        is_majority(imported_bytes, sum(sites.values()))
        or growth_bytes - imported_bytes < NOTABLE_BYTES
    ):
        return None
    return _EndedRise(process, first_bytes, top_bytes, sites, ending)


def _host_accounts(job: Job) -> list[Account]:
    """Return the growing accounts of host memory, as opposed to GPU memory."""
    return [account for account in growing_accounts(job) if account.memory != "gpu"]


def _rises(
    job: Job, explained: Collection[str], slow_growers: Collection[str]
) -> Iterator[_EndedRise]:
    """Yield the rise of each process that has one and is not already `explained`.

    One that still grows slowly has a note on that. Its rise counts apart only if it is over, and
    that growth would not explain most of it.
    """
    rates: dict[Process, float] = defaultdict(float)
    for account in _host_accounts(job):
        rates[account.process] += account.rate.mid
    for process in job.processes:
        if process.id in explained or not (rise := _find_rise(job, process)):
            continue
        slow_bytes = rates[process] * (process.end_s - process.start_s)
        is_separate = slow_bytes and not is_majority(slow_bytes, rise.top_bytes - rise.first_bytes)
        if process.id not in slow_growers:
            yield rise
        elif is_separate and rise.ending == "stopped":
            yield replace(rise, ending="slowed")


def _leading_lines(rise: _EndedRise) -> list[Hashable]:
    """Return the line that gained the most, followed by those that are nearly tied with it."""
    lines = by_line(rise.sites)
    least_bytes = TIED_SHARE * max(lines.values(), default=0)
    ranked = sorted(lines, key=lines.__getitem__, reverse=True)
    return [line for line in ranked if line and lines[line] >= least_bytes]


def _cure(ending: str, sites: Sequence[ReportedSite]) -> str:
    if not (ending in _CURES and sites and (line := name_line(sites[0].caller))):
        return ""
    return _CURES[ending].format(line=line)


def find(job: Job, explained: Collection[str], slow_growers: Collection[str]) -> Iterator[Finding]:
    """Yield one note for each set of processes that rose at the same line and ended alike.

    `explained` has the ids of processes that another finding covers, which get no note.
    `slow_growers` has those that still grow, but too slowly to do harm.
    """
    still_to_come = {
        account.process: account.rate.still_to_come or 0 for account in _host_accounts(job)
    }
    groups: dict[tuple[str, Hashable], list[_EndedRise]] = defaultdict(list)
    for rise in _rises(job, explained, slow_growers):
        leading = _leading_lines(rise) or [rise.process.group]
        keys = [(rise.ending, line) for line in leading]
        groups[next((key for key in keys if key in groups), keys[0])].append(rise)
    for (ending, _), rises in groups.items():
        phrase, meaning = _ENDINGS[ending]
        first_sizes, top_sizes = (
            [rise.first_bytes for rise in rises],
            [rise.top_bytes for rise in rises],
        )
        shown = rises[-1:] if ending in ("recycled", "finished") else rises
        has_stopped = ending in ("stopped", "given back", "freed")
        ceiling_bytes = sum(
            _top_rss_bytes(rise) + still_to_come.get(rise.process, 0) for rise in rises
        )
        sites = report_sites((rise.process, with_pools(rise.sites)) for rise in shown)
        yield Finding(
            severity=severity_of("levelled-off"),
            kind="levelled-off",
            memory=rises[0].memory,
            processes=tuple(rise.process.id for rise in rises),
            growth_bytes=round(sum(top_sizes) - sum(first_sizes)),
            ceiling_bytes=round(ceiling_bytes) if has_stopped else None,
            summary=f"{name_processes([rise.process for rise in rises])} grew from "
            f"{size_phrase(first_sizes).removesuffix(' each')} to "
            f"{size_phrase(top_sizes)} {phrase}.",
            advice=f"{meaning} {_cure(ending, sites)}".strip(),
            sites=sites,
        )


def _top_rss_bytes(rise: _EndedRise) -> float:
    """Return the top of the rise in RSS, which unlike `top_bytes` includes shared and file
    pages."""
    rss = rise.process.rss  # empty if the recording lacks one of its columns
    return float(np.percentile(rss.high, TOP_PERCENTILE)) if len(rss) else rise.top_bytes
