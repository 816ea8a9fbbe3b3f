"""The building blocks of a description. The terminal, the Markdown summary and the page draw these.

Text is plain, with code between backticks. It may come from the job, so each renderer must escape
it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from memwhy.masking.secrets import MASK

CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)")
CUT = "..."  # the last word of a command that was not recorded whole


@dataclass(frozen=True)
class Headline:
    """The first line of a section: a coloured word such as "LEAK", and a summary."""

    word: str
    colour: str  # red, yellow, green, magenta or blue
    text: str


@dataclass(frozen=True)
class Paragraph:
    """Wrapped text. With a `label`, it is indented to leave that in the margin."""

    text: str
    indent: int = 2
    style: str = ""  # bold or dim
    label: str = ""  # such as "Peak"


@dataclass(frozen=True)
class Command:
    """A command to paste. It is quoted for a shell, and never wrapped."""

    words: Sequence[str]
    job: tuple[str, ...] = ()  # the job's own command, which follows `--`

    @property
    def line(self) -> list[str]:
        """All the words of the command, the job's included."""
        return [*self.words, "--", *self.job] if self.job else [*self.words]

    @property
    def note(self) -> str:
        """A sentence on what to fix in the command before running it, or ""."""
        if self.job[-1:] == (CUT,):
            return f"The job's command was too long to record: put the rest in place of `{CUT}`."
        is_masked = any(MASK in word for word in self.job)
        return f"Put back the values that `{MASK}` hides." if is_masked else ""


@dataclass(frozen=True)
class Table:
    """Rows of cells.

    The first `text_columns` are aligned left, and the rest, the figures, right.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


@dataclass(frozen=True)
class Curve:
    """A sparkline, between its first and last sizes as text."""

    name: str
    first: str
    heights: Sequence[float]  # from 0 to 1
    last: str


@dataclass(frozen=True)
class Curves:
    """Sparklines of memory over time, one a line."""

    curves: Sequence[Curve]
    note: str = ""


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code.

    Each row is an amount, and a phrase for what the line allocated.
    """

    title: str
    file: str
    source: str | None
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class SourceLines:
    """A labelled list of allocating lines."""

    label: str
    places: Sequence[SourceLine]
    note: str = ""


@dataclass(frozen=True)
class Chain:
    """The path of references that keeps memory alive, from the root down.

    If `grows` is set, the first step is the container that grows, and `text` describes it. The last
    step of a cycle points back to the first.
    """

    label: str
    steps: Sequence[str]
    text: str
    grows: bool = False
    is_cycle: bool = False


# The empty string stands for a blank line.
Part = Headline | Paragraph | Command | Table | Curves | SourceLines | Chain | Literal[""]
Section = list[Part]
