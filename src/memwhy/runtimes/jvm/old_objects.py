"""Turns Flight Recorder's samples of old objects into the lines and holders of a Java leak.

It keeps up to 256 live objects. They should be spread over the run, but may all be early ones.
"""

import re
import shlex
from collections import Counter, defaultdict
from typing import TypedDict

import msgspec

from memwhy.holder import Holder
from memwhy.model.recording import Process
from memwhy.model.sites import Frame, Site
from memwhy.runtimes.jvm.counters import jcmd

FACT = "java-old-objects"
# Objects from this first share of a life are what the program loaded.
LOADING_SHARE, BURST_S = 0.25, 1
# Fewer samples than this are chance, and so is a path or a line with less than this share of them.
LEAST_SAMPLES, LEAST_SHARE = 5, 0.1
_PLATFORM = re.compile(r"(javax?|jdk|sun|com\.sun|kotlin|scala)\.")
_PRIMITIVES = dict(
    zip("BCDFIJSZ", "byte char double float int long short boolean".split(), strict=True)  # noqa: SIM905
)


class _Link(msgspec.Struct, frozen=True):
    type: str
    field: str | None
    entries: int | None
    is_static: bool


class _Sample(msgspec.Struct):
    type: str
    age_s: float | None
    stack: tuple[tuple[str, str, int], ...]  # class, method and line, innermost first
    links: tuple[_Link, ...]  # from the object towards the root
    root: str | None


class Explanation(TypedDict):
    cure: str
    sites: dict[Site, float]
    holders: tuple[Holder, ...]


def _type_name(name: str) -> str:
    inner = name.lstrip("[")
    depth = len(name) - len(inner)
    if depth:
        inner = _PRIMITIVES.get(inner) or inner.removeprefix("L").removesuffix(";")
    return inner.rpartition(".")[2] + "[]" * depth


def _frame(class_name: str, method: str, line: int) -> Frame:
    """A class's file is not recorded, but is nearly always named for the outermost class."""
    return Frame(
        function=f"{class_name.rpartition('.')[2]}.{method}",
        file=class_name.partition("$")[0].replace(".", "/") + ".java",
        line=line if line > 0 else None,
        origin="standard" if _PLATFORM.match(class_name) else "user",
    )


def _sites(samples: list[_Sample]) -> dict[Site, float]:
    stacks = Counter((sample.type, sample.stack) for sample in samples if sample.stack)
    return {
        Site("object", tuple(_frame(*each) for each in stack), name=_type_name(type_)): count
        / len(samples)
        for (type_, stack), count in stacks.most_common()
    }


def _way(sample: _Sample) -> tuple[tuple[str, ...], _Link | None]:
    """The fields from the root to the largest collection, and that collection. The insides of
    the JDK's own collections are left out."""
    links = sample.links[::-1]
    sized = [link for link in links if link.entries is not None]
    container = max(sized, key=lambda link: link.entries or 0, default=None)
    path = [] if not links or links[0].is_static else [(sample.root or "a root").lower()]
    for link in links[: links.index(container)] if container else links:
        name = f"{_type_name(link.type)}.{link.field}"
        if link.field and (link.is_static or not _PLATFORM.match(link.type)) and name not in path:
            path.append(name)
    return tuple(path), container


def _holders(process: Process, samples: list[_Sample]) -> tuple[Holder, ...]:
    by_path = defaultdict(list)
    for sample in samples:
        path, container = _way(sample)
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
        if len(found) >= max(LEAST_SAMPLES, LEAST_SHARE * len(samples))
    )


def _after_loading(samples: list[_Sample], life_s: float) -> tuple[list[_Sample], bool]:
    """If it kept only early ones, their later half, provided that it was not made in one burst."""
    late = [each for each in samples if (each.age_s or 0) <= (1 - LOADING_SHARE) * life_s]
    if len(late) >= LEAST_SAMPLES or not samples:
        return late, False
    half = sorted(samples, key=lambda each: each.age_s or 0)[: len(samples) // 2 + 1]
    return half * ((half[-1].age_s or 0) - (half[0].age_s or 0) > BURST_S), True


def explain(process: Process) -> Explanation:
    dump = f"Take a heap dump with {jcmd(process, 'GC.heap_dump FILE')}, and see what retains most."
    if FACT not in process.facts:
        is_typable = process.is_root and all(map(str.isprintable, process.command))
        command = shlex.join(process.command) if is_typable else "COMMAND"
        cure = (
            f"To name the line and the field that keep them, run `memwhy run --jfr -- {command}`."
        )
        if not process.has_ended:
            cure = f"{dump} {cure}"
        if "java-jfr" in process.facts:  # it was asked, and has not answered
            cure = f"Flight Recorder names the line only when the JVM exits in order. {dump}"
        return Explanation(
            cure=f"Something still refers to these objects. {cure}", sites={}, holders=()
        )
    try:
        samples = msgspec.json.decode(process.facts[FACT], type=list[_Sample])
    except msgspec.DecodeError:
        samples = []
    life_s = process.end_s - process.start_s
    samples, early = _after_loading(samples, life_s)
    if len(samples) < LEAST_SAMPLES:
        cure = f"Flight Recorder gave too few samples, as it does under Shenandoah. {dump}"
        return Explanation(cure=cure, sites={}, holders=())
    holders = _holders(process, samples)
    cure = dump
    if holders:
        cure = (
            f"`{holders[0].path[-1]}` keeps these objects. Remove each one when it is no longer "
            "needed, or give it a bound."
        )
    if early:
        cure += (
            " Flight Recorder's samples are all from early in the run, so check that it goes on."
        )
    return Explanation(cure=cure, sites=_sites(samples), holders=holders)
