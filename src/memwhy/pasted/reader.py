"""From files to recordings: one for each run that a text shows."""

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
from memwhy.pasted.blocks import PROMPT, Part, read_blocks
from memwhy.pasted.runs import runs_of
from memwhy.pasted.text import Text, squeezed
from memwhy.pasted.unclear import Unclear
from memwhy.units import MIB, format_size

MAX_BYTES, MAX_LINES = 32 * MIB, 2_000_000
KNOWN = (
    "a kill's log, a runtime's error, kubectl, docker stats, sacct, seff, ps, top, smem, free, "
    "jstat, nvidia-smi, or a CSV or a log with sizes over time"
)
_FIGURES = re.compile(r"(?!.*0x).*?0[^0]+0")  # but not the addresses in a stack
# So many lines with figures above the first that is read may be a title and a date.
TITLE_LINES = 4
QUOTED_CHARS = 32

for _room in (deaths, series, snapshots):
    for _module in pkgutil.iter_modules(_room.__path__, f"{_room.__name__}."):
        import_module(_module.name)


def _refusal(name: str, error: Unclear) -> MemwhyError:
    where = f", line {error.line}" if error.line else ""
    return MemwhyError(f"{name}{where}: {mask_text(str(error))}")


def _skipped(text: Text, read: list[Part]) -> list[int]:
    """The indexes of the lines that have figures and gave none, but for prose and a title."""
    unread = compress(enumerate(text.shapes), text.unread)
    left = {at for at, shape in unread if _FIGURES.match(shape) and not PROMPT.match(shape)}
    left -= {*text.prose, *(at for _, at, _ in (text.clocks if left else ()))}
    first = min(min(part.lines[:1], default=0) for part in read)
    title = {at for at in left if at < first}
    left |= {number - 1 for part in read for number in part.evidence.skipped}
    return sorted(left - title if len(title) <= TITLE_LINES else left)


def _read(name: str, data: bytes, hints: Hints) -> tuple[Text, list[Part], list[Unclear]]:
    """The blocks that gave something, and why others did not."""
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        limit = f"{format_size(MAX_BYTES)} or {MAX_LINES:,} lines for pasted text"
        raise MemwhyError(f"{name} is over the limit of {limit}. Give every tenth sample.")
    try:
        text = Text(name, data)
    except UnicodeError:
        raise MemwhyError(f"{name} starts as UTF-16, but is damaged. Save it again.") from None
    parts, doubts = read_blocks(text, hints)
    has_figures = any(part.evidence.tracks or part.evidence.kills for part in parts)
    for error in sorted(doubts, key=lambda each: not each.is_fatal):
        if not parts or (error.is_fatal and not has_figures):
            raise _refusal(name, error)
    if not parts:
        cause = "is in no format that memwhy knows" if data.strip() else "is empty"
        raise MemwhyError(f"{name} {cause}. Give a recording's folder, or {KNOWN}.")
    return text, parts, doubts


def read_pasted(texts: Mapping[str, bytes], hints: Hints = NO_HINTS) -> Recording:
    """The first run of a text, with the rest in `pasted.others`. `texts` are named for messages.
    Several describe one run together."""
    files, names = [_read(name, data, hints) for name, data in texts.items()], ", ".join(texts)
    skipped = [(at, text.lines[at]) for text, parts, _ in files for at in _skipped(text, parts)]
    doubts = [error for _, _, own in files for error in own]
    is_thread = len(files) == 1 and len(files[0][1]) + len(doubts) > 1
    try:
        runs, *later = (runs_of(parts) for _, parts, _ in files)
        for own in later:
            if runs[1:] or own[1:]:
                raise Unclear("there are several runs, which cannot be merged. Give one file.")
            runs[0].evidence.absorb(own[0].evidence)
        for run in runs if is_thread else ():
            run.evidence.remarks |= {"label": run.label, "lines": spans_of(run.lines)}
        first, *others = (to_recording(run.evidence, names) for run in runs)
    except Unclear as error:
        raise _refusal(names, error) from None
    unread = [Unread((x.line, x.line), mask_text(str(x)), x.is_fatal) for x in doubts]
    pasted = replace(
        first.pasted,
        others=tuple(others),
        unread=(*unread, *map(Unread, spans_of([at for at, _ in skipped]))),
        skipped_lines=len(skipped),
        first_skipped=mask_and_cut(squeezed(skipped[0][1]), QUOTED_CHARS) if skipped else "",
    )
    return replace(first, pasted=pasted)
