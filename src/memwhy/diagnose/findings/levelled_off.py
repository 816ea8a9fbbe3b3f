"""`levelled-off`: memory grew, and then stopped, was given back or was recycled."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import TRACED, UNEXPLAINED, Kind, Part, ledger_of
from memwhy.diagnose.accounting.lifetimes import has_finished, is_recycled
from memwhy.diagnose.accounting.lines import start_up_sites
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounting.spikes import without_spike
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.diagnose.judge import growing_accounts
from memwhy.diagnose.series.floor import is_majority
from memwhy.diagnose.series.phases import LEAST_POINTS, working_life
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedSite
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site
from memwhy.units import MIB

# Every program grows as it starts. That needs no note.
START_UP_SHARE = 0.05
LEAST_BYTES = 8 * MIB
# The top is the level that this share of readings stays under, so a spike does not count.
TOP_PERCENTILE = 95
GIVEN_BACK_SHARE = 0.4
# Lines this close to the largest swap places by chance, so any of them can join two processes.
TIED_SHARE = 0.8

# How each rise ended, and what that means.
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
# These need a line to be followed.
_CURES = {
    "stopped": "To use less, keep less of what {line} makes.",
    "slowed": "To use less, keep less of what {line} makes.",
    "freed": "To use less, have {line} hold less at one time.",
}


@dataclass(frozen=True)
class _Rise:
    process: Process
    first_bytes: float
    top_bytes: float
    sites: dict[Site, float]
    ending: str
    memory: str = "heap"


def _late_fall_bytes(life: Series) -> float:
    """How far it is below its top in the later half. A dip on the way up gives nothing back."""
    falls = np.maximum.accumulate(life.low) - life.low
    return float(falls[life.start_s >= (life.start_s[0] + life.start_s[-1]) / 2].max())


def _ending(job: Job, process: Process, life: Series, growth_bytes: float) -> str:
    if is_recycled(job, process):
        return "recycled"
    if has_finished(job, process):
        return "finished"
    return "given back" if _late_fall_bytes(life) > GIVEN_BACK_SHARE * growth_bytes else "stopped"


def _main_part(process: Process, span_s: Array, growth_bytes: float) -> Part:
    """The ledger's column that took most of the growth."""
    gains = ((part, last - first) for part, (first, last) in ledger_of(process).at(span_s).items())
    return next((part for part, gain in gains if is_majority(gain, growth_bytes)), UNEXPLAINED)


def _gains(process: Process, from_s: float, to_s: float) -> dict[Site, float]:
    shares = process.sites
    row = shares.series([]).index_at(from_s)
    before = dict(zip(shares.sites, shares.low[row].tolist(), strict=True)) if len(shares) else {}
    gains = {site: size - before.get(site, 0) for site, size in held_at(process, to_s).items()}
    return {site: size for site, size in gains.items() if site.kind != "shared" and size > 0}


def _rise(job: Job, process: Process) -> _Rise | None:
    start_s = process.start_s + START_UP_SHARE * (process.end_s - process.start_s)
    sizes = without_spike(process, job.work_of(process).in_service(process.private))
    life = working_life(sizes).between(start_s, np.inf)
    if len(life) < LEAST_POINTS // 2:
        return None
    top = float(np.percentile(life.high, TOP_PERCENTILE))
    reached = int(np.argmax(life.high >= top))
    lowest = int(np.argmin(life.low[: reached + 1]))
    growth_bytes = top - float(life.low[lowest])
    if growth_bytes < LEAST_BYTES:
        return None
    first_bytes, from_s = float(life.low[lowest]), float(life.start_s[lowest])
    part = _main_part(process, life.start_s[[lowest, reached]], growth_bytes)
    if part.kind is Kind.RUNTIME and part.name:
        return _Rise(process, first_bytes, top, {}, "collected", part.name)
    if part.kind is Kind.RECLAIMABLE:
        return _Rise(process, first_bytes, top, {}, "offered")
    sites = _gains(process, from_s, float(life.end_s[reached]))
    ending, shares = _ending(job, process, life, growth_bytes), process.sites
    traced = ledger_of(process).claims.get(TRACED, Series()).between(from_s, life.end_s[reached])
    if len(traced) and not is_majority(sum(sites.values()), min(growth_bytes, np.ptp(traced.high))):
        sites = _gains(process, from_s, float(traced.end_s[np.argmax(traced.high)]))
        ending = "freed" if ending == "stopped" else ending
    loading = start_up_sites(shares)
    imported_bytes = sum(size for site, size in sites.items() if site in loading)
    if (
        is_majority(imported_bytes, sum(sites.values()))
        or growth_bytes - imported_bytes < LEAST_BYTES
    ):
        return None
    return _Rise(process, first_bytes, top, sites, ending)


