"""Chooses, of all the deaths that a text tells, those to report, and gives them processes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Evidence, Instance, Kill, Party

# A log of months may tell thousands of deaths, of which a report can show a few.
MOST_DEATHS = 20

Cast = list[tuple[Kill, dict[Party, Instance]]]


def _detail(kill: Kill) -> int:
    return bool(kill.death.limit_bytes) + min(2, len(kill.held))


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
        chosen.append(replace(best, death=replace(best.death, times=len(distinct))))
    return sorted(chosen, key=lambda kill: not _detail(kill))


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


def deaths_of(cast: Cast, ids: Mapping[Instance, str]) -> tuple[Death, ...]:
    return tuple(
        replace(
            kill.death,
            victims=tuple(dict.fromkeys(ids[parties[party]] for party in kill.victims)),
            held={
                ids[each]: kill.held[party] for party, each in parties.items() if party in kill.held
            },
            asker=kill.death.asker and mask_text(kill.death.asker),
            place=mask_text(kill.death.place),
        )
        for kill, parties in cast
    )
