"""Finds the time, the step, the process and the sizes in a line of a program's own log.

It parses the line's shape, in which every digit is 0, so it returns slices and not their text.
"""

import re
from dataclasses import dataclass, field

from memwhy.pasted.series.meanings import UNITS, meaning_of
from memwhy.pasted.series.x_axis import axis_kind
from memwhy.pasted.timestamps import DATED, EPOCH, TIME_OF_DAY

_DATED = re.compile(rf"(?<![\w.]){DATED}", re.IGNORECASE)
# A time of day in the middle of a line may be how long is left.
_LEADING = re.compile(
    rf"(?i)\W{{0,3}}(?:[a-z]{{1,8}}\d{{0,4}}\W{{1,4}})?({TIME_OF_DAY})|\W?({EPOCH})\b"
)
_UPTIME = re.compile(r"\[ *\+?(\d+(?:\.\d+)? ?m?s|\d+\.\d+)\]|\+?(\d+(?:\.\d+)? ?s)\b")
_FIGURE = re.compile(
    r"(?i)(?<![\w.])(?<!\w-)(?P<sign>[-+])?"
    r"(?P<number>\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
    r"(?: ?(?P<unit>[kmgt]i?b|[kmgt]i|bytes|b|%|m?s|sec|min)|(?P<letter>[kmg]))?"
    r"(?![\w:]\d|\w|\.\d)"
)
_WHO = re.compile(
    r"(?i)(?<![a-z])(rank|pid|worker|process|proc|actor)[\"']?[ =:#_-]{0,3}(\d{1,9})\b"
    r"(?![.,]\d| ?[kmgt]i?b)"
)
_GPU = re.compile(r"(?i)(?<![a-z])(?:gpu|cuda)[ :#_\[]{0,2}(\d{1,2})\b\]?(?![.,]\d| ?[kmgt%/])")
_NAME = re.compile(r"(?<![\w./-])(?:[^\W\d][\w./-]*+ ?){0,4}(?:[(\[]\w+[)\]]?)?$")
_AFTER = re.compile(
    r"(?i) \(?((?:of )?(?:[a-z]++ ?){1,3}?)\)?\s*(?:$|[,;|.()]|(?:at|after|in|on|for) )"
)
_COUNTED = re.compile(
    r"(?i) (steps|iterations|requests|batches|epochs|rounds|calls|items|files)\b(?! ?[=:])"
)
_TOPIC = re.compile(r"(?i)(?<![a-z])(gpu|cuda|vram|cpu|ram|host|rss|disk|swap|heap)(?![a-z])")
_MEMORY = re.compile(r"\bmem(?:ory)?\b[a-z ]{0,12}[:\[({-]", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d][\w.-]*|(?<![\w.])\d{1,7}(?![\w.])")
_COUNT = re.compile(r"\W{0,8}(\d{1,9})[\]):,]?\s+(?![kmgt]i?b\b)", re.IGNORECASE)
_OUT_OF = re.compile(r" ?(?:/|of|out of) ?")
MAX_NAME_CHARS = 60


@dataclass(frozen=True)
class Size:
    name: str
    cell: slice
    unit: str | None = None  # a unit borrowed from the next number, as in 3/16 GB
    gpu: slice | None = None


@dataclass
class Fields:
    axes: dict[tuple[str, str], slice] = field(default_factory=dict)  # by kind and name
    who: dict[str, slice] = field(default_factory=dict)
    sizes: list[Size] = field(default_factory=list)
    words: tuple[slice, ...] = ()  # in front of the first size, but for times, steps and fractions


def _blanked(shape: str, found: re.Match[str], group: int = 0) -> str:
    start, end = found.span(group)
    return shape[:start] + "|" * (end - start) + shape[end:]


def _name_before(text: str) -> str:
    name = _NAME.search(" ".join(text[-MAX_NAME_CHARS:].split()).rstrip(" \t=:\"'([>~-"))
    return name[0].strip() if name else ""


