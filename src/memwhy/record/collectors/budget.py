"""Keeps each kind of probing within its share of a core, by what it is measured to cost."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

# A share holds up to FEW_PROCESSES, and grows in proportion from there. By MANY_PROCESSES it has
# been multiplied by this factor.
FEW_PROCESSES, MANY_PROCESSES, MANY_PROCESSES_FACTOR = 16, 256, 2.5
# Start-up is when most changes, and a short job has nothing else, so shares start larger.
EARLY_FACTOR, EARLY_S = 8, 9
STARTING_CREDIT_S = 0.03
CREDIT_PER_PROCESS_S = 0.003
# A verdict needs this many rounds however young the run is, and a job with thousands of new
# stacks would not get them. So debts are written off, while that costs under the larger share.
ROUNDS_PER_AGE, NEEDED_SHARE = 10, 0.05
# Longer work is split, so that the quick readings stay regular.
SLICE_S = 0.05


class Budget:
    def __init__(self, share: float) -> None:
        self.share = share
        self._credit_s = STARTING_CREDIT_S
        self._accrued_s = 0.0

    def welcome_process(self) -> None:
        self._credit_s += CREDIT_PER_PROCESS_S

    def wait_s(self, now_s: float, processes: int) -> float:
        """How long it will take to earn back what was overspent."""
        extra = max(0, processes - FEW_PROCESSES) / (MANY_PROCESSES - FEW_PROCESSES)
        factor = 1 + (MANY_PROCESSES_FACTOR - 1) * extra + EARLY_FACTOR * math.exp(-now_s / EARLY_S)
        share = self.share * factor
        most_s = STARTING_CREDIT_S + CREDIT_PER_PROCESS_S * processes
        self._credit_s = min(most_s, self._credit_s + (now_s - self._accrued_s) * share)
        self._accrued_s = now_s
        return max(0.0, -self._credit_s / share)

    def spend(self, cpu_s: float) -> None:
        self._credit_s -= cpu_s

    def write_off(self) -> None:
        self._credit_s = max(0.0, self._credit_s)


class Rounds(Generic[T]):
    """Visits every process in turn, again and again, as often as a budget allows."""

    def __init__(self, share: float, visit: Callable[[T], None], end: Callable[[], None]) -> None:
        self.budget = Budget(share)
        self._visit = visit
        self._end = end
        self._waiting: list[T] = []
        self._started_s = -1e9
        self._cost_s = self._earlier_cost_s = 0.0

    def advance(self, now_s: float, interval_s: float, members: Iterable[T], count: int) -> float:
        """Returns the CPU time that it took."""
        if not self._waiting:
            since_s = now_s - self._started_s
            # One costly round says little of the next: a first visit does work that none repeats.
            usual_s = min(self._cost_s, self._earlier_cost_s)
            if since_s > max(now_s / ROUNDS_PER_AGE, usual_s / NEEDED_SHARE):
                self.budget.write_off()
            if since_s < interval_s or self.budget.wait_s(now_s, count):
                return 0
            self._waiting, self._started_s = list(members), now_s
            self._earlier_cost_s, self._cost_s = self._cost_s, 0
        before_s = time.process_time()
        deadline = time.monotonic() + SLICE_S
        while self._waiting and time.monotonic() < deadline:
            self._visit(self._waiting.pop())
        if not self._waiting:
            self._end()
        cpu_s = time.process_time() - before_s
        self.budget.spend(cpu_s)
        self._cost_s += cpu_s
        return cpu_s
