"""Decides when a process's heap is next scanned for holders. It keeps no clock and reads nothing.

A scan is a cheap *census*, which counts live blocks, and perhaps a costly *walk* of the pointers.
Two walks make an *answer*, which names what holds the growth. A process that rises fast is walked
at once, since it may not have long to live. Any other gets a census now and then, within a budget,
and is walked only if the censuses show growth.
"""

import math
from dataclasses import dataclass

from memwhy.record.collectors.rising import Rise
from memwhy.record.helpers.walker import ScanOutcome
from memwhy.units import GIB

# A rise is fast if it adds this share of the process's size in this time.
FAST_SHARE, FAST_S = 0.25, 600
# Until a fast rise has its answers, scans are this share of its age apart, within these bounds.
QUICK_AGE_SHARE, LEAST_QUICK_S, MOST_QUICK_S = 1 / 8, 1.5, 30
# The quick pace ends after this many answers, or this many scans.
WANTED_ANSWERS, MOST_QUICK_SCANS = 2, 7
# After that, scans are this share of the rise's age apart, and are held to this share of a core.
# That budget may not delay one by more than this share of the run's age.
REST_AGE_SHARE, FAST_CPU_SHARE, EARLY_REST_SHARE = 0.5, 0.005, 0.2
# The delay before the first census, and the bounds of the interval between censuses.
FIRST_COUNT_S, LEAST_COUNT_S, MOST_COUNT_S = 3, 4, 120
# That interval is this share of the time since the first census, or the larger if nothing grew.
COUNT_AGE_SHARE, QUIET_AGE_SHARE = 0.75, 2
# Censuses take this share of a core, plus the larger share until they have used an allowance.
COUNT_CPU_SHARE, EARLY_CPU_SHARE, ALLOWANCE_S = 0.0025, 0.06, 2
# The expected CPU time of a census.
CENSUS_S_PER_BYTE = 0.5 / GIB
# A process that is still importing is tried again after this long.
STARTING_S = 1
# A worker that will soon be recycled gets this many scans, in the first half of its life. It takes
# several such workers to show a leak, so they have a larger allowance.
BRIEF_LIFE_SCANS, BRIEF_LIVES_ALLOWANCE_S = 5, 8


def count_budget_s(now_s: float, has_brief_lives: bool = False) -> float:
    """Return the CPU time that all censuses, and the walks that they lead to, may have taken by
    now."""
    allowance_s = BRIEF_LIVES_ALLOWANCE_S if has_brief_lives else ALLOWANCE_S
    return min(allowance_s, EARLY_CPU_SHARE * now_s) + COUNT_CPU_SHARE * now_s


def is_fast(rise: Rise | None, size_bytes: int) -> bool:
    return rise is not None and rise.bytes_per_second * FAST_S >= FAST_SHARE * size_bytes


