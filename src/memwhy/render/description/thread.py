"""Describes a pasted discussion, such as a bug report: its runs, and how they compare."""

from collections.abc import Iterator, Sequence

from memwhy.model.thread import Difference, Span, Thread, name_lines
from memwhy.render.parts import Headline, Paragraph, Section

SHOWN_RUNS, SHOWN_DIFFERENCES = 12, 20
_COLOURS = {"problem": "red", "regression": "red", "healthy": "green", "improvement": "green"}


def _differences(title: str, differences: Sequence[Difference]) -> Iterator[Paragraph]:
    shown = [
        f"{each.name} {each.before or 'absent'} -> {each.after or 'absent'}"
        for each in differences[:SHOWN_DIFFERENCES]
    ]
    if len(differences) > len(shown):
        shown.append(f"and {len(differences) - len(shown):,} more; `--json` has them all")
    if shown:
        yield Paragraph(f"{title}: {', '.join(shown)}")


def _runs(thread: Thread) -> Iterator[Section]:
    """Yield a section for each run, and for each comparison between two of them."""
    for index, run in enumerate(thread.runs[:SHOWN_RUNS]):
        label = f' "{run.label}"' if run.label else ""
        above = " The report above is of this one." if index == thread.lead else ""
        colour = _COLOURS.get(run.verdict, "yellow")
        section: Section = [
            Headline(f"PART {index + 1}", colour, f"{name_lines(run.lines)}{label}"),
            Paragraph(f"{run.verdict.capitalize()}: {run.summary}{above}"),
        ]
        yield section + ([Paragraph(run.advice)] if run.advice and not above else [])
    if more := len(thread.runs[SHOWN_RUNS:]):
        yield [Paragraph(f"and {more:,} more parts; `--json` has them all", 0)]
    for each in (pair for pair in thread.comparisons if pair.after < SHOWN_RUNS):
        word = f"PART {each.before + 1} TO {each.after + 1}"
        yield [
            Headline(word, _COLOURS.get(each.verdict, "yellow"), each.summary),
            *_differences("Packages", each.packages),
            *_differences("By category", each.categories),
        ]


def sections(thread: Thread | None) -> Iterator[Section]:
    """Yield the runs if there are several, and then which lines of the text were read."""
    if thread is None:
        return
    if len(thread.runs) > 1:
        yield from _runs(thread)
    read: list[Span] = sorted(span for run in thread.runs for span in run.lines)
    unread = sorted(each.lines for each in thread.unread if each.lines[0])
    left = f"Not read: {name_lines(unread)}." if unread else "No other line has figures to read."
    yield [Paragraph(f"Read: {name_lines(read)}. {left}", 0, "dim")]
