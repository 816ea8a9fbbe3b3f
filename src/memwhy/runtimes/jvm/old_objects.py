"""Turns Flight Recorder's samples of old objects into the lines and holders of a Java leak.

The samples are of objects that are still live. They should span the run, but may all be early ones.
"""

from collections import Counter, defaultdict
from typing import TypedDict

import msgspec

from memwhy.holder import Holder
from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.runtimes.collections import START_UP_SHARE
from memwhy.runtimes.interface import COMMAND
from memwhy.runtimes.jvm.counters import counters_of, jcmd
from memwhy.runtimes.jvm.java_frames import PLATFORM, Call, Frames
from memwhy.runtimes.profiles import fact_of

FACT = "java-old-objects"
# Objects younger than YOUNG_SHARE of the run may be work in progress. Objects made within BURST_S
# are a single burst.
BURST_S, YOUNG_SHARE = 1, 0.1
# Fewer samples than this are chance, and so is a path or a line with less than this share of them.
MIN_SAMPLES, MIN_SHARE = 5, 0.1
_PRIMITIVES = dict(
    zip("BCDFIJSZ", "byte char double float int long short boolean".split(), strict=True)  # noqa: SIM905
)


class _Link(msgspec.Struct, frozen=True):
    """One reference on the path to a GC root: the referring object's type and field."""

    type: str
    field: str | None
    entries: int | None
    is_static: bool
    slots: int | None = None  # of an array


class _Sample(msgspec.Struct):
    type: str
    age_s: float | None
    stack: tuple[Call, ...]  # innermost first
    links: tuple[_Link, ...]  # from the object towards the root
    root: str | None


class Explanation(TypedDict):
    """The fields of `ManagedHeap` that say where a leak is."""

    cure: str
    sites: dict[Site, float]
    holders: tuple[Holder, ...]


def _type_name(name: str) -> str:
    """Return a short Java name for a JVM type, such as `byte[]` for `[B`."""
    inner = name.lstrip("[")
    depth = len(name) - len(inner)
    if depth:
        inner = _PRIMITIVES.get(inner) or inner.removeprefix("L").removesuffix(";")
    return inner.rpartition(".")[2] + "[]" * depth


def _sites(process: Process, samples: list[_Sample]) -> dict[Site, float]:
    stacks = Counter((sample.type, sample.stack) for sample in samples if sample.stack)
    frames = Frames(process)
    return {
        Site("object", frames.of(stack), name=_type_name(type_)): count / len(samples)
        for (type_, stack), count in stacks.most_common()
    }


def _is_inner(link: _Link) -> bool:
    """True if the link is internal to one of the JDK's collections."""
    return not link.is_static and (link.field is None or bool(PLATFORM.match(link.type)))


def _is_table_of(link: _Link) -> bool:
    """True if the link points to a collection's backing array. A user's class may extend one."""
    return _is_inner(link) or link.entries is not None


def _holder_path(sample: _Sample) -> tuple[tuple[str, ...], _Link | None]:
    """Return the path to the largest collection between the root and the object, and that
    collection. Not every collection reports its size, but its backing array does."""
    links = sample.links[::-1]
    sizes = [max(link.entries or 0, link.slots or 0) for link in links]
    end = sizes.index(max(sizes)) if any(sizes) else len(links)
    if 0 < end < len(links) and links[end].slots and _is_table_of(links[end - 1]):
        end -= 1
    fields = [link for link in links[:end] if not _is_inner(link)]
    container = links[end] if end < len(links) else None
    if not fields:
        return ((sample.root or "a root").lower(),) if links else (), container
    # From a static field, the whole path names the code. Any other root is just some thread's.
    shown = fields if fields[0].is_static else fields[-1:]
    names = dict.fromkeys(link.field or "" for link in shown)
    return (".".join([_type_name(shown[0].type), *names]),), container


def _holders(process: Process, samples: list[_Sample]) -> tuple[Holder, ...]:
    by_path = defaultdict(list)
    for sample in samples:
        path, container = _holder_path(sample)
        if path:
            by_path[path].append((sample.type, container))
    return tuple(
        Holder(
            state="kept",
            path=path,
            container_type=_type_name(container.type) if container else None,
            entries=container.entries if container else None,
            object_type=_type_name(Counter(type_ for type_, _ in found).most_common(1)[0][0]),
            share=len(found) / len(samples),
            processes=(process.id,),
        )
        for path, found in sorted(by_path.items(), key=lambda item: -len(item[1]))
        for container in [found[0][1]]
        if len(found) >= max(MIN_SAMPLES, MIN_SHARE * len(samples))
    )