@dataclass
class Schedule:
    """The history of one process's scans, and when the next is due. Times are the run's age."""

    seen_s: float  # when it was first seen
    life_s: float = math.inf  # the lifetime of the worker that it replaces
    outcome: ScanOutcome | None = None  # of its last scan
    scanned_s: float = -math.inf  # when that scan began
    cost_s: float = 0  # that scan's CPU time
    # The time of its first census after start-up, or after a quiet time.
    began_s: float | None = None
    # Since its present rise began: the number of scans, and of those that named a holder.
    quick_scans: int = 0
    answers: int = 0

    def note(self, outcome: ScanOutcome, began_s: float, cost_s: float, has_named: bool) -> None:
        """Take in the result of a scan. `has_named` says that it named a holder."""
        if self.outcome == ScanOutcome.QUIET != outcome:
            self.began_s = None  # growth that has just begun is young, however old the process
        self.outcome, self.scanned_s, self.cost_s = outcome, began_s, cost_s
        if outcome == ScanOutcome.STARTING:
            self.begin_anew()
            return
        self.began_s = began_s if self.began_s is None else self.began_s
        self.quick_scans += 1
        self.answers += has_named

    def begin_anew(self) -> None:
        """Return to the pace for a young process, since all scans so far were of its start-up."""
        self.began_s, self.quick_scans, self.answers = None, 0, 0

    def note_rise(self, rise: Rise | None) -> None:
        """Return to the quick pace if this rise began after the last scan, and so is a new one."""
        if rise and rise.since_s > self.scanned_s:
            self.quick_scans = self.answers = 0

    @property
    def is_owed_answers(self) -> bool:
        """Whether the present rise is still scanned at the quick pace."""
        return self.answers < WANTED_ANSWERS and self.quick_scans < MOST_QUICK_SCANS

    @property
    def is_hurried(self) -> bool:
        """Whether the process is a worker that would be recycled before the usual pace gave an
        answer."""
        is_owed = not self.answers and self.quick_scans < BRIEF_LIFE_SCANS
        return is_owed and self.life_s < MOST_COUNT_S and self.outcome != ScanOutcome.QUIET

    @property
    def has_no_time_to_count(self) -> bool:
        """Whether the second scan must be a walk, although only a third census would show steady
        growth."""
        return self.is_hurried and self.outcome == ScanOutcome.COUNTED

    def is_too_late(self, now_s: float) -> bool:
        """Whether the process is a worker that will be recycled before scans begun now would give
        an answer. They would only use up the budget for the next worker's."""
        is_late = self.life_s / 2 < now_s - self.seen_s < 2 * self.life_s
        return is_late and self.is_hurried and not self.quick_scans

    def fast_due_s(self, rise: Rise, now_s: float, subjects: int) -> float:
        """Return when a fast rise is next to be scanned. `subjects` is how many heaps share the
        helper."""
        if self.outcome == ScanOutcome.STARTING:
            return self.scanned_s + STARTING_S
        age_s = self.scanned_s - max(rise.since_s, self.began_s or 0)
        gap_s = max(rise.span_s, min(max(LEAST_QUICK_S, QUICK_AGE_SHARE * age_s), MOST_QUICK_S))
        if self.outcome == ScanOutcome.FAILED or not (
            self.is_owed_answers or self.outcome == ScanOutcome.WALKED
        ):
            rest_s = min(self.cost_s * subjects / FAST_CPU_SHARE, EARLY_REST_SHARE * now_s)
            gap_s = max(gap_s, REST_AGE_SHARE * age_s, rest_s)
        return self.scanned_s + gap_s

    def count_due_s(self, is_larger: bool = False) -> float:
        """Return when the next census is due. `is_larger` says that the process has grown since its
        last scan."""
        hurried_s = max(STARTING_S, self.life_s / 2 / BRIEF_LIFE_SCANS)
        match self.outcome:
            case None:
                return self.seen_s + min(FIRST_COUNT_S, hurried_s)
            case ScanOutcome.STARTING:
                return self.scanned_s + STARTING_S
            case ScanOutcome.MANAGED:
                return math.inf
        if self.is_hurried:
            return self.scanned_s + hurried_s
        age_s = self.scanned_s - (self.began_s or self.scanned_s)
        is_quiet = self.outcome == ScanOutcome.QUIET and not is_larger
        share = QUIET_AGE_SHARE if is_quiet else COUNT_AGE_SHARE
        share = share / 2 if self.outcome == ScanOutcome.WALKED else share
        return self.scanned_s + min(max(LEAST_COUNT_S, share * age_s), MOST_COUNT_S)

    def expected_cost_s(self, size_bytes: int) -> float:
        """Return the expected CPU time of the next scan, or -inf if the budget must not hold it
        back. That applies to a second walk, without which the first is worthless, and to the later
        scans of a worker that will soon be recycled."""
        is_begun = self.outcome == ScanOutcome.WALKED or (self.is_hurried and self.quick_scans)
        return -math.inf if is_begun else CENSUS_S_PER_BYTE * size_bytes
