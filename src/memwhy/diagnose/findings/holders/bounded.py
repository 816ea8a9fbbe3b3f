"""A container with a capacity is no leak, and is a problem only if a limit comes first.

Its capacity excuses only the bytes that it alone keeps. What else grows is judged by itself.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.growth import Cause, Growth
from memwhy.diagnose.accounting.holders import key_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import describe, gain_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.findings.holders.choice import Seen, merged
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.holder import SHARED, Holder
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import format_size

# A walk's rate and the process's differ by up to this share, even where one holder has it all.
UNNAMED_TOLERANCE = 0.15
# A process that is this much above its ceiling already has shown it to be wrong.
OVERSHOOT_FACTOR = 1.15

# A finding, and the walks' holders of the growth that it is about.
Part = tuple[Finding, Sequence[Seen]]


def _has_room(holder: Holder) -> bool:
    """Whether its container has a capacity, and is on its way there."""
    if holder.capacity is None or holder.entries is None:
        return False
    return (holder.entries_per_second or 0) > 0


def _is_filling(holder: Holder) -> bool:
    return _has_room(holder) and SHARED not in holder.traits


def _filling(seen: Seen) -> Seen:
    holders = [holder for holder in seen.holders if _is_filling(holder)]
    return seen._replace(holders=holders, rate=sum(holder.rate for holder in holders))


def _rest(seen: Seen) -> Seen:
    """The other holders. Their rate includes what no holder explains, unless that is noise."""
    holders = [holder for holder in seen.holders if not _is_filling(holder)]
    named = [holder for holder in holders if holder.state != "unsure"]
    named_rate = sum(holder.rate for holder in named)
    unnamed_rate = seen.whole_rate - _filling(seen).rate - named_rate
    if unnamed_rate <= UNNAMED_TOLERANCE * seen.whole_rate:
        return seen._replace(holders=named, rate=named_rate)
    return seen._replace(holders=holders, rate=named_rate + unnamed_rate)


def _ceiling_bytes(filling: Seen) -> float:
    """The process's size once these containers are full."""
    size_bytes = filling.process.rss.at(filling.time_s)
    for holder in filling.holders:
        entry_bytes = holder.rate / (holder.entries_per_second or 1)
        size_bytes += ((holder.capacity or 0) - (holder.entries or 0)) * entry_bytes
    return size_bytes


def _has_ceiling(seen: Seen) -> bool:
    """Whether a container is filling, and the process has not outgrown what that would explain."""
    rss, filling = seen.process.rss, _filling(seen)
    if not (filling.holders and len(rss)):
        return False
    others_bytes = _rest(seen).rate * max(0.0, float(rss.start_s[-1]) - seen.time_s)
    return bool(rss.low[-1] - others_bytes <= OVERSHOOT_FACTOR * _ceiling_bytes(filling))


def _own_shares(filling: Sequence[Seen]) -> dict[Hashable, float]:
    """Of each line's blocks that any holder keeps, the share that these containers do."""
    own: list[Mapping[Site, float]] = []
    every: list[Mapping[Site, float]] = []
    for seen in filling:
        own += (seen.walk.sites.get(key_of(holder), {}) for holder in seen.holders)
        every += seen.walk.sites.values()
    own_lines, lines = (
        sum((Counter(by_line(x)) for x in each), Counter()) for each in (own, every)
    )
    return {line: own_lines[line] / size for line, size in lines.items()} if own_lines else {}


def _portion(growth: Growth, share: float, sites: Mapping[Site, float]) -> Growth:
    unexplained_bytes = growth.unexplained_bytes
    return replace(
        growth,
        trend=growth.trend.scaled(share),
        share=growth.share * share,
        sites={site: size for site, size in sites.items() if size > 0},
        unexplained_bytes=unexplained_bytes and unexplained_bytes * share,
    )


def _divided(
    growth: Growth, rest_share: float, own_shares: Mapping[Hashable, float]
) -> tuple[Growth, Growth]:
    """The containers' part of a growth, and the rest. If the walk recorded no lines, the largest
    line goes to the part that has most of the growth."""
    lines = by_line(growth.sites)
    if not own_shares and len(lines) > 1:
        largest = max(lines, key=lines.__getitem__)
        own_shares = {line: (line == largest) == (rest_share < 1 / 2) for line in lines}
    usual = 0 if own_shares else 1 - rest_share
    own = {x: size * own_shares.get(line_of(x), usual) for x, size in growth.sites.items()}
    rest = {site: size - own[site] for site, size in growth.sites.items()}
    return _portion(growth, 1 - rest_share, own), _portion(growth, rest_share, rest)


