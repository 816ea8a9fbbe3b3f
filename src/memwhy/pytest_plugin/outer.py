"""Stands in for a marked test: looks at it after each step, and passes or fails it."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from memwhy.comparison.side import Side
from memwhy.diagnose.decide import State
from memwhy.diagnose.findings.holders import describe
from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from memwhy.pytest_plugin import MARKER
from memwhy.pytest_plugin.complaints import Measured, complaints
from memwhy.pytest_plugin.inner import LEAST_STEPS
from memwhy.pytest_plugin.looks import Looker
from memwhy.pytest_plugin.steps import growth_in
from memwhy.pytest_plugin.trial import Ended, Trial
from memwhy.render.terminal import plain_text
from memwhy.store.reader import read_recording
from memwhy.units import parse_size

# A second round tells a table that was enlarged once from a leak that began late.
MOST_ROUNDS = 2


def _settings(marker: pytest.Mark) -> tuple[int | None, int | None]:
    repeat, peak = marker.kwargs.get("repeat"), marker.kwargs.get("max_peak")
    try:
        if marker.args or marker.kwargs.keys() - {"repeat", "max_peak"}:
            raise ValueError("it takes only the keywords repeat and max_peak")
        if repeat is not None and not (isinstance(repeat, int) and repeat >= LEAST_STEPS):
            raise ValueError(f"repeat must be {LEAST_STEPS} or more, to show a trend")
        return repeat, None if peak is None else parse_size(str(peak))
    except ValueError as error:
        message = f"@pytest.mark.{MARKER}: {error}."
    pytest.fail(message, pytrace=False)


def _holders(trial: Trial, pid: int, steps: int) -> tuple[tuple[Holder, ...], str | None]:
    """The walk learns which blocks are new from one look to the next."""
    try:
        with Inquiry(pid) as inquiry:
            while (found := inquiry.look()) is None:
                for _ in range(steps // 3):
                    trial.go_on()
    except (Unreadable, Ended):  # the leak has been shown, whatever comes of more repetitions
        return (), None
    return describe(found, str(pid))


def _measure(trial: Trial) -> Measured:
    pid = trial.hear()["pid"]
    with closing(Looker(pid)) as looker:
        before_bytes = looker.whole_bytes()
        plan = trial.go_on()
        growth = None
        for _ in range(MOST_ROUNDS):
            looks = [looker.look()]
            for _ in range(plan["steps"]):
                trial.go_on()
                looks.append(looker.look())
            growth = growth_in(looks)
            if growth is None or growth.state() is State.LEAKING:
                break
        sites = {line: looker.site_of(line) for line in (growth.lines if growth else ())}
    holders, advice = _holders(trial, pid, plan["steps"]) if growth else ((), None)
    return Measured(pid, plan["calls"], before_bytes, growth, sites, holders, advice)


def run_traced(item: pytest.Item, marker: pytest.Mark) -> None:
    repeat, max_peak_bytes = _settings(marker)
    if sys.platform != "linux":
        pytest.skip("memwhy's tracer needs Linux")
    with (
        tempfile.TemporaryDirectory(prefix="memwhy-pytest-") as folder,
        closing(Trial(item, repeat, Path(folder))) as trial,
    ):
        try:
            measured = _measure(trial)
            trial.finish()
            side = Side(read_recording([str(trial.recording)]))
            outcome, why = "failed", plain_text(complaints(side, measured, max_peak_bytes))
        except Ended as ended:
            outcome, why = ended.outcome, ended.why
            trial.finish()
        except (OSError, MemwhyError) as error:
            outcome, why = "failed", f"INCONCLUSIVE  The test could not be traced: {error}"
    if outcome == "skipped":
        pytest.skip(why.removeprefix("Skipped: "))
    if why.strip():
        pytest.fail(why, pytrace=False)
