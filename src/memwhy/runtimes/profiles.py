"""Reads what a runtime's own profiler recorded: growth by stack, and the pauses that it caused."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.runtimes.interface import Caveat
from memwhy.units import count_of

T = TypeVar("T")


def fact_of(process: Process, name: str, kind: type[T]) -> T | None:
    """Decode a recorded fact that holds JSON, or return None if it is missing or damaged."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(process.facts.get(name, ""), type=kind)
    return None


def gaining_stacks(process: Process, kind: str, language: str) -> dict[Site, float]:
    """Return each profiled stack's share of a heap's growth, over about the later half of the
    readings. With only one profile, the shares are of what is live."""
    profile, columns = process.profile, process.profile.columns(kind)
    if not columns:
        return {}
    sizes = profile.low[:, columns]
    # A profile changes only with a GC, and the last GC may have come before the middle.
    earlier = np.flatnonzero((sizes != sizes[-1]).any(axis=1) & sizes.any(axis=1))
    middle = profile.index_at((profile.start_s[0] + profile.start_s[-1]) / 2)
    gains = (sizes[-1] - (sizes[min(middle, earlier[-1])] if len(earlier) else 0)).clip(0)
    return {
        replace(profile.sites[column], name=language): float(gain / gains.sum())
        for column, gain in zip(columns, gains, strict=True)
        if gain
    }


def pauses(process: Process, fact: str, flag: str) -> Caveat | None:
    """Return a note on the pauses caused by the profiler that `flag` turns on, if any."""
    if not (figures := fact_of(process, fact, tuple[int, float, float])):
        return None
    count, longest_s, all_s = figures
    return Caveat(
        f"`{flag}` paused {process.label} {count_of(count, 'time')}, for "
        f"{all_s * 1000:,.0f} ms in all and {longest_s * 1000:,.0f} ms at most.",
        "Each pause is a collection or a walk of the heap that the job would not have made then.",
    )
