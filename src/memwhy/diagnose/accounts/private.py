"""Splits the growth of one process's anonymous memory into accounts by kind.

The kinds are the columns of its ledger: traced allocations, free heap, stacks and so on. The
process's size is exact while its sites are samples, so the size gives the rate and the columns give
the shares.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.ledger import FREE_HEAP, TRACED, Kind, ledger_of, settle
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.peak import scaled_to
from memwhy.diagnose.accounting.pools import without_first_users
from memwhy.diagnose.accounts.account import Account, AccountBound, Cap, Doubt
from memwhy.diagnose.accounts.lines import TracedLines
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import MIN_STEPS, MINOR_SHARE, deepest_fall, is_majority
from memwhy.diagnose.series.rate import Rate
from memwhy.holder import CENSUS_GAUGE, allocator_of
from memwhy.model.gauges import Census
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.runtimes import ManagedHeap

# A second kind gets its own account from this share of the growth on. Below that, it is counted as
# overhead of the first.
SECOND_SHARE = 0.25
FREE_KINDS = (Kind.FREE_HEAP, Kind.FREE_ARENAS)
MALLOC_REGIONS = {"[heap]": "malloc's main heap", "[thread heaps]": "malloc's thread heaps"}
# These end by themselves, or are judged apart, so they never count toward another's rate.
_SEPARATE_KINDS = (Kind.RESERVE, Kind.ONCE, Kind.RUNTIME, Kind.RECLAIMABLE)
_STARTING = Doubt(
    "as it is starting up or going through stages",
    "Loading and the stages of a script belong to the peak: {longer} to see what comes after them.",
)
_SCATTERED = Doubt(
    "from one part of its code after another", "A job in stages does so too: {longer} to be sure."
)
_RATCHET = Doubt(
    "by fits and starts",
    "A heap also steps up with each temporary block that is the largest yet: {longer} to see it "
    "stop.",
)


def _has_sites_during(process: Process, rate: Rate) -> bool:
    return len(process.sites.series([]).between(rate.start_s, rate.end_s)) > 1


def is_traced_during(process: Process, rate: Rate) -> bool:
    """Whether the tracer was working during the growth. One with no samples has no readings."""
    return process.traced and (_has_sites_during(process, rate) or not process.heap)


def growing_region(process: Process, rate: Rate, kind: str) -> str | None:
    """Return the name of the mapped region of this kind that has most of the growth, if any."""
    regions, stretch = process.regions, Stretch.of(rate)
    gains = ((regions.sites[c], stretch.gain(regions.series([c]))) for c in regions.columns(kind))
    return next((site.name for site, gain in gains if is_majority(gain, rate.growth)), None)


def has_other_malloc(process: Process) -> bool:
    """Whether the process uses an allocator other than glibc's."""
    return "foreign-malloc" in process.gaps or any(map(allocator_of, process.libraries))


def is_in_malloc(process: Process, region: str | None) -> bool:
    """Whether growth in a region may be malloc's: it is glibc's, or another malloc is loaded."""
    return region in MALLOC_REGIONS or any(map(allocator_of, process.libraries))


def _is_allocator_overhead(account: Account, region: str | None) -> bool:
    """Whether growth with no samples, in a process that was being traced, is allocator overhead."""
    process, rate = account.process, account.rate
    is_in_arenas = Stretch.of(rate).gain(process.heap.pymalloc) > 0
    return is_traced_during(process, rate) and (is_in_arenas or is_in_malloc(process, region))


def _place_of_free(account: Account) -> str:
    """Say in words where an account's free space lies."""
    detail, stretch = account.process.detail, Stretch.of(account.rate)
    if account.kind is Kind.FREE_ARENAS:
        return "Python's arenas"
    if has_other_malloc(account.process):
        return "the allocator's pools"
    is_main = stretch.gain(detail.main_heap) >= stretch.gain(detail.thread_heaps)
    return "the main heap" if is_main else "per-thread arenas"


