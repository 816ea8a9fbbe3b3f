"""Turns the tracer's samples after each step into an account, and has that decided. It reads
nothing."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, Bound
from memwhy.diagnose.accounts.lines import SIGNIFICANT_ERRORS
from memwhy.diagnose.decide import Limits, State, decide
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import KIB

SAMPLE_BYTES = 8 * KIB
# Python's own free lists and tables wander by less.
TRACED_NOISE_BYTES = 64 * KIB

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
    size: Series  # by step
    rate: Rate
    lines: Mapping[Line, int]  # what each gained in all; empty if no traced call explains it

    def state(self, bound: Bound | None = None, room_bytes: float = math.inf) -> State:
        """A test stands for work that is repeated without end, so any growth matters. It must
        have gone on for half of the steps."""
        steps = float(self.size.start_s[-1])
        test = Process(
            id="test", host="", pid=0, label="test", group="test", start_s=0, end_s=steps
        )
        account = Account(
            process=test, kind=Kind.TRACED, size=self.size, rate=self.rate, bound=bound
        )
        limits = Limits(size_bytes=0, room_bytes=room_bytes, lasting_s=steps / 2)
        return decide(account, self.rate, limits).state


def _total(samples: Samples) -> int:
    return sum(weight for weight, _ in samples.values())


def _error_bytes(before: Samples, after: Samples) -> float:
    """Only samples that came or went add to the error of a difference."""
    changed = [before.get(key) or after[key] for key in before.keys() ^ after.keys()]
    return math.sqrt(sum(weight * max(0, weight - size) for weight, size in changed))


def _growth(
    sizes: Sequence[int], noise_bytes: float, lines: Mapping[Line, int]
) -> Growth[Line] | None:
    size = Series.of_points(np.arange(len(sizes), dtype=float), np.array(sizes, float))
    rate = estimate(size, Work(), noise_bytes)
    growth = Growth(size, rate, lines) if rate else None
    return growth if growth and growth.state() >= State.UNSETTLED else None


def _of_lines(looks: Sequence[Look[Line]], lines: Mapping[Line, int]) -> Growth[Line] | None:
    steps = [{k: v for x in lines for k, v in look.lines.get(x, {}).items()} for look in looks]
    error_bytes = _error_bytes(steps[0], steps[-1])
    noise_bytes = max(TRACED_NOISE_BYTES, SIGNIFICANT_ERRORS * error_bytes)
    return _growth([*map(_total, steps)], noise_bytes, {k: v for k, v in lines.items() if v > 0})


def growth_in(looks: Sequence[Look[Line]]) -> Growth[Line] | None:
    """The worst of: the lines that leak, which others' ups and downs may hide, all lines together,
    and resident memory. None if the test's memory ends level."""
    gained = dict.fromkeys((line for look in looks for line in look.lines), 0)
    for line in gained:
        gained[line] = _total(looks[-1].lines.get(line, {})) - _total(looks[0].lines.get(line, {}))
    alone = (_of_lines(looks, {x: size}) for x, size in gained.items() if size > TRACED_NOISE_BYTES)
    by_state: dict[State, dict[Line, int]] = defaultdict(dict)
    for each in filter(None, alone):
        by_state[each.state()] |= each.lines
    found = [_of_lines(looks, lines) for lines in (*by_state.values(), gained)]
    found.append(_growth([look.resident_bytes for look in looks], NOISE_BYTES, {}))
    return max(filter(None, found), key=Growth.state, default=None)
