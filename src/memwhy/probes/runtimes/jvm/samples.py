"""Extracts from a Flight Recorder file where old objects were allocated, what retains them, and
which Java code asks for native memory.

Only names from the code are kept. JFR's descriptions may quote the job's data, so only a class's
name and a collection's size are taken from those.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from memwhy.probes.runtimes.jvm import jfr_file
from memwhy.probes.runtimes.jvm.jfr_file import JfrEvent, Struct

Call = tuple[str, str, int]  # class, method and line
Stack = tuple[Call, ...]  # innermost first

STACK_DEPTH, MAX_LINKS, MAX_OLD_OBJECTS = 32, 256, 128
_OLD, _NATIVE, _ALLOCATED = (
    "jdk.OldObjectSample",
    "jdk.NativeMethodSample",
    "jdk.ObjectAllocationSample",
)
_STATIC, _NO_LINE = 0x8, 1 << 31
# An object that is allocated beneath one of these methods owns native memory.
_OWNER = re.compile(
    r"java\.nio\.(DirectByteBuffer\.<init>|ByteBuffer\.allocateDirect)"
    r"|java\.util\.zip\.(GZIP\w+|Deflater\w*|Inflater\w*|Zip\w+Stream)\.<init>"
    r"|.*io\.netty\.buffer\.\w+\.(newDirectBuffer|newChunk)"
)


class Samples(NamedTuple):
    old_objects: list[dict[str, Any]]
    # Stacks inside a native method, or making the Java object that owns native memory.
    native_stacks: Counter[Stack]


def class_name(name: str | None) -> str:
    """Return a dotted class name, without the address that a lambda's class has in its name."""
    return re.sub(r"[/+.]0x[0-9a-f]+.*", "", name or "").replace("/", ".")


def _name(type_: Struct | None) -> str:
    return class_name(type_["name"] if type_ else None)


def _links(sample: Struct) -> Iterator[dict[str, Any]]:
    """Yield the chain of references, from the object towards its GC root or a static field."""
    referrer = sample["referrer"]
    while referrer and (holder := referrer["object"]):
        field, description = referrer["field"] or Struct(), holder["description"] or ""
        size = re.fullmatch(r"Size: (\d+)", description)
        owner = re.fullmatch(r"Class Name: (\S+)", description)
        is_static = bool(owner and (field["modifiers"] or 0) & _STATIC)
        yield {
            "type": class_name(owner[1]) if owner and is_static else _name(holder["type"]),
            "field": field["name"],
            "entries": int(size[1]) if size else None,
            "is_static": is_static,
            "slots": (referrer["array"] or Struct())["size"],
        }
        referrer = None if is_static else holder["referrer"]


def _stack(trace: Struct | None) -> Stack:
    frames = trace["frames"][:STACK_DEPTH] if trace else []
    return tuple(
        (_name(method["type"]), method["name"] or "", line if line < _NO_LINE else 0)
        for frame in frames
        for method, line in [(frame["method"], frame["lineNumber"])]
        if method
    )


def _old_object(event: JfrEvent) -> dict[str, Any]:
    fields = event.fields
    links = islice(_links(fields["object"]), MAX_LINKS)
    return {
        "type": _name(fields["object"]["type"]),
        "age_s": round((fields["startTime"] - fields["allocationTime"]) / event.ticks_per_s, 2),
        "stack": _stack(fields["stackTrace"]),
        "links": [link for link, _ in groupby(links)],  # a linked list repeats one link
        "root": (fields["root"] or Struct())["type"],
    }


def _spread(events: list[JfrEvent]) -> list[JfrEvent]:
    """Keep a few samples from each quarter of their time span, as most may be from start-up."""
    events = sorted(events, key=lambda each: each.fields["allocationTime"])
    first, last = (events[end].fields["allocationTime"] for end in (0, -1))
    parts = groupby(
        events, lambda x: (x.fields["allocationTime"] - first) * 4 // (last - first + 1)
    )
    kept = []
    for _, group in parts:
        part = list(group)
        kept += part[:: -(-4 * len(part) // MAX_OLD_OBJECTS)]
    return kept


def _from_owner(stack: Stack) -> Stack:
    """Cut a stack to start at the method that owns native memory. It is empty if none does."""
    owners = (i for i, call in enumerate(stack) if _OWNER.fullmatch(f"{call[0]}.{call[1]}"))
    return stack[next(owners, len(stack)) :]


def read(data: bytes) -> Samples | None:
    """Return the samples in a `.jfr` file, or None if it is damaged or cut short."""
    with suppress(*jfr_file.DAMAGE):
        events = list(jfr_file.events(data, (_OLD, _NATIVE, _ALLOCATED)))
        stacks: dict[tuple[bool, int], Stack] = {}
        native = Counter[Stack]()
        for name, fields, _ in events:
            key = name == _NATIVE, id(trace := fields["stackTrace"])
            if key not in stacks:
                stacks[key] = _stack(trace) if name == _NATIVE else _from_owner(_stack(trace))
            native[stacks[key]] += 1
        del native[()]
        # The file also has the objects of the dumps before it, each under that dump's time.
        old = [each for each in events if each.name == _OLD and each.fields["object"]]
        latest = max((each.fields["startTime"] for each in old), default=0)
        old = [each for each in old if each.fields["startTime"] == latest]
        return Samples([*map(_old_object, _spread(old))] if old else [], native)
    return None
