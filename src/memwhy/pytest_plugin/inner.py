"""The plugin in the pytest that runs under the tracer. It repeats one test in equal steps.

After each step it reports to the outer pytest over a pipe, and waits there while its memory is
read. It stops when the pipe is closed.
"""

import gc
import json
import logging
import math
import os
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from memwhy import mark

# The shortest step, and the usual length of all steps together. A step must last long enough for
# the recorder, which follows the test's children and its GPU.
STEP_S, WHOLE_S = 0.15, 6
LEAST_STEPS, MOST_STEPS = 14, 40
# A step gets no more repetitions once this much has been gained, so that a large leak is shown
# without exhausting the machine.
MOST_STEP_BYTES = 8 << 20
# The options of the user's run that would spoil this one, or be spoilt by it.
_OPTION_OVERRIDES = dict.fromkeys(("xmlpath", "numprocesses", "htmlpath", "report_log", "log_file"))
_OPTION_OVERRIDES |= dict.fromkeys(
    ("usepdb", "trace", "lf", "stepwise", "cacheclear", "looponfail"), False
)
_OPTION_OVERRIDES |= {
    "dist": "no",
    "tx": [],
    "no_cov": True,
    "keyword": "",
    "markexpr": "",
    "timeout": 0,
}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _has_fixtures_of_its_own(item: pytest.Item) -> bool:
    """Whether the test has state that must be set up afresh for each repetition."""
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return (
        getattr(item, "cls", None) is not None
        or any(
            each[-1].scope == "function" and each[-1].baseid
            for name, each in definitions.items()
            if name not in parameters
        )
        or bool(definitions.keys() & {"tmp_path", "monkeypatch", "capsys", "caplog", "mocker"})
    )


class _Ended(Exception):
    """A repetition failed or was skipped."""


class Repeater:
    """The hooks that run only the test in `plan`, and repeat it."""

    def __init__(self, plan: str) -> None:
        self._plan = json.loads(plan)
        os.set_inheritable(self._plan["pipe"], False)
        self._pipe: Connection[object, object] = Connection(self._plan["pipe"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(_OPTION_OVERRIDES, basetemp=self._plan["temporary"])
        config.args = [self._plan["file"]]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self._plan["test"]]

    def _run(self, item: pytest.Item, call: Callable[[], None], count: int) -> None:
        """Run the test `count` times. Raises `_Ended` if it fails or is skipped.

        Setting up costs far more than a small test does, so it is repeated only if need be.
        """
        calls_per_setup = 1 if _has_fixtures_of_its_own(item) else count

        def calls() -> None:
            handlers = [each for each in logging.getLogger().handlers if hasattr(each, "records")]
            for _ in range(calls_per_setup):
                call()
                for handler in handlers:  # pytest's captured log records would pass for a leak
                    getattr(handler, "clear", lambda: None)()

        vars(item)["runtest"] = calls
        for _ in range(count // calls_per_setup):
            with warnings.catch_warnings(record=True):
                reports = runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]
            item._report_sections.clear()
            if ended := next((report for report in reports if not report.passed), None):
                why = ended.longrepr[2] if isinstance(ended.longrepr, tuple) else ended.longreprtext
                raise _Ended(ended.outcome, why)

    def _calls_per_step(self, run: Callable[[int], None]) -> tuple[int, float]:
        """Return how many repetitions make a step, found by doubling, and how long they took."""
        count, before_bytes = 1, _resident_bytes()
        while True:
            started = time.monotonic()
            run(count)
            took_s = time.monotonic() - started
            if took_s > STEP_S / 2 or _resident_bytes() - before_bytes > MOST_STEP_BYTES:
                return count, took_s
            count *= 2

    def _wait(self, **message: int) -> None:
        """Send `message` to the outer pytest, and wait.

        Raises EOFError when it wants no more steps.
        """
        gc.collect()
        self._pipe.send(message)
        self._pipe.recv()

    def _repeat(self, run: Callable[[int], None]) -> None:
        """Warm the test up, and then take steps until the outer pytest closes the pipe."""
        self._wait(pid=os.getpid())
        mark("start")
        run(1)  # imports and caches that fill once
        if repeat := int(self._plan["repeat"] or 0):
            count = math.ceil(repeat / MOST_STEPS)
            steps = math.ceil(repeat / count)
        else:
            count, took_s = self._calls_per_step(run)
            steps = max(LEAST_STEPS, int(WHOLE_S / max(took_s, STEP_S)))
        while True:
            until = time.monotonic() + STEP_S
            self._wait(steps=steps, calls=count)
            run(count)
            mark("step")
            time.sleep(max(0, until - time.monotonic()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        call = item.runtest
        try:
            self._repeat(lambda count: self._run(item, call, count))
        except _Ended as ended:
            self._pipe.send(dict(zip(("outcome", "why"), ended.args, strict=True)))
        except (EOFError, ConnectionError):
            pass
        return True