def _inferred_kind(process: Process, rate: Rate, rest_bytes: float) -> Kind:
    """Classify growth that no column of the ledger claims.

    It is free space if an allocator's own regions grow while the live blocks in them do not. With
    no tracer, only the censuses show that.
    """
    stretch, heap, detail = Stretch.of(rate), process.heap, process.detail
    free = ledger_of(process).claims.get(FREE_HEAP, Series())
    is_measured = len(free.between(rate.start_s, rate.end_s)) > 1
    is_in_heaps = is_majority(stretch.gain(detail.main_heap + detail.thread_heaps), rest_bytes)
    if not _has_sites_during(process, rate):
        is_free = is_majority(stretch.gain(process.gauge(CENSUS_GAUGE, Census).free), rest_bytes)
        free_kind = Kind.FREE_HEAP if is_in_heaps or has_other_malloc(process) else Kind.FREE_ARENAS
        return free_kind if is_free else Kind.UNEXPLAINED
    if is_majority(stretch.gain(heap.pymalloc) - stretch.gain(heap.objects), rest_bytes):
        return Kind.FREE_ARENAS
    is_free = not is_measured and (is_in_heaps or "foreign-malloc" in process.gaps)
    return Kind.FREE_HEAP if is_free else Kind.UNEXPLAINED


def _gains(
    process: Process, lines: TracedLines, rate: Rate
) -> tuple[dict[Kind, float], dict[Kind, dict[Site, float]]]:
    """Return the bytes gained by kind, which add up to the growth, and by site within kinds."""
    ledger, stretch = ledger_of(process), Stretch.of(rate)
    gained = without_first_users(process.sites, lines.gained(rate), rate.start_s)
    once = lines.run_once(gained, rate)
    # Filling a buffer that is now full was a one-off stage.
    filling = lines.untouched_bytes(rate.end_s)
    filled = site_gains(process.sites, [*{*lines.reserves} - filling.keys()], stretch).all_sites
    sites = {
        Kind.RESERVE: site_gains(process.sites, list(filling), stretch).all_sites,
        Kind.ONCE: {**filled, **{site: size for site, size in gained.items() if site in once}},
        Kind.TRACED: {site: size for site, size in gained.items() if site not in once},
    }
    traced_bytes = sum(sum(each.values()) for each in sites.values())
    # Another malloc's pools contain the traced blocks, so they would count those twice.
    left_out = (Kind.POOL,) if "foreign-malloc" in process.gaps else ()
    claims = {p: stretch.gain(x) for p, x in ledger.claims.items() if p.kind not in left_out}
    table = settle(np.array([rate.growth]), claims | {TRACED: traced_bytes})
    sizes, factor = dict.fromkeys(Kind, 0.0), float(table.pop(TRACED)[0]) / (traced_bytes or 1)
    sizes |= {kind: factor * sum(each.values()) for kind, each in sites.items()}
    for part, (size,) in table.items():
        sizes[part.kind] += float(size)
        if part.kind is Kind.POOL and size:
            pools = site_gains(process.sites, ledger.site_columns[part], stretch)
            sites[Kind.TRACED] |= pools.all_sites
    sizes[Kind.TRACED] += sizes.pop(Kind.POOL)
    return sizes, sites


