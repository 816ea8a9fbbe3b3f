"""Builds the `leak` finding for a heap: live blocks pile up, or unexplained private memory does."""

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import FREE_HEAP, ledger_of, package_of
from memwhy.diagnose.accounting.pools import cure_for
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.accounts.private import MALLOC_REGIONS, is_in_malloc, is_traced_during
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding, with_unexplained
from memwhy.diagnose.findings.next_steps import UNSETTLED, way_to_stacks
from memwhy.diagnose.judge import JudgedCause
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.report import Finding

_UNTRACED_ADVICE = (
    "It comes from raw system calls, from an allocator that bypasses libc, or from writes to a "
    "private file mapping. `strace -f -k -e trace=mmap,brk` shows who maps it."
)


def _advice(job: Job, account: Account) -> str:
    """Return the advice that the largest site suggests. A known holder's cure replaces it later."""
    site = next(iter(account.largest_sites), None)
    if site is None:
        return f"To get its line, {way_to_stacks(job, account.process)}."
    if site.kind == "pool" and (name := site.name):
        return f"{name} takes this from a pool of its own, so it has no line. {cure_for(name)}"
    if site.is_inferred:
        name = package_of(site) or "A library"
        return f"{name} takes this from a pool of its own. {cure_for(name)}"
    is_one_block = is_majority(site.block_bytes or 0, account.sites[site])
    if is_one_block and site.kind in ("mapping", "reservation"):
        return (
            "This maps one large range, which then fills. If it is the pool of an allocator, the "
            "growth is that of whichever code uses the allocator."
        )
    if is_one_block:
        return (
            "This line makes one value larger and larger, as `+=` or a `concat` in a loop does. "
            "Write it out and start a new one now and then, or keep only its latest part."
        )
    if site.is_python:
        return (
            "What this line makes is never let go. Look for a list, dict or cache with no bound "
            "that it is put into, in your code or in a library that you pass it to."
        )
    return "What is allocated here is never freed. Free it where its last user is done with it."


def _finding(job: Job, cause: JudgedCause, kind: str, summary: str, advice: str) -> Finding:
    """Return the finding. Growth that is no problem is a plain `leak`, with no need of advice."""
    if cause.decision.severity != "problem":
        kind, advice = "leak", ""
    finding = growth_finding(job, cause, kind=kind, summary=summary, advice=advice)
    return with_unexplained(finding, cause)


def traced_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for growth that the tracer or a heap walk accounts for."""
    first = cause.accounts[0]
    summary = f"{gain_phrase(job, cause.accounts, 'heap')}."
    if first.pinned_share:
        summary += f" {first.pinned_share:.0%} of that is free space, which the leaked blocks pin."
    if first.carried_s:
        summary += " Each restart hides the leak for a while."
    return _finding(job, cause, "leak", summary, _advice(job, first))


def one_time_work_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for imports, compilation or a script's stages.

    Work that runs only once is not a leak, even where it reaches a limit.
    """
    summary = f"{gain_phrase(job, cause.accounts, 'heap')}."
    advice = "" if cause.decision.doubt else "It ends by itself: allow for it in the job's limit."
    return growth_finding(job, cause, kind=UNSETTLED, summary=summary, advice=advice)


def unexplained_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for private memory that grows with no site to account for it.

    The advice depends on why there is none: the process was not traced, or it bypasses the traced
    calls. With no figure for malloc's free space, growth there may be fragmentation.
    """
    first, pasted = cause.accounts[0], job.recording.pasted
    process, region = first.process, first.owner or ""
    where = f", in {MALLOC_REGIONS.get(region, region.strip('[]'))}" if region else ""
    is_rss = not pasted or pasted.measure == "RSS"
    what = ("RSS" if is_rss else "memory") if "rss-only" in process.gaps else "private memory"
    gain, how_to_trace = gain_phrase(job, cause.accounts, what), way_to_stacks(job, process)
    kind, summary = "leak", f"{gain}{where}."
    advice = f"There are no stacks to say which line takes it: {how_to_trace} to get the line."
    if is_traced_during(process, first.rate):
        summary, advice = f"{gain} that no traced call explains{where}.", _UNTRACED_ADVICE
    elif is_in_malloc(process, region) and FREE_HEAP not in ledger_of(process).claims:
        kind = UNSETTLED
        advice = f"This may be a leak or fragmentation: {how_to_trace} to tell them apart."
    return _finding(job, cause, kind, summary, advice)
