"""Reads the recorded walks of a process's heap into `RecordedWalk`s.

A walk follows pointers from the heap's roots to find the holders that grew: the containers or
variables that keep the new blocks alive.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from memwhy.holder import (
    ENTRIES_GAUGE,
    SAME_OBJECTS,
    WALKED,
    Holder,
    Snapshot,
    Trait,
    TypeGrowth,
    Walked,
    topic_on,
)
from memwhy.model.gauges import Entries
from memwhy.model.notes import Note, notes_on
from memwhy.model.recording import Process
from memwhy.model.sites import Site

MAX_TYPES = 3
# The types whose buffers lie in Arrow's or Polars' own allocator.
_POOLED_TYPES = re.compile(r"(pyarrow|polars)\.|(builtins\.)?Py(DataFrame|Series)$")


def key_of(holder: Holder) -> Hashable:
    """Return the key that identifies a holder from walk to walk, and from process to process."""
    return holder.state, holder.path[:1] if holder.state == "kept" else None


@dataclass(frozen=True, kw_only=True)
class RecordedWalk:
    """The holders that grew from `start_s` to `end_s`, as recorded at `answered_s`.

    Each mapping is by `key_of` a holder. `sites` has the bytes that each allocation site gave it,
    and `entries` its length over time.
    """

    start_s: float
    end_s: float
    answered_s: float
    holders: Sequence[Holder]  # their rates add up, since each block counts once
    # Further holders that keep the same objects as one of `holders`.
    co_holders: Mapping[Hashable, Sequence[Holder]] = field(default_factory=dict)
    sites: Mapping[Hashable, Mapping[Site, float]] = field(default_factory=dict)
    entries: Mapping[Hashable, Entries] = field(default_factory=dict)

    def holder(self, key: Hashable) -> Holder | None:
        return next((each for each in self.holders if key_of(each) == key), None)


def variable_and_function(holder: Holder) -> tuple[str, str]:
    """Split a name such as "self.rows in Table.load()" into "self.rows" and "load".

    The function is "" for a global.
    """
    variable, _, place = "".join(holder.path[:1]).partition(" in ")
    return variable, place.removesuffix("()").rpartition(".")[2]


def is_tensor_bookkeeping(holder: Holder) -> bool:
    """Whether this is PyTorch's host-side record of GPU blocks, which keeps no tensor alive."""
    return "".join(holder.path[:1]).startswith("c10::cuda::")


def _with_pooled(holders: Sequence[Holder]) -> Sequence[Holder]:
    """Charge unexplained growth in a library's pool to the container of that library's objects.

    Pointers into a pool's pages cannot be followed, but the objects that own its buffers can be.
    """
    if not (holders and holders[0].state == "unsure" and "allocator" in holders[0].traits):
        return holders
    for holder in holders:
        if (holder.entries_per_second or 0) > 0 and any(map(_POOLED_TYPES.match, holder.types)):
            rate = holder.rate + holders[0].rate
            owner = replace(holder, bytes_per_second=rate, traits=(*holder.traits, Trait.POOLED))
            return [owner, *(each for each in holders[1:] if each is not holder)]
    return holders


def _with_facts(holder: Holder, sites: Mapping[Site, float], entries: Entries | None) -> Holder:
    """Add the holder's main allocating line, and any removals that were seen after the walk."""
    place = max(sites, key=sites.__getitem__).place if sites else None
    if place and place.file and place.line:
        holder = replace(holder, allocated_at=f"{place.file.rpartition('/')[2]}:{place.line}")
    if entries and len(entries) > 1:
        holder = replace(holder, has_removals=holder.has_removals or entries.removed.peak > 0)
    return holder


def sites_by_holder(note: Note[Walked] | Note[Snapshot]) -> dict[int, dict[Site, float]]:
    """Return the bytes that each site allocated for each holder, by its index in the note."""
    sites: dict[int, dict[Site, float]] = defaultdict(dict)
    for each in note.body.allocations:
        if 0 <= each.holder < len(note.body.holders) and 0 <= each.site < len(note.sites):
            sites[each.holder][note.sites[each.site]] = each.size_bytes
    return sites


def _walk(process: Process, note: Note[Walked]) -> RecordedWalk:
    body = note.body
    keys = dict(enumerate(map(key_of, body.holders)))
    sites: dict[Hashable, dict[Site, float]] = {}
    for index, allocated in sites_by_holder(note).items():
        sites[keys[index]] = sites.get(keys[index], {}) | allocated
    entries = {
        key: process.gauge(ENTRIES_GAUGE.format(number), Entries)
        for key, number in zip(keys.values(), body.series, strict=False)
        if number is not None
    }
    holders: list[Holder] = []
    co_holders = defaultdict(list)
    for key, recorded in zip(keys.values(), body.holders, strict=True):
        holder = _with_facts(recorded, sites.get(key, {}), entries.get(key))
        if not (holders and SAME_OBJECTS in holder.traits):
            holders.append(holder)
        elif not is_tensor_bookkeeping(holder):
            co_holders[key_of(holders[-1])].append(holder)
    return RecordedWalk(
        start_s=note.time_s - body.began_ago_s,
        end_s=note.time_s - body.ended_ago_s,
        answered_s=note.time_s,
        holders=_with_pooled(holders),
        co_holders=dict(co_holders),
        sites=sites,
        entries=entries,
    )


def walks_of(process: Process, device: int | None = None) -> list[RecordedWalk]:
    """Return the walks of a process's heap, or of its tensors on a CUDA device, oldest first."""
    notes = notes_on(process.notes, topic_on(WALKED, device), Walked)
    return [_walk(process, note) for note in notes if note.body.began_ago_s > note.body.ended_ago_s]


def gaining_types(process: Process) -> tuple[TypeGrowth, ...]:
    """Return the classes whose objects grew most in the last walk.

    Built-in types say too little.
    """
    notes = [*notes_on(process.notes, WALKED, Walked)][-1:]
    return tuple(each for note in notes for each in note.body.types if "." in each.name)[:MAX_TYPES]
