"""Draws a description's parts as terminal text, with rich.

Text from the job is escaped, so that it cannot act as markup or as a control sequence.
"""

import io
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich import table
from rich.console import Console, RenderableType
from rich.text import Text

from memwhy.model.naming import shell_line
from memwhy.render import parts
from memwhy.render.parts import Part, Section
from memwhy.render.text import printable

WIDTH = 80
LABEL_CHARS = 11
BARS, PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
# Stands in for a space that must not break, while text is wrapped. Escaped text has no NUL.
_FIXED_SPACE = "\0"
# The space in "40 MiB", "3 min" or "pid 12".
_QUANTITY = re.compile(r"(?<=\d) (?=([KMGT]i)?B\b|(s|min|h|days)\b)|(?<=\bpid) ")


def _wrapped(text: str, width: int, first: str = "", others: str = "") -> list[str]:
    """Return the text's lines, with `first` before the first and `others` before the rest.

    Code is never broken, so that it can be pasted, and a number stays with its unit.
    """
    text = printable(text)
    for code in parts.CODE.finditer(text):
        # Code that is too long gets a line to itself, so that it can be copied whole.
        if len(others + code[0]) >= width:
            before, after = text[: code.start()], text[code.end() :].lstrip(".,;: ")
            rest = _wrapped(after, width, others, others)
            return [*_wrapped(before, width, first, others), f"{others}  {code[1]}", *rest]
    pieces = parts.CODE.split(text)
    pieces[1::2] = [f"`{code}`".replace(" ", _FIXED_SPACE) for code in pieces[1::2]]
    too_long = re.compile(rf"\S{{{max(1, width - len(first))}}}(?=\S)")
    pieces[::2] = [
        too_long.sub(r"\g<0> ", _QUANTITY.sub(_FIXED_SPACE, piece)) for piece in pieces[::2]
    ]
    lines = textwrap.wrap(
        "".join(pieces),
        width,
        initial_indent=first,
        subsequent_indent=others,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_FIXED_SPACE, " ") for line in lines]


