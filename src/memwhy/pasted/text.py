"""A file's lines, stripped of terminal, chat and editor markup, and the readers' view of them."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from textwrap import shorten

import ftfy

from memwhy.masking.secrets import mask_and_cut
from memwhy.pasted.errors import ReadError
from memwhy.pasted.timestamps import Stamp, clock_in, split_stamp

FENCE = "\f"  # replaces a code fence: a blank line that can be told from the others
_QUOTE = re.compile(r"^(?:(?: {0,8}>)+ ?)?", re.MULTILINE)
# French writes Mo for MB. The search is quick because the pattern starts with the rare letter.
_AFTER_NUMBER = r"(?:(?<=[\d(\[_].)|(?<=\d .)|(?<=\ben .))"
_OCTETS = re.compile(rf"([kKMG]{_AFTER_NUMBER}i?)o\b(?![ -]?routine| \d{{1,2}}\.\D)")
# (substrings, pattern, replacement). The pattern runs only if a quick search finds a substring.
_DECORATIONS = (
    ("\x1b", re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)"), ""),
    ("\0\u200b\ufeff", re.compile("[\0\u200b\ufeff]"), ""),
    ("\r", re.compile(r"\r+\n|\r"), "\n"),
    ("\u201c\u201d", re.compile("[\u201c\u201d]"), '"'),
    ("<", re.compile(r"</?(?:pre|code)>"), ""),
    ("`~", re.compile(r"^([ >]*)(?:```|~~~)+ ?[\w+-]* *$", re.MULTILINE), rf"\1{FENCE}"),
    ("`", re.compile(r"^([ >]*)`+(?=.+`$)|`{1,3}$", re.MULTILINE), r"\1"),
    ("o", _OCTETS, r"\1B"),
)
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# A command line can be longer than this, but only its start is used.
MAX_LINE_CHARS = 4096
# The command that printed a table is looked for in this many unconsumed lines above it.
PROSE_LINES = 3
MAX_LABEL_CHARS = 80


def squeeze(line: str) -> str:
    return " ".join(line[:MAX_LINE_CHARS].split())


def label_of(line: str) -> str:
    """Return a short, masked label from a heading, or from the last sentence of a paragraph."""
    line = re.sub(r"</?\w+>|[`*\x00-\x1f\x7f-\x9f]", "", squeeze(line)).strip("#-=_:., ")
    sentence = re.split(r"(?<=[.?!]) (?=[A-Z]\S* \S+ \S)", line)[-1]
    return shorten(mask_and_cut(sentence, 2 * MAX_LABEL_CHARS), MAX_LABEL_CHARS, placeholder="...")


class Text:
    """A file's lines, with a flag in `unread` for each that no reader has consumed. A line's shape
    has 0 for every digit. A long file has few shapes, so results are cached by shape."""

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
        self.prose: set[int] = set()  # indexes of prose lines, set when the text is split
        self.host_bytes: float | None = None  # the host's RAM, from the last `ps` or `free`

    @cached_property
    def clocks(self) -> list[Stamp]:
        """The lines from `date`, `watch` or `top`, which give the time of what follows them."""
        lines = self.where({shape for shape in {*self.shapes} if clock_in(squeeze(shape))})
        return [(self.name, at, clock_in(squeeze(self.lines[at]))) for at in lines]

    def where(self, shapes: set[str]) -> list[int]:
        return [at for at, shape in enumerate(self.shapes) if shape in shapes] if shapes else []

    def time_at(self, line: int) -> Stamp | None:
        count = bisect_left(self.clocks, (self.name, line + 1, ""))
        return self.clocks[count - 1] if count else None

    def take(self, lines: range) -> None:
        self.unread[lines.start : lines.stop] = bytes(len(self.unread[lines.start : lines.stop]))


class Line:
    """One line. `whole` has single spaces, and `rest` also lacks the leading timestamp, `stamp`."""

    def __init__(self, text: Text, at: int) -> None:
        self.text, self.at, self.number, self.raw = text, at, at + 1, text.lines[at]
        self.whole = squeeze(self.raw)
        self.stamp, self.rest = split_stamp(self.whole)

    def take(self, since: int | None = None) -> None:
        """Consume this line, and those from index `since` on if none of them is blank."""
        self.text.unread[self.at] = False
        if since is not None and all(map(str.strip, self.text.lines[since : self.at])):
            self.text.take(range(since, self.at))

    def error(self, message: str) -> ReadError:
        return ReadError(message, self.number)

    def ahead(self, count: int) -> list[str]:
        """Return up to `count` raw lines, starting with this one."""
        return self.text.lines[self.at : self.at + count]

    @property
    def when(self) -> Stamp | None:
        """The line's own timestamp, or else the last one above it."""
        return (self.text.name, self.at, self.stamp) if self.stamp else self.text.time_at(self.at)

    def above(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Search the last unconsumed lines above for a typed command, such as `$ free -m`."""
        at = self.at
        for _ in range(PROSE_LINES):
            at = self.text.unread.rfind(True, 0, max(0, at))
            if found := at >= 0 and pattern.search(squeeze(self.text.lines[at])):
                return found
        return None


class Block:
    """A range of lines that are parsed together. `header` indexes a table header above them."""

    def __init__(self, text: Text, span: range, header: int | None = None) -> None:
        self.text, self.span, self.header = text, span, header
        self.shapes = {*text.shapes[span.start : span.stop]}
        self._digest = " ".join([*self.shapes, "" if header is None else text.shapes[header]])
        self._digest = " ".join(self._digest.lower().split())

    def has(self, *cues: str) -> bool:
        """True if any cue occurs. Write cues in lower case, with single spaces and 0 for digits."""
        return any(cue in self._digest for cue in cues)

    def __iter__(self) -> Iterator[Line]:
        """Yield the unconsumed lines. Once the reader skips a line, others of that shape are left
        out until it consumes one, so another tool's long output costs little."""
        text, at, passed = self.text, self.span.start - 1, set[str]()
        if self.header is not None:
            yield Line(text, self.header)
        while (at := text.unread.find(True, at + 1, self.span.stop)) >= 0:
            if text.shapes[at] not in passed:
                yield Line(text, at)
                passed.add(text.shapes[at]) if text.unread[at] else passed.clear()
                if len(passed) == len(self.shapes) - ("" in self.shapes):
                    return
