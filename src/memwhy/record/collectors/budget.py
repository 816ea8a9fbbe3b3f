"""Keeps each kind of reading within its share of a core, by the CPU time that it is measured to
take."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

# A share holds up to FEW_PROCESSES, and grows in proportion from there. By MANY_PROCESSES it has
# been multiplied by this factor.
FEW_PROCESSES, MANY_PROCESSES, MANY_PROCESSES_FACTOR = 16, 256, 2.5
# Start-up is when most changes, and a short job has nothing else. So a share starts with this
# multiple added, which decays with this time constant.
EARLY_FACTOR, EARLY_S = 8, 9
# The CPU time that a budget starts with and may save up, and what each new process adds for its
# first readings. What is left of the latter decays over EARLY_S.
STARTING_CREDIT_S = 0.03
CREDIT_PER_PROCESS_S = 0.003
# A verdict needs this many rounds however young the run is, and a job with thousands of new stacks
# would not get them. So a debt is written off when a round is overdue, as long as the rounds take
# less than this share of a core.
ROUNDS_PER_AGE, NEEDED_SHARE = 10, 0.05
# A round that takes longer is split over several polls, so that the polls stay regular.
SLICE_S = 0.05


class Budget:
    """A token bucket of CPU time, which fills at `share` of one core."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._credit_s = STARTING_CREDIT_S
        self._accrued_s = 0.0

    def credit_new_process(self) -> None:
        """Add credit for the first readings of a new process."""
        self._credit_s += CREDIT_PER_PROCESS_S

    def wait_s(self, now_s: float, process_count: int) -> float:
        """Accrue credit up to `now_s`, the run's age, and return how long it will take to pay off
        any debt. Zero means that the work may go ahead."""
        extra = max(0, process_count - FEW_PROCESSES) / (MANY_PROCESSES - FEW_PROCESSES)
        factor = 1 + (MANY_PROCESSES_FACTOR - 1) * extra + EARLY_FACTOR * math.exp(-now_s / EARLY_S)
        share = self.share * factor
        passed_s = now_s - self._accrued_s
        surplus_s = min(self._credit_s - STARTING_CREDIT_S, CREDIT_PER_PROCESS_S * process_count)
        most_s = STARTING_CREDIT_S + max(0, surplus_s) * math.exp(-passed_s / EARLY_S)
        self._credit_s = min(most_s, self._credit_s + passed_s * share)
        self._accrued_s = now_s
        return max(0.0, -self._credit_s / share)

    def spend(self, cpu_s: float) -> None:
        self._credit_s -= cpu_s

    def forgive_debt(self) -> None:
        """Forgive any debt."""
        self._credit_s = max(0.0, self._credit_s)


class Rounds(Generic[T]):
    """Calls `visit` for every process in turn and then `end`, as often as a budget allows."""

    def __init__(self, share: float, visit: Callable[[T], None], end: Callable[[], None]) -> None:
        self.budget = Budget(share)
        self._visit = visit
        self._end = end
        self._waiting: list[T] = []  # still to be visited in this round
        self._started_s = -1e9
        self._cost_s = self._earlier_cost_s = 0.0

    def advance(self, now_s: float, interval_s: float, processes: Iterable[T], count: int) -> float:
        """Go on with the current round, or start one over the `count` given processes if
        `interval_s` has passed and the budget allows. Return the CPU time that this took."""
        if not self._waiting:
            since_s = now_s - self._started_s
            # One costly round says little of the next: a first visit does work that none repeats.
            usual_s = min(self._cost_s, self._earlier_cost_s)
            if since_s > max(now_s / ROUNDS_PER_AGE, usual_s / NEEDED_SHARE):
                self.budget.forgive_debt()
            if since_s < interval_s or self.budget.wait_s(now_s, count):
                return 0
            self._waiting, self._started_s = list(processes), now_s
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
