"""Reads V8's `.heapsnapshot` format, and builds the tree of shortest paths from the GC roots.

The file is JSON, with the nodes and the edges each in one flat list of numbers.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
HEADER_BYTES = 1 << 16
# The exceptions that reading a damaged file can raise.
DAMAGE = (ValueError, LookupError, TypeError)
# The names of other nodes are the job's data: a string's text, or a regular expression.
_NAMED_TYPES = ("object", "native", "synthetic")
_PLAIN_NAMES = {"closure": "function", "regexp": "RegExp"}
# Compiled code and hidden classes point to objects that they have merely seen.
_SIDE_TYPES = ("code", "object shape")
STACK_ROOTS = ("(Stack roots)", "(Handle scope)")


def _list_start(data: bytes, name: bytes, start: int = 0) -> int:
    if not (found := re.compile(rb'"%s"\s*:\s*\[' % name).search(data, start)):
        raise ValueError(f"no {name.decode()}")
    return found.end()


def _table(data: bytes, name: bytes, fields: list[str], rows: int) -> dict[str, Numbers]:
    """Parse the flat list of numbers called `name` into columns, without Python's JSON parser."""
    start = _list_start(data, name)
    numbers = np.fromstring(data[start : data.index(b"]", start)], np.int64, sep=",")
    return dict(zip(fields, numbers.reshape(rows, len(fields)).T, strict=True))


def _leading_json(data: bytes) -> Any:
    return json.JSONDecoder().raw_decode(data.decode(errors="replace").lstrip())[0]


class HeapGraph:
    """A snapshot's objects and references. Node 0 is the root, and `order` has the reachable nodes,
    parents first. The constructor raises one of `DAMAGE` on a damaged file."""

    def __init__(self, data: bytes) -> None:
        start = data.index(b":") + 1
        header = _leading_json(data[start : start + HEADER_BYTES])
        meta = header["meta"]
        nodes = _table(data, b"nodes", meta["node_fields"], header["node_count"])
        edges = _table(data, b"edges", meta["edge_fields"], header["edge_count"])
        self._texts: list[str] = _leading_json(data[_list_start(data, b"strings") - 1 :])
        self._node_types: list[str] = meta["node_types"][0]
        self._edge_types: list[str] = meta["edge_types"][0]
        self.ids, self.sizes = nodes["id"], nodes["self_size"]
        self._types, self._names = nodes["type"], nodes["name"]
        self._first_edges = np.concatenate([[0], nodes["edge_count"].cumsum()])
        self._kinds, self._labels = edges["type"], edges["name_or_index"]
        self.targets: Numbers = edges["to_node"] // len(meta["node_fields"])
        # For each node, the edge by which it was reached, and that edge's source. -1 if
        # unreachable.
        self.parent_edges, self.parents = np.full((2, len(self.ids)), -1)
        self.order = self._search()

    def _search(self) -> list[int]:
        """Search breadth first, ignoring weak edges. Stack roots and V8's internal tables come
        last, since paths through them have no useful names."""
        side_types = [n for n, name in enumerate(self._node_types) if name in _SIDE_TYPES]
        is_side = bytearray(np.isin(self._types, side_types).tobytes())
        for node in np.flatnonzero(self._types == self._node_types.index("synthetic")).tolist():
            is_side[node] = self.raw_name(node) in STACK_ROOTS
        is_weak = self._kinds == self._edge_types.index("weak")
        targets, firsts = np.where(is_weak, 0, self.targets).data, self._first_edges.data
        parent_edges, parents = self.parent_edges.data, self.parents.data
        order, near, later = [], deque([0]), deque[int]()
        parents[0] = 0
        while near or later:
            order.append(node := (near or later).popleft())
            for edge in range(firsts[node], firsts[node + 1]):
                if parents[target := targets[edge]] < 0:
                    parent_edges[target], parents[target] = edge, node
                    (later if is_side[target] else near).append(target)
        return order

    def totals(self, own: Numbers) -> Numbers:
        """Return the sum of `own` over each node's subtree, or 0 for an unreachable node."""
        totals = own * (self.parents >= 0)
        sizes, parents = totals.data, self.parents.data
        for node in reversed(self.order[1:]):
            sizes[parents[node]] += sizes[node]
        return np.asarray(totals)

    def edges_of(self, node: int) -> Numbers:
        return np.arange(self._first_edges[node], self._first_edges[node + 1])

    def children_of(self, node: int) -> Numbers:
        edges = self.edges_of(node)
        return np.asarray(self.targets[edges[self.parent_edges[self.targets[edges]] == edges]])

    def referrers_of(self, node: int) -> Iterator[int]:
        edges = np.flatnonzero(self.targets == node)
        return map(int, self._first_edges.searchsorted(edges, "right") - 1)

    def parent_types(self, nodes: Numbers) -> Numbers:
        return np.asarray(self._types[self.parents[nodes]])

    def count_edges(self, node: int, *kinds: str) -> int:
        wanted = [self._edge_types.index(kind) for kind in kinds]
        return int(np.isin(self._kinds[self.edges_of(node)], wanted).sum())

    def edge(self, edge: int) -> tuple[str, str]:
        """Return an edge's kind and name. A property's name may be the job's data, as a key."""
        kind = self._edge_types[self._kinds[edge]]
        return kind, "" if kind in ("element", "hidden") else self._texts[self._labels[edge]]

    def type_of(self, node: int) -> str:
        return self._node_types[int(self._types[node])]

    def raw_name(self, node: int) -> str:
        return self._texts[int(self._names[node])]

    def class_of(self, node: int) -> str:
        """Return the node's constructor name, or a name for its type. It is never the job's
        data."""
        type_ = self.type_of(node)
        if type_ in _NAMED_TYPES:
            return self.raw_name(node).rpartition(" / ")[2] or self.raw_name(node).partition(" ")[0]
        return "string" if type_.endswith("string") else _PLAIN_NAMES.get(type_, f"({type_})")

    def classes(self, nodes: Numbers, sizes: Numbers) -> Iterator[tuple[str, int, int]]:
        """Yield (class, count, sum of `sizes`) for these nodes. A class may come more than once."""
        named = [n for n, name in enumerate(self._node_types) if name in _NAMED_TYPES]
        types = self._types[nodes]
        keys = (
            np.where(np.isin(types, named), self._names[nodes], 0) * len(self._node_types) + types
        )
        _, firsts, which, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        totals = np.bincount(which, sizes[nodes], len(firsts))
        for first, count, total in zip(firsts, counts, totals, strict=True):
            yield self.class_of(int(nodes[first])), int(count), int(total)
