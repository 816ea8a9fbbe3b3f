"""Shows the progress of `bisect` and `try` on stderr: a line for each trial, and a spinner."""

import re
import sys
from contextlib import ExitStack
from typing import Self

from rich.text import Text

from memwhy.model.comparison import Trial
from memwhy.model.trying import CureTrial
from memwhy.render.terminal import console_for
from memwhy.render.text import printable
from memwhy.units import count_of

MAX_VALUE_CHARS = 60
_COLOURS = {"good": "green", "cured": "green", "bad": "red"}


def _short(value: str) -> str:
    """Return a value that fits on a line, with a commit hash abbreviated."""
    value = value[:10] if re.fullmatch(r"[0-9a-f]{40,}", value) else printable(value)
    return value if len(value) <= MAX_VALUE_CHARS else f"{value[: MAX_VALUE_CHARS - 3]}..."


class TrialProgress(ExitStack):
    """A context manager that is told as each trial starts and ends."""

    def __init__(self) -> None:
        super().__init__()
        self._console = console_for(sys.stderr)
        self._status = self._console.status("Preparing", spinner="line")
        self._trials_left: int | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self.enter_context(self._status)
        return self

    def start(self, value: str, trials_left: int | None) -> None:
        """Show that a trial of `value` is running. `trials_left` is an estimate, or None."""
        self._trials_left = trials_left
        self._status.update(Text(f"Trying {_short(value)}"))

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def end(self, number: int, trial: Trial) -> None:
        """Print the outcome of a trial of `bisect`."""
        word = "tried" if trial.outcome == "unclear" else trial.outcome
        self._print_line(number, trial.value, word, trial.detail)

    def end_cure(self, number: int, trial: CureTrial) -> None:
        """Print the outcome of a trial of `try`."""
        self._print_line(number, trial.cure, trial.outcome, trial.detail.removesuffix("."))

    def _print_line(self, number: int, value: str, word: str, detail: str) -> None:
        self._trials_left = self._trials_left and self._trials_left - 1
        left = f"  [about {count_of(self._trials_left, 'trial')} left]" if self._trials_left else ""
        self._console.print(
            Text.assemble(
                f"{number:>2}. {_short(value)}: ",
                (word, _COLOURS.get(word, "yellow")),
                f" ({printable(detail)})",
                (left, "dim"),
            ),
            soft_wrap=True,
        )
