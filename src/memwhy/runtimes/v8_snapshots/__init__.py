"""Analyses V8 heap snapshots: what retains most of one, or what grew between two.

Only names from the code are reported, and never a string's text.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.model.snapshots import ClassTotal, SnapshotContents
from memwhy.runtimes.v8_snapshots.graph import DAMAGE, HeapGraph, Numbers
from memwhy.runtimes.v8_snapshots.holders import holders_of

MAX_HOLDERS = MAX_TYPES = 8
# A holder is reported if it retains at least this share of the whole, and this many bytes.
MIN_SHARE, MIN_BYTES = 0.02, 64 << 10
# Two snapshots are of one process if this share of a sample of their common ids have the same
# class.
SAME_SHARE, COMPARED_OBJECTS = 0.9, 2000


def _graph(name: str, data: bytes) -> HeapGraph:
    try:
        return HeapGraph(data)
    except DAMAGE:
        raise MemwhyError(
            f"{name!r} is a heap snapshot that is damaged or cut short. If the process is still "
            "writing it, wait for that; if it was killed meanwhile, take another."
        ) from None


def _mask(graph: HeapGraph, nodes: Numbers) -> bytes:
    """Return a byte for each node, true for those in `nodes`. Bytes index faster than an array."""
    return np.isin(np.arange(len(graph.ids)), nodes).tobytes()


def _gains(before: HeapGraph, after: HeapGraph) -> Numbers:
    """Return the growth in retained bytes of each node of `after`. Objects are matched by id, which
    V8 keeps from one snapshot to the next."""
    _, earlier, later = np.intersect1d(before.ids, after.ids, return_indices=True)
    pairs = np.stack([earlier, later], axis=1)[:: len(later) // COMPARED_OBJECTS + 1]
    if np.mean([before.class_of(a) == after.class_of(b) for a, b in pairs] or [False]) < SAME_SHARE:
        raise MemwhyError(
            "these heap snapshots are not of one process, so their objects cannot be matched. "
            "Take both from one process, or give one at a time."
        )
    # A new object may get the id of a dead one whose address it took.
    is_same = before.sizes[earlier] == after.sizes[later]
    is_same &= before.parent_types(earlier) == after.parent_types(later)
    earlier, later = earlier[is_same], later[is_same]
    # Freed bytes are subtracted from the nearest retainer that is in both snapshots.
    lost = before.sizes * (before.parents >= 0)
    sizes, parents, is_left = lost.data, before.parents.data, _mask(before, earlier)
    for node in (each for each in reversed(before.order[1:]) if not is_left[each]):
        sizes[parents[node]] += sizes[node]
    own = after.sizes.copy()
    own[later] -= lost[earlier]
    gains = after.totals(own)
    # A table that was copied into a larger one is new, but has gained no more than its owner.
    sizes, parents, is_old = gains.data, after.parents.data, _mask(after, later)
    for node in (each for each in after.order if not is_old[each]):
        sizes[node] = min(sizes[node], max(0, sizes[parents[node]]))
    return gains


def _types(graph: HeapGraph) -> tuple[Counter[str], Counter[str]]:
    """Return the count and the shallow size of the reachable objects, by class."""
    counts, sizes = Counter[str](), Counter[str]()
    for name, count, size_bytes in graph.classes(np.flatnonzero(graph.parents >= 0), graph.sizes):
        counts[name] += count
        sizes[name] += size_bytes
    return counts, sizes


def _merged(holders: Sequence[Holder], whole_bytes: int) -> tuple[Holder, ...]:
    """Merge holders that have the same path, as one container's entries do. Keep the largest."""
    by_path: dict[tuple[str, ...], list[Holder]] = {}
    for holder in holders:
        by_path.setdefault(holder.path, []).append(holder)
    merged = [
        replace(
            alike[0], retained_bytes=size_bytes, share=round(min(1, size_bytes / whole_bytes), 3)
        )
        for path, alike in by_path.items()
        for size_bytes in [sum(each.retained_bytes or 0 for each in alike)]
        if path
    ]
    return tuple(sorted(merged, key=lambda each: -(each.retained_bytes or 0))[:MAX_HOLDERS])


def contents_of(names: Sequence[str], read: Callable[[str], bytes]) -> SnapshotContents:
    """Return the holders and the classes of one snapshot, or their growth between two, given in
    either order. `read` returns a file's bytes."""
    graphs = sorted(
        ((_graph(name, read(name)), name) for name in names), key=lambda x: x[0].ids.max()
    )
    last = graphs[-1][0]
    sizes, (counts, own_sizes) = last.totals(last.sizes), _types(last)
    live_bytes = int(sizes[0])
    if is_pair := len(graphs) > 1:
        sizes, earlier = _gains(graphs[0][0], last), _types(graphs[0][0])
        counts, own_sizes = counts - earlier[0], own_sizes - earlier[1]
    whole_bytes = max(1, int(sizes[0]))
    holders = [*holders_of(last, sizes, max(MIN_BYTES, MIN_SHARE * whole_bytes))]
    return SnapshotContents(
        files=tuple(name for _, name in graphs),
        heap="JavaScript heap",
        live_bytes=live_bytes,
        gained_bytes=int(sizes[0]) if is_pair else None,
        holders=_merged(holders, whole_bytes),
        types=tuple(
            ClassTotal(name, counts[name], size) for name, size in own_sizes.most_common(MAX_TYPES)
        ),
    )
