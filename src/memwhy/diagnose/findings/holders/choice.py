"""Which of a process's walks speak for a finding, and what they say."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.ledger import between_readings
from memwhy.diagnose.series.phases import working_life
from memwhy.holder import Holder, Walked
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Process

# A holder that shows in only one of this many walks was passing work.
COMPARED_WALKS = 3
# The start of a growth is known only roughly, so this share of a walk's span may lie before it.
EARLY_SHARE = 0.5
# A walk that names less than this share of the growth has missed its main cause.
LEAST_NAMED_SHARE = 1 / 3
# A walk that ends this near the process's end may have read names that were being torn down.
SHUTDOWN_S = 1
_IN_POOLS = re.compile(r"(pyarrow|polars)\.|(builtins\.)?Py(DataFrame|Series)$")


class Seen(NamedTuple):
    process: Process
    time_s: float
    answered_s: float
    holders: Sequence[Holder]
    rate: float = 0  # of the growth that the holders should explain

    @property
    def whole_rate(self) -> float:
        """What the holders' shares are of. A walk may also find more than the process gained."""
        return max(self.rate, sum(holder.rate for holder in self.holders))


def key_of(holder: Holder) -> Hashable:
    return holder.state, holder.path[:1] if holder.state == "kept" else None


def _with_pooled(holders: Sequence[Holder]) -> Sequence[Holder]:
    """A pool's pages cannot be followed, but the objects that own its buffers can."""
    if not (holders and holders[0].state == "unsure" and "allocator" in holders[0].traits):
        return holders
    for holder in holders:
        if (holder.entries_per_second or 0) > 0 and any(map(_IN_POOLS.match, holder.types)):
            rate = holder.rate + holders[0].rate
            owner = replace(holder, bytes_per_second=rate, traits=(*holder.traits, "pooled"))
            return [owner, *(each for each in holders[1:] if each is not holder)]
    return holders


def _named_rate(holders: Sequence[Holder]) -> float:
    return sum(holder.rate for holder in holders if holder.state != "unsure")


def with_remainder(holders: Sequence[Holder], rate: float) -> list[Holder]:
    """Largest first, with what of the growth they fall far short of."""
    missing = rate - sum(holder.rate for holder in holders)
    is_short = not holders or missing > (1 - LEAST_NAMED_SHARE) * rate
    rest = [Holder(state="unsure", bytes_per_second=max(1, missing))] * is_short
    return sorted([*holders, *rest], key=lambda holder: -holder.rate)


def _rate_during(process: Process, note: Note[Walked], rate: float) -> float:
    """The finding's rate, or the process's during this walk's span if it grew more slowly then."""
    span_s = [note.time_s - note.body.began_ago_s, note.time_s - note.body.ended_ago_s]
    first, last = between_readings(process.private, np.array(span_s))
    own_rate = float(last - first) / (span_s[1] - span_s[0]) if last > first else rate
    return min(rate, own_rate)


def seen_in(process: Process, began_s: float | None, rate: float) -> Seen | None:
    """The latest walk during the growth that accounts for it, or else the latest."""
    walks = [
        Seen(
            process,
            note.time_s - note.body.ended_ago_s,
            note.time_s,
            _with_pooled(note.body.holders),
            _rate_during(process, note, rate),
        )
        for note in notes_on(process.notes, "holders", Walked)
        if note.time_s
        - note.body.began_ago_s
        + EARLY_SHARE * (note.body.began_ago_s - note.body.ended_ago_s)
        >= (began_s or 0)
    ]
    if not walks:
        return None
    telling = [walk for walk in walks if _named_rate(walk.holders) > LEAST_NAMED_SHARE * rate]
    if process.has_ended and len(life := working_life(process.private)):
        last_s = min(life.end_s[-1], process.end_s - SHUTDOWN_S)
        telling = [walk for walk in telling if walk.answered_s < last_s] or telling
    *earlier, latest = (telling or walks)[-COMPARED_WALKS:]
    known = {key_of(holder) for walk in earlier for holder in walk.holders}
    lasting = [holder for holder in latest.holders if key_of(holder) in known]
    is_enough = (
        len(earlier) == COMPARED_WALKS - 1 and _named_rate(lasting) > LEAST_NAMED_SHARE * rate
    )
    return latest._replace(holders=with_remainder(lasting if is_enough else latest.holders, rate))


def merged(seen: Sequence[Seen]) -> list[tuple[Holder, float, tuple[str, ...]]]:
    """Each holder over all the walked processes, with its share of the growth and their ids.
    Largest first."""
    groups: dict[Hashable, list[tuple[Holder, str]]] = {}
    for each in seen:
        for holder in each.holders:
            groups.setdefault(key_of(holder), []).append((holder, each.process.id))
    total = sum(each.whole_rate for each in seen)
    found = []
    for group in groups.values():
        largest = max((holder for holder, _ in group), key=lambda holder: holder.rate)
        rate = sum(holder.rate for holder, _ in group)
        ids = tuple(dict.fromkeys(id_ for _, id_ in group))
        found.append((largest, rate / total, ids))
    return sorted(found, key=lambda each: -each[1])
