"""Splits a text into blocks at prose, prompts, fences and quote marks, and parses each block."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from memwhy.model.pasted import Hints
from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import READERS, Parsed, Phase, Track
from memwhy.pasted.text import FENCE, Block, Line, Text, label_of, squeeze
from memwhy.pasted.timestamps import clock_in, split_stamp

PROMPT = re.compile(
    r"(?:\(\S{1,99}\) )?(?:\[[^\]@]*@[^\]]*\] ?[$#%]|[^\s@]*@\S{0,200}(?: \S{1,200})? ?[$#%]"
    r"|(?:[~/a-z]\S* ?)?[$\u276f\u279c]|[~/]\S* ?#|PS \S+>|In \[\d+\]:)(?: |$)"
)
RUN_NAME = re.compile(r"(?i:\b(?:version|run|attempt|trial)\b|\bv\d|\d\.\d+(?![\d ]*[%smhkg]))")
_HEADING = re.compile(r"#{1,6} (?!HELP|TYPE)|\*\*|[-=*_]{3,} ?[^\W\d].*[-=*_]{3}$|<summary>|.*:$")
_SENTENCE = re.compile(
    r"(?i)(?<![\w/.-])(?:I|we|my|our|you|it|the|this|that|and|but|is|are|was|with|without|after"
    r"|before|here|then|now|later|same|comment|commented|wrote)(?![\w/=-])|\w .*[^\W\d]{2}[.?!]$"
)
# Signs of program output: the start of a log line, or punctuation from a table or from code.
_OUTPUT = re.compile(
    r"^(?:\s\s|[\[(\"]|INFO|DEBUG|WARN|ERROR)|[\t{|]|\S {3}.*\S {3}|\d[,;]\d+[,;]"
    r"|(?:^\w+ ?|=.*)=.*[^:]$"
)
_FIGURE = re.compile(r"(?<![\w.-])\d[\d.,:]*")
_EDGE = re.compile(rf"{FENCE}|MemTotal:.*MemFree:|total used free.* Mem:")  # or a collapsed table
_SHORT_TITLE = re.compile(r"\w[\w.+-]*(?: [\w.+()-]+){0,2}")
_HEADER = re.compile(r"(?!.*\b\d)(?=.*[^\W\d]\W+[^\W\d])")
# A line repeated MIN_REPEATS times is program output, unless it names one of up to MAX_RUNS runs.
MIN_REPEATS, MAX_RUNS = 3, 9
# A series is continuous if it pauses for at most this many of its longer sampling intervals.
MAX_GAPS = 5
# A counter that resets more often than this belongs to one run, like the steps of each epoch.
MAX_RESTARTS = 3
# A text with more cuts than this is a log, not a discussion thread.
MAX_CUTS = 2000


@dataclass(eq=False)
class Excerpt:
    """One parsed block, or the merged blocks of one run. `lines` indexes the lines consumed."""

    parsed: Parsed
    lines: list[int]
    label: str = ""
    is_message: bool = False


def _may_be_remark(shape: str, count: int) -> bool:
    is_rare = count < MIN_REPEATS or (count <= MAX_RUNS and bool(RUN_NAME.search(shape[:200])))
    line = shape[:1000].rstrip() if is_rare else ""
    is_output = _OUTPUT.search(line) or PROMPT.match(line) or split_stamp(line)[0]
    return bool(line) and not (is_output or clock_in(line))


def _is_prose(line: str) -> bool:
    is_wordy = 3 * len(_FIGURE.findall(line)) <= len(line.split())
    return bool(_HEADING.match(line) or (is_wordy and _SENTENCE.search(line)))


def _find_cuts(text: Text) -> tuple[set[int], list[int]]:
    """Return the indexes of the lines that start a block, and of those that may be human remarks. A
    block includes the line that it is cut at, as what looks like prose may be a table header."""
    outlines = {shape: re.sub("0+", "0", squeeze(shape)) for shape in {*text.shapes}}
    counts = Counter(map(outlines.__getitem__, text.shapes))
    rare = {shape for shape, outline in outlines.items() if _may_be_remark(shape, counts[outline])}
    remarks = [at for at in text.where(rare) if text.unread[at]]
    text.prose = {at for at in remarks if _is_prose(squeeze(text.shapes[at]))}
    cuts = {*text.where({x for x in outlines if PROMPT.match(x) or _EDGE.search(x[:300])})}
    depths = [(at, depth) for at, depth in enumerate(text.quote_depths) if text.lines[at].strip()]
    cuts |= {at for (_, above), (at, own) in pairwise(depths) if own != above}
    for at in text.prose if len(text.prose) <= MAX_CUTS else ():
        # If the same kind of row continues below, leave the split to `_splits_inside`.
        below = next(filter(str.strip, text.shapes[at + 1 : at + 4]), FENCE)
        above = {outlines[x] for x in text.shapes[max(0, at - MAX_RUNS) : at] if x.strip()}
        is_lead_in = text.lines[at].rstrip().endswith(":") and not text.lines[at - 1].strip()
        cuts |= {at} if is_lead_in or outlines.get(below) not in above else set()
    return cuts if len(cuts) <= MAX_CUTS else set(), remarks


def _read(block: Block, hints: Hints, is_message: bool = False) -> Excerpt:
    """Run the message readers, or else all the others, on a block. An error loses only it."""
    text, parsed, where = block.text, Parsed(hints), slice(block.span.start, block.span.stop)
    before = text.unread[where]
    try:
        for phase, cues, read in READERS:
            if (phase is Phase.MESSAGE) == is_message and (not cues or block.has(*cues)):
                read(block, parsed)
    except ReadError as error:
        parsed = Parsed(hints)
        parsed.errors, error.is_fatal = [error], True
    taken = np.flatnonzero(np.array(before) > np.array(text.unread[where])) + block.span.start
    if not (parsed or is_message):
        text.unread[where] = before
    return Excerpt(parsed, taken.tolist(), is_message=is_message)


def _unread_between(text: Text, lines: list[int], first: int, last: int) -> list[int]:
    return [at for at in lines[bisect(lines, first) : bisect(lines, last)] if text.unread[at]]


def _series_breaks(numbers: Sequence[int], coords: Array, titles: set[int]) -> set[int]:
    """Return the titles at which a series is discontinuous, or else the lines where it restarts."""
    steps = np.diff(coords) * np.sign(np.median(np.diff(coords)) or 1)
    is_even = (steps >= 0) & (steps <= MAX_GAPS * np.percentile(steps, 90))
    rows = {at: bisect(numbers, at) for at in titles}
    breaks = {at for at, row in rows.items() if not (0 < row < len(numbers) and is_even[row - 1])}
    backs = np.flatnonzero(steps < 0).tolist()
    if breaks or len(backs) > min(MAX_RESTARTS, int((steps > 0).sum()) // 4):
        return breaks
    return {numbers[x + 1] - 1 for x in backs if coords[x + 1] - coords[0] <= -steps[x] / 9}


def _splits_inside(text: Text, part: Excerpt, remarks: list[int]) -> set[int]:
    """Return the lines inside a block where another run may start: prose, a short or isolated
    remark, or a rare blank line. A snapshot that appears exactly twice is split, to be compared."""
    read = part.lines if part.parsed and part.lines else [0]
    inside = [at for at in remarks if read[0] < at < read[-1]]
    titles = {at for at in inside if not all(map(str.strip, text.lines[at - 1 : at + 2]))}
    titles |= {at for at in inside if _SHORT_TITLE.fullmatch(squeeze(text.lines[at]))}
    titles |= text.prose.intersection(remarks)
    if len(titles) > MAX_CUTS:
        return set()
    if (timeline := part.parsed.timeline) and len(timeline[0]) >= MIN_REPEATS:
        return _series_breaks(*timeline, titles)
    longest = max(part.parsed.tracks.values(), key=lambda each: each.length, default=Track())
    gaps = {at for last, at in pairwise(read) if at > last + 1 and not text.lines[at - 1].strip()}
    if titles or longest.length != 2:
        return titles or (gaps if longest.series and len(gaps) <= MAX_RESTARTS else set())
    first, *rest = (squeeze(text.shapes[at]).partition(":")[0] for at in read)
    if rest.count(first) == 1 and (_HEADER.match(first) or first in ("MemTotal", "top - 00")):
        return {read[1 + rest.index(first)]}
    return gaps if len(gaps) == 1 else set()


def read_blocks(text: Text, hints: Hints) -> tuple[list[Excerpt], list[ReadError]]:
    """Return the blocks that yielded data, in order, and the errors of those that did not."""
    whole, header = Block(text, range(len(text.lines))), None
    parts = [_read(whole, hints, is_message=True)]
    starts, remarks = _find_cuts(text)
    cuts = sorted({0, *starts, len(text.lines)}, reverse=True)
    while len(cuts) > 1:
        span = range(cuts[-1], cuts[-2])
        part = _read(Block(text, span), hints)
        if header is not None and not part.parsed:  # rows may continue below a remark
            headed = _read(Block(text, span, header), hints)
            part = headed if headed.parsed and headed.lines else part
        inside = _unread_between(text, remarks, span.start, span.stop - 1)
        if more := _splits_inside(text, part, inside) - {span.start}:
            np.asarray(text.unread)[part.lines] = True
            cuts[-1:-1] = sorted(more, reverse=True)
            continue
        header = next((at for at in part.lines[:1] if _HEADER.match(Line(text, at).rest)), header)
        parts.append(part)
        cuts.pop()
    if len(parts) > MAX_RUNS and not any(part.parsed.tracks for part in parts):
        prose, text.prose = text.prose, set()  # a log may give each of its sizes a sentence
        log, text.prose = _read(whole, hints), prose
        parts += [log] if len(log.lines) > MAX_RUNS else []
    failed = [part.parsed for part in parts if part.is_message or not part.parsed]
    errors = {str(error): error for each in failed[::-1] for error in each.errors[::-1]}
    parts = sorted((x for x in parts if x.parsed and x.lines), key=lambda x: x.lines[0])
    for last, part in zip([-1, *(each.lines[-1] for each in parts)], parts, strict=False):
        for at in _unread_between(text, remarks, last, part.lines[0])[-1:]:
            part.label, text.prose = label_of(text.lines[at]), text.prose | {at}
    return parts, [*errors.values()][::-1]
