"""Reads the JVM's GC log, in Java 8's form and in the unified form of later versions."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import MAX_LINE_CHARS, Block, Line

_SIZE = r"(\d[\d.,]{0,20}[BKMG])"
_CHANGE = re.compile(rf"{_SIZE}(?:\([^()]*\))? ?-> ?{_SIZE}(?: ?\((?:{_SIZE}|(\d{{1,3}})%)\))?")
_START = re.compile(r"\[(?:Full )?GC\b|GC\(\d+\) (?:Pause|Concurrent cleanup|\w+ Collection)")
_OTHER = re.compile(r"GC\(\d+\)|\]\[gc[\], ]|\[CMS-|\[Times: user|^ *\[[A-Z][\w ()]+: .*\]$")
# One generation's figures come before the whole heap's.
_ONE_PART = re.compile(
    r"(?:\[[\w ]+|failure\)):[^\[\]]*->[^\[\]]*secs\]|\[[\w ]+: +\S+\]|Eden.*Heap:"
)
_UPTIME = re.compile(r"(?<![\d:.,])(\d{1,9}[.,]\d{3})(?:s\]|: )")
_OLD = re.compile(r"Full|[Mm]ixed|[Cc]leanup|Remark|(?:Major|Garbage) Coll|Tenured|\[CMS:")
_FORCED = re.compile(r"Full(?!.*\((?:System|Metadata|Heap [DI]|Diagnostic|Jvmti))")
# The heap is exhausted if MIN_FUTILE_GCS old collections in a row leave FULL_SHARE of it in use.
# After a forced full GC, a full old generation (two thirds of the heap by default) is enough.
MIN_FUTILE_GCS, FULL_SHARE, OLD_SHARE = 3, 0.9, 2 / 3


class _Form(NamedTuple):
    """The layout shared by all lines of one shape (the line with every digit replaced by 0)."""

    is_start: bool
    is_old: bool
    share: float  # the heap counts as full if this collection leaves more than this share in use
    uptime: slice | None
    sizes: tuple[slice, ...]  # before, after, the heap's, and ZGC's share of it


def _form(shape: str) -> _Form | None:
    is_start, uptime = bool(_START.search(shape)), _UPTIME.search(shape)
    change = _CHANGE.search(_ONE_PART.sub(lambda part: " " * len(part[0]), shape))
    spans = change.regs[1:] if change and (is_start or "GC(" not in shape) else ()
    sizes = tuple(slice(*span) for span in spans)
    is_old = is_start and bool(_OLD.search(shape))
    share = OLD_SHARE if _FORCED.search(shape) else FULL_SHARE
    form = _Form(is_start, is_old, share, uptime and slice(*uptime.span(1)), sizes)
    return form if is_start or sizes or _OTHER.search(shape) else None


@reader(Phase.TOOL, "[gc", "full gc", "gc(0")
def read(block: Block, parsed: Parsed) -> None:
    text, forms = block.text, {shape: _form(shape[:MAX_LINE_CHARS]) for shape in block.shapes}
    starts: list[tuple[int, _Form]] = []  # the line with each collection's time and kind
    cells, start, to_bytes = list[str](), None, cache(lambda size: binary_size(size, 1) or 0)
    for at in block.span:
        if (form := forms[text.shapes[at]]) and text.unread[at]:
            start, text.unread[at] = (at, form) if form.is_start else start, False
            if start and form.sizes:
                starts.append(start)
                cells += map(text.lines[at].__getitem__, form.sizes)
                start = None
    if not starts:
        return
    used, left, heap, percent = np.fromiter(map(to_bytes, cells), float).reshape(-1, 4).T
    heap = np.where(percent > 0, 100 * left / percent.clip(min=1), heap)
    uptimes = [text.lines[at][form.uptime].replace(",", ".") for at, form in starts if form.uptime]
    times_s = np.array(uptimes, float)
    if len(uptimes) < len(starts):
        times_s = parsed.calendar.stamps_s([Line(text, at).when for at, _ in starts])
    is_old, instance = [x.is_old for _, x in starts], parsed.instance("gc", None, label="the JVM")
    counts = {"collections": np.arange(len(left)), "full_collections": np.cumsum(is_old)}
    instance.series.append((times_s, {"used": used, "old_used": left, **counts}))
    instance.measure, parsed.timeline = "heap", ([at + 1 for at, _ in starts], times_s)
    parsed.remarks["has_old_collections"] = any(x and x.is_old for x in forms.values())
    is_full = (heap > 0) & (left > heap * [form.share for _, form in starts])
    olds = np.flatnonzero(is_full & is_old)
    streaks = np.cumsum(~is_full)[olds]  # equal within an unbroken streak of full heaps
    if len(old := olds[streaks == np.bincount(streaks, minlength=1).argmax()]) >= MIN_FUTILE_GCS:
        parts = {"full collections": len(old), "first": int(left[old[0]])}
        death = Death("java", "java-heap", int(heap[old[-1]]), int(left[old[-1]]), parts=parts)
        parsed.kill(death, "the JVM")
