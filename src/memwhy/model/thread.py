"""The model of a pasted discussion thread, such as a bug report with output from several runs.

It has the runs, how they compare, and the lines that were not read. The fields are the JSON's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise

Span = tuple[int, int]  # the numbers of a first and a last line
SHOWN_SPANS = 12


def spans_of(indexes: Iterable[int]) -> tuple[Span, ...]:
    """Group line indexes, from 0, into spans of line numbers, from 1.

    A gap of a single line does not end a span.
    """
    numbers = sorted(at + 1 for at in indexes)
    gaps = [(last, first) for last, first in pairwise(numbers) if first > last + 2]
    ends = [*numbers[:1], *chain.from_iterable(gaps), *numbers[-1:]]
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def name_lines(spans: Iterable[Span]) -> str:
    """Format spans, which must be in order, as "lines 3-9, 12". Adjacent ones are joined."""
    joined: list[Span] = []
    for first, last in spans:
        is_touching = joined and first <= joined[-1][1] + 1
        joined.append((joined[-1][0], max(last, joined.pop()[1])) if is_touching else (first, last))
    names = [str(first) if first == last else f"{first}-{last}" for first, last in joined]
    more = f" and {len(names) - SHOWN_SPANS:,} more places" if len(names) > SHOWN_SPANS else ""
    word = "line" if len(names) == 1 and names[0].isdecimal() else "lines"
    return f"{word} {', '.join(names[:SHOWN_SPANS])}{more}"


@dataclass(frozen=True)
class Unread:
    """Lines with figures from which nothing was read.

    `is_refused` means that they show memory, but are damaged or ambiguous.
    """

    lines: Span
    reason: str | None = None
    is_refused: bool = False


@dataclass(frozen=True, kw_only=True)
class ThreadRun:
    """One run, judged by itself. `label` is the heading or the sentence above it."""

    label: str | None
    lines: tuple[Span, ...]
    verdict: str = "inconclusive"
    summary: str = ""
    advice: str | None = None  # for its worst problem
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Difference:
    """A package's version, or a category's size. None means that it is absent on that side."""

    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True, kw_only=True)
class ThreadComparison:
    """The result of `compare` on two runs, which are given as indexes into `runs`."""

    before: int
    after: int
    verdict: str
    summary: str
    packages: tuple[Difference, ...]
    categories: tuple[Difference, ...]


@dataclass(frozen=True, kw_only=True)
class Thread:
    """The runs in a pasted text.

    The rest of the report is about `runs[lead]`, which is the worst.
    """

    runs: tuple[ThreadRun, ...]
    lead: int
    comparisons: tuple[ThreadComparison, ...]
    unread: tuple[Unread, ...]
