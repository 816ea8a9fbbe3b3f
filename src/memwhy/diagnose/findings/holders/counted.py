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
from memwhy.holder import STATIC_TABLE, Holder
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import DAY_S

# A pace is steady if its later part is at least this share of its earlier part.
STEADY_SHARE = 0.6
# The readings of a length, or else the walks, must reach into this last part of the process's life.
READ_SHARE, WALKED_SHARE, SLACK_S = 0.1, 0.5, 3
# Until it has lasted this long, it may be a service that is warming up.
LASTING_S = 30
# It is worth a note if a day, or the time that its scheduler leaves it, would add this share.
NOTABLE_SHARE = 0.1


class _Evidence(NamedTuple):
    rate: float
    start_s: float
    end_s: float


class _Counted(NamedTuple):
    seen: Seen  # with this holder alone, at its rate over all the evidence
    start_s: float
    end_s: float

    @property
    def holder(self) -> Holder:
        return self.seen.holders[0]


def _by_entries(holder: Holder, walks: Sequence[Walk], entries: Series) -> _Evidence | None:
    """If its length went on rising as it did at the last of the walks that found it."""
    at_walk = holder.entries_per_second or 0
    start_s, end_s = float(entries.start_s[0]), float(entries.start_s[-1])
    first, middle, last = np.interp(np.linspace(start_s, end_s, 3), entries.start_s, entries.low)
    if not (at_walk > 0 and last - middle >= STEADY_SHARE * (middle - first) > 0):
        return None
    pace = (last - first) / (end_s - start_s)
    # Under the same name there may have been another container before.
    own = next((each for each in walks if each.answered_s >= start_s - SLACK_S), walks[-1])
    evidence = _Evidence(holder.rate * pace / at_walk, own.start_s, end_s)
    return evidence if pace >= STEADY_SHARE * at_walk else None


def _by_walks(key: Hashable, walks: Sequence[Walk]) -> _Evidence | None:
    """For a holder with no length: the last walks in a row must have found it, at a like pace."""
    absent = [index for index, each in enumerate(walks) if not each.holder(key)]
    run = walks[max(absent, default=-1) + 1 :]
    rates = [holder.rate for walk in run if (holder := walk.holder(key))]
    if len(rates) < 2 or min(rates[-2:]) < STEADY_SHARE * max(rates[-2:]):
        return None
    rate = np.average(rates, weights=[walk.end_s - walk.start_s for walk in run])
    return _Evidence(float(rate), run[0].start_s, run[-1].end_s)


def _counted(process: Process) -> Iterator[_Counted]:
    """Garbage in cycles comes and goes with the collector, and a bound ends a growth."""
    walks, life_s = walks_of(process), process.end_s - process.start_s
    found = {key_of(holder): (holder, walk) for walk in walks for holder in walk.holders}
    for key, (holder, walk) in found.items():
        is_bounded = holder.capacity is not None or STATIC_TABLE in holder.traits
        if holder.state not in ("kept", "lost") or is_bounded:
            continue
        if len(entries := walk.entries[key].entries if key in walk.entries else Series()):
            evidence = _by_entries(holder, [each for each in walks if each.holder(key)], entries)
            # Its readings stop when it is freed or replaced.
            is_recent = process.end_s - entries.end_s[-1] < max(SLACK_S, READ_SHARE * life_s)
        else:
            evidence = _by_walks(key, walks)
            is_recent = process.end_s - walk.end_s < WALKED_SHARE * life_s
        if evidence and is_recent:
            steady = replace(holder, bytes_per_second=evidence.rate)
            yield _Counted(Seen(process, walk, [steady], evidence.rate), *evidence[1:])


def _sites(counted: _Counted) -> dict[Site, float]:
    """What its lines had allocated by the walk, carried on to the end of the evidence."""
    walk = counted.seen.walk
    factor = (counted.end_s - counted.start_s) / (walk.end_s - counted.start_s)
    return {x: size * factor for x, size in walk.sites.get(key_of(counted.holder), {}).items()}


def _finding(job: Job, counts: Sequence[_Counted]) -> Finding | None:
    processes = [each.seen.process for each in counts]
    rate, first = sum(each.seen.rate for each in counts), counts[0]
    size_bytes = job.peaks[processes[0].host].size_bytes or processes[0].peak_rss_bytes
    ceiling = job.tightest(processes[0].host, first.end_s, processes)
    room_bytes = ceiling.room_at(first.end_s) if ceiling else np.inf
    ahead_bytes = rate * min(DAY_S, job.time_left_s(processes[0], first.end_s))
    if ahead_bytes < NOTABLE_SHARE * size_bytes:
        return None
    is_sure = first.end_s - first.start_s >= LASTING_S and not first.holder.has_removals
    is_problem = is_sure and ahead_bytes >= min(size_bytes, room_bytes)
    gains = "gains" if len(processes) == 1 else "gain"
    summary = f"{name_processes(processes, with_pid=True)} {gains} {pace_phrase(job, rate, 'heap')}"
    doubt = "At this pace it does no harm for now." if is_sure else "It may yet level off."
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
        # One that ends by itself has shown all that it needs.
        is_cut_short = process.signal is not None or job.host_of(process).stopped_s is not None
        if (is_cut_short or not process.has_ended) and not is_bounded_by_its_life(job, process):
            for counted in _counted(process):
                by_holder[process.host, key_of(counted.holder)].append(counted)
    for counts in sorted(by_holder.values(), key=lambda x: -sum(each.seen.rate for each in x)):
        if finding := _finding(job, counts):
            yield finding, [each.seen for each in counts]
