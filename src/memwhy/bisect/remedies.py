"""`memwhy try`: runs the job as it is, and then with each cure that needs no change to its code.

The cures come from the first run's report. Each is a setting, or a package's newest release.
`remedy_outcome` judges each run, and this module ranks them.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes.util import find_library
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, get_args

from memwhy.bisect import environments
from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.remedy_outcome import growth_of, is_close_call, judged
from memwhy.bisect.search import refuse_originals
from memwhy.bisect.tools import TrialError
from memwhy.bisect.upgrade import Upgrade
from memwhy.bisect.workspace import Attempt, Workspace, open_workspace
from memwhy.comparison import validity
from memwhy.comparison.side import Side
from memwhy.errors import MemwhyError
from memwhy.model.report import Finding, Remedy
from memwhy.model.trying import CureOutcome, CureTrial, Trials
from memwhy.probes.runtimes.identity import OPTION_LISTS
from memwhy.store.reader import read_recording
from memwhy.units import count_of

AS_IT_IS = "the job as it is"
# A cure that multiplies the job's CPU time by more than this is ranked after those that do not.
COSTLY_RATIO = 1.25
# The variables that hold lists, to which a cure must add, and the separator of each.
_LIST_SEPARATORS = {"LD_PRELOAD": ":"} | dict.fromkeys(OPTION_LISTS, " ")
_LIST_SEPARATORS |= dict.fromkeys(
    ("MALLOC_CONF", "_RJEM_MALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), ","
)


class CureProgress(Protocol):
    """Shows the user how `try` is getting on."""

    def say(self, text: str) -> None: ...
    def start(self, value: str, trials_left: int | None) -> None: ...
    def end_cure(self, number: int, trial: CureTrial) -> None: ...


@dataclass(frozen=True)
class _Plan:
    """A cure that has not run yet, and the function that sets up its run."""

    trial: CureTrial
    prepare: Callable[[], TrialSetup]


def _added_to_current(settings: Mapping[str, str]) -> dict[str, str]:
    """Return `settings`, each appended to the user's own value if the variable is a list."""
    return {
        name: _LIST_SEPARATORS[name].join(filter(None, (os.environ.get(name), value)))
        if name in _LIST_SEPARATORS
        else value
        for name, value in settings.items()
    }


def _target_of(side: Side) -> Finding | None:
    """Return the finding to cure: the first problem that has a cure to try, or else the first.

    With no problem, the same goes for the notes, since a note's cure may still lower the peak.
    """
    findings = side.report.findings
    chosen = [each for each in findings if each.severity == "problem"] or findings
    return next((each for each in chosen if each.remedies), chosen[0] if chosen else None)


def _rank(baseline: Side, trial: CureTrial) -> tuple[int, bool, int]:
    """Return a trial's sort key, which puts the best outcome first.

    Among trials with one outcome, any that costs much CPU time comes last. Then a clearly lower
    peak wins, and else the simpler cure, which was tried first.
    """
    tenths = round(10 * (trial.peak_bytes or 0) / (baseline.report.peak_bytes or 1))
    return get_args(CureOutcome).index(trial.outcome), (trial.cpu_ratio or 1) > COSTLY_RATIO, tenths


