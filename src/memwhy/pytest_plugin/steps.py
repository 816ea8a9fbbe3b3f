"""Decides from the tracer's samples after each step whether a test leaks. It reads nothing.

The steps are cut into thirds. A leak gains in each, where a cache that fills has stopped by the
last, and one that is merely refilled gains no more than sampling explains.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

from memwhy.units import KIB, MIB

SAMPLE_BYTES = 8 * KIB
# In each third. Python's own free lists and tables wander by less.
LEAST_TRACED_BYTES = 32 * KIB
# Resident memory also moves with the allocator's arenas, a MiB at a time.
LEAST_RESIDENT_BYTES = 2 * MIB
ERRORS = 3
# Memory that goes up and down from step to step must gain this many of its largest falls.
FALLS = 4

Line = TypeVar("Line", bound=Hashable)
# A sample's identity, and the bytes that it stands for and has itself.
Samples = Mapping[Hashable, tuple[int, int]]


@dataclass(frozen=True)
class Look(Generic[Line]):
    """The process between two steps."""

    lines: Mapping[Line, Samples]
    resident_bytes: int


@dataclass(frozen=True)
class Growth(Generic[Line]):
    """If it is not `is_steady`, it showed at the end and not all along."""

    bytes_per_step: float
    is_steady: bool
    lines: Mapping[Line, int]  # what each gained in all; empty if no traced call explains it


def _thirds(count: int) -> list[tuple[int, int]]:
    return list(pairwise(round(third * (count - 1) / 3) for third in range(4)))


def _gains(sizes: Sequence[int], least_bytes: Sequence[float]) -> list[bool]:
    """For each third, whether it gained."""
    fall_bytes = max(top - size for top, size in zip(accumulate(sizes, max), sizes, strict=True))
    is_clear = sizes[-1] - sizes[0] > FALLS * fall_bytes
    thirds = zip(_thirds(len(sizes)), least_bytes, strict=True)
    return [is_clear and sizes[last] - sizes[first] > least for (first, last), least in thirds]


def _total(samples: Samples) -> int:
    return sum(weight for weight, _ in samples.values())


def _error_bytes(before: Samples, after: Samples) -> float:
    """Only samples that came or went add to the error of a difference."""
    changed = [before.get(key) or after[key] for key in before.keys() ^ after.keys()]
    return math.sqrt(sum(weight * max(0, weight - size) for weight, size in changed))


def _traced_gains(steps: Sequence[Samples]) -> list[bool]:
    errors = [_error_bytes(steps[first], steps[last]) for first, last in _thirds(len(steps))]
    least = [max(LEAST_TRACED_BYTES, ERRORS * error) for error in errors]
    return _gains([*map(_total, steps)], least)


def _candidates(looks: Sequence[Look[Line]]) -> Iterator[tuple[list[bool], dict[Line, int]]]:
    """Each line alone, as another's ups and downs may hide it, and then all lines together."""
    gained: dict[Line, int] = defaultdict(int)
    for sign, look in ((1, looks[-1]), (-1, looks[0])):
        for line, samples in look.lines.items():
            gained[line] += sign * _total(samples)
    for line, size in gained.items():
        if size > LEAST_TRACED_BYTES:
            yield _traced_gains([look.lines.get(line, {}) for look in looks]), {line: size}
    whole = [{k: v for each in look.lines.values() for k, v in each.items()} for look in looks]
    yield _traced_gains(whole), {line: size for line, size in gained.items() if size > 0}


def growth_in(looks: Sequence[Look[Line]]) -> Growth[Line] | None:
    """None if the test kept nothing in its last third."""
    steps, found = len(looks) - 1, list(_candidates(looks))
    if lines := {k: v for gains, each in found if all(gains) for k, v in each.items()}:
        return Growth(sum(lines.values()) / steps, True, lines)
    resident = [look.resident_bytes for look in looks]
    if all(_gains(resident, [LEAST_RESIDENT_BYTES] * 3)):
        return Growth((resident[-1] - resident[0]) / steps, True, {})
    if lines := {k: v for gains, each in found if gains[-1] for k, v in each.items()}:
        return Growth(sum(lines.values()) / steps, False, lines)
    return None
