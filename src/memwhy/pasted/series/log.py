"""A program's own log, as text or JSON lines, with a size and a time or a step in some lines."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import Reader
from memwhy.pasted.series.columns import Column, add_columns, is_asked, unit_bytes
from memwhy.pasted.series.log_fields import Fields, fields_of
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.series.numbers import WITH_UNIT, Cells
from memwhy.pasted.series.places import places_of
from memwhy.pasted.unclear import Unclear

# Fewer lines than this with one field are a remark, and no log of it.
LEAST_LINES = 3
MAX_LINE_CHARS = 1000
# Lines in different words are one process's, unless their sizes then leap by this share.
MOST_LEAP = 0.2
_LEVELS = {"INFO", "DEBUG", "WARN", "WARNING", "ERROR", "TRACE"}


@dataclass
class _Field:
    """The samples of one name, for one process."""

    names: Counter[str] = field(default_factory=Counter)
    cells: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)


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

    def _speakers(self, found: _Field, numbers: Array) -> dict[str, list[int]]:
        """Several services may write to one log, each with its own name in front."""
        by_words = defaultdict(list)
        for row, at in enumerate(found.lines):
            by_words[self._fields(at).words].append(row)
        speakers: dict[str, list[int]] = defaultdict(list)
        shared = set.intersection(*map(set, by_words)) | _LEVELS
        for words, rows in by_words.items():
            speakers[" ".join(word for word in words if word not in shared)] += rows
        leaps = np.abs(np.diff(numbers)) > MOST_LEAP * numbers[1:]
        own = (
            np.abs(np.diff(numbers[rows])) > MOST_LEAP * numbers[rows][1:]
            for rows in speakers.values()
        )
        is_each_long = all(len(rows) >= LEAST_LINES for rows in speakers.values())
        is_phases = any(
            re.search(r"(?i)\b(before|after|start|end|pre|post)\b", name) for name in speakers
        )
        if (
            len(speakers) > 1
            and is_each_long
            and not is_phases
            and leaps.sum() > 2 + 4 * sum(map(np.sum, own))
        ):
            return {name: sorted(rows) for name, rows in speakers.items()}
        return {"": [*range(len(numbers))]}

    def _columns(self, who: str, meaning: Meaning, found: _Field) -> list[tuple[Column, bool]]:
        name = found.names.most_common(1)[0][0] or "size"
        units = (WITH_UNIT.fullmatch(cell) for cell in found.cells[:100])
        unit = next((each[2] for each in units if each and each[2]), None)
        cells = self._cells(name, found.cells, found.lines)
        numbers, has_units = cells.read(False, partial(unit_bytes, evidence=self.evidence))
        places, in_steps = self._places(found.lines)
        pid = re.search(r"\bpid (\d+)", who)
        return [
            (
                Column(
                    *(name, meaning, partial(lambda rows: (numbers[rows], has_units), rows)),
                    *(None if places is None else places[rows], found.lines[0] + 1, unit),
                    *(f"{speaker} {who}".strip(), int(pid[1]) if pid else 0),
                ),
                in_steps,
            )
            for speaker, rows in self._speakers(found, numbers).items()
        ]

    def _is_wanted(self, meaning: Meaning, name: str) -> bool:
        if self.evidence.hints.columns:
            ends = (" ".join(name.split()[-count:]) for count in range(1, 5))
            return any(is_asked(end, self.evidence) for end in ends)
        return meaning.kind in ("used", "available", "limit") or not name.strip()

    def end(self) -> None:
        evidence = self.evidence
        logged = {
            key: found for key, found in self._found.items() if len(found.lines) >= LEAST_LINES
        }
        wanted = {key: found for key, found in logged.items() if self._is_wanted(*key[1:])}
        wanted = {
            key: f for key, f in wanted.items() if key[1].kind not in ("part", "other") or key[2]
        }
        if any(each.length > 1 for each in evidence.instances.values()):
            wanted = {}  # another tool's series is of the same processes
        # What is said only now and then, such as a model's size, does not stand for the process.
        most = Counter[tuple[str, bool]]()
        for (who, meaning, _), found in wanted.items():
            key = who, meaning.gpu is None
            most[key] = max(most[key], len(found.lines) * (meaning.kind in ("used", "available")))
        columns, in_steps = {}, False
        for (who, meaning, _), found in wanted.items():
            if len(found.lines) < most[who, meaning.gpu is None] / 10:
                continue
            try:
                made = self._columns(who, meaning, found)
            except Unclear as error:
                evidence.doubt(str(error), error.line)
                continue
            for column, in_steps in made:  # noqa: B007
                column.name = next(
                    (c for c in evidence.hints.columns if column.name.lower().endswith(c.lower())),
                    column.name,
                )
                columns[column] = found
        try:
            chosen = add_columns(evidence, "log", [*columns], in_steps) if columns else []
        except Unclear as error:
            evidence.doubt(str(error), error.line)
            chosen = []
        read = {at for column in chosen for at in columns[column].lines}
        if chosen:
            names = " and ".join(dict.fromkeys(f"`{column.name}`" for column in chosen))
            evidence.assume(
                f"The log's {names} was read as the size.", "`--column` chooses another."
            )
        elif logged:
            found = max(logged.values(), key=lambda each: len(each.lines))
            name = found.names.most_common(1)[0][0]
            evidence.doubt(
                f"`{name}` is not known to be memory in use. If it is, add `--column '{name}'`.",
                found.lines[0] + 1,
            )
        evidence.skipped += [at + 1 for at in self._stamps if at not in read]
