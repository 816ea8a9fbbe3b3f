"""Cuts a text into blocks at prose, prompts, fences and quote marks, and reads each by itself."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from memwhy.model.pasted import Hints
from memwhy.model.series import Array
from memwhy.pasted.evidence import READERS, Evidence, Track, Turn
from memwhy.pasted.moments import clock_in, split_stamp
from memwhy.pasted.text import FENCE, Block, Line, Text, label_of, squeezed
from memwhy.pasted.unclear import Unclear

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
# What starts a line of a log, or stands in a table or in code.
_MACHINE = re.compile(
    r"^(?:\s\s|[\[(\"]|INFO|DEBUG|WARN|ERROR)|[\t{|]|\S {3}.*\S {3}|\d[,;]\d+[,;]"
    r"|(?:^\w+ ?|=.*)=.*[^:]$"
)
_FIGURE = re.compile(r"(?<![\w.-])\d[\d.,:]*")
_EDGE = re.compile(rf"{FENCE}|MemTotal:.*MemFree:|total used free.* Mem:")  # or a collapsed table
_SHORT_TITLE = re.compile(r"\w[\w.+-]*(?: [\w.+()-]+){0,2}")
_HEADER = re.compile(r"(?!.*\b\d)(?=.*[^\W\d]\W+[^\W\d])")
# A line that comes this often is a program's, unless it names a run. From ten on it always is.
LEAST_REPEATS, MOST_RUNS = 3, 9
# A series goes straight on if it pauses for no more than this many of its longer gaps.
MOST_GAPS = 5
# A count that starts over more often than this is part of one run, as steps are in each epoch.
MOST_RESTARTS = 3
# A text with more cuts than this is a log, and no thread.
MOST_CUTS = 2000


@dataclass(eq=False)
class Part:
    """One block, or the blocks of one run. `lines` are the indexes of those that were read."""

    evidence: Evidence
    lines: list[int]
    label: str = ""
    is_message: bool = False


def _may_be_said(shape: str, count: int) -> bool:
    is_rare = count < LEAST_REPEATS or (count <= MOST_RUNS and bool(RUN_NAME.search(shape[:200])))
    line = shape[:1000].rstrip() if is_rare else ""
    is_machines = _MACHINE.search(line) or PROMPT.match(line) or split_stamp(line)[0]
    return bool(line) and not (is_machines or clock_in(line))


def _is_prose(line: str) -> bool:
    is_wordy = 3 * len(_FIGURE.findall(line)) <= len(line.split())
    return bool(_HEADING.match(line) or (is_wordy and _SENTENCE.search(line)))


def _cut(text: Text) -> tuple[set[int], list[int]]:
    """The first line of each block, and the lines that may be someone's words. A block starts with
    the line that it is cut at, as what looks like prose may be a header."""
    outlines = {shape: re.sub("0+", "0", squeezed(shape)) for shape in {*text.shapes}}
    counts = Counter(map(outlines.__getitem__, text.shapes))
    said = {shape for shape, outline in outlines.items() if _may_be_said(shape, counts[outline])}
    remarks = [at for at in text.where(said) if text.unread[at]]
    text.prose = {at for at in remarks if _is_prose(squeezed(text.shapes[at]))}
    cuts = {*text.where({x for x in outlines if PROMPT.match(x) or _EDGE.search(x[:300])})}
    depths = [(at, depth) for at, depth in enumerate(text.quote_depths) if text.lines[at].strip()]
    cuts |= {at for (_, above), (at, own) in pairwise(depths) if own != above}
    for at in text.prose if len(text.prose) <= MOST_CUTS else ():
        # If the rows above go on below, only their figures tell whether that is another run.
        below = next(filter(str.strip, text.shapes[at + 1 : at + 4]), FENCE)
        above = {outlines[x] for x in text.shapes[max(0, at - MOST_RUNS) : at] if x.strip()}
        is_lead_in = text.lines[at].rstrip().endswith(":") and not text.lines[at - 1].strip()
        cuts |= {at} if is_lead_in or outlines.get(below) not in above else set()
    return cuts if len(cuts) <= MOST_CUTS else set(), remarks


def _read(block: Block, hints: Hints, is_message: bool = False) -> Part:
    """An error loses only this block."""
    text, evidence, where = block.text, Evidence(hints), slice(block.span.start, block.span.stop)
    before = text.unread[where]
    try:
        for turn, cues, read in READERS:
            if (turn is Turn.MESSAGE) == is_message and (not cues or block.has(*cues)):
                read(block, evidence)
    except Unclear as error:
        evidence = Evidence(hints)
        evidence.doubts, error.is_fatal = [error], True
    taken = np.flatnonzero(np.array(before) > np.array(text.unread[where])) + block.span.start
    if not (evidence or is_message):
        text.unread[where] = before
    return Part(evidence, taken.tolist(), is_message=is_message)


def _unread(text: Text, lines: list[int], first: int, last: int) -> list[int]:
    return [at for at in lines[bisect(lines, first) : bisect(lines, last)] if text.unread[at]]


def _breaks(numbers: Sequence[int], places: Array, titles: set[int]) -> set[int]:
    """The titles across which a series does not go straight on, or else where it starts over."""
    steps = np.diff(places) * np.sign(np.median(np.diff(places)) or 1)
    is_even = (steps >= 0) & (steps <= MOST_GAPS * np.percentile(steps, 90))
    rows = {at: bisect(numbers, at) for at in titles}
    breaks = {at for at, row in rows.items() if not (0 < row < len(numbers) and is_even[row - 1])}
    backs = np.flatnonzero(steps < 0).tolist()
    if breaks or len(backs) > min(MOST_RESTARTS, int((steps > 0).sum()) // 4):
        return breaks
    return {numbers[x + 1] - 1 for x in backs if places[x + 1] - places[0] <= -steps[x] / 9}


def _later_runs(text: Text, part: Part, remarks: list[int]) -> set[int]:
    """Where other runs may start inside a block: at prose, at a remark that is short or set apart,
    and at a rare blank line. A snapshot that comes just twice is cut, to be compared."""
    read = part.lines if part.evidence and part.lines else [0]
    inside = [at for at in remarks if read[0] < at < read[-1]]
    titles = {at for at in inside if not all(map(str.strip, text.lines[at - 1 : at + 2]))}
    titles |= {at for at in inside if _SHORT_TITLE.fullmatch(squeezed(text.lines[at]))}
    titles |= text.prose.intersection(remarks)
    if len(titles) > MOST_CUTS:
        return set()
    if (timeline := part.evidence.timeline) and len(timeline[0]) >= LEAST_REPEATS:
        return _breaks(*timeline, titles)
    longest = max(part.evidence.tracks.values(), key=lambda each: each.length, default=Track())
    gaps = {at for last, at in pairwise(read) if at > last + 1 and not text.lines[at - 1].strip()}
    if titles or longest.length != 2:
        return titles or (gaps if longest.runs and len(gaps) <= MOST_RESTARTS else set())
    first, *rest = (squeezed(text.shapes[at]).partition(":")[0] for at in read)
    if rest.count(first) == 1 and (_HEADER.match(first) or first in ("MemTotal", "top - 00")):
        return {read[1 + rest.index(first)]}
    return gaps if len(gaps) == 1 else set()


def read_blocks(text: Text, hints: Hints) -> tuple[list[Part], list[Unclear]]:
    """The blocks that gave something, and why others did not."""
    whole, header = Block(text, range(len(text.lines))), None
    parts = [_read(whole, hints, is_message=True)]
    starts, remarks = _cut(text)
    cuts = sorted({0, *starts, len(text.lines)}, reverse=True)
    while len(cuts) > 1:
        span = range(cuts[-1], cuts[-2])
        part = _read(Block(text, span), hints)
        if header is not None and not part.evidence:  # rows may go on below a remark
            headed = _read(Block(text, span, header), hints)
            part = headed if headed.evidence and headed.lines else part
        inside = _unread(text, remarks, span.start, span.stop - 1)
        if more := _later_runs(text, part, inside) - {span.start}:
            np.asarray(text.unread)[part.lines] = True
            cuts[-1:-1] = sorted(more, reverse=True)
            continue
        header = next((at for at in part.lines[:1] if _HEADER.match(Line(text, at).rest)), header)
        parts.append(part)
        cuts.pop()
    if len(parts) > MOST_RUNS and not any(part.evidence.tracks for part in parts):
        prose, text.prose = text.prose, set()  # a log may give each of its sizes a sentence
        log, text.prose = _read(whole, hints), prose
        parts += [log] if len(log.lines) > MOST_RUNS else []
    failed = [part.evidence for part in parts if part.is_message or not part.evidence]
    doubts = {str(error): error for each in failed[::-1] for error in each.doubts[::-1]}
    parts = sorted((x for x in parts if x.evidence and x.lines), key=lambda x: x.lines[0])
    for last, part in zip([-1, *(each.lines[-1] for each in parts)], parts, strict=False):
        for at in _unread(text, remarks, last, part.lines[0])[-1:]:
            part.label, text.prose = label_of(text.lines[at]), text.prose | {at}
    return parts, [*doubts.values()][::-1]
