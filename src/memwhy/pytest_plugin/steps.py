"""Decides whether a repeated test leaks, from snapshots of its memory after each step.

The snapshots become a series, which is judged by the same code as a recording's. Nothing here reads
the machine.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, AccountBound
from memwhy.diagnose.accounts.lines import SIGNIFICANT_ERRORS
from memwhy.diagnose.decide import Circumstances, State, decide
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import KIB

# The tracer's sampling interval in a test. It is finer than in a job, as a test's leak is small.
SAMPLE_BYTES = 8 * KIB
# Growth must exceed this. Python's own free lists and tables vary by less.
TRACED_NOISE_BYTES = 64 * KIB

Line = TypeVar("Line", bound=Hashable)
# Maps a sample's identity to its weight, which is the bytes that it stands for, and its own size.
Samples = Mapping[Hashable, tuple[int, int]]


@dataclass(frozen=True)
class StepSnapshot(Generic[Line]):
    """The process's live samples by line, and its private RSS, between two steps."""

    lines: Mapping[Line, Samples]
    resident_bytes: int


@dataclass(frozen=True)
class StepGrowth(Generic[Line]):
    """Memory that rose as the test was repeated."""

    size: Series  # by step
    rate: Rate
    lines: Mapping[Line, int]  # what each gained in all; empty if no traced call explains it

    def state(self, bound: AccountBound | None = None, room_bytes: float = math.inf) -> State:
        """Decide whether the growth is a leak, given any ceiling on it and the room that there is.

        A test stands for work that is repeated without end, so growth of any size matters. It must
        have gone on for half of the steps.
        """
        steps = float(self.size.start_s[-1])
        test = Process(
            id="test", host="", pid=0, label="test", group="test", start_s=0, end_s=steps
        )
        account = Account(
            process=test, kind=Kind.TRACED, size=self.size, rate=self.rate, bound=bound
        )
        limits = Circumstances(size_bytes=0, room_bytes=room_bytes, lasting_s=steps / 2)
        return decide(account, self.rate, limits).state


def _total(samples: Samples) -> int:
    return sum(weight for weight, _ in samples.values())


def _error_bytes(before: Samples, after: Samples) -> float:
    """Return the standard error of the change between two sets of samples.

    Only samples that came or went add to it.
    """
    changed = [before.get(key) or after[key] for key in before.keys() ^ after.keys()]
    return math.sqrt(sum(weight * max(0, weight - size) for weight, size in changed))


def _growth(
    sizes: Sequence[int], noise_bytes: float, lines: Mapping[Line, int]
) -> StepGrowth[Line] | None:
    """Return the growth in these sizes, one for each step, or None if they end level."""
    size = Series.of_points(np.arange(len(sizes), dtype=float), np.array(sizes, float))
    rate = estimate(size, Work(), noise_bytes)
    growth = StepGrowth(size, rate, lines) if rate else None
    return growth if growth and growth.state() >= State.UNSETTLED else None


def _growth_of_lines(
    snapshots: Sequence[StepSnapshot[Line]], lines: Mapping[Line, int]
) -> StepGrowth[Line] | None:
    """Return the growth of these lines together. `lines` gives the bytes that each gained."""
    steps = [
        {k: v for x in lines for k, v in snapshot.lines.get(x, {}).items()}
        for snapshot in snapshots
    ]
    error_bytes = _error_bytes(steps[0], steps[-1])
    noise_bytes = max(TRACED_NOISE_BYTES, SIGNIFICANT_ERRORS * error_bytes)
    return _growth([*map(_total, steps)], noise_bytes, {k: v for k, v in lines.items() if v > 0})


def growth_in(snapshots: Sequence[StepSnapshot[Line]]) -> StepGrowth[Line] | None:
    """Return the worst growth in the snapshots, or None if the test's memory ends level.

    Three things are judged: the lines that grow by themselves, which the ups and downs of others
    may hide; all lines together; and RSS.
    """
    gained = dict.fromkeys((line for snapshot in snapshots for line in snapshot.lines), 0)
    for line in gained:
        gained[line] = _total(snapshots[-1].lines.get(line, {})) - _total(
            snapshots[0].lines.get(line, {})
        )
    alone = (
        _growth_of_lines(snapshots, {x: size})
        for x, size in gained.items()
        if size > TRACED_NOISE_BYTES
    )
    by_state: dict[State, dict[Line, int]] = defaultdict(dict)
    for each in filter(None, alone):
        by_state[each.state()] |= each.lines
    found = [_growth_of_lines(snapshots, lines) for lines in (*by_state.values(), gained)]
    found.append(_growth([snapshot.resident_bytes for snapshot in snapshots], NOISE_BYTES, {}))
    return max(filter(None, found), key=StepGrowth.state, default=None)
