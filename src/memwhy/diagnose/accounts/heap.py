"""Divides the growth of a process's heap among its holders, and merges in their counts.

There are two kinds of evidence: "sized" accounts from RSS (see `private`), and "counted" ones from
the lengths of containers (see `counted`). Where both show the same growth, they become one account.
A container's bound caps only the bytes that it alone keeps.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, Cap, Doubt, Evidence
from memwhy.diagnose.accounts.bounds import TOLERANCE, bound_of, has_room, unless_outgrown
from memwhy.diagnose.accounts.counted import CountedHolder, account_of, counted_in
from memwhy.diagnose.accounts.private import FREE_KINDS
from memwhy.diagnose.accounts.walks import WalkedProcess, walk_evidence
from memwhy.diagnose.estimate import Work
from memwhy.diagnose.series.floor import MINOR_SHARE, is_majority
from memwhy.holder import SHARED, STATIC_TABLE
from memwhy.model.recording import Process
from memwhy.model.sites import Site

HEAP_KINDS = (Kind.TRACED, Kind.UNEXPLAINED)
_BESIDE_A_BOUND = Doubt(
    "beside a container that is filling up to its limit",
    "It may end when that container is full: {longer} to see.",
)
_SHARED_ENTRIES = Doubt(
    "in a container with a limit, whose entries have other references too",
    "It is a leak if it goes on once the container is full: {longer} to see.",
)


def _own_sites(heap: Account, filling: WalkedProcess, share: float) -> dict[Site, float]:
    """Return the part of each site's gain that the bounded containers in `filling` keep.

    They have `share` of the growth. If the walk recorded no lines, the largest line goes to
    whichever side has most of the growth.
    """
    walk, lines = filling.walk, by_line(heap.sites)
    own, every = (
        sum((Counter(by_line(walk.sites.get(key, {}))) for key in keys), Counter[Hashable]())
        for keys in (map(key_of, filling.holders), walk.sites)
    )
    largest = max(lines, key=lines.__getitem__, default=None)
    guessed = {x: float((x == largest) == is_majority(share, 1)) for x in lines if len(lines) > 1}
    shares = {line: own[line] / (every[line] or 1) for line in lines} if own else guessed
    return {site: size * shares.get(line_of(site), share) for site, size in heap.sites.items()}


def _with_holders(heap: Account, walked: WalkedProcess) -> Account:
    """Attach a walk's holders to an account, with the first one's evidence or doubt."""
    first = walked.holders[0]
    evidence = Evidence.LOST if first.state == "lost" else heap.evidence
    doubt = _SHARED_ENTRIES if has_room(first) and SHARED in first.traits else heap.doubt
    return replace(heap, holders=walked.described(), evidence=evidence, doubt=doubt)


def _split(heap: Account, walked: WalkedProcess, allowed: Mapping[str, int]) -> list[Account]:
    """Return an account for the bounded containers that are filling, and one for other growth."""
    bounds = {holder: bound for holder in walked.holders if (bound := bound_of(holder, allowed))}
    filling = walked._replace(holders=list(bounds), rate=0)
    share, since_s = (
        filling.whole_rate / walked.whole_rate,
        max(0.0, heap.rate.end_s - walked.time_s),
    )
    bound = next(iter(bounds.values()), None)
    room_bytes = sum(x.room_bytes for x in bounds.values())
    gained_bytes, whole_bytes = share * heap.rate.pace * since_s, heap.rate.total_growth
    bound = bound and unless_outgrown(
        bound._replace(room_bytes=room_bytes), gained_bytes, whole_bytes
    )
    named = [
        holder for holder in walked.holders if holder not in bounds and holder.state != "unsure"
    ]
    if not bound:  # any container that was filling at the walk has long been full
        others = [x for x in walked.holders if x not in bounds or bounds[x].cap is Cap.ALLOWED]
        return [_with_holders(heap, walked._replace(holders=others)) if others else heap]
    named_share = sum(holder.rate for holder in named) / walked.whole_rate
    rest_share = 1 - share if 1 - share - named_share > TOLERANCE else named_share
    share /= share + rest_share
    sites = _own_sites(heap, filling, share)
    own = heap.portion(share, sites)
    own = replace(own, kind=Kind.HOLDER, owner=bound.name, holders=filling.described(), bound=bound)
    rest = heap.portion(1 - share, {x: size - sites[x] for x, size in heap.sites.items()})
    if named:
        beside = walked._replace(holders=named, rate=rest_share * walked.whole_rate)
        return [own, _with_holders(rest, beside)]
    return [own, replace(rest, doubt=_BESIDE_A_BOUND)] if rest_share else [own]


def _with_counts(heap: Account, counted: Sequence[Account]) -> Account:
    """Merge counted accounts into the sized account that shows the same growth.

    The rate from counts is used if the size is noisy. A steady size is better, as it includes the
    allocator's overhead.
    """
    first = max(counted, key=lambda account: account.rate.mid)
    own, theirs = heap.rate, first.rate
    is_as_long = is_majority(theirs.end_s - theirs.start_s, own.end_s - own.start_s)
    is_sure = is_as_long and not first.holders[0].has_removals
    is_clearer = theirs.is_steady and is_as_long and own.low < (1 - TOLERANCE) * own.mid
    return replace(
        heap,
        kind=Kind.TRACED,
        rate=theirs.scaled(sum(x.rate.mid for x in counted) / theirs.mid) if is_clearer else own,
        sites=heap.sites or first.sites,
        holders=heap.holders or first.holders,
        evidence=first.evidence if is_sure and heap.evidence is Evidence.SIZE else heap.evidence,
        doubt=None if theirs.is_steady else heap.doubt,
        is_slack=False,
    )


def _is_all_counted(heap: Account, counted: Sequence[CountedHolder]) -> bool:
    """Whether the containers' own gains leave no more than noise of the heap's growth."""
    span_s = heap.rate.start_s, heap.rate.end_s
    sizes = (each.size for each in counted if each.has_length)
    gained_bytes = sum(float(np.diff(np.interp(span_s, x.start_s, x.low))[0]) for x in sizes)
    rest_bytes, is_slight = heap.rate.growth - gained_bytes, TOLERANCE * gained_bytes < NOISE_BYTES
    return gained_bytes > 0 and rest_bytes < NOISE_BYTES and is_slight


def _matching_counts(part: Account, accounts: Sequence[Account]) -> list[Account]:
    """Return the counted accounts that make up most of a sized account's growth, or none."""
    own = [
        each
        for each in accounts
        if part.rate.end_s > each.rate.start_s and bool(each.bound) == (part.kind is Kind.HOLDER)
    ]
    is_same_growth = is_majority(sum(each.rate.mid for each in own), part.rate.mid)
    return own if is_same_growth and part.kind not in FREE_KINDS else []


