"""The recorder's schedule: has each kind of reading taken when it is due.

Every step *polls* the cheap counters of all processes. The costly readings, a tracer's table of
allocation sites and smaps, are taken in *rounds* that visit each process in turn. Each has a CPU
budget, so a large job is read less often. The collectors add every other kind of reading.
"""

import random
import time

from memwhy.record.collectors.budget import Budget, Rounds
from memwhy.record.collectors.collector import Context
from memwhy.record.service.readings import Readings

# The CPU budgets, as shares of one core. Together they stay under 1%.
POLL_SHARE, SITES_SHARE, SMAPS_SHARE = 0.002, 0.0015, 0.002
# Only smaps show copy-on-write, so they get a larger budget once a fork shares this much.
FORKS_SMAPS_SHARE, FORKS_SHARED_BYTES = 0.005, 32 << 20
# The interval between polls is the run's age over POLLS_PER_AGE, between these bounds.
FIRST_POLL_S, STEADY_POLL_S, POLLS_PER_AGE = 0.05, 0.5, 80
# A kill may lose at most the last two seconds, so polls are never further apart than this.
RAREST_POLL_S = 1.4
# Rounds of the tracers' tables are at least this many poll intervals apart.
POLLS_PER_SITES_ROUND = 2.5
# The interval between rounds of smaps grows with the run's age too.
FIRST_SMAPS_S, STEADY_SMAPS_S, SMAPS_PER_AGE = 0.2, 3, 8
# Each sleep is shortened at random by up to this share.
JITTER = 0.25
FLUSH_S = 0.35
HOST_S = 1.0
# The totals of short-lived processes are written at intervals that grow with the run's age.
BRIEF_RECORDS_PER_AGE, RAREST_BRIEF_S = 8, 3600


class Timetable:
    """Decides which of `readings` each step takes, and how long to sleep after it."""

    def __init__(self, context: Context, readings: Readings) -> None:
        self._context, self._readings = context, readings
        self._processes = context.tree.members.values()
        self._poll_budget = Budget(POLL_SHARE)
        measure_segments = readings.poller.footprint.measure_segments
        self._site_rounds = Rounds(SITES_SHARE, readings.visit_sites, measure_segments)
        self._smaps_rounds = Rounds(SMAPS_SHARE, readings.visit_smaps, self._end_smaps_round)
        self._due_s = {"flush": 0.0, "host": 0.0, "brief": 1.0}

    def credit_new_process(self) -> None:
        """Give each budget the credit for a new process's first readings."""
        for budget in (self._poll_budget, self._site_rounds.budget, self._smaps_rounds.budget):
            budget.credit_new_process()

    def _end_smaps_round(self) -> None:
        shared = (each.smaps.anonymous_shared for each in self._processes if each.smaps)
        has_forks = max(shared, default=0) > FORKS_SHARED_BYTES
        self._smaps_rounds.budget.share = FORKS_SMAPS_SHARE if has_forks else SMAPS_SHARE
        self._readings.end_smaps_round()

    def _is_due(self, chore: str, now_s: float, interval_s: float) -> bool:
        """Whether a periodic chore is due. If so, it is scheduled again."""
        is_due = now_s >= self._due_s[chore]
        if is_due:
            self._due_s[chore] = now_s + interval_s
        return is_due

    def _make_room(self) -> float:
        """Let the writer compact the recording. Return the CPU time that this took."""
        before_s = time.process_time()
        with self._context.failures.counted("compaction"):
            self._context.writer.make_room(self._context.now_ms())
        return time.process_time() - before_s

    def _do_chores(self, now_s: float) -> float:
        """Do the periodic chores that are due. Return the CPU time that compaction took."""
        context, readings = self._context, self._readings
        if self._is_due("host", now_s, HOST_S):
            readings.read_host()
            context.resolver.advance(now_s, context.free_bytes())
            context.catalog.prune(context.writer.sites_in_open_spans)
        brief_s = min(max(1.0, now_s / BRIEF_RECORDS_PER_AGE), RAREST_BRIEF_S)
        if self._is_due("brief", now_s, brief_s):
            readings.retention.write_brief()
        if not self._is_due("flush", now_s, FLUSH_S):
            return 0
        context.writer.flush(context.now_ms())
        return self._make_room()

    def step(self) -> float:
        """Take the readings that are due, and return how many seconds to sleep."""
        before_s, readings = time.process_time(), self._readings
        readings.poll()
        # The evidence of what killed a process, such as a full /dev/shm, does not last.
        if readings.poller.has_unwritten_ends:
            self._due_s["host"] = 0
        readings.poller.write_ends()
        now_s, count = self._context.now_ms() / 1000, len(self._processes)
        poll_s = min(max(FIRST_POLL_S, now_s / POLLS_PER_AGE), STEADY_POLL_S)
        sites_s = poll_s * POLLS_PER_SITES_ROUND
        smaps_s = min(FIRST_SMAPS_S + now_s / SMAPS_PER_AGE, STEADY_SMAPS_S)
        # CPU time that has a budget of its own is not charged to the polls.
        other_cpu_s = self._site_rounds.advance(now_s, sites_s, self._processes, count)
        other_cpu_s += self._smaps_rounds.advance(now_s, smaps_s, self._processes, count)
        other_cpu_s += readings.collectors.advance(now_s)
        readings.read_job()
        other_cpu_s += self._do_chores(now_s)
        self._poll_budget.spend(time.process_time() - before_s - other_cpu_s)
        # Evenly spaced polls could alias with a cycle of the job's, and show a false slow drift.
        sleep_s = min(max(poll_s, self._poll_budget.wait_s(now_s, count)), RAREST_POLL_S)
        return sleep_s * random.uniform(1 - JITTER, 1)
