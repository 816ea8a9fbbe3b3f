"""The display of `report --live`: the verdict so far, for a recording that is still growing."""

from typing import Self, TextIO

from rich.console import Group
from rich.live import Live

from memwhy.model.naming import name_with_pid
from memwhy.model.recording import Recording
from memwhy.model.report import Report
from memwhy.render.description import describe
from memwhy.render.description.curves import curve_of
from memwhy.render.parts import Curves, Headline, Paragraph, Section
from memwhy.render.terminal import console_for, drawn, print_sections
from memwhy.units import count_of, format_size, format_time

SHOWN_PROCESSES, CHART_CHARS = 5, 24


def _status(report: Report, recording: Recording) -> Headline:
    alive = sum(not process.has_ended for process in recording.processes.values())
    text = (
        f"{format_time(recording.duration_s)} recorded, {count_of(alive, 'process')} running, "
        f"peak {format_size(report.peak_bytes or 0)}. The verdict so far:"
    )
    return Headline("LIVE", "blue", text)


def _screen(report: Report, recording: Recording) -> list[Section]:
    """Return one screenful: the status, the first answer, and the largest live processes."""
    alive = [p for p in recording.processes.values() if len(p.memory) and not p.has_ended]
    largest = sorted(alive, key=lambda each: -each.rss.low[-1])[:SHOWN_PROCESSES]
    curves = [curve_of(name_with_pid(each), each.rss, CHART_CHARS) for each in largest]
    return [
        [_status(report, recording)],
        describe(report, recording).answers[0],
        [Paragraph("The largest now, by RSS:", 0, "dim"), Curves(curves)],
        [Paragraph("Ctrl-C stops watching, and leaves the job alone.", 0, "dim")],
    ]


class LiveView:
    """A context manager that shows successive reports on a stream.

    A terminal is redrawn in place. A pipe gets the verdict only when it changes.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._last_state: object = None
        self._live = Live(console=console_for(stream), screen=True, auto_refresh=False)

    def __enter__(self) -> Self:
        if self._stream.isatty():
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, report: Report, recording: Recording) -> None:
        state = (
            report.verdict,
            [each.kind for each in report.findings if each.severity == "problem"],
        )
        if self._stream.isatty():
            screen = drawn(_screen(report, recording), self._live.console)
            self._live.update(Group(*screen), refresh=True)
        elif state != self._last_state:
            verdict = Headline(report.verdict.upper(), "", report.summary)
            print_sections([[_status(report, recording), verdict]], self._stream)
        self._last_state = state
