"""`try`: runs the job once as it is, and then with each cure that needs no change to its code."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes.util import find_library
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, get_args

from memwhy.bisect import environments
from memwhy.bisect.isolation.shield import Stage
from memwhy.bisect.remedy_outcome import growth_of, is_close_call, judged
from memwhy.bisect.search import refuse_originals
from memwhy.bisect.tools import Failed
from memwhy.bisect.upgrade import Upgrade
from memwhy.bisect.workshop import Attempt, Workshop, open_workshop
from memwhy.comparison import standing
from memwhy.comparison.side import Side
from memwhy.errors import MemwhyError
from memwhy.model.report import Finding, Remedy
from memwhy.model.trying import CureOutcome, CureTrial, Trials
from memwhy.probes.runtimes.identity import OPTION_LISTS
from memwhy.store.reader import read_recording
from memwhy.units import count_of

AS_IT_IS = "the job as it is"
COSTLY_RATIO = 1.25
# These hold lists, to which a cure adds. Each has its separator.
_LISTS = {"LD_PRELOAD": ":"} | dict.fromkeys(OPTION_LISTS, " ")
_LISTS |= dict.fromkeys(("MALLOC_CONF", "_RJEM_MALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), ",")


class Progress(Protocol):
    def say(self, text: str) -> None: ...
    def start(self, value: str, trials_left: int | None) -> None: ...
    def end_cure(self, number: int, trial: CureTrial) -> None: ...


@dataclass(frozen=True)
class _Plan:
    trial: CureTrial
    prepare: Callable[[], Stage]


def _with_own(settings: Mapping[str, str]) -> dict[str, str]:
    """With what the user has set already, where a variable is a list."""
    return {
        name: _LISTS[name].join(filter(None, (os.environ.get(name), value)))
        if name in _LISTS
        else value
        for name, value in settings.items()
    }


def _target_of(side: Side) -> Finding | None:
    """The first problem that has a cure to try, or else the first. With no problem, a note's cure
    may still lower the peak."""
    findings = side.report.findings
    chosen = [each for each in findings if each.severity == "problem"] or findings
    return next((each for each in chosen if each.remedies), chosen[0] if chosen else None)


def _rank(first: Side, trial: CureTrial) -> tuple[int, bool, int]:
    """Of those with one outcome, any that costs much CPU time comes last. Then a clearly lower peak
    wins, and else the simpler cure, which was tried first."""
    tenths = round(10 * (trial.peak_bytes or 0) / (first.report.peak_bytes or 1))
    return get_args(CureOutcome).index(trial.outcome), (trial.cpu_ratio or 1) > COSTLY_RATIO, tenths


class _Trying:
    def __init__(
        self, command: Sequence[str], for_s: float | None, shop: Workshop, progress: Progress
    ) -> None:
        self._command, self._for_s, self._shop, self._progress = command, for_s, shop, progress
        self.trials: list[CureTrial] = []
        self.skipped: list[str] = []

    def _record(
        self, value: str, number: int, prepare: Callable[[], Stage]
    ) -> tuple[Side | None, str]:
        """A run that was made before an interruption is not made again."""
        attempt, stage = self._shop.earlier(value, number), None
        try:
            if attempt is None:
                stage = prepare()
                attempt = self._shop.record(value, stage, self._for_s, holders=True)
        except Failed as error:
            attempt = self._shop.keep(Attempt(value, words=str(error)))
        try:
            side = Side(read_recording([attempt.recording])) if attempt.recording else None
            if side and stage:
                refuse_originals(side, stage)
        except MemwhyError as error:
            return None, str(error)
        return side, attempt.words

    def _with_settings(self, settings: Mapping[str, str]) -> Stage:
        return Stage(self._command, {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **settings})

    @cached_property
    def first(self) -> Side:
        self._progress.say("Running the job once as it is, to see what there is to cure.")
        self._progress.start(AS_IT_IS, None)
        side, words = self._record(AS_IT_IS, 0, lambda: self._with_settings({}))
        if side is None or (side.report.verdict != "problem" and standing.doubt(side)):
            why = " ".join(filter(None, [standing.doubt(side) if side else None, words]))
            raise MemwhyError(
                f"the job does not run as it is: {why.removesuffix('.')}. Mend that first."
            )
        return side

    def _plan(self, remedy: Remedy) -> _Plan:
        """Raises `Failed` if this machine cannot give it."""
        if remedy.package:
            newest = Upgrade(self._command, remedy.package, self._shop)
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
            raise Failed(f"{library} is not installed")
        settings = _with_own(remedy.settings)
        command = "env", *(f"{name}={value}" for name, value in settings.items()), *self._command
        trial = CureTrial(cure=remedy.cure, settings=settings, command=command)
        return _Plan(trial, lambda: self._with_settings(settings))

    def _plans(self, remedies: Sequence[Remedy]) -> Iterator[_Plan]:
        for remedy in remedies:
            try:
                yield self._plan(remedy)
            except (Failed, MemwhyError) as error:
                self.skipped.append(f"{remedy.cure}: {str(error).removesuffix('.')}.")

    def _run(self, trial: CureTrial, plan: _Plan, target: Finding) -> tuple[CureTrial, bool]:
        """Also returns whether it was a close call."""
        side, words = self._record(trial.cure, trial.runs, plan.prepare)
        if side is None:
            return replace(trial, outcome="failed", detail=words, runs=trial.runs + 1), False
        trial = judged(trial, target, self.first, side, words)
        return trial, is_close_call(trial, target, side)

    def try_each(self, target: Finding) -> None:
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


def _summary(first: Side, target: Finding | None, trials: Sequence[CureTrial]) -> str:
    if trials and trials[0].outcome == "cured":
        return f"{trials[0].cure} cures it. {trials[0].detail}"
    if not target or target.severity != "problem":
        is_sure = first.report.verdict == "healthy"
        start = (
            "The job has no problem to cure."
            if is_sure
            else "It is not known that there is a problem."
        )
        return f"{start} {first.report.summary}"
    if not trials:
        return f"No setting or release that can be tried here bears on this. {target.summary}"
    return f"Nothing that was tried cures this. {target.summary}"


def _result(trying: _Trying, target: Finding | None, is_interrupted: bool) -> Trials:
    first = trying.first
    trials = sorted(trying.trials, key=partial(_rank, first))
    return Trials(
        summary=_summary(first, target, trials),
        finding=target,
        peak_bytes=first.report.peak_bytes,
        bytes_per_second=growth_of(first, target) if target else None,
        trials=tuple(trials),
        best=0 if trials and trials[0].outcome == "cured" else None,
        skipped=tuple(trying.skipped),
        is_interrupted=is_interrupted,
    )


def try_cures(
    command: Sequence[str], for_s: float | None, progress: Progress, allows_unprotected: bool
) -> Trials:
    """After Ctrl-C it returns what it has, and the same call resumes from there. Before the first
    run has ended it has nothing, and raises."""
    trying, target, has_begun = None, None, False
    try:
        with open_workshop(
            command,
            "try",
            for_s,
            environments.fingerprint(command),
            allows_unprotected=allows_unprotected,
        ) as shop:
            trying = _Trying(command, for_s, shop, progress)
            target, has_begun = _target_of(trying.first), True
            if target:
                trying.try_each(target)
    except KeyboardInterrupt:
        if not (trying and has_begun):
            raise
        return _result(trying, target, is_interrupted=True)
    return _result(trying, target, is_interrupted=False)