class _Drawer:
    """Turns each kind of part into rich's lines, at one console's width and encoding."""

    def __init__(self, console: Console) -> None:
        self._width = console.width
        self._bars = BARS if console.encoding.startswith("utf") else PLAIN_BARS

    def _text(self, text: str, indent: int, style: str = "", label: str = "") -> Iterator[Text]:
        margin = " " * indent
        first = f"  {label}".ljust(indent) if label else margin
        margin_style = "bold" if label else ""
        for line in _wrapped(text, self._width, first, margin):
            yield Text.assemble((line[:indent], margin_style), (line[indent:], style))

    def _headline(self, part: parts.Headline) -> Iterator[Text]:
        first, *others = _wrapped(part.text, self._width, f"{part.word}  ") or [part.word]
        yield Text.assemble((part.word, f"bold {part.colour}"), first[len(part.word) :])
        yield from map(Text, others)

    def _table(self, part: parts.Table) -> table.Table:
        grid = table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
        for index, heading in enumerate(Text(printable(each)) for each in part.headings):
            if index < part.text_columns:
                grid.add_column(heading, overflow="fold")
            else:
                grid.add_column(heading, justify="right", no_wrap=True)
        for row in part.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        return grid

    def _curves(self, part: parts.Curves) -> Iterator[Text]:
        width = max((len(curve.name) for curve in part.curves), default=0)
        lines = [
            f"{curve.name:{width}}  {curve.first:>8} "
            + "".join(self._bars[round(each * (len(self._bars) - 1))] for each in curve.heights)
            + f" {curve.last}"
            for curve in part.curves
        ]
        is_beside = len(lines) == 1 and len(f"  {lines[0]}    {part.note}") <= self._width
        for line in lines:
            yield from self._text(f"{line}    {part.note}" if is_beside else line, 2)
        yield from self._text("" if is_beside else part.note, 2)

    def _source_lines(self, part: parts.SourceLines) -> Iterator[Text]:
        """Yield each line of code, with its source beside it if that fits, and its amounts
        below."""
        label = part.label  # it is drawn once, on the first line
        indent = 2 + LABEL_CHARS if label else 2
        width = max((len(amount) for place in part.places for amount, _ in place.rows), default=0)
        for place in part.places:
            source = printable(place.source or "")
            lines = list(self._text(place.title, indent, "bold cyan", label))
            if len(lines) == 1 and len(lines[0]) + 4 + len(source) <= self._width:
                lines[0].append(f"    {source}")
            else:
                lines += self._text(source, indent + 2)
            if lines:
                label = ""
            row_indent = indent + 2 if place.title else indent
            for amount, what in place.rows:
                first = f"  {label}".ljust(row_indent) + f"{amount:>{width}}  "
                lines += map(Text, _wrapped(what, self._width, first, " " * len(first)) or [first])
                label = ""
            yield from lines
        yield from self._text(part.note, indent, "dim")

    def _chain(self, part: parts.Chain) -> Iterator[Text]:
        indent = 2 + LABEL_CHARS
        head, tail = (part.steps[:1], part.steps[1:]) if part.grows else ((), part.steps)
        if part.is_cycle:
            tail = [*tail, *part.steps[:1]]
        yield from self._text(", ".join(filter(None, [*head, part.text])), indent, label=part.label)
        link = "> " if head and tail else ""
        yield from self._text(link + " > ".join(tail), indent + 2)

    def draw(self, part: Part) -> Iterable[RenderableType]:
        match part:
            case parts.Headline():
                return self._headline(part)
            case parts.Paragraph():
                indent = 2 + max(LABEL_CHARS, len(part.label) + 1) if part.label else part.indent
                return self._text(part.text, indent, part.style, part.label)
            case parts.Command():
                return [Text(f"    {shell_line(part.line)}"), *self._text(part.note, 2, "dim")]
            case parts.Table():
                return [self._table(part)]
            case parts.Curves():
                return self._curves(part)
            case parts.SourceLines():
                return self._source_lines(part)
            case parts.Chain():
                return self._chain(part)
        return ()


def console_for(stream: TextIO, is_plain: bool = False) -> Console:
    """Return a console at most `WIDTH` wide, with no markup.

    `is_plain` or NO_COLOR turns styles off.
    """
    is_plain |= bool(os.environ.get("NO_COLOR"))  # rich alone would keep bold and dim
    console = Console(
        file=stream,
        color_system=None if is_plain else "auto",
        highlight=False,
        markup=False,
        emoji=False,
        force_jupyter=False,
    )
    console.width = min(console.width, WIDTH)
    return console


def drawn(sections: Iterable[Section], console: Console) -> Iterator[RenderableType]:
    """Yield the sections' lines, with one blank line before each section and no two in a row."""
    drawer = _Drawer(console)
    for section in sections:
        needs_gap = True
        for part in section:
            if part:
                if needs_gap:
                    yield Text()
                yield from drawer.draw(part)
            needs_gap = not part


def print_sections(sections: Iterable[Section], stream: TextIO, is_plain: bool = False) -> None:
    """Write the sections to the stream, escaping any character that its encoding lacks."""
    console = console_for(stream, is_plain)
    with console.capture() as captured:
        for each in drawn(sections, console):
            console.print(each, soft_wrap=isinstance(each, Text))
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().split("\n")[:-1])
    stream.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
    stream.flush()


def plain_text(sections: Iterable[Section]) -> str:
    """Return the sections as text with no styles."""
    text = io.StringIO()
    print_sections(sections, text, is_plain=True)
    return text.getvalue().strip()


@contextmanager
def busy(activity: str) -> Iterator[None]:
    """Show a spinner on stderr while the block runs, if that is a terminal, and then erase it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    with console_for(sys.stderr).status(Text(activity), spinner="line"):
        yield
