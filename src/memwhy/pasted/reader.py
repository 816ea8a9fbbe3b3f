"""The entry point: checks size limits, runs the readers, and builds a recording for each run."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from itertools import compress

from memwhy.errors import MemwhyError
from memwhy.masking.secrets import mask_and_cut, mask_text
from memwhy.model.pasted import NO_HINTS, Hints
from memwhy.model.recording import Recording
from memwhy.model.thread import Unread, spans_of
from memwhy.pasted import deaths, series, snapshots
from memwhy.pasted.assemble import to_recording
from memwhy.pasted.blocks import PROMPT, Excerpt, read_blocks
from memwhy.pasted.errors import ReadError
from memwhy.pasted.runs import group_runs
from memwhy.pasted.text import Text, squeeze
from memwhy.units import MIB, format_size

MAX_BYTES, MAX_LINES = 32 * MIB, 2_000_000
KNOWN_FORMATS = (
    "a kill's log, a runtime's error, kubectl, docker stats, sacct, seff, ps, top, smem, free, "
    "jstat, nvidia-smi, or a CSV or a log with sizes over time"
)
_FIGURES = re.compile(r"(?!.*0x).*?0[^0]+0")  # two numbers, but not the addresses in a stack
# Up to this many lines with numbers, above the first line parsed, may be a title and a date.
TITLE_LINES = 4
QUOTED_CHARS = 32

for _package in (deaths, series, snapshots):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        import_module(_module.name)


def _refusal(name: str, error: ReadError) -> MemwhyError:
    where = f", line {error.line}" if error.line else ""
    return MemwhyError(f"{name}{where}: {mask_text(str(error))}")


def _skipped(text: Text, read: list[Excerpt]) -> list[int]:
    """Return the indexes of the lines with numbers that went unused, except prose and a title."""
    unread = compress(enumerate(text.shapes), text.unread)
    left = {at for at, shape in unread if _FIGURES.match(shape) and not PROMPT.match(shape)}
    left -= {*text.prose, *(at for _, at, _ in (text.clocks if left else ()))}
    first = min(min(part.lines[:1], default=0) for part in read)
    title = {at for at in left if at < first}
    left |= {number - 1 for part in read for number in part.parsed.skipped}
    return sorted(left - title if len(title) <= TITLE_LINES else left)


def _read(name: str, data: bytes, hints: Hints) -> tuple[Text, list[Excerpt], list[ReadError]]:
    """Parse one file into its text, blocks and errors. Raise `MemwhyError` if none is usable."""
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        limit = f"{format_size(MAX_BYTES)} or {MAX_LINES:,} lines for pasted text"
        raise MemwhyError(f"{name} is over the limit of {limit}. Give every tenth sample.")
    try:
        text = Text(name, data)
    except UnicodeError:
        raise MemwhyError(f"{name} starts as UTF-16, but is damaged. Save it again.") from None
    parts, errors = read_blocks(text, hints)
    has_figures = any(part.parsed.tracks or part.parsed.kills for part in parts)
    for error in sorted(errors, key=lambda each: not each.is_fatal):
        if not parts or (error.is_fatal and not has_figures):
            raise _refusal(name, error)
    if not parts:
        cause = "is in no format that memwhy knows" if data.strip() else "is empty"
        raise MemwhyError(f"{name} {cause}. Give a recording's folder, or {KNOWN_FORMATS}.")
    return text, parts, errors


def read_pasted(texts: Mapping[str, bytes], hints: Hints = NO_HINTS) -> Recording:
    """Parse files, keyed by the name to show in messages. Return the first run, with any further
    runs in `pasted.others`. Several files are merged as one run."""
    files, names = [_read(name, data, hints) for name, data in texts.items()], ", ".join(texts)
    skipped = [(at, text.lines[at]) for text, parts, _ in files for at in _skipped(text, parts)]
    errors = [error for _, _, own in files for error in own]
    is_thread = len(files) == 1 and len(files[0][1]) + len(errors) > 1
    try:
        runs, *later = (group_runs(parts) for _, parts, _ in files)
        for own in later:
            if runs[1:] or own[1:]:
                raise ReadError("there are several runs, which cannot be merged. Give one file.")
            runs[0].parsed.absorb(own[0].parsed)
        for run in runs if is_thread else ():
            run.parsed.remarks |= {"label": run.label, "lines": spans_of(run.lines)}
        first, *others = (to_recording(run.parsed, names) for run in runs)
    except ReadError as error:
        raise _refusal(names, error) from None
    unread = [Unread((x.line, x.line), mask_text(str(x)), x.is_fatal) for x in errors]
    pasted = replace(
        first.pasted,
        others=tuple(others),
        unread=(*unread, *map(Unread, spans_of([at for at, _ in skipped]))),
        skipped_lines=len(skipped),
        first_skipped=mask_and_cut(squeeze(skipped[0][1]), QUOTED_CHARS) if skipped else "",
    )
    return replace(first, pasted=pasted)
