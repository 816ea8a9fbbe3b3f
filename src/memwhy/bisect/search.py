"""The part of `bisect` that its three forms share: running trials, judging them, and answering.

A trial is known by its `value`: a commit, a release, or the name of a mixture of environments. A
form calls `learn` with the two ends, then `test` or `narrow` until it has a culprit, and then
`answer`.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Protocol

from memwhy.bisect import criterion
from memwhy.bisect.criterion import BAD_ABOVE, GOOD_BELOW, Criterion, LevelCriterion
from memwhy.bisect.isolation.links import in_copy
from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.tools import TrialError
from memwhy.bisect.workspace import Attempt, Workspace
from memwhy.comparison import validity
from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.errors import MemwhyError
from memwhy.model.comparison import Bisection, Culprit, Direction, Outcome, Trial
from memwhy.store.reader import read_recording
from memwhy.units import format_size, format_time

# A trial that is too close to call is run up to this many times, and the median decides.
MOST_TRIES = 3
# A trial that ends within this share of the shorter end's length has not done the job's work. That
# is judged only if the ends last longer than `LEAST_JUDGED_S`, as start-up times vary too much.
EARLY_SHARE, LEAST_JUDGED_S = 0.25, 2
# A culprit that explains less than this share of the rise between the ends is said to be partial.
WHOLE_SHARE = 0.75


class SearchProgress(Protocol):
    """Shows the user how a search is getting on."""

    def start(self, value: str, trials_left: int | None) -> None: ...
    def end(self, number: int, trial: Trial) -> None: ...


@dataclass(frozen=True)
class Request:
    """What the user asked for, whatever the form: the job, `--for` and `--unprotected`."""

    command: Sequence[str]
    for_s: float | None
    progress: SearchProgress
    allows_unprotected: bool = False


@dataclass(frozen=True)
class _Result:
    """One run of a trial. `side` is None if it left no recording that can be read."""

    attempt: Attempt
    side: Side | None
    index: int  # among the trials

    @property
    def failure(self) -> str:
        """Why the run does not count, and the end of its output."""
        why = validity.why_invalid(self.side) if self.side else None
        return ": ".join(filter(None, [why and why.removesuffix("."), self.attempt.words]))


def trials_for(candidates: int) -> int:
    """Return the number of trials that bisecting this many candidates takes."""
    return math.ceil(math.log2(max(1, candidates)))


class Search:
    """The trials of one search, and their outcomes.

    `prepare` builds or installs a value, and returns how to run the job on it. It raises
    `TrialError` if it cannot, and the trial is then skipped.
    """

    def __init__(
        self, request: Request, workspace: Workspace, prepare: Callable[[str], TrialSetup]
    ) -> None:
        self.trials_left: int | None = None
        self._request, self._workspace, self._prepare = request, workspace, prepare
        self._trials: list[Trial] = []
        self._results: dict[str, list[_Result]] = defaultdict(list)
        self._outcomes: dict[str, Outcome] = {}
        self._criterion: Criterion | None = None
        self._ends: list[_Result] = []

    def _run(self, value: str) -> _Result:
        """Run a trial once more, or reuse that run from before an interruption."""
        attempt = self._workspace.earlier(value, len(self._results[value]))
        self._request.progress.start(value, self.trials_left)
        setup = None
        if attempt is None:
            try:
                setup = self._prepare(value)
                attempt = self._workspace.record(value, setup, self._request.for_s)
            except TrialError as error:
                attempt = self._workspace.keep(Attempt(value, words=str(error)))
        try:
            side = Side(read_recording([attempt.recording])) if attempt.recording else None
        except MemwhyError as error:
            attempt, side = Attempt(value, words=str(error)), None
        if side and setup:
            refuse_originals(side, setup)
        self._results[value].append(result := _Result(attempt, side, len(self._trials)))
        self._trials.append(Trial(value, "unclear", ""))
        return result

    def _set_outcome(self, result: _Result, outcome: Outcome, detail: str) -> None:
        """Set a run's outcome, and show it to the user if it had none yet."""
        is_first_outcome = not self._trials[result.index].detail
        self._trials[result.index] = trial = Trial(result.attempt.value, outcome, detail)
        if is_first_outcome:
            self._request.progress.end(result.index + 1, trial)

    def survey(self, value: str, presumed: Outcome = "unclear") -> Side | None:
        """Run a trial before it is known what bad means. Returns None if it did not run.

        `presumed` is the outcome to show for it.
        """
        if not self._results[value]:
            result = self._run(value)
            # A run that failed may still show a problem, but it can never serve as the good end.
            may_fail = presumed != "good" and result.side and _has_problem(result.side)
            if result.side and (may_fail or not validity.why_invalid(result.side)):
                report = result.side.report
                detail = report.findings[0].kind if report.verdict == "problem" else "no problem"
                self._set_outcome(
                    result, presumed, f"{detail}, peak {format_size(report.peak_bytes or 0)}"
                )
            else:
                self._set_outcome(result, "skipped", result.failure)
        result = self._results[value][0]
        return None if self._trials[result.index].outcome == "skipped" else result.side

    def require(self, value: str, presumed: Outcome = "unclear") -> Side:
        """As `survey`, but raise `MemwhyError` if the trial did not run."""
        if side := self.survey(value, presumed):
            return side
        raise MemwhyError(
            f"the search cannot start from {value}, which does not build, install or run "
            f"({self._results[value][0].failure}). Fix the command, or choose another end."
        )

    def learn(self, good: str, bad: str) -> Bisection | None:
        """Run the two ends, and learn what bad means from them.

        Returns the final answer if there is nothing to search for, and otherwise None.
        """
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
            self._set_outcome(
                end, self._outcomes[end.attempt.value], self._trials[end.index].detail
            )
        return None

    def _skip_reason(self, result: _Result, side: Side) -> str | None:
        """Return why a trial that was recorded cannot be judged, or None if it can."""
        if self._criterion and self._criterion.is_shown_by(side):
            return None
        if validity.why_invalid(side):
            return result.failure
        ends = [end.side for end in self._ends if end.side]
        usual_s, own_s = min(end.recording.duration_s for end in ends), side.recording.duration_s
        is_cut = self._request.for_s and _was_stopped(ends[0]) and not _was_stopped(side)
        if is_cut or (usual_s > LEAST_JUDGED_S and own_s < EARLY_SHARE * usual_s):
            return f"it ended after only {format_time(own_s)}: {result.failure or 'no output'}"
        return None

    def _judge(self, value: str, by: Criterion) -> Outcome:
        """Run a trial until its outcome is clear, at most `MOST_TRIES` times."""
        positions: list[float] = []
        for number in range(MOST_TRIES):
            known = self._results[value]
            result = known[number] if number < len(known) else self._run(value)
            side = result.side
            skip_reason = self._skip_reason(result, side) if side else result.failure
            if side is None or skip_reason:
                self._set_outcome(result, "skipped", skip_reason or "it did not run")
                return "skipped"
            position, detail = by.position(side)
            positions.append(position)
            outcome: Outcome = "good" if median(positions) < GOOD_BELOW else "unclear"
            if median(positions) > BAD_ABOVE:
                outcome = "bad"
            if outcome == "unclear" and len(positions) == MOST_TRIES:
                # The trial really lies between the ends, so the rise came in several steps. Calling
                # it bad leads the search to the first of them.
                is_worse = self._ends[0].side and criterion.learn(self._ends[0].side, side)
                outcome = "bad" if is_worse or median(positions) > 0.5 else "good"
            self._set_outcome(result, outcome, detail)
            if outcome != "unclear":
                break
        return outcome

    def test(self, value: str) -> Outcome:
        """Return whether `value` is good, bad or skipped. It is judged only once."""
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
        """Bisect `values`, whose last has the outcome `last` and whose first has the opposite.

        Returns the indexes of the closest two that differ. Only skipped values lie between them.
        Values that have already run, and then those that are `is_cheap`, are tried first.
        """
        low, high = 0, len(values) - 1
        while True:
            skipped = [i for i in range(low, high) if self._outcomes.get(values[i]) == "skipped"]
            untried = [i for i in range(low + 1, high) if i not in skipped]
            if not untried:
                return low, high
            self.trials_left = trials_for(len(untried) + 1)
            # Values that do not build usually come in a row, so the next trial keeps its distance.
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
        """Return the latest recording of a trial that has run."""
        return next(result.side for result in reversed(self._results[value]) if result.side)

    def _confirm(self, good: str, bad: str) -> bool:
        """Whether the culprit is worse than its neighbour, and not merely past the middle.

        If their recordings do not show that, both are run once more.
        """
        assert self._criterion
        self.trials_left = 0
        if criterion.learn(self.side_of(good), self.side_of(bad)):
            return True
        for value in (good, bad):
            result = self._run(value)
            skip_reason = self._skip_reason(result, result.side) if result.side else result.failure
            self._set_outcome(
                result, "skipped" if skip_reason else self._outcomes[value], skip_reason or "again"
            )
            if skip_reason:
                return False
        return bool(criterion.learn(self.side_of(good), self.side_of(bad)))

    def _share_sentence(self, good: str, bad: str) -> str:
        """Return a sentence on how much of the rise the culprit explains, unless it is most."""
        first, last = (end.side for end in self._ends)
        if not (isinstance(self._criterion, LevelCriterion) and first and last):
            return ""
        step = self._criterion.rise_bytes(self.side_of(good), self.side_of(bad))
        whole = self._criterion.rise_bytes(first, last)
        if step >= WHOLE_SHARE * whole:
            return ""
        return (
            f" That is {format_size(step)} of the {format_size(whole)} between the ends: the rest "
            "has another cause."
        )

    def nothing(self, summary: str) -> Bisection:
        """Return the result of a search that found no culprit."""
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
        """Confirm the culprits, and return the result of the search.

        `who` names the culprits in the summary. `neighbours` are the good and the bad trial on
        either side of them.
        """
        is_confirmed = self._confirm(*neighbours)
        comparison = compare(*map(self.side_of, neighbours))
        summary = f"{who} {direction} it. {comparison.summary.removeprefix('A new problem: ')}"
        if is_range:
            summary += " No trial could tell which."
        if is_confirmed:
            summary += self._share_sentence(*neighbours)
        else:
            summary = (
                f"Memory passes the middle between the two ends at {who}, but that is not clearly "
                "worse than its neighbour: the rise is gradual, or the job is noisy."
            )
        return replace(
            self.nothing(summary),
            direction=direction,
            culprits=tuple(culprits),
            is_range=is_range,
            is_confirmed=is_confirmed,
            sites=comparison.sites,
        )


def refuse_originals(side: Side, setup: TrialSetup) -> None:
    """Raise `MemwhyError` if a trial ran a program or a native module from an original.

    Without mounts, a job may find its own way to the originals. Its figures then say nothing of the
    copy.
    """
    for process in side.recording.processes.values():
        modules = [path for path in process.libraries if "-packages/" in path]
        for path in filter(os.path.isabs, (*process.command[:2], *modules)):
            place = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            is_tracer = place.name.startswith("libmemwhy")
            if not is_tracer and in_copy(place, setup.exposed) not in (None, place):
                raise MemwhyError(
                    f"a trial used {path}, and not its copy. Pass the job that path in its "
                    "command, or in a variable."
                )


def _has_problem(side: Side) -> bool:
    return side.report.verdict == "problem"


def _was_stopped(side: Side) -> bool:
    return any(host.stopped_s is not None for host in side.recording.hosts)