def _names_memory(name: str) -> bool:
    meaning = meaning_of(name)
    return meaning.is_memory or meaning.gpu is not None


def _with_topic(topic: str, name: str) -> str:
    """Prefix `name` with the line's topic, as in "GPU: allocated 2 GB, reserved 3 GB"."""
    meaning = meaning_of(name)
    if topic in ("gpu", "cuda", "vram", "disk", "swap"):
        is_meant = meaning.measure == "size" and (bool(name) or topic in ("gpu", "vram"))
    else:
        is_vague = not (meaning.owner or meaning.is_memory)
        is_meant = topic in ("memory", "ram", "rss", "heap") and is_vague
    return f"{topic} {name}".strip() if is_meant and topic not in name.lower() else name


def fields_of(shape: str) -> Fields:
    fields = Fields()
    if stamp := _DATED.search(shape) or _LEADING.match(shape) or _UPTIME.match(shape):
        fields.axes["time", "time"] = slice(*stamp.span(stamp.lastindex or 0))
        shape = _blanked(shape, stamp, stamp.lastindex or 0)
    for who in _WHO.finditer(shape):
        fields.who.setdefault(who[1].lower(), slice(*who.span(2)))
        shape = _blanked(shape, who)
    gpus = [*_GPU.finditer(shape)]
    for gpu in gpus:
        shape = shape[: gpu.start()] + "gpu".ljust(len(gpu[0])) + shape[gpu.end() :]
    figures, end, topic = [*_FIGURE.finditer(shape)], 0, ""
    for at, figure in enumerate(figures):
        before, end = shape[end : figure.start()], figure.end()
        name, cell = _name_before(before), slice(*figure.span())
        unit = figure["unit"] or figure["letter"]
        following = figures[at + 1] if at + 1 < len(figures) else None
        is_part = following and _OUT_OF.fullmatch(shape[end : following.start()])
        lent = following["unit"] if following and is_part and not unit else None
        is_count = figure["letter"] and not _names_memory(name)  # as in "5k requests"
        is_sized = (unit or lent or "").lower() in UNITS and not is_count
        last = name.rpartition(" ")[2]
        if not is_sized and (kind := axis_kind(last)) and (kind == "time" or not unit):
            fields.axes.setdefault((kind, last.lower()), cell)
            continue
        if not unit and (counted := _COUNTED.match(shape, end)):
            fields.axes.setdefault(("step", counted[1].lower()), cell)
            end = counted.end()
            continue
        after = _AFTER.match(shape, end) if is_sized else None
        said = meaning_of(after[1]).kind if after else "unknown"
        if after and said != "unknown" and (said == "available" or not _names_memory(name)):
            name = f"{name} {after[1]}".strip()
        topic = [topic, *_TOPIC.findall(before)][-1].lower()
        topic = topic or ("memory" if _MEMORY.search(shape, 0, figure.start()) else "")
        name = _with_topic(topic, name)
        is_after_size = fields.sizes and figures[at - 1].start() == fields.sizes[-1].cell.start
        if is_after_size and _OUT_OF.fullmatch(before):
            name = f"{fields.sizes[-1].name} limit"
        if figure["sign"] or not (is_sized or (not unit and _names_memory(name))):
            continue
        if not fields.sizes:
            words = (slice(*word.span()) for word in _WORD.finditer(shape, 0, figure.start()))
            fields.words = tuple(word for word in words if word not in fields.axes.values())
        gpu_cell = next((slice(*g.span(1)) for g in gpus[::-1] if g.start() < figure.start()), None)
        fields.sizes.append(Size(name, cell, lent, gpu_cell))
    if len(figures) == 2 and len(fields.sizes) == 1 and (count := _COUNT.match(shape)):
        fields.axes.setdefault(("step", "count"), slice(*count.span(1)))  # as in "12: 340 MB"
    return fields
