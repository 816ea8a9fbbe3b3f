"""Chooses a finding's cure from `cures` and `library_cures`, and names suspect packages."""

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
    """Return the facts about the first holder, with any unbounded holder of the same objects."""
    co_holders = takewhile(lambda each: SAME_OBJECTS in each.traits, holders[1:])
    second = next((each for each in co_holders if each.capacity is None and each.path), None)
    return Facts(holder=next(iter(holders), UNKNOWN_HOLDER), second=second)


def _with_package(holder: Holder, sites: Sequence[Site]) -> Holder:
    """Return the holder with the package to blame, if its blocks are lost.

    A lost Python object may already name its package. Any other lost block is blamed on the native
    package in the stack that allocated it.
    """
    if holder.state != "lost" or (holder.package and Trait.PYTHON in holder.traits):
        return holder
    return replace(holder, package=next(libraries.native_packages(sites), holder.package))


def _advice(finding: Finding, facts: Facts) -> str:
    """Return the most specific advice: a server's, a holder's, a site's, or the finding's own.

    For fragmentation the allocator's setting stays, beside the cure for what pins the heap.
    """
    has_final_advice = finding.kind == "filling-reserve" and bool(finding.advice)
    table = library_cures.NOTEBOOK_CURES if finding.kind == "levelled-off" else cures.OF_HOLDERS
    holder_cure = None if has_final_advice else cures.advice_from(table, facts)
    if finding.kind == "fragmentation":
        return f"{finding.advice} {holder_cure or ''}".strip()
    server_cure = cures.advice_from(library_cures.SERVER_CURES, facts)
    advice = (
        server_cure
        or holder_cure
        or cures.advice_from(library_cures.SITE_CURES, facts)
        or finding.advice
    )
    has_known_holder = facts.holder.state != "unsure"
    stopgap = None if has_known_holder else cures.advice_from(library_cures.STOPGAPS, facts)
    return f"{advice} {stopgap or ''}".strip()


def with_cure(job: Job, finding: Finding, sites: Sequence[Site] = ()) -> Finding:
    """Return the finding with its best advice, and the packages and types that are involved.

    `sites` are the allocation sites of the growth, largest first.
    """
    holders = tuple(_with_package(holder, sites) for holder in finding.holders)
    process = job.recording.processes[finding.processes[0]] if finding.processes else None
    finding, facts = replace(finding, holders=holders), facts_of(holders)
    is_growth = process is not None and finding.kind in ("leak", "fragmentation")
    if process and is_growth:
        # A library that keeps handles or compiled programs because it was asked to is not at fault,
        # so no package is named.
        if finding.kind == "leak" and (runtime_advice := runtimes.advice_for(process, sites)):
            return replace(finding, advice=runtime_advice)
        is_fixable_by_user = cures.is_fixable_by_user(replace(facts, finding=finding))
        is_in_container = facts.holder.entries is not None
        finding = replace(
            finding,
            libraries=()
            if is_fixable_by_user or finding.memory == "gpu"
            else libraries.involved(facts.holder, sites, process),
            types=() if is_in_container or facts.holder.state == "lost" else gaining_types(process),
        )
    is_at_fault = is_growth and facts.holder.state == "lost" and finding.severity == "problem"
    facts = replace(facts, finding=finding, process=process, libraries=finding.libraries)
    suspect = facts.holder.package if is_at_fault else None
    return replace(finding, advice=_advice(finding, facts), suspect_package=suspect)


def describe_holders(
    holders: Sequence[Holder], process_id: str
) -> tuple[tuple[Holder, ...], str | None]:
    """Return the holders from one inspection of a live heap, with their shares, and their cure.

    This is for callers that have no finding, such as the pytest plugin.
    """
    described = tuple(replace(each, processes=(process_id,)) for each in with_shares(holders))
    return described, cures.advice_from(cures.OF_HOLDERS, facts_of(holders))
