"""When each process is due for a look at its heap. It keeps no clock, and reads nothing.

A process that rises fast is walked at once, since it may not have long to live. Any other is
counted now and then, within a budget, and is walked only if the counts show growth.
"""

import math
from dataclasses import dataclass

from memwhy.record.collectors.rising import Rise
from memwhy.record.helpers.walker import Outcome
from memwhy.units import GIB

# A rise is fast if it adds this share of the process's size in this time.
FAST_SHARE, FAST_S = 0.25, 600
# Until a fast rise has its answers, looks are this share of its age apart, within these bounds.
QUICK_AGE_SHARE, LEAST_QUICK_S, MOST_QUICK_S = 1 / 8, 1.5, 30
WANTED_ANSWERS, MOST_QUICK_LOOKS = 2, 7
# Then they grow rarer. Once the run is under way, they take the smaller share of a core.
REST_AGE_SHARE, FAST_CPU_SHARE, EARLY_REST_SHARE = 0.5, 0.005, 0.2
# Counts are this share of the time since the first apart, or the larger one if nothing gained.
FIRST_COUNT_S, LEAST_COUNT_S, MOST_COUNT_S = 3, 4, 120
COUNT_AGE_SHARE, QUIET_AGE_SHARE = 0.75, 2
# They take this share of a core, and the larger one until they have had a first allowance.
COUNT_CPU_SHARE, EARLY_CPU_SHARE, ALLOWANCE_S = 0.0025, 0.06, 2
CENSUS_S_PER_BYTE = 0.5 / GIB
STARTING_S = 1
# A worker that will soon be replaced gets this many looks, in the first half of its life. It takes
# several such workers to show a leak, so their role has a larger allowance.
BRIEF_LIFE_LOOKS, BRIEF_LIVES_ALLOWANCE_S = 5, 8


def count_budget_s(now_s: float, has_brief_lives: bool = False) -> float:
    """The CPU time that all counts and their walks may have taken by now."""
    allowance_s = BRIEF_LIVES_ALLOWANCE_S if has_brief_lives else ALLOWANCE_S
    return min(allowance_s, EARLY_CPU_SHARE * now_s) + COUNT_CPU_SHARE * now_s


def is_fast(rise: Rise | None, size_bytes: int) -> bool:
    return rise is not None and rise.bytes_per_second * FAST_S >= FAST_SHARE * size_bytes


@dataclass
class Schedule:
    """Of one process."""

    seen_s: float  # when it was first seen
    life_s: float = math.inf  # of the process that it replaces
    outcome: Outcome | None = None  # of its last look
    looked_s: float = -math.inf  # when that began
    cost_s: float = 0
    began_s: float | None = None  # its first census after start-up, or after a quiet time
    # Since its present rise began: the looks, and those that named a holder.
    quick_looks: int = 0
    answers: int = 0

    def note(self, outcome: Outcome, began_s: float, cost_s: float, has_named: bool) -> None:
        if self.outcome == Outcome.QUIET != outcome:
            self.began_s = None  # whatever has begun to gain is young, however old the process
        self.outcome, self.looked_s, self.cost_s = outcome, began_s, cost_s
        if outcome == Outcome.STARTING:
            self.began_s, self.quick_looks, self.answers = None, 0, 0
            return
        self.began_s = began_s if self.began_s is None else self.began_s
        self.quick_looks += 1
        self.answers += has_named

    def note_rise(self, rise: Rise | None) -> None:
        """A rise that began after the last look is a new one, and is owed answers of its own."""
        if rise and rise.since_s > self.looked_s:
            self.quick_looks = self.answers = 0

    @property
    def is_owed_answers(self) -> bool:
        return self.answers < WANTED_ANSWERS and self.quick_looks < MOST_QUICK_LOOKS

    @property
    def is_hurried(self) -> bool:
        """Whether it has yet to be counted, and would not live to be at the usual pace."""
        is_owed = not self.answers and self.quick_looks < BRIEF_LIFE_LOOKS
        return is_owed and self.life_s < MOST_COUNT_S and self.outcome != Outcome.QUIET

    @property
    def has_no_time_to_count(self) -> bool:
        """Whether its second look is to be a walk, though only a third would show steady gains."""
        return self.is_hurried and self.outcome == Outcome.COUNTED

    def fast_due_s(self, rise: Rise, now_s: float, subjects: int) -> float:
        """`subjects` is how many processes share the helper."""
        if self.outcome == Outcome.STARTING:
            return self.looked_s + STARTING_S
        age_s = self.looked_s - max(rise.since_s, self.began_s or 0)
        gap_s = max(rise.span_s, min(max(LEAST_QUICK_S, QUICK_AGE_SHARE * age_s), MOST_QUICK_S))
        if self.outcome == Outcome.FAILED or not (
            self.is_owed_answers or self.outcome == Outcome.WALKED
        ):
            rest_s = min(self.cost_s * subjects / FAST_CPU_SHARE, EARLY_REST_SHARE * now_s)
            gap_s = max(gap_s, REST_AGE_SHARE * age_s, rest_s)
        return self.looked_s + gap_s

    def count_due_s(self, is_larger: bool = False) -> float:
        """`is_larger` says that the process has grown since its last look."""
        hurried_s = max(STARTING_S, self.life_s / 2 / BRIEF_LIFE_LOOKS)
        match self.outcome:
            case None:
                return self.seen_s + min(FIRST_COUNT_S, hurried_s)
            case Outcome.STARTING:
                return self.looked_s + STARTING_S
            case Outcome.MANAGED:
                return math.inf
        if self.is_hurried:
            return self.looked_s + hurried_s
        age_s = self.looked_s - (self.began_s or 0)
        is_quiet = self.outcome == Outcome.QUIET and not is_larger
        share = QUIET_AGE_SHARE if is_quiet else COUNT_AGE_SHARE
        share = share / 2 if self.outcome == Outcome.WALKED else share
        return self.looked_s + min(max(LEAST_COUNT_S, share * age_s), MOST_COUNT_S)

    def expected_cost_s(self, size_bytes: int) -> float:
        """Of a count. A second walk is not held back, since the first is worthless without it.
        Nor are the later looks at a process that will not be there to wait for them."""
        is_begun = self.outcome == Outcome.WALKED or (self.is_hurried and self.quick_looks)
        return -math.inf if is_begun else CENSUS_S_PER_BYTE * size_bytes
