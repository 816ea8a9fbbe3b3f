"""Starts one test under `memwhy run`, and has it take one step at a time."""

import json
import os
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import pytest

from memwhy.pytest_plugin import PLAN
from memwhy.pytest_plugin.steps import SAMPLE_BYTES

SHOWN_OUTPUT_CHARS = 4000
# The test's own children may hold the line open after it has died.
ALIVE_CHECK_S = 0.5


class Ended(Exception):
    """A repetition failed or was skipped, or the process died."""

    def __init__(self, outcome: str, why: str) -> None:
        self.outcome, self.why = outcome, why


class Trial:
    def __init__(self, item: pytest.Item, repeat: int | None, folder: Path) -> None:
        self.recording = folder / "recording"
        self._output = folder / "output"
        self._line, theirs = Pipe()
        called = item.config.invocation_params
        plan = {"file": str(item.path), "test": item.nodeid, "repeat": repeat}
        plan |= {"line": theirs.fileno(), "temporary": str(folder / "temporary")}
        run = [sys.executable, "-P", "-m", "memwhy", "run", "--no-holders", "-o", self.recording]
        with theirs, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [*map(str, run), "--", sys.executable, "-m", "pytest", *called.args],
                cwd=called.dir,
                env={
                    **os.environ,
                    PLAN: json.dumps(plan),
                    "MEMWHY_SAMPLE_BYTES": f"{SAMPLE_BYTES}",
                },
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    def hear(self) -> dict[str, Any]:
        try:
            while not self._line.poll(ALIVE_CHECK_S):
                if self._process.poll() is not None:
                    raise EOFError
            news: dict[str, Any] = self._line.recv()
        except (EOFError, OSError):
            self._process.wait()
            printed = self._output.read_text(errors="replace")[-SHOWN_OUTPUT_CHARS:]
            raise Ended("failed", f"The traced test died.\n{printed}") from None
        if "outcome" in news:
            raise Ended(**news)
        return news

    def go_on(self) -> dict[str, Any]:
        try:
            self._line.send(True)
        except OSError:
            pass  # it has died, as `hear` will say
        return self.hear()

    def finish(self) -> None:
        self._line.close()
        self._process.wait()

    def close(self) -> None:
        """If this pytest is interrupted, or times out, the test must not run on."""
        self._line.close()
        self._process.terminate()
        self._process.wait()