def _before_creep(rise: _Rise, rate: float) -> _Rise | None:
    """That rise, unless the creep, had it gone on from the start, would be most of it."""
    crept_bytes = rate * (rise.process.end_s - rise.process.start_s)
    is_apart = crept_bytes and not is_majority(crept_bytes, rise.top_bytes - rise.first_bytes)
    return replace(rise, ending="slowed") if is_apart and rise.ending == "stopped" else None


def _on_host(job: Job) -> list[Account]:
    return [account for account in growing_accounts(job) if account.memory != "gpu"]


def _rises(job: Job, explained: Collection[str], creeping: Collection[str]) -> Iterator[_Rise]:
    rates: dict[Process, float] = defaultdict(float)
    for account in _on_host(job):
        rates[account.process] += account.rate.mid
    for process in job.processes:
        rise = None if process.id in explained else _rise(job, process)
        if rise and process.id in creeping:
            rise = _before_creep(rise, rates[process])
        if rise:
            yield rise


def _leading_lines(rise: _Rise) -> list[Hashable]:
    lines = by_line(rise.sites)
    least_bytes = TIED_SHARE * max(lines.values(), default=0)
    ranked = sorted(lines, key=lines.__getitem__, reverse=True)
    return [line for line in ranked if line and lines[line] >= least_bytes]


def _cure(ending: str, sites: Sequence[ReportedSite]) -> str:
    caller = sites[0].caller if sites else None
    if not (caller and caller.line and ending in _CURES):
        return ""
    return _CURES[ending].format(line=f"{posixpath.basename(caller.file)}:{caller.line}")


def find(job: Job, explained: Collection[str], creeping: Collection[str]) -> Iterator[Finding]:
    to_come = {x.process: x.rate.still_to_come or 0 for x in _on_host(job)}
    groups: dict[tuple[str, Hashable], list[_Rise]] = defaultdict(list)
    for rise in _rises(job, explained, creeping):
        leading = _leading_lines(rise) or [rise.process.group]
        keys = [(rise.ending, line) for line in leading]
        groups[next((key for key in keys if key in groups), keys[0])].append(rise)
    for (ending, _), rises in groups.items():
        phrase, meaning = _ENDINGS[ending]
        first, top = [rise.first_bytes for rise in rises], [rise.top_bytes for rise in rises]
        shown = rises[-1:] if ending in ("recycled", "finished") else rises
        has_stopped = ending in ("stopped", "given back", "freed")
        ceiling_bytes = sum(_top_rss(rise) + to_come.get(rise.process, 0) for rise in rises)
        sites = report_sites((rise.process, with_pools(rise.sites)) for rise in shown)
        yield Finding(
            severity="note",
            kind="levelled-off",
            memory=rises[0].memory,
            processes=tuple(rise.process.id for rise in rises),
            growth_bytes=round(sum(top) - sum(first)),
            ceiling_bytes=round(ceiling_bytes) if has_stopped else None,
            summary=f"{name_processes([rise.process for rise in rises])} grew from "
            f"{size_phrase(first).removesuffix(' each')} to {size_phrase(top)} {phrase}.",
            advice=f"{meaning} {_cure(ending, sites)}".strip(),
            sites=sites,
        )


def _top_rss(rise: _Rise) -> float:
    rss = rise.process.rss
    return float(np.percentile(rss.high, TOP_PERCENTILE)) if len(rss) else rise.top_bytes
