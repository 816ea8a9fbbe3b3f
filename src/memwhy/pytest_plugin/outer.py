"""Runs in place of a marked test, in the user's own pytest.

It starts the test under the tracer, takes a snapshot of its memory after each step, and then passes
or fails it.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from memwhy.comparison.side import Side
from memwhy.diagnose.decide import State
from memwhy.diagnose.findings.holders import describe_holders
from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.memory import Unreadable
from memwhy.pytest_plugin import MARKER
from memwhy.pytest_plugin.failures import Measurements, failure_messages
from memwhy.pytest_plugin.inner import LEAST_STEPS
from memwhy.pytest_plugin.steps import growth_in
from memwhy.pytest_plugin.table_reader import TableReader
from memwhy.pytest_plugin.traced_test import RepetitionEnded, TracedTest
from memwhy.render.terminal import plain_text
from memwhy.store.reader import read_recording
from memwhy.units import parse_size

# A second round of steps tells a hash table that was resized once from a leak that began late.
MOST_ROUNDS = 2


def _settings(marker: pytest.Mark) -> tuple[int | None, int | None]:
    """Return the marker's `repeat`, and its `max_peak` in bytes. Fails the test on bad use."""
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


def _holders(test: TracedTest, pid: int, steps: int) -> tuple[tuple[Holder, ...], str | None]:
    """Return the holders of the test's growth, and advice on them.

    The heap walk finds the blocks that are new since its last pass, so the test takes more steps in
    between.
    """
    try:
        with Inquiry(pid) as inquiry:
            while (found := inquiry.look()) is None:
                for _ in range(steps // 3):
                    test.take_step()
    except (Unreadable, RepetitionEnded):
        # The leak has been shown already, whatever comes of more repetitions.
        return (), None
    return describe_holders(found, str(pid))


def _measure(test: TracedTest) -> Measurements:
    """Step through the test, and return its growth, with the sites and holders of that."""
    pid = test.receive()["pid"]
    with closing(TableReader(pid)) as reader:
        before_bytes = reader.rss_bytes()
        plan = test.take_step()
        growth = None
        for _ in range(MOST_ROUNDS):
            snapshots = [reader.snapshot()]
            for _ in range(plan["steps"]):
                test.take_step()
                snapshots.append(reader.snapshot())
            growth = growth_in(snapshots)
            if growth is None or growth.state() is State.LEAKING:
                break
        sites = {line: reader.site_of(line) for line in (growth.lines if growth else ())}
    holders, advice = _holders(test, pid, plan["steps"]) if growth else ((), None)
    return Measurements(pid, plan["calls"], before_bytes, growth, sites, holders, advice)


def run_traced(item: pytest.Item, marker: pytest.Mark) -> None:
    """Run a marked test under the tracer, and fail or skip it as the result demands."""
    repeat, max_peak_bytes = _settings(marker)
    if sys.platform != "linux":
        pytest.skip("memwhy's tracer needs Linux")
    with (
        tempfile.TemporaryDirectory(prefix="memwhy-pytest-") as folder,
        closing(TracedTest(item, repeat, Path(folder))) as test,
    ):
        try:
            measured = _measure(test)
            test.finish()
            side = Side(read_recording([str(test.recording)]))
            outcome, why = "failed", plain_text(failure_messages(side, measured, max_peak_bytes))
        except RepetitionEnded as ended:
            outcome, why = ended.outcome, ended.why
            test.finish()
        except (OSError, MemwhyError) as error:
            outcome, why = "failed", f"INCONCLUSIVE  The test could not be traced: {error}"
    if outcome == "skipped":
        pytest.skip(why.removeprefix("Skipped: "))
    if why.strip():
        pytest.fail(why, pytrace=False)
