"""What a description is made of. The terminal, the summary and the page each draw these.

Text is plain, and sets code in a pair of backticks. Whoever draws it keeps it from becoming markup.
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
    word: str
    colour: str  # red, yellow, green, magenta or blue
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    indent: int = 2
    style: str = ""  # bold or dim
    label: str = ""  # stands in the margin, as "Peak" does


@dataclass(frozen=True)
class Command:
    """A command to paste. It is quoted for a shell, and never wrapped."""

    words: Sequence[str]
    job: tuple[str, ...] = ()  # the job's own command, which follows `--`

    @property
    def line(self) -> list[str]:
        return [*self.words, *["--"] * bool(self.job), *self.job]

    @property
    def note(self) -> str:
        """What must be done before it is run."""
        if self.job[-1:] == (CUT,):
            return f"The job's command was too long to record: put the rest in place of `{CUT}`."
        return f"Put back the values that `{MASK}` hides." * any(MASK in x for x in self.job)


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the rest are figures


@dataclass(frozen=True)
class Curve:
    name: str
    first: str
    heights: Sequence[float]  # from 0 to 1
    last: str


@dataclass(frozen=True)
class Curves:
    """Memory over time, small enough for a line each."""

    curves: Sequence[Curve]
    note: str = ""


@dataclass(frozen=True)
class Place:
    """A line of the user's code, and the amount and kind of each thing that it allocated."""

    title: str
    file: str
    source: str | None
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Places:
    label: str
    places: Sequence[Place]
    note: str = ""


@dataclass(frozen=True)
class Chain:
    """What keeps the memory. If it `grows`, `text` tells of the first step, its container.

    The last step of a cycle points back to the first.
    """

    label: str
    steps: Sequence[str]
    text: str
    grows: bool = False
    is_cycle: bool = False


# The empty string is a gap.
Part = Headline | Paragraph | Command | Table | Curves | Places | Chain | Literal[""]
Section = list[Part]