def _main_kinds(process: Process, rate: Rate, gains: Mapping[Kind, float]) -> dict[Kind, float]:
    """Return the gains of the kinds that get an account. Smaller ones are added to the largest."""
    separate = {
        kind: gains[kind] for kind in _SEPARATE_KINDS if gains[kind] >= SECOND_SHARE * rate.growth
    }
    own = {kind: size for kind, size in gains.items() if kind not in _SEPARATE_KINDS}
    whole_bytes, rest_bytes = sum(own.values()), own.pop(Kind.UNEXPLAINED)
    found = {kind: size for kind, size in own.items() if size >= SECOND_SHARE * whole_bytes > 0}
    # Loading code and running a heap take extra pages that no site shows, so the unexplained rest
    # may be theirs. A buffer takes none, but its pages are counted less often than the process's.
    least_bytes = rest_bytes / SECOND_SHARE if Kind.RESERVE in separate else rest_bytes
    is_theirs = is_majority(sum(separate.values()), least_bytes)
    is_slight = not is_majority(whole_bytes, max(NOISE_BYTES, SECOND_SHARE * rate.growth))
    if is_slight or (is_theirs and not found):
        return separate
    found = found or {_inferred_kind(process, rate, whole_bytes): whole_bytes}
    found[max(found, key=found.__getitem__)] += whole_bytes - sum(found.values())
    return separate | found


def _is_ratchet(process: Process, rate: Rate) -> bool:
    """Whether free heap only steps up with each larger temporary block.

    That is assumed if the space gets reused and its pace is uneven, or if there is no sure pace at
    all.
    """
    live = process.heap.blocks.between(rate.start_s, rate.end_s)
    is_reused = is_majority(deepest_fall(live.high), rate.growth)
    is_even = rate.steps is None and is_majority(rate.low, rate.mid)
    return not is_even if is_reused else not (rate.steps or rate.low)


def _with_facts(account: Account, lines: TracedLines) -> Account:
    """Add the bound, the owner or the doubt that follows from an account's kind and its sites."""
    process, rate = account.process, account.rate
    match account.kind:
        case Kind.RESERVE:
            room_bytes = sum(lines.untouched_bytes(rate.end_s).values())
            return replace(account, bound=AccountBound(Cap.BUFFER, "", room_bytes, room_bytes))
        case Kind.ONCE:
            return replace(account, doubt=_STARTING, is_repeated=False, is_slack=True)
        case Kind.FREE_HEAP | Kind.FREE_ARENAS:
            rate, place = rate.without_slight_slowing(), _place_of_free(account)
            account = replace(account, rate=rate, owner=place, is_slack=True)
            if _is_ratchet(process, account.rate):
                return replace(account, doubt=_RATCHET, is_repeated=False)
        case Kind.UNEXPLAINED:
            account = replace(account, owner=growing_region(process, rate, "anonymous-region"))
            return replace(account, is_slack=_is_allocator_overhead(account, account.owner))
        case Kind.TRACED:
            is_traced = is_majority(sum(account.sites.values()), rate.growth)
            region = None if is_traced else growing_region(process, rate, "anonymous-region")
            account = replace(
                account, is_slack=not is_traced and _is_allocator_overhead(account, region)
            )
            if rate.error > MINOR_SHARE * rate.mid and not lines.recurs(account.sites, rate):
                return replace(account, doubt=_SCATTERED)
    return account


def _divided(whole: Account, lines: TracedLines) -> Iterator[Account]:
    """Split the account for a process's whole growth by kind."""
    process, rate = whole.process, whole.rate
    gains, sites = _gains(process, lines, rate)
    for kind, size in _main_kinds(process, rate, gains).items():
        own = sites.get(Kind.TRACED if kind is Kind.UNEXPLAINED else kind, {})
        part = whole.portion(size / rate.growth, scaled_to(own, size))
        is_inferred = not is_majority(gains[kind], SECOND_SHARE * size)
        yield _with_facts(replace(part, kind=kind, is_inferred=is_inferred), lines)


def _with_pinned_space(accounts: dict[Kind, Account]) -> dict[Kind, Account]:
    """Merge growing free heap into a leak of blocks, whose holes are part of the leak."""
    leak, free = accounts.get(Kind.TRACED), accounts.get(Kind.FREE_HEAP)
    if leak and free and leak.rate.is_steady and any(site.kind == "block" for site in leak.sites):
        own_share = leak.rate.mid / (leak.rate.mid + free.rate.mid)
        if own_share >= MINOR_SHARE:
            whole = replace(leak.portion(1 / own_share, leak.sites), pinned_share=1 - own_share)
            del accounts[Kind.FREE_HEAP]
            accounts[Kind.TRACED] = replace(whole, share=min(1.0, leak.share + free.share))
    return accounts


