"""Chooses which of a text's OOM kills to report, and links them to processes and GPUs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import RUNTIMES, Death
from memwhy.pasted.parsed import GpuTrack, Instance, Kill, Parsed, Party

# A log of several months may have thousands of kills, and a report can show only a few.
MAX_DEATHS = 20
# PyTorch's total leaves out the driver's reserve, and `nvidia-smi` ran at another moment.
MATCH_SHARE = 0.05

LinkedKills = list[tuple[Kill, dict[Party, Instance]]]


def _detail_score(kill: Kill) -> int:
    is_named = kill.death.killer in RUNTIMES and kill.death.source != "unknown"
    return bool(kill.death.limit_bytes) + min(2, len(kill.held)) + is_named


def _merge_similar(kills: list[Kill]) -> list[Kill]:
    """Merge similar kills into the latest, most detailed one. Return them newest first."""
    detailed = {(kill.death.killer, kill.death.place) for kill in kills if _detail_score(kill)}
    detailed |= {(killer, "") for killer, _ in detailed}
    alike = defaultdict(list)
    for kill in reversed(kills):
        if _detail_score(kill) or (kill.death.killer, kill.death.place) not in detailed:
            names = frozenset(re.sub(r"\d+", "", party.name) for party in kill.victims)
            alike[kill.death.killer, kill.death.source, names].append(kill)
    chosen = []
    for same in [*alike.values()][:MAX_DEATHS]:
        # A traceback or a retry repeats the message of one death.
        distinct = {(*kill.victims, kill.death.place, kill.death.used_bytes) for kill in same}
        best = max(same, key=_detail_score)
        death = replace(best.death, times=len(distinct))
        # A runtime's error, its chained causes and the GC log each supply some of the fields.
        for other in (each.death for each in same if death.killer in RUNTIMES):
            death = replace(other, **{name: value for name, value in vars(death).items() if value})
            death = replace(death, parts={**other.parts, **death.parts})
        chosen.append(replace(best, death=death))
    return sorted(chosen, key=lambda kill: not _detail_score(kill))


def match_gpus(parsed: Parsed) -> None:
    """Add PyTorch's view of its GPUs if the text lists none, or else note which listed GPU is
    which. PyTorch numbers them its own way, so they are matched by their sizes, not by index."""
    listed, deaths = dict(parsed.gpus), [kill.death for kill in parsed.kills[::-1]]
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
            parsed.gpus[label] = GpuTrack(name="as PyTorch saw it", total_bytes=total_bytes)
            if "free" in death.parts:
                parsed.gpus[label].add(None, used=used_bytes)
        elif matches != [label]:
            which = f"The figures do not tell which of `nvidia-smi`'s GPUs is PyTorch's {label}."
            if len(matches) == 1:
                which = f"By its figures, PyTorch's {label} is `nvidia-smi`'s {matches[0]}."
            why = "PyTorch numbers only the GPUs in CUDA_VISIBLE_DEVICES, starting from 0."
            parsed.assume(which, why)


def link_kills(parsed: Parsed) -> LinkedKills:
    """Find or add each kill's processes. Only the first kill adds samples, as times differ."""
    linked: LinkedKills = []
    labelled = {each.label: each for each in parsed.instances.values()}
    for kill in _merge_similar(parsed.kills):
        largest = sorted(kill.held, key=kill.held.__getitem__, reverse=True)
        parties = {}
        for party in dict.fromkeys([*kill.victims, *largest[: MAX_DEATHS if linked else None]]):
            instance = None if party.pid else labelled.get(party.name)
            if instance is None:
                names = (party.name, None) if party.is_command else ("", party.name)
                instance = parsed.instance("death", party, party.pid, *names)
                if not linked and kill.held.get(party) and kill.death.source != "gpu":
                    instance.add(None, rss=kill.held[party])
                    instance.measure = kill.measure
            parties[party] = instance
        linked.append((kill, parties))
    return linked


def deaths_of(linked: LinkedKills, ids: Mapping[Instance, str]) -> Iterator[Death]:
    for kill, parties in linked:
        victims = tuple(dict.fromkeys(ids[parties[party]] for party in kill.victims))
        held = {ids[parties[x]]: size for x, size in kill.held.items() if x in parties}
        asker, place = kill.death.asker and mask_text(kill.death.asker), mask_text(kill.death.place)
        yield replace(kill.death, victims=victims, held=held, asker=asker, place=place)