def _pinned_by(free: Account) -> Account:
    """Attach to growing free space the holder and lines of the blocks allocated meanwhile.

    Those are the blocks that keep the allocator from giving the space back.
    """
    walks = [walk for walk in walks_of(free.process) if walk.end_s > free.rate.onset_s]
    found = [
        (holder, walk) for walk in walks for holder in walk.holders if holder.state != "unsure"
    ]
    found = [pair for pair in found if STATIC_TABLE not in pair[0].traits]
    if not found:
        return free
    holder, walk = max(found, key=lambda pair: (key_of(pair[0]) in pair[1].sites, pair[0].rate))
    sites: Mapping[Site, float] = walk.sites.get(key_of(holder), {})
    return replace(
        free, holders=WalkedProcess(free.process, walk, [holder]).described(), sites=sites
    )


def _split_by_holder(account: Account, allowed: Mapping[str, int]) -> list[Account]:
    """Split one sized account by the holders that a walk found for it."""
    if account.kind in FREE_KINDS:
        return [_pinned_by(account)]
    rate = account.rate.mid * (1 - account.pinned_share)
    walked = account.kind in HEAP_KINDS and walk_evidence(
        account.process, account.rate.onset_s, rate, account.cuda
    )
    return _split(account, walked, allowed) if walked else [account]


def _with_doubt_of(sized: Sequence[Account], counted: Account) -> Account:
    """Pass on the doubt about a far larger growth to a holder that may be only a part of it.

    A compiler's tables, for one, grow along with the code that it has read.
    """
    doubts = (x.doubt for x in sized if counted.rate.mid < MINOR_SHARE * x.rate.mid)
    doubt = next(filter(None, doubts), None)
    return counted if counted.has_firm_evidence else replace(counted, doubt=doubt)


def divided(
    process: Process,
    work: Work,
    sized: Sequence[Account],
    allowed: Mapping[str, int],
    device: int | None = None,
) -> Iterator[Account]:
    """Yield the `sized` accounts split by holder, and then the holders that only counts show.

    With a `device`, the accounts are of the process's tensors on that CUDA device.
    """
    counted = list(counted_in(process, work, device))
    accounts = [x for each in counted if (x := account_of(process, work, each, allowed, device))]
    # Growth that is hardly above the noise says less than its counts do.
    unexplained = (x for x in sized if x.kind not in HEAP_KINDS or not _is_all_counted(x, counted))
    for part in (each for account in unexplained for each in _split_by_holder(account, allowed)):
        # What a service counts up while it serves is repeated work, whatever its samples suggest.
        own = [] if part.kind is Kind.ONCE and work.is_serving else _matching_counts(part, accounts)
        accounts = [each for each in accounts if each not in own]
        yield _with_counts(part, own) if own and part.kind in HEAP_KINDS else part
    yield from (_with_doubt_of(sized, each) for each in accounts)
