"""Chooses the known cure for a finding, and the package whose releases are worth bisecting."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.holders import cures
from memwhy.holder import SAME_OBJECTS, SHARED, Holder, with_shares
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.runtimes.servers import declared_bound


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
        "declared": "".join(x.setting for x in map(declared_bound, processes) if x),
        "command": " ".join(word for process in processes for word in process.command),
    }


def _allocating_package(sites: Sequence[Site]) -> str | None:
    """Python code cannot lose a block. The extension that it called can, whichever library that
    had make the block."""
    calls = (takewhile(lambda frame: not frame.is_python, site.stack) for site in sites)
    packages = (frame.package for native in calls for frame in reversed([*native]))
    return next(filter(None, packages), None)


def _with_package(holder: Holder, sites: Sequence[Site]) -> Holder:
    if holder.state != "lost":
        return holder
    return replace(holder, package=_allocating_package(sites) or holder.package)


def suspect_package(finding: Finding) -> str | None:
    """A library is at fault only if it lost the blocks, or if its own container grows."""
    first = next(iter(finding.holders), Holder(state="unsure"))
    is_at_fault = first.state == "lost" or (first.state == "kept" and first.capacity is None)
    is_problem = finding.kind in ("leak", "fragmentation") and finding.severity == "problem"
    return first.package if is_problem and is_at_fault else None


def _advice(finding: Finding, facts: dict[str, str]) -> str:
    """The most particular cure wins. A server's own setting is better than the name of one of its
    tables, and an allocator's setting stays beside the cure for what pins its heap."""
    is_final = finding.kind == "filling-reserve" and bool(finding.advice)
    of_holder = _facts_of_holders(finding.holders) if finding.holders else {}
    if finding.kind != "filling-reserve":
        of_holder.pop("bound", None)
    is_own = of_holder and finding.kind != "levelled-off" and not is_final
    own = cures.advice_from(cures.OF_HOLDERS, facts | of_holder) if is_own else None
    if finding.kind == "fragmentation":
        return f"{finding.advice} {own or ''}".strip()
    of_server = cures.advice_from(cures.OF_LIBRARIES, facts | {"stack": ""})
    advice = of_server or own or cures.advice_from(cures.OF_LIBRARIES, facts) or finding.advice
    stopgap = None if of_holder else cures.advice_from(cures.STOPGAPS, facts)
    return f"{advice} {stopgap or ''}".strip()


def with_cure(job: Job, finding: Finding, sites: Sequence[Site] = ()) -> Finding:
    """`sites` are those of a growth, largest first."""
    holders = tuple(_with_package(holder, sites) for holder in finding.holders)
    finding = replace(finding, holders=holders)
    processes = map(job.recording.processes.__getitem__, finding.processes)
    # MPI keeps each datatype that it is not told to free, and is not at fault for that.
    if finding.kind == "leak" and (known := runtimes.advice_for(next(processes), sites)):
        return replace(finding, advice=known)
    advice = _advice(finding, _facts_of_finding(job, finding))
    return replace(finding, advice=advice, suspect_package=suspect_package(finding))


def describe(holders: Sequence[Holder], process_id: str) -> tuple[tuple[Holder, ...], str | None]:
    """The holders that `Inquiry.look` has returned, as a report has them, and their cure."""
    described = tuple(replace(each, processes=(process_id,)) for each in with_shares(holders))
    facts = _facts_of_holders(holders) if holders else {}
    return described, cures.advice_from(cures.OF_HOLDERS, facts) if facts else None
