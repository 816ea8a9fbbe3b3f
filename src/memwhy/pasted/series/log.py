"""A program's own log, as text or JSON lines, with a size and a time or a step in some lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import Reader
from memwhy.pasted.series.choice import add_columns, is_asked
from memwhy.pasted.series.columns import Column, as_given, quoted, unit_bytes
from memwhy.pasted.series.log_fields import Fields, fields_of
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.series.numbers import WITH_UNIT, Cells
from memwhy.pasted.series.places import places_of
from memwhy.pasted.turns import CALMER_FACTOR, count_turns, movement
from memwhy.pasted.unclear import Unclear

# Fewer lines than this with one field are a remark, and no log of it.
LEAST_LINES = 3
# With no time and no step it takes more, as a manifest's few `memory:` lines are no series.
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


class Log(Reader):
    def begin(self) -> None:
        self._fields_of = cache(fields_of)
        self._meaning_of = cache(self._meaning)
        self._found: dict[tuple[str, Meaning, str], _Field] = defaultdict(_Field)
        self._stamps: dict[int, int | None] = {}
        self._last_axes: dict[int, int] = {}
        self._axis_line = -1

    def _meaning(self, name: str) -> tuple[Meaning, str]:
        """The other words of a sentence name no owner. A size with no word for memory is kept
        apart by its name, as is one that the user asked for."""
        meaning = meaning_of(name)
        is_known = meaning.kind != "unknown" and not self.evidence.hints.columns
        return replace(meaning, owner=""), "" if is_known else name

    def take(self, line: str) -> bool:
        at = self.text.at
        fields, raw = self._fields_of(self.text.shapes[at][:MAX_LINE_CHARS]), self.text.line
        if not fields.sizes:
            # "Epoch 3" may stand on a line of its own, above the sizes.
            self._axis_line = (
                at if any(kind == "step" for kind, _ in fields.axes) else self._axis_line
            )
            return False
        who = " ".join(f"{name} {raw[cell]}" for name, cell in fields.who.items())
        for size in fields.sizes:
            meaning, name = self._meaning_of(size.name)
            if size.gpu and meaning.gpu is not None:
                meaning = replace(meaning, gpu=raw[size.gpu])
            found = self._found[who, meaning, name]
            if found.lines[-1:] != [at]:
                found.names[size.name] += 1
                found.cells.append(raw[size.cell] + (size.unit or ""))
                found.lines.append(at)
        self._stamps[at], self._last_axes[at] = self.evidence.now, self._axis_line
        return True

    def _fields(self, at: int) -> Fields:
        return self._fields_of(self.text.shapes[at][:MAX_LINE_CHARS])

    def _cells(self, name: str, texts: list[str], lines: list[int]) -> Cells:
        # A program that groups thousands writes 1,234. One in another locale writes 1,2 as well.
        return Cells(
            name, texts, [at + 1 for at in lines], lambda: ".", self.evidence.hints.decimal
        )

    def _places(self, lines: list[int]) -> tuple[Array | None, bool]:
        for sources in (lines, [self._last_axes[at] for at in lines]):
            if -1 in sources:
                break
            axes = [self._fields(at).axes for at in sources]
            counts = Counter(key for each in axes for key in each)
            candidates = []
            for (kind, name), count in counts.items():
                # A first or a last line, such as "at the start", may lack it.
                if count >= 0.8 * len(lines) and (count == len(lines) or kind == "step"):
                    cells = (each.get((kind, name), slice(0)) for each in axes)
                    texts = [
                        self.text.lines[at][cell] for at, cell in zip(sources, cells, strict=True)
                    ]
                    candidates.append((kind, self._cells(name, texts, sources)))
            places, in_steps = places_of(candidates, self.evidence)
            if places is not None:
                return places, in_steps
        stamps = [self._stamps[at] for at in lines]
        if None not in stamps and len({*stamps}) > len(stamps) / 2:
            return self.evidence.stamps_s()[np.array(stamps, int)], False
        return None, True

    def _speakers(self, found: _Field, numbers: Array) -> Mapping[str, list[int] | slice]:
        """Several services or ranks may write to one log, each with its own mark in front."""
        if movement(numbers) < LEAST_MOVEMENT * np.nansum(numbers):
            return {"": slice(None)}
        marks = [
            [self.text.lines[at][cell] for cell in self._fields(at).words] for at in found.lines
        ]
        counts = Counter(word for words in marks for word in {*words})
        telling = {word for word, count in counts.items() if LEAST_LINES <= count < len(marks)}
        telling -= _LEVELS
        speakers = defaultdict(list)
        for row, words in enumerate(marks):
            speakers[" ".join(word for word in words if word in telling)].append(row)
        are_several = all(
            len(rows) >= LEAST_LINES and not _PHASE.search(name) for name, rows in speakers.items()
        )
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
        name = self._asked(found.name) or found.name or "size"
        units = (WITH_UNIT.fullmatch(cell) for cell in found.cells[:100])
        unit = next((each[2] for each in units if each and each[2]), None)
        cells = self._cells(name, found.cells, found.lines)
        numbers, has_units = cells.read(False, partial(unit_bytes, evidence=self.evidence))
        places, in_steps = self._places(found.lines)
        if places is None and (not found.name or len(found.lines) < LEAST_UNPLACED_LINES):
            return
        pid = re.search(r"\bpid (\d+)", who)
        for speaker, rows in self._speakers(found, numbers).items():
            own = None if places is None else places[rows]
            load = partial(as_given, numbers[rows], has_units)
            label, line = f"{speaker} {who}".strip(), found.lines[0] + 1
            yield (
                Column(name, meaning, load, own, line, unit, label, int(pid[1]) if pid else 0),
                in_steps,
            )

    def _asked(self, name: str) -> str | None:
        """The user may give only the last words of a phrase."""
        ends = (" ".join(name.split()[-count:]) for count in range(1, 6))
        return next((end for end in ends if is_asked(end, self.evidence)), None)

    def _wanted(self) -> Iterator[tuple[str, Meaning, _Field]]:
        wanted = []
        for (who, meaning, _), found in self._found.items():
            if self.evidence.hints.columns:
                is_wanted = bool(self._asked(found.name))
            else:
                is_bound = meaning.kind == "limit" or (meaning.is_total and not meaning.is_heap)
                is_wanted = meaning.kind in ("used", "available") or is_bound or not found.name
            wanted += [(who, meaning, found)] * (is_wanted and len(found.lines) >= LEAST_LINES)
        most = Counter[tuple[str, bool]]()
        for who, meaning, found in wanted:
            key = who, meaning.gpu is None
            most[key] = max(most[key], len(found.lines) * (meaning.kind in ("used", "available")))
        # What is said only now and then, such as a model's size, does not stand for the process.
        return (
            each for each in wanted if len(each[2].lines) >= most[each[0], each[1].gpu is None] / 10
        )

    def _add(self) -> set[int]:
        """Returns the indexes of the lines that were read."""
        made = [
            (*pair, found)
            for who, meaning, found in self._wanted()
            for pair in self._columns(who, meaning, found)
        ]
        # Seconds and steps cannot share an axis, so the longest field's kind is kept.
        in_steps = max(made, key=lambda each: len(each[2].lines))[1] if made else False
        fields = {column: found for column, is_in_steps, found in made if is_in_steps == in_steps}
        chosen = add_columns(self.evidence, "log", [*fields], in_steps) if fields else []
        if chosen:
            self.evidence.assume(
                f"The sizes were read from the log's {quoted(chosen)}.",
                "`--column` names another field.",
            )
        return {at for column in chosen for at in fields[column].lines}

    def end(self) -> None:
        evidence, read = self.evidence, set()
        # Another tool's series would be of the same processes.
        if not any(each.length > 1 for each in evidence.instances.values()):
            try:
                read = self._add()
            except Unclear as error:
                evidence.doubt(str(error), error.line)
        found = max(self._found.values(), key=lambda each: len(each.lines), default=_Field())
        if not read and len(found.lines) >= LEAST_UNPLACED_LINES and found.name:
            evidence.doubt(
                f"`{found.name}` is not known to be memory in use. If it is, add "
                f"`--column '{found.name}'`.",
                found.lines[0] + 1,
            )
        evidence.skipped += [at + 1 for at in self._stamps if at not in read]
