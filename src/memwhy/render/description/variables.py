"""Describes the variables alive at the peak, the `del`s that would lower it, and the stages."""

import posixpath
from collections.abc import Iterator

from memwhy.model.recording import Recording
from memwhy.model.report import Caller, Deletion, PeakHolder, Report, Stage
from memwhy.render.parts import Paragraph, Part, Table
from memwhy.units import format_change, format_size, format_time

SHOWN_HOLDERS, SHOWN_STAGES = 6, 6
LEAST_SHARE = 0.02  # of the peak, for a holder to get a row
DOMINANT_SHARE = 0.9  # of the job's peak, above which a process's peak is simply "the peak"


def _line(caller: Caller | None, file: str | None = None) -> str:
    """Return "name.py:12", or just "line 12" if the caller is in `file`, which the reader has in
    view."""
    if not (caller and caller.line):
        return ""
    return (
        f"line {caller.line}"
        if caller.file == file
        else f"{posixpath.basename(caller.file)}:{caller.line}"
    )


def peak_place(report: Report) -> str:
    """Return a clause such as ", in main() at stages.py:19", or ""."""
    caller = report.peak_caller
    if not (caller and caller.line):
        return ""
    function = f" in {caller.function}()" if (caller.function or "").isidentifier() else ""
    return f",{function} at {_line(caller)}"


def _row(holder: PeakHolder, report: Report, recording: Recording) -> list[str]:
    caller = report.peak_caller
    name = holder.path[0].removesuffix(f" in {caller.function}()" if caller else "")
    if len({each.process for each in report.peak_holders}) > 1:
        process = recording.processes[holder.process]
        name += f" (pid {process.pid})"
    made = _line(holder.made_at, caller.file if caller else None)
    notes = [f"made at {made}"] if made else []
    notes += [f"last used at line {holder.last_used_line}"] if holder.last_used_line else []
    return [name, ", ".join(notes), format_size(holder.bytes)]


def _advice(deletion: Deletion, report: Report, recording: Recording, is_first: bool) -> str:
    """Return a sentence on one deletion, and the peak that it would leave."""
    process = recording.processes[deletion.process]
    is_here = report.peak_caller and report.peak_caller.file == deletion.file
    line = f"line {deletion.after_line}" + (
        "" if is_here else f" of {posixpath.basename(deletion.file)}"
    )
    place = f"the block that ends at {line}" if deletion.is_after_block else line
    size, step = format_size(deletion.peak_bytes), f"`del {deletion.name}` after {place}"
    if not is_first:
        return f"With {step} too, it would be {size}."
    is_alone = process.peak_rss_bytes > DOMINANT_SHARE * (report.peak_bytes or 0)
    return f"{step} would lower the peak{'' if is_alone else f' of {process.label}'} to {size}."


def alive(report: Report, recording: Recording) -> Iterator[Part]:
    """Yield the "Alive then" table of variables, and the advice on what to delete."""
    least_bytes = LEAST_SHARE * (report.peak_bytes or 0)
    shown = [each for each in report.peak_holders[:SHOWN_HOLDERS] if each.bytes >= least_bytes]
    if shown:
        rows = [_row(each, report, recording) for each in shown]
        yield from ("", Table(["Alive then", "", ""], rows, text_columns=2))
    if report.is_peak_seen is False:
        rest = "the rest has" if shown else "it has"
        yield Paragraph(
            f"The peak was too brief to look at, so {rest} only its lines.", style="dim"
        )
    advice = [
        _advice(deletion, report, recording, is_first=index == 0)
        for index, deletion in enumerate(report.deletions)
    ]
    if advice:
        yield from ("", Paragraph(" ".join(advice)), "")
    elif shown:
        yield ""


def stage_name(stage: Stage) -> str:
    """Return a name such as "load() at job.py:12"."""
    called = f"{stage.name}()" if (stage.name or "").isidentifier() else ""
    return " at ".join(filter(None, [called, _line(stage.caller)]))


def stages(report: Report) -> Iterator[Part]:
    """Yield the table of the largest stages, in order of time."""
    ranked = sorted(report.stages, key=lambda each: -max(each.left_bytes, each.peak_bytes))
    rows = [
        [
            stage_name(each) + (f", {each.times} times" if each.times > 1 else ""),
            format_time(each.seconds) if each.seconds else "brief",
            format_size(each.peak_bytes),
            format_change(each.left_bytes) if each.left_bytes else "",
        ]
        for each in report.stages
        if each in ranked[:SHOWN_STAGES]
    ]
    yield from ("", Table(["Stage", "time", "peak", "left behind"], rows), "") if rows else ()
