"""What every form of `bisect` shares: trials, their outcomes, and the answer."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Protocol

from memwhy.bisect import criterion
from memwhy.bisect.criterion import BAD_ABOVE, GOOD_BELOW, Criterion, Level
from memwhy.bisect.isolation.links import in_copy
from memwhy.bisect.isolation.shield import Stage
from memwhy.bisect.tools import Failed
from memwhy.bisect.workshop import Attempt, Workshop
from memwhy.comparison import standing
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Culprit, Direction, Outcome, Trial
from memwhy.store.reader import read_recording
from memwhy.units import format_size, format_time

MOST_TRIES = 3
# A trial that ends this much sooner than both ends did has not done the job's work.
EARLY_SHARE, LEAST_JUDGED_S = 0.25, 2
WHOLE_SHARE = 0.75


class Progress(Protocol):
    def start(self, value: str, trials_left: int | None) -> None: ...
    def end(self, number: int, trial: Trial) -> None: ...


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    for_s: float | None
    progress: Progress
    allows_unprotected: bool = False


@dataclass(frozen=True)
class _Result:
    attempt: Attempt
    side: Side | None
    index: int  # among the trials

    @property
    def failure(self) -> str:
        why = standing.doubt(self.side) if self.side else None
        return ": ".join(filter(None, [why and why.removesuffix("."), self.attempt.words]))


def trials_for(candidates: int) -> int:
    return math.ceil(math.log2(max(1, candidates)))


class Search:
    def __init__(
        self, request: Request, workshop: Workshop, prepare: Callable[[str], Stage]
    ) -> None:
        self.trials_left: int | None = None
        self._request, self._workshop, self._prepare = request, workshop, prepare
        self._trials: list[Trial] = []
        self._results: dict[str, list[_Result]] = defaultdict(list)
        self._outcomes: dict[str, Outcome] = {}
        self._criterion: Criterion | None = None
        self._ends: list[_Result] = []

    def _run(self, value: str) -> _Result:
        attempt = self._workshop.earlier(value, len(self._results[value]))
        self._request.progress.start(value, self.trials_left)
        stage = None
        if attempt is None:
            try:
                stage = self._prepare(value)
                attempt = self._workshop.record(value, stage, self._request.for_s)
            except Failed as error:
                attempt = self._workshop.keep(Attempt(value, words=str(error)))
        try:
            side = Side(read_recording([attempt.recording])) if attempt.recording else None
        except MemwhyError as error:
            attempt, side = Attempt(value, words=str(error)), None
        if side and stage:
            refuse_originals(side, stage)
        self._results[value].append(result := _Result(attempt, side, len(self._trials)))
        self._trials.append(Trial(value, "unclear", ""))
        return result

    def _settle(self, result: _Result, outcome: Outcome, detail: str) -> None:
        is_news = not self._trials[result.index].detail
        self._trials[result.index] = trial = Trial(result.attempt.value, outcome, detail)
        if is_news:
            self._request.progress.end(result.index + 1, trial)

    def look_at(self, value: str, presumed: Outcome = "unclear") -> Side | None:
        """A first trial, before it is known what bad means. None if it did not run."""
        if not self._results[value]:
            result = self._run(value)
            # A run that failed may still have been too large, but cannot stand for a good one.
            may_fail = presumed != "good" and result.side and _has_problem(result.side)
            if result.side and (may_fail or not standing.doubt(result.side)):
                report = result.side.report
                seen = report.findings[0].kind if report.verdict == "problem" else "no problem"
                self._settle(
                    result, presumed, f"{seen}, peak {format_size(report.peak_bytes or 0)}"
                )
            else:
                self._settle(result, "skipped", result.failure)
        result = self._results[value][0]
        return None if self._trials[result.index].outcome == "skipped" else result.side

    def require(self, value: str, presumed: Outcome = "unclear") -> Side:
        if side := self.look_at(value, presumed):
            return side
        raise MemwhyError(
            f"the search cannot start from {value}, which does not build, install or run "
            f"({self._results[value][0].failure}). Fix the command, or choose another end."
        )

    def learn(self, good: str, bad: str) -> Bisection | None:
        """Runs the two ends. Returns the answer if there is nothing to search for."""
        sides = self.require(good, "good"), self.require(bad, "bad")
        self._criterion = criterion.learn(*sides)
        if self._criterion is None:
            if criterion.learn(*reversed(sides)):
                return self.nothing(f"{good} is worse than {bad}: the ends look swapped.")
            short = "" if sides[1].job.is_long_enough else " A leak may need a run of 10 s to show."
            return self.nothing(
                f"The two ends do not differ in memory, so there is nothing to search for. "
                f"{compare(*sides).summary}{short}"
            )
        self._ends = [self._results[good][0], self._results[bad][0]]
        self._outcomes = {good: "good", bad: "bad"}
        for end in self._ends:
            self._settle(end, self._outcomes[end.attempt.value], self._trials[end.index].detail)
        return None

    def _excuse(self, result: _Result, side: Side) -> str | None:
        """Why a trial that was recorded cannot be judged."""
        if self._criterion and self._criterion.is_shown_by(side):
            return None
        if standing.doubt(side):
            return result.failure
        ends = [end.side for end in self._ends if end.side]
        usual_s, own_s = min(end.recording.duration_s for end in ends), side.recording.duration_s
        is_cut = self._request.for_s and _was_stopped(ends[0]) and not _was_stopped(side)
        if is_cut or (usual_s > LEAST_JUDGED_S and own_s < EARLY_SHARE * usual_s):
            return f"it ended after only {format_time(own_s)}: {result.failure or 'no output'}"
        return None

    def _judge(self, value: str, by: Criterion) -> Outcome:
        places: list[float] = []
        for number in range(MOST_TRIES):
            known = self._results[value]
            result = known[number] if number < len(known) else self._run(value)
            side = result.side
            excuse = self._excuse(result, side) if side else result.failure
            if side is None or excuse:
                self._settle(result, "skipped", excuse or "it did not run")
                return "skipped"
            place, seen = by.place(side)
            places.append(place)
            outcome: Outcome = "good" if median(places) < GOOD_BELOW else "unclear"
            if median(places) > BAD_ABOVE:
                outcome = "bad"
            if outcome == "unclear" and len(places) == MOST_TRIES:
                # It really lies between: the rise came in several steps, and the first is sought.
                is_worse = self._ends[0].side and criterion.learn(self._ends[0].side, side)
                outcome = "bad" if is_worse or median(places) > 0.5 else "good"
            self._settle(result, outcome, seen)
            if outcome != "unclear":
                break
        return outcome

    def test(self, value: str) -> Outcome:
        assert self._criterion
        if value not in self._outcomes:
            self._outcomes[value] = self._judge(value, self._criterion)
        return self._outcomes[value]

    def narrow(
        self,
        values: Sequence[str],
        last: Outcome,
        is_cheap: Callable[[str], bool] = lambda _: True,
    ) -> tuple[int, int]:
        """The closest two of `values` that differ. Only skipped ones lie between them."""
        low, high = 0, len(values) - 1
        while True:
            skipped = [i for i in range(low, high) if self._outcomes.get(values[i]) == "skipped"]
            untried = [i for i in range(low + 1, high) if i not in skipped]
            if not untried:
                return low, high
            self.trials_left = trials_for(len(untried) + 1)
            # What does not build usually comes in a row, so the next try keeps away from it.
            known = [low, high, *skipped]
            index = max(
                untried,
                key=lambda i: (
                    values[i] in self._results,
                    is_cheap(values[i]),
                    min(abs(i - other) for other in known),
                ),
            )
            outcome = self.test(values[index])
            if outcome != "skipped":
                low, high = (low, index) if outcome == last else (index, high)

    def side_of(self, value: str) -> Side:
        return next(result.side for result in reversed(self._results[value]) if result.side)

    def _confirm(self, good: str, bad: str) -> bool:
        """The culprit must be worse than its neighbour, and not merely past the middle."""
        assert self._criterion
        self.trials_left = 0
        if criterion.learn(self.side_of(good), self.side_of(bad)):
            return True
        for value in (good, bad):
            result = self._run(value)
            excuse = self._excuse(result, result.side) if result.side else result.failure
            self._settle(result, "skipped" if excuse else self._outcomes[value], excuse or "again")
            if excuse:
                return False
        return bool(criterion.learn(self.side_of(good), self.side_of(bad)))

    def _share_sentence(self, good: str, bad: str) -> str:
        first, last = (end.side for end in self._ends)
        if not (isinstance(self._criterion, Level) and first and last):
            return ""
        step = self._criterion.rise_bytes(self.side_of(good), self.side_of(bad))
        whole = self._criterion.rise_bytes(first, last)
        return (
            f" That is {format_size(step)} of the {format_size(whole)} between the ends: the rest "
            "has another cause."
        ) * (step < WHOLE_SHARE * whole)

    def nothing(self, summary: str) -> Bisection:
        text = self._criterion.text if self._criterion else None
        return Bisection(
            summary=summary, direction=None, criterion=text, trials=tuple(self._trials)
        )

    def answer(
        self,
        who: str,
        direction: Direction,
        culprits: Sequence[Culprit],
        neighbours: tuple[str, str],
        is_range: bool,
    ) -> Bisection:
        """`neighbours` are the good and the bad trial on either side of the culprits."""
        is_confirmed = self._confirm(*neighbours)
        comparison = compare(*map(self.side_of, neighbours))
        summary = f"{who} {direction} it. {comparison.summary.removeprefix('A new problem: ')}"
        if is_range:
            summary += " No trial could tell which."
        if not is_confirmed:
            summary = (
                f"Memory passes the middle between the two ends at {who}, but that is not clearly "
                "worse than its neighbour: the rise is gradual, or the job is noisy."
            )
        return replace(
            self.nothing(summary + self._share_sentence(*neighbours) * is_confirmed),
            direction=direction,
            culprits=tuple(culprits),
            is_range=is_range,
            is_confirmed=is_confirmed,
            sites=comparison.sites,
        )


def refuse_originals(side: Side, stage: Stage) -> None:
    """Without mounts, a job may have found its own way to them. Its figures are then theirs."""
    for process in side.recording.processes.values():
        modules = [path for path in process.libraries if "-packages/" in path]
        for path in filter(os.path.isabs, (*process.command[:2], *modules)):
            place = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            is_tracer = place.name.startswith("libmemwhy")
            if not is_tracer and in_copy(place, stage.exposed) not in (None, place):
                raise MemwhyError(
                    f"a trial used {path}, and not its copy. Pass the job that path in its "
                    "command, or in a variable."
                )


def _has_problem(side: Side) -> bool:
    return side.report.verdict == "problem"


def _was_stopped(side: Side) -> bool:
    return any(host.stopped_s is not None for host in side.recording.hosts)