def _as_filling(job: Job, finding: Finding, seen: Sequence[Seen], is_alone: bool) -> Finding:
    each_bytes = sum(_ceiling_bytes(each) for each in seen) / len(seen)
    processes = [job.recording.processes[id_] for id_ in finding.processes]
    time_s, reached = seen[0].time_s, None
    for host in {process.host for process in processes}:
        there = [process for process in processes if process.host == host]
        to_come = sum(max(0, each_bytes - process.rss.at(time_s)) for process in there)
        if (limit := job.tightest(host, time_s, there)) and to_come >= limit.room_at(time_s):
            reached = limit.limit.id
    holder = merged(seen)[0]
    each = " each" if len(processes) > 1 else ""
    limit_words = "what seems to be its limit" if holder.is_capacity_inferred else "its limit"
    apart = "" if is_alone else ", leaving other growth aside"
    return replace(
        finding,
        kind="filling-reserve",
        severity="problem" if reached else "note",
        ceiling_bytes=round(each_bytes * len(processes)),
        limit=(finding.limit or reached) if reached else None,
        seconds_to_limit=finding.seconds_to_limit if reached else None,
        summary=f"{name_processes(processes, with_pid=True)} will grow to about "
        f"{format_size(each_bytes)}{each}{apart}, as `{holder.path[0]}` fills to {limit_words} of "
        f"{holder.capacity:,} entries.",
    )


def _doubt(rest: Sequence[Seen]) -> tuple[str, str] | None:
    """Why the growth beside or inside a bounded container is not surely a leak."""
    named = [holder for each in rest for holder in each.holders if holder.state != "unsure"]
    if not named:
        return (
            "beside a container that is filling up to its limit",
            "It may end when that container is full: {} to see.",
        )
    if _has_room(max(named, key=lambda holder: holder.rate)):
        return (
            "in a container with a limit, whose entries have other references too",
            "It is a leak if it goes on once the container is full: {} to see.",
        )
    return None


def _judged(
    job: Job, whole: Finding, growths: Sequence[Growth], rest: Sequence[Seen]
) -> Iterator[Part]:
    summary = f"{gain_phrase(job, growths, 'heap')}."
    finding = describe(
        job, growths, kind="leak", memory="heap", summary=summary, advice=whole.advice
    )
    for judged in judge(job, growths, finding, _doubt(rest)):
        # What left the whole growth unsettled holds for a part of it too.
        is_surer = whole.kind == UNSETTLED and judged.severity == "problem"
        yield (whole if is_surer else judged), rest


def split(job: Job, finding: Finding, seen: Sequence[Seen]) -> list[Part]:
    """The finding for the bounded containers that are filling, and one for any other growth."""
    ids = set(finding.processes)
    growths = [g for g in job.growths(Cause.SITES, Cause.UNEXPLAINED) if g.process.id in ids]
    if not (seen and all(map(_has_ceiling, seen))):
        is_shared = seen and all(SHARED in each.holders[0].traits for each in seen)
        return (
            list(_judged(job, finding, growths, seen))
            if is_shared and growths
            else [(finding, seen)]
        )
    filling, rest = [_filling(each) for each in seen], [_rest(each) for each in seen]
    rest_rate = sum(each.rate for each in rest)
    if not rest_rate:
        return [(_as_filling(job, finding, filling, is_alone=True), seen)]
    if not growths:
        return [(finding, seen)]
    rest_share = rest_rate / (rest_rate + sum(each.rate for each in filling))
    own_shares = _own_shares(filling)
    own, others = zip(
        *(_divided(growth, rest_share, own_shares) for growth in growths), strict=True
    )
    parts = list(_judged(job, finding, others, rest))
    note = describe(job, own, kind=finding.kind, memory="heap", summary="", advice=finding.advice)
    note = replace(note, limit=finding.limit, seconds_to_limit=finding.seconds_to_limit)
    return [*parts, (_as_filling(job, note, filling, is_alone=not parts), filling)]
