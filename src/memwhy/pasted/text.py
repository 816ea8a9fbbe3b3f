"""A file's lines, without what a terminal, a chat or an editor added to them."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from textwrap import shorten

import ftfy

from memwhy.masking.secrets import mask_and_cut
from memwhy.pasted.moments import Stamp, clock_in, split_stamp
from memwhy.pasted.unclear import Unclear

FENCE = "\f"  # what is left of a code fence: a blank line that can be told from the others
_QUOTE = re.compile(r"^(?:(?: {0,8}>)+ ?)?", re.MULTILINE)
# French writes Mo for MB.
_OCTETS = re.compile(r"([\d(\[_]|\d |\ben )([kKMG]i?)o\b(?![ -]?routine| \d{1,2}\.\D)")
# Each has strings, one of which must be there for it to match. They are far quicker to look for.
_DECORATIONS = (
    ("\x1b", re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)"), ""),
    ("\0\u200b\ufeff", re.compile("[\0\u200b\ufeff]"), ""),
    ("\r", re.compile(r"\r+\n|\r"), "\n"),
    ("\u201c\u201d", re.compile("[\u201c\u201d]"), '"'),
    ("<", re.compile(r"</?(?:pre|code)>"), ""),
    ("`~", re.compile(r"^([ >]*)(?:```|~~~)+ ?[\w+-]* *$", re.MULTILINE), rf"\1{FENCE}"),
    ("`", re.compile(r"^([ >]*)`+(?=.+`$)|`{1,3}$", re.MULTILINE), r"\1"),
    (("ko", "Ko", "Mo", "Go", "Kio", "Mio", "Gio"), _OCTETS, r"\1\2B"),
)
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# A command line can be longer than this, but its start says all that is used.
MAX_LINE_CHARS = 4096
# What is typed or said about a table stands at most this many lines above it.
PROSE_LINES = 3
MAX_LABEL_CHARS = 80


def squeezed(line: str) -> str:
    return " ".join(line[:MAX_LINE_CHARS].split())


def label_of(line: str) -> str:
    """A heading, or the last sentence of a paragraph, masked."""
    line = re.sub(r"</?\w+>|[`*\x00-\x1f\x7f-\x9f]", "", squeezed(line)).strip("#-=_:., ")
    sentence = re.split(r"(?<=[.?!]) (?=[A-Z]\S* \S+ \S)", line)[-1]
    return shorten(mask_and_cut(sentence, 2 * MAX_LABEL_CHARS), MAX_LABEL_CHARS, placeholder="...")


class Text:
    """A line's shape is that line with each digit a 0. A long file has few shapes, so whatever
    depends only on the shape is worked out once."""

    def __init__(self, name: str, data: bytes) -> None:
        text = unicodedata.normalize("NFKC", ftfy.guess_bytes(data)[0])
        for signs, pattern, replacement in _DECORATIONS:
            if any(sign in text for sign in signs):
                text = pattern.sub(replacement, text)
        self.name = name
        self.quote_depths: list[int] = []
        if text.lstrip().startswith(">") or "\n>" in text or " >" in text:
            self.quote_depths = [mark.count(">") for mark in _QUOTE.findall(text)]
            text = _QUOTE.sub("", text)
        self.lines = text.split("\n")
        self.shapes = text.encode(errors="replace").translate(_ZEROS).decode().split("\n")
        self.unread = bytearray(map(bool, map(str.strip, self.lines)))
        self.prose: set[int] = set()  # the lines of it, once the text is cut
        self.host_bytes: float | None = None  # as the last %MEM of `ps` implies

    @cached_property
    def clocks(self) -> list[Stamp]:
        """The lines that give the time of what follows them."""
        lines = self.where({shape for shape in {*self.shapes} if clock_in(squeezed(shape))})
        return [(self.name, at, clock_in(squeezed(self.lines[at]))) for at in lines]

    def where(self, shapes: set[str]) -> list[int]:
        return [at for at, shape in enumerate(self.shapes) if shape in shapes] if shapes else []

    def time_at(self, line: int) -> Stamp | None:
        count = bisect_left(self.clocks, (self.name, line + 1, ""))
        return self.clocks[count - 1] if count else None

    def take(self, lines: range) -> None:
        self.unread[lines.start : lines.stop] = bytes(len(self.unread[lines.start : lines.stop]))


class Line:
    """`whole` has single spaces, and `rest` lacks the time that a loop may put in front."""

    def __init__(self, text: Text, at: int) -> None:
        self.text, self.at, self.number, self.raw = text, at, at + 1, text.lines[at]
        self.whole = squeezed(self.raw)
        self.stamp, self.rest = split_stamp(self.whole)

    def take(self, since: int | None = None) -> None:
        """With `since`, also the lines from there on, unless a blank one is among them."""
        self.text.unread[self.at] = False
        if since is not None and all(map(str.strip, self.text.lines[since : self.at])):
            self.text.take(range(since, self.at))

    def unclear(self, message: str) -> Unclear:
        return Unclear(message, self.number)

    def ahead(self, count: int) -> list[str]:
        """This line and those after it."""
        return self.text.lines[self.at : self.at + count]

    @property
    def when(self) -> Stamp | None:
        """Its own time, or else the last that the text gave."""
        return (self.text.name, self.at, self.stamp) if self.stamp else self.text.time_at(self.at)

    def typed(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """A command on one of the last lines that were no table's, such as `$ free -m`."""
        at = self.at
        for _ in range(PROSE_LINES):
            at = self.text.unread.rfind(True, 0, max(0, at))
            if found := at >= 0 and pattern.search(squeezed(self.text.lines[at])):
                return found
        return None


class Block:
    """Lines that are read together. `header` is a line above them that they lack."""

    def __init__(self, text: Text, span: range, header: int | None = None) -> None:
        self.text, self.span, self.header = text, span, header
        self.shapes = {*text.shapes[span.start : span.stop]}
        self._digest = " ".join([*self.shapes, "" if header is None else text.shapes[header]])
        self._digest = " ".join(self._digest.lower().split())

    def has(self, *cues: str) -> bool:
        """Cues are in lower case, with single spaces, and with 0 for any digit."""
        return any(cue in self._digest for cue in cues)

    def __iter__(self) -> Iterator[Line]:
        """The lines that nobody has taken. Once the reader has passed over a line, others of that
        shape are not offered until it takes one, so a long file of another tool costs little."""
        text, at, passed = self.text, self.span.start - 1, set[str]()
        if self.header is not None:
            yield Line(text, self.header)
        while (at := text.unread.find(True, at + 1, self.span.stop)) >= 0:
            if text.shapes[at] not in passed:
                yield Line(text, at)
                passed.add(text.shapes[at]) if text.unread[at] else passed.clear()
                if len(passed) == len(self.shapes) - ("" in self.shapes):
                    return
