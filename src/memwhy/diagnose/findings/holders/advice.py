"""Chooses the cure whose premise a finding meets, and names the packages that are involved."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from memwhy import runtimes
from memwhy.diagnose.accounting.holders import gaining_types
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.holders import cures, libraries, library_cures
from memwhy.diagnose.findings.holders.facts import UNKNOWN_HOLDER, Facts
from memwhy.holder import SAME_OBJECTS, Holder, Trait, with_shares
from memwhy.model.report import Finding
from memwhy.model.sites import Site


def facts_of(holders: Sequence[Holder]) -> Facts:
    seconds = takewhile(lambda each: SAME_OBJECTS in each.traits, holders[1:])
    second = next((each for each in seconds if each.capacity is None and each.path), None)
    return Facts(holder=next(iter(holders), UNKNOWN_HOLDER), second=second)


def _with_package(holder: Holder, sites: Sequence[Site]) -> Holder:
    """A lost Python object may say whose it is. Any other block is that of its allocating call."""
    if holder.state != "lost" or (holder.package and Trait.PYTHON in holder.traits):
        return holder
    return replace(holder, package=next(libraries.native_packages(sites), holder.package))


def _advice(finding: Finding, facts: Facts) -> str:
    """An allocator's setting stays beside the cure for what pins its heap."""
    is_final = finding.kind == "filling-reserve" and bool(finding.advice)
    fitting = library_cures.OF_NOTEBOOKS if finding.kind == "levelled-off" else cures.OF_HOLDERS
    own = None if is_final else cures.advice_from(fitting, facts)
    if finding.kind == "fragmentation":
        return f"{finding.advice} {own or ''}".strip()
    of_server = cures.advice_from(library_cures.OF_SERVERS, facts)
    advice = of_server or own or cures.advice_from(library_cures.OF_SITES, facts) or finding.advice
    is_named = facts.holder.state != "unsure"
    stopgap = None if is_named else cures.advice_from(library_cures.STOPGAPS, facts)
    return f"{advice} {stopgap or ''}".strip()


def with_cure(job: Job, finding: Finding, sites: Sequence[Site] = ()) -> Finding:
    """`sites` are those of a growth, largest first."""
    holders = tuple(_with_package(holder, sites) for holder in finding.holders)
    process = job.recording.processes[finding.processes[0]] if finding.processes else None
    finding, facts = replace(finding, holders=holders), facts_of(holders)
    is_growth = process is not None and finding.kind in ("leak", "fragmentation")
    if process and is_growth:
        # A library that keeps the handles or the programs that it was asked for is not at fault.
        if finding.kind == "leak" and (known := runtimes.advice_for(process, sites)):
            return replace(finding, advice=known)
        is_users = cures.is_users_to_cure(replace(facts, finding=finding))
        is_in_container = facts.holder.entries is not None
        finding = replace(
            finding,
            libraries=()
            if is_users or finding.memory == "gpu"
            else libraries.involved(facts.holder, sites, process),
            types=() if is_in_container or facts.holder.state == "lost" else gaining_types(process),
        )
    is_at_fault = is_growth and facts.holder.state == "lost" and finding.severity == "problem"
    facts = replace(facts, finding=finding, process=process, libraries=finding.libraries)
    suspect = facts.holder.package if is_at_fault else None
    return replace(finding, advice=_advice(finding, facts), suspect_package=suspect)


def describe(holders: Sequence[Holder], process_id: str) -> tuple[tuple[Holder, ...], str | None]:
    """The holders that `Inquiry.look` has returned, as a report has them, and their cure."""
    described = tuple(replace(each, processes=(process_id,)) for each in with_shares(holders))
    return described, cures.advice_from(cures.OF_HOLDERS, facts_of(holders))
