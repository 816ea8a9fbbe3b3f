"""A program's own log, as text or JSON lines, with a size and a time or a step in some lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import Evidence, Turn, reader
from memwhy.pasted.series.choice import add_columns, is_asked
from memwhy.pasted.series.columns import Column, are_labels, as_categories, quoted, unit_bytes
from memwhy.pasted.series.log_fields import Fields, fields_of
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.series.numbers import Cells
from memwhy.pasted.series.places import places_of
from memwhy.pasted.text import Block
from memwhy.pasted.turns import CALMER_FACTOR, count_turns, movement
from memwhy.pasted.unclear import Unclear

# Fewer lines than this with one field are a remark, and no log of it.
LEAST_LINES = 3
# With no time and no step it takes more, unless they are in a row: a manifest's are no series.
LEAST_UNPLACED_LINES = 8
MAX_LINE_CHARS = 1000
# Sizes that move by less than this share from line to line are one process's.
LEAST_MOVEMENT = 0.03
_PHASE = re.compile(r"\b(before|after|start|end|pre|post)\b", re.IGNORECASE)
_LEVELS = {"INFO", "DEBUG", "WARN", "WARNING", "ERROR", "TRACE"}


@dataclass
class _Field:
    """The samples of one name, for one process."""

    names: Counter[str] = field(default_factory=Counter)
    cells: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return max(self.names, key=self.names.__getitem__, default="")


class _Log:
    def __init__(self, block: Block, evidence: Evidence) -> None:
        self.text, self.evidence, text = block.text, evidence, block.text
        self.found: dict[tuple[str, Meaning, str], _Field] = defaultdict(_Field)
        self.fields: dict[int, Fields] = {}  # by line
        self.step_lines: dict[int, int] = {}  # "Epoch 3" may stand on a line above the sizes
        fields_in, step_line = cache(lambda shape: fields_of(shape[:MAX_LINE_CHARS])), -1
        by_name = cache(self._field)
        for at in compress(block.span, text.unread[block.span.start : block.span.stop]):
            fields = self.fields[at] = fields_in(text.shapes[at])
            if not fields.sizes or at in text.prose:
                step_line = at if any(kind == "step" for kind, _ in fields.axes) else step_line
                continue
            raw, self.step_lines[at] = text.lines[at], step_line
            who = " ".join([f"{name} {raw[cell]}" for name, cell in fields.who.items()])
            for size in fields.sizes:
                found = by_name(who, size.name, size.gpu and raw[size.gpu])
                if found.lines[-1:] != [at]:
                    found.names[size.name] += 1
                    found.cells.append(raw[size.cell] + (size.unit or ""))
                    found.lines.append(at)

    def _field(self, who: str, name: str, gpu: str | None) -> _Field:
        """The other words of a sentence name no owner. A size with no word for memory is kept
        apart by its name, as is one that the user asked for."""
        meaning = meaning_of(name)
        is_known = meaning.kind != "unknown" and not self.evidence.hints.columns
        meaning = replace(meaning, owner="", gpu=meaning.gpu if None in (gpu, meaning.gpu) else gpu)
        return self.found[who, meaning, "" if is_known else name]

    def _cells(self, name: str, texts: list[str], lines: list[int]) -> Cells:
        # A program that groups thousands writes 1,234. One in another locale writes 1,2 as well.
        numbers = [at + 1 for at in lines]
        return Cells(name, texts, numbers, lambda: ".", self.evidence.hints.decimal)

    def _places(self, lines: list[int]) -> tuple[Array | None, bool]:
        for sources in (lines, [self.step_lines[at] for at in lines]):
            if -1 in sources:
                break
            axes, candidates = [self.fields[at].axes for at in sources], []
            for (kind, name), count in Counter(key for each in axes for key in each).items():
                # A first or a last line, such as "at the start", may lack it.
                if count >= 0.8 * len(lines) and (count == len(lines) or kind == "step"):
                    cells = zip(sources, (x.get((kind, name), slice(0)) for x in axes), strict=True)
                    texts = [self.text.lines[at][cell] for at, cell in cells]
                    candidates.append((kind, self._cells(name, texts, sources)))
            places, in_steps = places_of(candidates, self.evidence)
            if places is not None:
                return places, in_steps
        stamps = [self.text.time_at(at) for at in lines]
        if None not in stamps and len({*stamps}) > len(stamps) / 2:
            return self.evidence.calendar.stamps_s(stamps), False
        return None, True

    def _marks(self, found: _Field) -> list[list[str]]:
        """The words in front of the sizes, in each line."""
        return [[self.text.lines[at][cell] for cell in self.fields[at].words] for at in found.lines]

    def _speakers(self, found: _Field, numbers: Array) -> Mapping[str, list[int] | slice]:
        """Several services or ranks may write to one log, each with its own mark in front."""
        if movement(numbers) < LEAST_MOVEMENT * np.nansum(numbers):
            return {"": slice(None)}
        marks, speakers = self._marks(found), defaultdict(list)
        counts = Counter(word for words in marks for word in {*words})
        telling = {word for word, n in counts.items() if LEAST_LINES <= n < len(marks)} - _LEVELS
        for row, words in enumerate(marks):
            speakers[" ".join(word for word in words if word in telling)].append(row)
        is_phased = any(map(_PHASE.search, speakers))
        are_several = not is_phased and min(map(len, speakers.values())) >= LEAST_LINES
        apart = sum(movement(numbers[rows]) for rows in speakers.values())
        if are_several and CALMER_FACTOR * apart < movement(numbers):
            return {f"process {n}" if n.isdecimal() else n: rows for n, rows in speakers.items()}
        if count_turns(numbers) > 1:
            self.evidence.assume(
                "The log's sizes go up and down in turn, and were read as one process's.",
                "If several write to it, have each give its `pid` or its `rank`.",
            )
        return {"": slice(None)}

    def _columns(self, who: str, meaning: Meaning, found: _Field) -> Iterator[tuple[Column, bool]]:
        """Each comes with whether its places are steps."""
        name, lines = self._asked(found.name) or found.name or "size", found.lines
        cells = self._cells(name, found.cells, lines)
        numbers = cells.read(False, partial(unit_bytes, evidence=self.evidence))
        places, in_steps = self._places(lines)
        is_in_a_row = len(self.step_lines) > max(self.step_lines) - min(self.step_lines)
        is_enough = len(lines) >= LEAST_UNPLACED_LINES or is_in_a_row or meaning.measure != "size"
        if places is None and not (found.name and is_enough):
            return
        pid = int(named[1]) if (named := re.search(r"\bpid (\d+)", who)) else 0
        for speaker, rows in self._speakers(found, numbers).items():
            own = None if places is None else places[rows]
            if own is not None and not self.evidence.timeline:
                self.evidence.timeline = np.array(cells.lines)[rows].tolist(), own
            load, label = numbers[rows].copy, f"{speaker} {who}".strip()
            yield Column(name, meaning, load, own, lines[0] + 1, cells.unit, label, pid), in_steps

    def _asked(self, name: str) -> str | None:
        """The user may give only the last words of a phrase."""
        ends = (" ".join(name.split()[-count:]) for count in range(1, 6))
        return next((end for end in ends if is_asked(end, self.evidence)), None)

    def _wanted(self) -> Iterator[tuple[str, Meaning, _Field]]:
        wanted, most = [], Counter[tuple[str, bool]]()
        for (who, meaning, _), found in self.found.items():
            is_level, key = meaning.kind in ("used", "available"), (who, meaning.gpu is None)
            is_bound = meaning.kind == "limit" or (meaning.is_total and not meaning.is_heap)
            is_wanted = is_level or is_bound or not found.name
            is_wanted = bool(self._asked(found.name)) if self.evidence.hints.columns else is_wanted
            if is_wanted and len(found.lines) >= LEAST_LINES:
                wanted.append((who, meaning, found))
                most[key] = max(most[key], len(found.lines) if is_level else 0)
        # What is said only now and then, such as a model's size, does not stand for the process.
        return (x for x in wanted if len(x[2].lines) >= most[x[0], x[1].gpu is None] / 10)

    def add(self) -> None:
        made = [(*pair, each[2]) for each in self._wanted() for pair in self._columns(*each)]
        # Seconds and steps cannot share an axis, so the longest field's kind is kept.
        in_steps = max(made, key=lambda each: len(each[2].lines))[1] if made else False
        fields = {column: found for column, is_in_steps, found in made if is_in_steps == in_steps}
        if not (chosen := fields and add_columns(self.evidence, "log", [*fields], in_steps)):
            return
        reading = f"The sizes were read from the log's {quoted(chosen)}."
        self.evidence.assume(reading, "`--column` names another field.")
        np.asarray(self.text.unread)[[at for each in chosen for at in fields[each].lines]] = False
        if len(chosen) == 1 and chosen[0].places is None and not self.evidence.hints.columns:
            labels = [" ".join(words) for words in self._marks(fields[chosen[0]])]
            if are_labels(labels):
                as_categories(self.evidence, labels)


@reader(Turn.LOG)
def read(block: Block, evidence: Evidence) -> None:
    log = _Log(block, evidence)
    # Another tool's series would be of the same processes.
    if not any(each.length > 1 for each in evidence.instances.values()):
        try:
            log.add()
        except Unclear as error:
            evidence.doubts.append(error)
    found = max(log.found.values(), key=lambda each: len(each.lines), default=_Field())
    if len(found.lines) >= LEAST_UNPLACED_LINES and found.name:
        unknown = f"`{found.name}` is not known to be memory in use."
        evidence.doubt(f"{unknown} If it is, add `--column '{found.name}'`.", found.lines[0] + 1)
    evidence.skipped += [at + 1 for at in log.step_lines if block.text.unread[at]]
