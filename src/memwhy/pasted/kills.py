"""Chooses, of all the deaths that a text tells, those to report, and gives them processes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import RUNTIMES, Death
from memwhy.pasted.evidence import Device, Evidence, Instance, Kill, Party

# A log of months may tell thousands of deaths, of which a report can show a few.
MOST_DEATHS = 20
# PyTorch's total leaves out what the driver reserves, and the two were not read at the same moment.
MATCH_SHARE = 0.05

Cast = list[tuple[Kill, dict[Party, Instance]]]


def _detail(kill: Kill) -> int:
    is_named = kill.death.killer in RUNTIMES and kill.death.source != "unknown"
    return bool(kill.death.limit_bytes) + min(2, len(kill.held)) + is_named


def _chosen(kills: list[Kill]) -> list[Kill]:
    """Of deaths that are alike, the last that is told in full. The latest comes first."""
    told = {(kill.death.killer, kill.death.place) for kill in kills if _detail(kill)}
    told |= {(killer, "") for killer, _ in told}
    alike = defaultdict(list)
    for kill in reversed(kills):
        if _detail(kill) or (kill.death.killer, kill.death.place) not in told:
            names = frozenset(re.sub(r"\d+", "", party.name) for party in kill.victims)
            alike[kill.death.killer, kill.death.source, names].append(kill)
    chosen = []
    for same in [*alike.values()][:MOST_DEATHS]:
        # A traceback or a retry repeats the message of one death.
        distinct = {(*kill.victims, kill.death.place, kill.death.used_bytes) for kill in same}
        best = max(same, key=_detail)
        death = replace(best.death, times=len(distinct))
        # An error, its causes and the GC log before it each tell a part.
        for other in (each.death for each in same if death.killer in RUNTIMES):
            death = replace(other, **{name: value for name, value in vars(death).items() if value})
            death = replace(death, parts={**other.parts, **death.parts})
        chosen.append(replace(best, death=death))
    return sorted(chosen, key=lambda kill: not _detail(kill))


def match_gpus(evidence: Evidence) -> None:
    """Adds PyTorch's view of its GPUs where the text has no other, or says which is which. It
    numbers them its own way, so equal numbers prove nothing, and the figures have to match."""
    listed, deaths = dict(evidence.gpus), [kill.death for kill in evidence.kills[::-1]]
    firsts = {x.place or "GPU 0": x for x in deaths if x.killer == "cuda" and x.limit_bytes}
    for label, death in firsts.items():
        total_bytes = death.limit_bytes or 0
        used_bytes = max(0, total_bytes - death.parts.get("free", 0))
        matches = [
            name
            for name, gpu in listed.items()
            if abs((gpu.total_bytes or total_bytes) - total_bytes) <= MATCH_SHARE * total_bytes
            if any(abs(x["used"] - used_bytes) <= MATCH_SHARE * total_bytes for x in gpu.samples)
        ]
        if not listed:
            evidence.gpus[label] = Device(name="as PyTorch saw it", total_bytes=total_bytes)
            if "free" in death.parts:
                evidence.gpus[label].add(None, used=used_bytes)
        elif matches != [label]:
            which = f"The figures do not tell which of `nvidia-smi`'s GPUs is PyTorch's {label}."
            if len(matches) == 1:
                which = f"By its figures, PyTorch's {label} is `nvidia-smi`'s {matches[0]}."
            why = "PyTorch numbers only the GPUs in CUDA_VISIBLE_DEVICES, starting from 0."
            evidence.assume(which, why)


def cast_kills(evidence: Evidence) -> Cast:
    """Sizes from several moments must not be added up, so only the first death's become samples."""
    cast: Cast = []
    labelled = {each.label: each for each in evidence.instances.values()}
    for kill in _chosen(evidence.kills):
        largest = sorted(kill.held, key=kill.held.__getitem__, reverse=True)
        parties = {}
        for party in dict.fromkeys([*kill.victims, *largest[: MOST_DEATHS if cast else None]]):
            instance = None if party.pid else labelled.get(party.name)
            if instance is None:
                names = (party.name, None) if party.is_command else ("", party.name)
                instance = evidence.instance("death", party, party.pid, *names)
                if not cast and kill.held.get(party) and kill.death.source != "gpu":
                    instance.add(None, rss=kill.held[party])
                    instance.measure = kill.measure
            parties[party] = instance
        cast.append((kill, parties))
    return cast


def deaths_of(cast: Cast, ids: Mapping[Instance, str]) -> Iterator[Death]:
    for kill, parties in cast:
        victims = tuple(dict.fromkeys(ids[parties[party]] for party in kill.victims))
        held = {ids[parties[x]]: size for x, size in kill.held.items() if x in parties}
        asker, place = kill.death.asker and mask_text(kill.death.asker), mask_text(kill.death.place)
        yield replace(kill.death, victims=victims, held=held, asker=asker, place=place)