class _CureRunner:
    """Runs the trials of one `memwhy try`, and keeps their results so far."""

    def __init__(
        self,
        command: Sequence[str],
        for_s: float | None,
        workspace: Workspace,
        progress: CureProgress,
    ) -> None:
        self._command, self._for_s, self._workspace, self._progress = (
            command,
            for_s,
            workspace,
            progress,
        )
        self.trials: list[CureTrial] = []
        self.skipped: list[str] = []

    def _record(
        self, value: str, number: int, prepare: Callable[[], TrialSetup]
    ) -> tuple[Side | None, str]:
        """Run the job, and return its recording, if any, and the end of its output.

        A run that was made before an interruption is not made again. `number` counts the runs of
        this `value`.
        """
        attempt, setup = self._workspace.earlier(value, number), None
        try:
            if attempt is None:
                setup = prepare()
                attempt = self._workspace.record(value, setup, self._for_s, holders=True)
        except TrialError as error:
            attempt = self._workspace.keep(Attempt(value, words=str(error)))
        try:
            side = Side(read_recording([attempt.recording])) if attempt.recording else None
            if side and setup:
                refuse_originals(side, setup)
        except MemwhyError as error:
            return None, str(error)
        return side, attempt.words

    def _with_settings(self, settings: Mapping[str, str]) -> TrialSetup:
        return TrialSetup(self._command, {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **settings})

    @cached_property
    def baseline(self) -> Side:
        """The run without any cure. Raises `MemwhyError` if it fails and shows no problem."""
        self._progress.say("Running the job once as it is, to see what there is to cure.")
        self._progress.start(AS_IT_IS, None)
        side, words = self._record(AS_IT_IS, 0, lambda: self._with_settings({}))
        if side is None or (side.report.verdict != "problem" and validity.why_invalid(side)):
            why = " ".join(filter(None, [validity.why_invalid(side) if side else None, words]))
            raise MemwhyError(
                f"the job does not run as it is: {why.removesuffix('.')}. Mend that first."
            )
        return side

    def _plan(self, remedy: Remedy) -> _Plan:
        """Return how to try a cure. Raises `TrialError` if it cannot be tried on this machine."""
        if remedy.package:
            newest = Upgrade(self._command, remedy.package, self._workspace)
            trial = CureTrial(
                cure=f"{newest.name} {newest.version}",
                settings={},
                package=newest.name,
                version=newest.version,
                command=newest.command,
            )
            return _Plan(trial, newest.prepare)
        library = remedy.settings.get("LD_PRELOAD")
        if library and find_library(library.removeprefix("lib").partition(".")[0]) != library:
            raise TrialError(f"{library} is not installed")
        settings = _added_to_current(remedy.settings)
        command = "env", *(f"{name}={value}" for name, value in settings.items()), *self._command
        trial = CureTrial(cure=remedy.cure, settings=settings, command=command)
        return _Plan(trial, lambda: self._with_settings(settings))

    def _plans(self, remedies: Sequence[Remedy]) -> Iterator[_Plan]:
        """Yield a plan for each cure that can be tried, and note why each other is skipped."""
        for remedy in remedies:
            try:
                yield self._plan(remedy)
            except (TrialError, MemwhyError) as error:
                self.skipped.append(f"{remedy.cure}: {str(error).removesuffix('.')}.")

    def _run(self, trial: CureTrial, plan: _Plan, target: Finding) -> tuple[CureTrial, bool]:
        """Run a cure once, and return the judged trial and whether it was a close call."""
        side, words = self._record(trial.cure, trial.runs, plan.prepare)
        if side is None:
            return replace(trial, outcome="failed", detail=words, runs=trial.runs + 1), False
        trial = judged(trial, target, self.baseline, side, words)
        return trial, is_close_call(trial, target, side)

    def try_each(self, target: Finding) -> None:
        """Try each cure of `target`.

        A close call is run again, and is unclear if the runs disagree.
        """
        plans = list(self._plans(target.remedies))
        if plans:
            cures = ", ".join(plan.trial.cure for plan in plans)
            self._progress.say(target.summary)
            self._progress.say(
                f"{count_of(len(plans), 'more run')}, and one again for each close call: {cures}."
            )
        for number, plan in enumerate(plans):
            self._progress.start(plan.trial.cure, len(plans) - number)
            trial, is_close = self._run(plan.trial, plan, target)
            if is_close:
                again, _ = self._run(trial, plan, target)
                outcomes = {trial.outcome, again.outcome}
                trial = (
                    again
                    if len(outcomes) == 1
                    else replace(
                        again,
                        outcome="unclear",
                        detail=f"Two runs disagree: {' and '.join(sorted(outcomes))}.",
                    )
                )
            self.trials.append(trial)
            self._progress.end_cure(number + 1, trial)


def _summary(baseline: Side, target: Finding | None, trials: Sequence[CureTrial]) -> str:
    if trials and trials[0].outcome == "cured":
        return f"{trials[0].cure} cures it. {trials[0].detail}"
    if not target or target.severity != "problem":
        is_sure = baseline.report.verdict == "healthy"
        start = (
            "The job has no problem to cure."
            if is_sure
            else "It is not known that there is a problem."
        )
        return f"{start} {baseline.report.summary}"
    if not trials:
        return f"No setting or release that can be tried here bears on this. {target.summary}"
    return f"Nothing that was tried cures this. {target.summary}"


def _result(runner: _CureRunner, target: Finding | None, is_interrupted: bool) -> Trials:
    baseline = runner.baseline
    trials = sorted(runner.trials, key=partial(_rank, baseline))
    return Trials(
        summary=_summary(baseline, target, trials),
        finding=target,
        peak_bytes=baseline.report.peak_bytes,
        bytes_per_second=growth_of(baseline, target) if target else None,
        trials=tuple(trials),
        best=0 if trials and trials[0].outcome == "cured" else None,
        skipped=tuple(runner.skipped),
        is_interrupted=is_interrupted,
    )


def try_cures(
    command: Sequence[str], for_s: float | None, progress: CureProgress, allows_unprotected: bool
) -> Trials:
    """Try the cures for the job's main finding, and return them ranked.

    After Ctrl-C the trials so far are returned, and the same call resumes from there. If the first
    run had not ended, KeyboardInterrupt is raised.
    """
    runner, target, has_begun = None, None, False
    try:
        with open_workspace(
            command,
            "try",
            for_s,
            environments.fingerprint(command),
            allows_unprotected=allows_unprotected,
        ) as workspace:
            runner = _CureRunner(command, for_s, workspace, progress)
            target, has_begun = _target_of(runner.baseline), True
            if target:
                runner.try_each(target)
    except KeyboardInterrupt:
        if not (runner and has_begun):
            raise
        return _result(runner, target, is_interrupted=True)
    return _result(runner, target, is_interrupted=False)
