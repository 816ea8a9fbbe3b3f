"""Starts the inner pytest under `memwhy run`, and has it take one step at a time."""

import json
import os
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import pytest

from memwhy.pytest_plugin import PLAN_VARIABLE
from memwhy.pytest_plugin.steps import SAMPLE_BYTES

SHOWN_OUTPUT_CHARS = 4000
# How often to check that the test is alive. Its children may hold the pipe open after it has died.
ALIVE_CHECK_S = 0.5


class RepetitionEnded(Exception):
    """A repetition failed or was skipped, or the process died."""

    def __init__(self, outcome: str, why: str) -> None:
        self.outcome, self.why = outcome, why


class TracedTest:
    """A pytest process that repeats `item`, and is recorded in `folder`."""

    def __init__(self, item: pytest.Item, repeat: int | None, folder: Path) -> None:
        self.recording = folder / "recording"
        self._output = folder / "output"
        self._pipe, child_end = Pipe()
        invocation = item.config.invocation_params
        plan = {"file": str(item.path), "test": item.nodeid, "repeat": repeat}
        plan |= {"pipe": child_end.fileno(), "temporary": str(folder / "temporary")}
        run = [sys.executable, "-P", "-m", "memwhy", "run", "--no-holders", "-o", self.recording]
        with child_end, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [*map(str, run), "--", sys.executable, "-m", "pytest", *invocation.args],
                cwd=invocation.dir,
                env={
                    **os.environ,
                    PLAN_VARIABLE: json.dumps(plan),
                    "MEMWHY_SAMPLE_BYTES": f"{SAMPLE_BYTES}",
                },
                stdout=output,
                stderr=output,
                pass_fds=[child_end.fileno()],
            )

    def receive(self) -> dict[str, Any]:
        """Wait for the test's next message. Raises `RepetitionEnded` if the test has ended."""
        try:
            while not self._pipe.poll(ALIVE_CHECK_S):
                if self._process.poll() is not None:
                    raise EOFError
            message: dict[str, Any] = self._pipe.recv()
        except (EOFError, OSError):
            self._process.wait()
            printed = self._output.read_text(errors="replace")[-SHOWN_OUTPUT_CHARS:]
            raise RepetitionEnded("failed", f"The traced test died.\n{printed}") from None
        if "outcome" in message:
            raise RepetitionEnded(**message)
        return message

    def take_step(self) -> dict[str, Any]:
        """Let the test take one step, and return the message that follows it."""
        try:
            self._pipe.send(True)
        except OSError:
            pass  # the test has died, as `receive` will report
        return self.receive()

    def finish(self) -> None:
        """Tell the test to stop repeating, and wait until its recording is complete."""
        self._pipe.close()
        self._process.wait()

    def close(self) -> None:
        """End the test, which must not run on if this pytest is interrupted or times out."""
        self._pipe.close()
        self._process.terminate()
        self._process.wait()