def _after_loading(samples: list[_Sample], span_s: float) -> tuple[list[_Sample], bool]:
    """Return the samples made after start-up, and False. If too few are, return the later half of
    the early ones (or none if that was one burst), and True."""
    late = [each for each in samples if (each.age_s or 0) <= (1 - START_UP_SHARE) * span_s]
    # The youngest may be in a full cache, or part of the work in progress.
    aged = [each for each in late if (each.age_s or 0) >= YOUNG_SHARE * span_s]
    if len(late) >= MIN_SAMPLES or not samples:
        return aged if len(aged) >= MIN_SAMPLES else late, False
    half = sorted(samples, key=lambda each: each.age_s or 0)[: len(samples) // 2 + 1]
    return half if (half[-1].age_s or 0) - (half[0].age_s or 0) > BURST_S else [], True


def _without_caches(late: list[_Sample], samples: list[_Sample]) -> list[_Sample]:
    """Drop the samples of holders that have only young objects. Those are caches that evict,
    whereas a leak has objects of every age."""
    oldest_s: dict[tuple[str, ...], float] = defaultdict(float)
    for sample in samples:
        path = _holder_path(sample)[0]
        oldest_s[path] = max(oldest_s[path], sample.age_s or 0)
    counts = Counter(_holder_path(sample)[0] for sample in late)
    ages_s = (oldest_s[path] for path, count in counts.items() if path and count >= MIN_SAMPLES)
    least_s = (1 - START_UP_SHARE) * max(ages_s, default=0)
    return [sample for sample in late if oldest_s[_holder_path(sample)[0]] >= least_s]


def profiler_for(process: Process) -> str:
    """Return the command that would turn on Flight Recorder, or "" if it was already on."""
    if "java-jfr" in process.facts or FACT in process.facts:
        return ""
    is_running = process.pid and not process.has_ended and counters_of(process)
    return f"memwhy watch --jfr {process.pid}" if is_running else f"memwhy run --jfr -- {COMMAND}"


def callers_advice(process: Process) -> str:
    """Return how to get the Java frames of native memory that has none."""
    if command := profiler_for(process):
        return f"To get the Java code that calls for it, run `{command}`."
    return "Flight Recorder has not yet sampled the Java code that calls for it: record for longer."


def _gaining_classes(process: Process) -> str:
    classes = fact_of(process, "java-classes", list[tuple[str, int]]) or []
    listed = ", ".join(f"{count:,} more `{_type_name(name)}`" for name, count in classes)
    return f"Its last counts of live objects found {listed}. " if listed else ""


def explain(process: Process) -> Explanation:
    """Return the allocation sites and holders of a Java heap leak, if sampled, and the advice."""
    dump = f"Take a heap dump with {jcmd(process, 'GC.heap_dump FILE')}, and see what retains most."
    if command := profiler_for(process):
        cure = f"To name the line and the field that keep them, run `{command}`."
        return Explanation(
            cure=f"Something still refers to these objects. {cure}", sites={}, holders=()
        )
    span_s = fact_of(process, "java-sampled-s", float) or process.end_s - process.start_s
    found = fact_of(process, FACT, list[_Sample]) or []
    samples, early = _after_loading(found, span_s)
    samples = _without_caches(samples, found)
    if len(samples) < MIN_SAMPLES:
        cure = "Flight Recorder has too few samples of them to name a line or a field."
        return Explanation(cure=f"{_gaining_classes(process)}{cure} {dump}", sites={}, holders=())
    holders = _holders(process, samples)
    cure = f"{_gaining_classes(process)}{dump}"
    if holders:
        cure = (
            f"`{holders[0].path[-1]}` keeps these objects. Remove each one when it is no longer "
            "needed, or give it a bound."
        )
    if early:
        cure += (
            " Flight Recorder's samples are all from early in the run, so check that it goes on."
        )
    return Explanation(cure=cure, sites=_sites(process, samples), holders=holders)
