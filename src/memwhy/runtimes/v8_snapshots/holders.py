"""Finds the containers that hold most of a snapshot's bytes, and names each from the code."""

import re
from collections import Counter
from collections.abc import Iterator

from memwhy.holder import Holder
from memwhy.runtimes.v8_snapshots.graph import STACK_ROOTS, HeapGraph, Numbers

SHOWN_STEPS, MIN_ENTRIES = 4, 4
# An object with more properties than this is a dictionary, whose keys are data.
MAX_FIELDS = 48
# The same field this many times in a row is a linked list.
LINKED_STEPS = 3
_COLLECTIONS = ("Array", "Map", "Set", "WeakMap", "WeakSet")
_BACKING_STORES = ("table", "elements", "properties")
_IDENTIFIER = re.compile(r"#?[A-Za-z_$][A-Za-z_$]{0,39}\d{0,2}|<symbol [\w.]{1,40}>")
_GLOBAL = re.compile(r"global( /|$)|\w+ (\[JSGlobalObject\]|\(global\*?\))")
_PACKAGE = re.compile(r".*/node_modules/((?:@[^/]+/)?[^/]+)/")


def _is_dictionary(graph: HeapGraph, node: int) -> bool:
    is_plain = graph.type_of(node) == "object" and graph.raw_name(node) == "Object"
    return is_plain and graph.count_edges(node, "property", "element") > MAX_FIELDS


def _is_collection(graph: HeapGraph, node: int) -> bool:
    if graph.parent_edges[node] >= 0 and graph.edge(graph.parent_edges[node])[1] in _BACKING_STORES:
        return graph.edge(graph.parent_edges[node])[0] == "internal"
    return graph.class_of(node) in _COLLECTIONS or _is_dictionary(graph, node)


def _list_head(graph: HeapGraph, node: int) -> int | None:
    """Return the node a few links up if this one is inside a linked list, and else None."""
    steps = set()
    for _ in range(LINKED_STEPS):
        if not node:
            return None
        steps.add((*graph.edge(graph.parent_edges[node]), graph.class_of(node)))
        node = int(graph.parents[node])
    return node if len(steps) == 1 and steps.pop()[0] == "property" else None


def _containers(graph: HeapGraph, sizes: Numbers, least_bytes: float) -> Counter[int]:
    """Return bytes by container. Descend from the root until a node's bytes are spread over many
    children."""
    found, waiting = Counter[int](), [0]
    while waiting:
        node = waiting.pop()
        children = graph.children_of(node)
        large = children[sizes[children] >= least_bytes]
        if (head := _list_head(graph, node)) is not None:
            found[head] += int(sizes[node])
            continue
        is_spread = len(children) >= MIN_ENTRIES and 2 * sizes[children].max() < sizes[node]
        if is_spread and _is_collection(graph, node):
            large = large[:0]
        waiting += large.tolist()
        found[node] += int(sizes[node] - sizes[large].sum())
    return found


def _owner(graph: HeapGraph, node: int) -> int:
    """Return the JavaScript object of which this node is an internal part, such as a Map's
    table."""
    while node and graph.edge(graph.parent_edges[node])[0] in ("internal", "hidden"):
        if graph.class_of(node) == "Context" or graph.raw_name(graph.parents[node]) in STACK_ROOTS:
            break
        node = int(graph.parents[node])
    return node


def _script_of(graph: HeapGraph, context: int) -> str | None:
    """Return the script of any function that closes over this context's variables."""
    closures = (each for each in graph.referrers_of(context) if graph.type_of(each) == "closure")
    node = next(closures, None)
    for names in (("shared",), ("script", "script_or_debug_info")):
        edges = graph.edges_of(node) if node is not None else ()
        node = next((graph.targets[each] for each in edges if graph.edge(each)[1] in names), None)
    name = "" if node is None else graph.raw_name(node).rpartition(" / ")[2]
    return name.removeprefix("file://") if name.startswith(("/", "file:///", "node:")) else None


def _path(graph: HeapGraph, node: int) -> tuple[str, str | None]:
    """Return a path to the node, from the nearest variable or else of the last few fields, and that
    variable's script, if known."""
    steps: list[str] = []
    while node and len(steps) < SHOWN_STEPS:
        (kind, name), node = graph.edge(graph.parent_edges[node]), int(graph.parents[node])
        if graph.raw_name(node) in STACK_ROOTS:
            return "".join(["(a local variable)", *steps]), None
        if kind == "context":
            return "".join([name, *steps]), _script_of(graph, node)
        is_member = kind in ("property", "element")
        if kind == "property" and _IDENTIFIER.fullmatch(name) and not _is_dictionary(graph, node):
            steps.insert(0, f"[{name[8:-1]}]" if name[0] == "<" else f".{name}")
        elif name == "table" or (is_member and graph.type_of(node) != "synthetic"):
            steps.insert(0, "[...]")
        if _GLOBAL.match(graph.raw_name(node)) and graph.type_of(node) == "object":
            return "".join(["globalThis", *steps]), None
        above = int(graph.parents[node])
        if graph.type_of(above) == "synthetic" and graph.raw_name(above) not in STACK_ROOTS:
            break
    if not steps:
        return "", None
    start = graph.class_of(node) if graph.type_of(node) == "object" else "(internal)"
    return "".join([start, *steps]), None


def _holder(graph: HeapGraph, sizes: Numbers, node: int, size_bytes: int) -> Holder:
    owner = _owner(graph, node)
    path, script = _path(graph, owner)
    package = _PACKAGE.match(script or "")
    contents = sorted(graph.classes(graph.children_of(node), sizes), key=lambda each: -each[2])
    is_listed = graph.class_of(owner) == "Array" or _is_dictionary(graph, owner)
    entries = graph.count_edges(owner, "element", "property") - 1 if is_listed else None
    if graph.class_of(owner) in ("Map", "Set") and contents and contents[0][0] != "string":
        entries = contents[0][1]  # keys that are numbers have no edges, so the values are counted
    return Holder(
        state="kept",
        path=(path, *([script] if script else [])) if path else (),
        container_type=graph.class_of(owner),
        entries=entries,
        object_type=contents[0][0] if contents else None,
        package=package[1] if package else None,
        retained_bytes=size_bytes,
    )


def holders_of(graph: HeapGraph, sizes: Numbers, least_bytes: float) -> Iterator[Holder]:
    """Yield the containers that retain at least `least_bytes`, largest first. `sizes` has each
    node's retained bytes. V8's internal containers have an empty path."""
    for node, size_bytes in _containers(graph, sizes, least_bytes).most_common():
        if size_bytes >= least_bytes:
            yield _holder(graph, sizes, node, size_bytes)
