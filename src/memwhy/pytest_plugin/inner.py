"""The pytest that runs under the tracer: it repeats one test in equal steps, as it is told to."""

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

# A step lasts long enough for the recorder, which follows the test's children and its GPU.
STEP_S, WHOLE_S = 0.15, 6
LEAST_STEPS, MOST_STEPS = 14, 40
# So that a large leak is shown without exhausting the machine.
MOST_STEP_BYTES = 8 << 20
# The options of the user's run that would spoil this one, or be spoilt by it.
_RESET = dict.fromkeys(("xmlpath", "numprocesses", "htmlpath", "report_log", "log_file"))
_RESET |= dict.fromkeys(("usepdb", "trace", "lf", "stepwise", "cacheclear", "looponfail"), False)
_RESET |= {"dist": "no", "tx": [], "no_cov": True, "keyword": "", "markexpr": "", "timeout": 0}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _has_fixtures_of_its_own(item: pytest.Item) -> bool:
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
    def __init__(self, plan: str) -> None:
        self._plan = json.loads(plan)
        os.set_inheritable(self._plan["line"], False)
        self._line: Connection[object, object] = Connection(self._plan["line"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(_RESET, basetemp=self._plan["temporary"])
        config.args = [self._plan["file"]]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self._plan["test"]]

    def _run(self, item: pytest.Item, call: Callable[[], None], count: int) -> None:
        """Setting up costs far more than a small test does, so it is repeated only if need be."""
        inside = 1 if _has_fixtures_of_its_own(item) else count

        def calls() -> None:
            kept = [each for each in logging.getLogger().handlers if hasattr(each, "records")]
            for _ in range(inside):
                call()
                for handler in kept:  # pytest's own, which would pass for a leak
                    getattr(handler, "clear", lambda: None)()

        vars(item)["runtest"] = calls
        for _ in range(count // inside):
            with warnings.catch_warnings(record=True):
                reports = runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]
            item._report_sections.clear()
            if ended := next((report for report in reports if not report.passed), None):
                why = ended.longrepr[2] if isinstance(ended.longrepr, tuple) else ended.longreprtext
                raise _Ended(ended.outcome, why)

    def _calls_per_step(self, run: Callable[[int], None]) -> tuple[int, float]:
        count, before_bytes = 1, _resident_bytes()
        while True:
            started = time.monotonic()
            run(count)
            took_s = time.monotonic() - started
            if took_s > STEP_S / 2 or _resident_bytes() - before_bytes > MOST_STEP_BYTES:
                return count, took_s
            count *= 2

    def _wait(self, **news: int) -> None:
        """Raises EOFError when there have been steps enough."""
        gc.collect()
        self._line.send(news)
        self._line.recv()

    def _repeat(self, run: Callable[[int], None]) -> None:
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
            self._line.send(dict(zip(("outcome", "why"), ended.args, strict=True)))
        except (EOFError, ConnectionError):
            pass
        return True