def _hidden(process: Process, work: Work, lines: TracedLines) -> Account | None:
    """Return an account for repeated lines whose growth the process's size does not show."""
    if not (found := lines.hidden(work)):
        return None
    rate, sites = found
    once = lines.run_once(sites, rate)
    if is_majority(sum(sites[site] for site in once & sites.keys()), rate.growth):
        return None
    size = process.sites.series([c for c, site in enumerate(process.sites.sites) if site in sites])
    return Account(process=process, kind=Kind.TRACED, size=size, rate=rate, sites=sites)


def _unplaced_bytes(heap: ManagedHeap, rate: Rate) -> float:
    """Return how much of a runtime's heap may have been counted as some other kind."""
    if not heap.capacity_bytes or heap.pages != "anonymous":
        return 0
    during = heap.resident.between(rate.start_s, rate.end_s)
    if not heap.is_located or len(during) <= 1:
        return heap.capacity_bytes
    # The heap's resident size is sampled, and is read at other times than the process's.
    last_bytes = float(during.high[-1])
    return MINOR_SHARE * last_bytes + max(0, last_bytes - heap.resident.at(rate.start_s))


def _may_be_runtime_heap(account: Account) -> bool:
    """Whether growth that no sample explains could be a runtime's own heap.

    That heap is judged in `runtime_heaps`, by what survives its GCs. A part of it that lies above a
    gap in the address space also looks like a thread's stack.
    """
    process, rate = account.process, account.rate
    match account.kind:
        case Kind.UNEXPLAINED:
            is_ambiguous = account.owner not in MALLOC_REGIONS
        case Kind.TRACED:
            is_ambiguous = account.is_inferred
        case Kind.STACKS:
            is_ambiguous = Stretch.of(rate).gain(process.memory.threads) < MIN_STEPS
        case _:
            is_ambiguous = False
    return is_ambiguous and any(
        is_majority(_unplaced_bytes(x, rate), rate.growth) for x in ledger_of(process).heaps
    )


def _is_long(process: Process, rate: Rate) -> bool:
    return is_majority(rate.lasted_s, process.end_s - process.start_s)


def accounts(process: Process, work: Work) -> list[Account]:
    """Return the growing accounts of a process's anonymous memory, at most one of each kind."""
    lines, found = TracedLines(process), dict[Kind, Account]()
    if rate := estimate(process.private, work, NOISE_BYTES):
        whole = Account(process=process, kind=Kind.UNEXPLAINED, size=process.private, rate=rate)
        found = {account.kind: account for account in _divided(whole, lines)}
    traced = found.get(Kind.TRACED)
    # A runtime's heap that shrinks and grows again cuts the rise of the process's size short.
    is_whole = not ledger_of(process).heaps or (traced and _is_long(process, traced.rate))
    is_explained = (traced and traced.rate.is_steady and is_whole) or Kind.RECLAIMABLE in found
    if not is_explained and (hidden := _hidden(process, work, lines)):
        # The growth in the process's size is taken to be this same growth, unless it is far larger.
        sized = found.pop(Kind.TRACED, None) or found.pop(Kind.UNEXPLAINED, None)
        found[Kind.TRACED] = hidden
        if sized and not is_majority(hidden.rate.growth, sized.rate.growth):
            others = {site: size for site, size in sized.sites.items() if site not in hidden.sites}
            found[Kind.UNEXPLAINED] = replace(sized, sites=others)
    # The kernel takes reclaimable pages back, and a runtime's heap has a builder of its own.
    judged_elsewhere = (Kind.RECLAIMABLE, Kind.RUNTIME)
    kept = (x for x in _with_pinned_space(found).values() if x.kind not in judged_elsewhere)
    return [account for account in kept if not _may_be_runtime_heap(account)]
