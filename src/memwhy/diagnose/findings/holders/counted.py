"""`leak` by counts: a holder gains steadily, however little that shows in its process's size."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.holders import Walk, key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.holders.choice import Seen
from memwhy.diagnose.findings.next_steps import way_to_stacks
from memwhy.holder import Holder
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import DAY_S

# A pace is steady if its later part is at least this share of its earlier part.
STEADY_SHARE = 0.6
# The evidence must reach into this last part of the process's life.
RECENT_SHARE = 0.4
# Until it has lasted this long, it may be a service that is warming up.
LASTING_S = 30
# It is worth a note if a day would add this share of the job.
NOTABLE_SHARE = 0.1


class _Counted(NamedTuple):
    seen: Seen  # with this holder alone, at its rate over all the evidence
    start_s: float
    end_s: float

    @property
    def holder(self) -> Holder:
        return self.seen.holders[0]


def _pace_by_entries(holder: Holder, walk: Walk, entries: Series) -> tuple[float, float] | None:
    """Its rate, and until when it was read, if its length went on rising as it did at the walk."""
    at_walk = holder.entries_per_second or 0
    end_s = float(entries.start_s[-1])
    middle_s = (float(entries.start_s[0]) + end_s) / 2
    first, middle, last = np.interp(
        (entries.start_s[0], middle_s, end_s), entries.start_s, entries.low
    )
    if not (
        at_walk > 0 and end_s > middle_s and last - middle >= STEADY_SHARE * (middle - first) > 0
    ):
        return None
    pace = (last - first) / (2 * (end_s - middle_s))
    return (holder.rate * pace / at_walk, end_s) if pace >= STEADY_SHARE * at_walk else None


def _pace_by_walks(key: Hashable, walks: Sequence[Walk]) -> tuple[float, float] | None:
    """The same for a holder with no length, which several walks in a row must have found."""
    rates = [holder.rate for walk in walks if (holder := walk.holder(key))]
    is_steady = len(rates) > 1 and min(rates[-2:]) >= STEADY_SHARE * max(rates[-2:])
    spans_s = [walk.end_s - walk.start_s for walk in walks]
    return (float(np.average(rates, weights=spans_s)), walks[-1].end_s) if is_steady else None


def _counted(process: Process) -> Iterator[_Counted]:
    """Garbage in cycles comes and goes with the collector, and a bound ends a growth."""
    walks = walks_of(process)
    found = {key_of(holder): (holder, walk) for walk in walks for holder in walk.holders}
    for key, (holder, walk) in found.items():
        if holder.state not in ("kept", "lost") or holder.capacity is not None:
            continue
        if len(entries := walk.entries[key].entries if key in walk.entries else Series()):
            run = [each for each in walks if each.holder(key)]
            pace = _pace_by_entries(holder, walk, entries)
        else:
            absent = [index for index, each in enumerate(walks) if not each.holder(key)]
            run = walks[max(absent, default=-1) + 1 :]
            pace = _pace_by_walks(key, run) if run else None
        if pace and process.end_s - pace[1] < RECENT_SHARE * (process.end_s - process.start_s):
            steady = replace(holder, bytes_per_second=pace[0])
            yield _Counted(Seen(process, walk, [steady], pace[0]), run[0].start_s, pace[1])


def _sites(counted: _Counted) -> dict[Site, float]:
    """What its lines had allocated by the walk, carried on to the end of the evidence."""
    walk = counted.seen.walk
    factor = (counted.end_s - counted.start_s) / (walk.end_s - counted.start_s)
    return {x: size * factor for x, size in walk.sites.get(key_of(counted.holder), {}).items()}


def _finding(job: Job, counts: Sequence[_Counted]) -> Finding | None:
    """A job that ends by itself has shown all that it needs, so only one that runs on can leak."""
    processes = [each.seen.process for each in counts]
    rate, first = sum(each.seen.rate for each in counts), counts[0]
    size_bytes = job.peaks[processes[0].host].size_bytes or processes[0].peak_rss_bytes
    ceiling = job.tightest(processes[0].host, first.end_s, processes)
    room_bytes = ceiling.room_at(first.end_s) if ceiling else np.inf
    if all(map(job.has_succeeded, processes)) or rate * DAY_S < NOTABLE_SHARE * size_bytes:
        return None
    is_sure = first.end_s - first.start_s >= LASTING_S and not first.holder.has_removals
    is_problem = is_sure and rate * DAY_S >= min(size_bytes, room_bytes)
    gains = "gains" if len(processes) == 1 else "gain"
    summary = f"{name_processes(processes, with_pid=True)} {gains} {pace_phrase(job, rate, 'heap')}"
    doubt = "At this pace it does no harm for a day." if is_sure else "It may yet level off."
    growth_bytes = sum(each.seen.rate * (each.end_s - each.start_s) for each in counts)
    return Finding(
        severity="problem" if is_problem else "note",
        kind="leak",
        memory="heap",
        processes=tuple(process.id for process in processes),
        began_seconds=min(each.start_s for each in counts),
        growth_bytes=round(growth_bytes),
        bytes_per_second=rate,
        limit=ceiling.limit.id if ceiling else None,
        seconds_to_limit=room_bytes / rate if ceiling else None,
        summary=summary + " between them" * (len(processes) > 1) + ".",
        advice=f"To get its line, {way_to_stacks(job, processes[0])}." if is_problem else doubt,
        sites=report_sites((each.seen.process, _sites(each)) for each in counts),
    )


def find(job: Job) -> Iterator[tuple[Finding, Sequence[Seen]]]:
    by_holder = defaultdict(list)
    for process in job.processes:
        if not is_bounded_by_its_life(job, process):
            for counted in _counted(process):
                by_holder[process.host, key_of(counted.holder)].append(counted)
    for counts in sorted(by_holder.values(), key=lambda x: -sum(each.seen.rate for each in x)):
        if finding := _finding(job, counts):
            yield finding, [each.seen for each in counts]
