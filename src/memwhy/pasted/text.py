"""A file's lines, without what a terminal, a chat or an editor added to them."""

import re
import unicodedata
from collections import deque
from collections.abc import Callable
from itertools import takewhile

import ftfy

# Each has characters that must be there for it to match, which are far quicker to look for.
_DECORATIONS = (
    ("\x1b", re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)"), ""),
    ("\0\u200b\ufeff", re.compile("[\0\u200b\ufeff]"), ""),
    ("\r", re.compile(r"\r+\n|\r"), "\n"),
    ("\u201c\u201d", re.compile("[\u201c\u201d]"), '"'),
    ("<", re.compile(r"</?(?:pre|code)>"), ""),
    (">", re.compile(r"^(?: {0,8}>)+ ?", re.MULTILINE), ""),
    ("`", re.compile(r"^ *```[a-z]* *$|^`+(?=.+`$)|`{1,3}$", re.MULTILINE), ""),
)
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# What is typed or said about a table stands at most this many lines above it.
PROSE_LINES = 3


class Text:
    """`at` is the index of the line that is being read. A line's shape is that line with each
    digit a 0: a long file has few shapes, so what depends only on the shape is worked out once."""

    def __init__(self, data: bytes) -> None:
        text = unicodedata.normalize("NFKC", ftfy.guess_bytes(data)[0])
        for signs, pattern, replacement in _DECORATIONS:
            if any(sign in text for sign in signs):
                text = pattern.sub(replacement, text)
        self.lines = text.split("\n")
        self.shapes = text.encode(errors="replace").translate(_ZEROS).decode().split("\n")
        self.at = 0
        self._digest = " ".join(" ".join(set(self.shapes)).lower().split())
        self._prose: deque[str] = deque(maxlen=PROSE_LINES)

    @property
    def line(self) -> str:
        return self.lines[self.at]

    @property
    def line_number(self) -> int:
        return self.at + 1

    def has(self, *cues: str) -> bool:
        """Cues are in lower case, with single spaces, and with 0 for any digit."""
        return any(cue in self._digest for cue in cues)

    def ahead(self, count: int) -> list[str]:
        """This line and those after it."""
        return self.lines[self.at : self.at + count]

    def take_while(self, fits: Callable[[str], bool]) -> range:
        """Moves on over the lines whose shapes fit, from this one. Returns their indexes."""
        shapes = map(self.shapes.__getitem__, range(self.at, len(self.shapes)))
        taken = range(self.at, self.at + len([*takewhile(fits, shapes)]))
        self.at = max(self.at, taken.stop - 1)
        return taken

    def note_prose(self, line: str) -> None:
        self._prose.append(line)

    def typed(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """A command on one of the last lines that were no table's, such as `$ free -m`."""
        return next(filter(None, map(pattern.search, reversed(self._prose))), None)
