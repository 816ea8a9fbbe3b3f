"""Puts holders and their cure into a finding."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from memwhy import runtimes
from memwhy.diagnose.accounting.growth import Cause
from memwhy.diagnose.accounting.holders import key_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.lines import MAIN_SHARE
from memwhy.diagnose.findings.growth.common import largest_sites
from memwhy.diagnose.findings.holders import bounded, choice, counted, cures
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.holder import SAME_OBJECTS, SHARED, Holder, with_shares
from memwhy.model.report import Finding, ReportedSite

_GROWING = ("leak", UNSETTLED)
_WALKED = (*_GROWING, "out-of-memory", "levelled-off")
# Other extensions make their results with these, so a leak that only starts here is the caller's.
_MAKERS_FOR_OTHERS = ("numpy",)


def _facts_of_holders(holders: Sequence[Holder]) -> dict[str, str]:
    holder, *others = holders
    if holder.state == "unsure":
        return {}
    seconds = takewhile(lambda each: SAME_OBJECTS in each.traits, others)
    has_room = holder.capacity is not None and holder.entries != holder.capacity
    no_gc = (f"`{each.removeprefix('no-gc:')}`" for each in holder.traits if "no-gc:" in each)
    return {
        "state": holder.state,
        "name": "".join(holder.path[:1]),
        "second": next(("".join(each.path[:1]) for each in seconds if each.capacity is None), ""),
        "container": holder.container_type or "",
        "types": " ".join(holder.types),
        "traits": " ".join(holder.traits),
        "package": holder.package or "",
        "inferred": "yes" * holder.is_capacity_inferred,
        "removals": "yes" * bool(holder.has_removals),
        "capacity": str(holder.capacity or ""),
        "bound": "bounded" if has_room and SHARED not in holder.traits else "",
        "object": holder.object_type or "",
        "python": "yes" * ("python" in holder.traits),
        "hidden": next(no_gc, "native code" * ("native" in holder.traits)),
    }


def _facts_of_finding(job: Job, finding: Finding) -> dict[str, str]:
    stack = finding.sites[0].stack if finding.sites else ()
    processes = [job.recording.processes[id_] for id_ in finding.processes[:1]]
    return {
        "kind": finding.kind,
        "stack": "\n".join(f"{each.file or each.library} {each.function}" for each in stack),
        "group": "".join(process.group for process in processes),
        "command": " ".join(word for process in processes for word in process.command),
    }


def _loser_at(site: ReportedSite, job: Job, finding: Finding) -> str | None:
    """The package whose native code allocated lost blocks. Python code cannot lose any."""
    frames = {
        frame.library: frame.package
        for id_ in finding.processes
        for each in job.recording.processes[id_].sites.sites
        for frame in each.stack
        if frame.library and frame.package
    }
    packages = [frames[each.library] for each in site.stack if each.library in frames]
    return next((each for each in packages if each not in _MAKERS_FOR_OTHERS), site.package)


def _with_loser(job: Job, finding: Finding, holder: Holder) -> Holder:
    if holder.state != "lost" or not finding.sites:
        return holder
    # A C method is mostly looked up by its own library, whoever made the object that it pins.
    is_method = holder.path[:1] == ("builtin_function_or_method",)
    if (
        is_method
        and holder.package
        and any(site.package == holder.package for site in finding.sites)
    ):
        return holder
    losers = (_loser_at(site, job, finding) for site in finding.sites[:2])
    return replace(holder, package=next(filter(None, losers), holder.package))


def _with_advice(finding: Finding, advice: str | None) -> Finding:
    """Its own advice says what would settle a doubt, or how to get the line of lost blocks."""
    if not advice:
        return finding
    if finding.kind == "leak" and finding.severity == "note":
        return replace(finding, advice=f"{finding.advice} {advice}")
    is_lost = bool(finding.holders) and finding.holders[0].state == "lost"
    is_open = finding.kind == UNSETTLED or (is_lost and not finding.sites)
    return replace(finding, advice=advice + f" {finding.advice}" * is_open)


def _seen(job: Job, finding: Finding) -> list[choice.Seen]:
    if finding.kind not in _WALKED or finding.memory != "heap" or not finding.processes:
        return []
    rate = (finding.bytes_per_second or 0) / len(finding.processes)
    if finding.sites and finding.growth_bytes and finding.unexplained_bytes:  # free space has none
        rate *= max(MINOR_SHARE, 1 - finding.unexplained_bytes / finding.growth_bytes)
    processes = [job.recording.processes[id_] for id_ in finding.processes]
    # A runtime's own buffers are held from its collected heap, which the walk cannot read.
    buffers = (heap for each in processes for heap in ledger_of(each).heaps if heap.is_malloced)
    if sum(heap.resident.peak for heap in buffers) > MAIN_SHARE * (finding.growth_bytes or 0):
        return []
    seen = [s for each in processes if (s := choice.seen_in(each, finding.began_seconds, rate))]
    if finding.kind == "levelled-off":  # garbage that has been collected since is no news
        least_bytes = MAIN_SHARE * (finding.growth_bytes or 0) / len(finding.processes)
        kept = (each for each in seen if each.holders[0].entries is not None)
        return [s for s in kept if s.holders[0].rate * s.process.end_s >= least_bytes]
    return [each for each in seen if each.holders[0].state != "unsure"] or seen


def suspect_package(finding: Finding) -> str | None:
    """A library is at fault only if it lost the blocks, or if its own container grows."""
    is_leak = finding.kind == "leak" and finding.severity == "problem"
    holder = next(iter(finding.holders), None) if is_leak else None
    if holder and (holder.state == "lost" or (holder.state == "kept" and holder.capacity is None)):
        return holder.package
    return None


def _is_runtimes_own(job: Job, finding: Finding) -> bool:
    """MPI keeps each datatype that it is not told to free, and is not at fault for that."""
    growths = (each for each in job.growths(Cause.SITES) if each.process.id in finding.processes)
    return any(runtimes.advice_for(each.process, largest_sites(each)) for each in growths)


def _attached(job: Job, finding: Finding, seen: Sequence[choice.Seen]) -> Finding:
    facts = _facts_of_finding(job, finding)
    found = [_with_loser(job, finding, holder) for holder in choice.merged(seen)]
    if found:  # else a runtime may have named its own
        finding = replace(finding, holders=tuple(found))
    if finding.kind in _GROWING and _is_runtimes_own(job, finding):
        return finding
    of_holder = _facts_of_holders(found) if found else {}
    if finding.kind != "filling-reserve":
        of_holder.pop("bound", None)
    own = cures.advice_from(cures.OF_HOLDERS, facts | of_holder) if of_holder else None
    known = cures.advice_from(cures.OF_LIBRARIES, facts)
    # A server's own setting is a better cure than the name of one of its tables.
    is_server = cures.advice_from(cures.OF_LIBRARIES, facts | {"stack": ""})
    is_settled = finding.kind == "levelled-off"
    finding = _with_advice(finding, known if is_server or is_settled else own or known)
    stopgap = None if of_holder else cures.advice_from(cures.STOPGAPS, facts)
    advice = f"{finding.advice} {stopgap}" if stopgap else finding.advice
    return replace(finding, advice=advice, suspect_package=suspect_package(finding))


def with_holders(job: Job, finding: Finding) -> list[Finding]:
    """Any finding, with its holders if it has some, and with the cure that is known for it. It
    becomes two if a bounded container explains only part of its growth."""
    seen = _seen(job, finding)
    may_split = finding.kind in _GROWING and not _is_runtimes_own(job, finding)
    parts = bounded.split(job, finding, seen) if may_split else [(finding, seen)]
    return [_attached(job, *part) for part in parts]


def with_counted(job: Job, findings: Sequence[Finding]) -> list[Finding]:
    """Adds the leaks that only counts show. Counts are surer than sizes, so such a problem takes
    the place of the notes on its process's growth."""
    found = list(findings)
    for finding, seen in counted.find(job):
        ids, key = set(finding.processes), key_of(seen[0].holders[0])
        own = [x for x in findings if ids.intersection(x.processes) and x.kind in _WALKED]
        is_told = any(key in map(key_of, each.holders) for each in own)
        if any(each.severity == "problem" and each.memory == "heap" for each in own):
            continue
        if finding.severity == "problem":
            outdone = [x for x in own if x.memory == "heap" and ids.issuperset(x.processes)]
            found = [each for each in found if each not in outdone]
        if finding.severity == "problem" or not is_told:
            found.append(_attached(job, finding, seen))
    return found


def describe(holders: Sequence[Holder], process_id: str) -> tuple[tuple[Holder, ...], str | None]:
    """The holders that `Inquiry.look` has returned, as a report has them, and their cure."""
    described = tuple(replace(each, processes=(process_id,)) for each in with_shares(holders))
    facts = _facts_of_holders(holders) if holders else {}
    return described, cures.advice_from(cures.OF_HOLDERS, facts) if facts else None
