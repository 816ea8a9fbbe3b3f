"""Reads a program's own log, as text or JSON lines, that has sizes with a time or a step."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.interleaving import SPLIT_FACTOR, count_streams, variation
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.series.choice import add_columns, is_asked
from memwhy.pasted.series.columns import Metric, are_labels, as_categories, quoted, unit_bytes
from memwhy.pasted.series.log_fields import Fields, fields_of
from memwhy.pasted.series.meanings import Meaning, meaning_of
from memwhy.pasted.series.numbers import RawCells
from memwhy.pasted.series.x_axis import choose_axis
from memwhy.pasted.text import Block

# A field on fewer lines than this is a passing remark, not a series.
MIN_LINES = 3
# With no time or step, a series needs more lines, or adjacent ones, to be told from a manifest.
MIN_UNTIMED_LINES = 8
MAX_PARSED_CHARS = 1000
# Sizes that change by less than this share from line to line come from a single process.
MIN_VARIATION = 0.03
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
    def __init__(self, block: Block, parsed: Parsed) -> None:
        self.text, self.parsed, text = block.text, parsed, block.text
        self.found: dict[tuple[str, Meaning, str], _Field] = defaultdict(_Field)
        self.fields: dict[int, Fields] = {}  # by line
        self.step_lines: dict[int, int] = {}  # "Epoch 3" may stand on a line above the sizes
        fields_in, step_line = cache(lambda shape: fields_of(shape[:MAX_PARSED_CHARS])), -1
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
        """Return the series for a size. Known names are keyed by meaning, ignoring a sentence's
        other words. Unknown names are keyed by their text, as are all names under `--column`."""
        meaning = meaning_of(name)
        is_known = meaning.kind != "unknown" and not self.parsed.hints.columns
        meaning = replace(meaning, owner="", gpu=meaning.gpu if None in (gpu, meaning.gpu) else gpu)
        return self.found[who, meaning, "" if is_known else name]

    def _cells(self, name: str, texts: list[str], lines: list[int]) -> RawCells:
        # A program that groups thousands writes 1,234. One in another locale writes 1,2 as well.
        numbers = [at + 1 for at in lines]
        return RawCells(name, texts, numbers, lambda: ".", self.parsed.hints.decimal)

    def _x_axis(self, lines: list[int]) -> tuple[Array | None, bool]:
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
            coords, in_steps = choose_axis(candidates, self.parsed)
            if coords is not None:
                return coords, in_steps
        stamps = [self.text.time_at(at) for at in lines]
        if None not in stamps and len({*stamps}) > len(stamps) / 2:
            return self.parsed.calendar.stamps_s(stamps), False
        return None, True

    def _prefixes(self, found: _Field) -> list[list[str]]:
        """Return the words in front of the sizes, for each line of the field."""
        return [[self.text.lines[at][cell] for cell in self.fields[at].words] for at in found.lines]

    def _writers(self, found: _Field, numbers: Array) -> Mapping[str, list[int] | slice]:
        """Split the rows by writer, if several services or ranks prefix their lines in one log."""
        if variation(numbers) < MIN_VARIATION * np.nansum(numbers):
            return {"": slice(None)}
        marks, writers = self._prefixes(found), defaultdict(list)
        counts = Counter(word for words in marks for word in {*words})
        telling = {word for word, n in counts.items() if MIN_LINES <= n < len(marks)} - _LEVELS
        for row, words in enumerate(marks):
            writers[" ".join(word for word in words if word in telling)].append(row)
        is_phased = any(map(_PHASE.search, writers))
        are_several = not is_phased and min(map(len, writers.values())) >= MIN_LINES
        apart = sum(variation(numbers[rows]) for rows in writers.values())
        if are_several and SPLIT_FACTOR * apart < variation(numbers):
            return {f"process {n}" if n.isdecimal() else n: rows for n, rows in writers.items()}
        if count_streams(numbers) > 1:
            self.parsed.assume(
                "The log's sizes go up and down in turn, and were read as one process's.",
                "If several write to it, have each give its `pid` or its `rank`.",
            )
        return {"": slice(None)}

    def _columns(self, who: str, meaning: Meaning, found: _Field) -> Iterator[tuple[Metric, bool]]:
        """Yield a column for each writer of the field, and whether its x-axis is in steps."""
        name, lines = self._asked(found.name) or found.name or "size", found.lines
        cells = self._cells(name, found.cells, lines)
        numbers = cells.read(False, partial(unit_bytes, parsed=self.parsed))
        coords, in_steps = self._x_axis(lines)
        is_in_a_row = len(self.step_lines) > max(self.step_lines) - min(self.step_lines)
        is_enough = len(lines) >= MIN_UNTIMED_LINES or is_in_a_row or meaning.measure != "size"
        if coords is None and not (found.name and is_enough):
            return
        pid = int(named[1]) if (named := re.search(r"\bpid (\d+)", who)) else 0
        for writer, rows in self._writers(found, numbers).items():
            own = None if coords is None else coords[rows]
            if own is not None and not self.parsed.timeline:
                self.parsed.timeline = np.array(cells.lines)[rows].tolist(), own
            load, label = numbers[rows].copy, f"{writer} {who}".strip()
            yield Metric(name, meaning, load, own, lines[0] + 1, cells.unit, label, pid), in_steps

    def _asked(self, name: str) -> str | None:
        """Return the end of `name` that `--column` names, as the user may give only last words."""
        ends = (" ".join(name.split()[-count:]) for count in range(1, 6))
        return next((end for end in ends if is_asked(end, self.parsed)), None)

    def _wanted(self) -> Iterator[tuple[str, Meaning, _Field]]:
        wanted, most = [], Counter[tuple[str, bool]]()
        for (who, meaning, _), found in self.found.items():
            is_level, key = meaning.kind in ("used", "available"), (who, meaning.gpu is None)
            is_bound = meaning.kind == "limit" or (meaning.is_total and not meaning.is_heap)
            is_wanted = is_level or is_bound or not found.name
            is_wanted = bool(self._asked(found.name)) if self.parsed.hints.columns else is_wanted
            if is_wanted and len(found.lines) >= MIN_LINES:
                wanted.append((who, meaning, found))
                most[key] = max(most[key], len(found.lines) if is_level else 0)
        # A size that is logged only now and then, such as a model's, is not the process's.
        return (x for x in wanted if len(x[2].lines) >= most[x[0], x[1].gpu is None] / 10)

    def add(self) -> None:
        made = [(*pair, each[2]) for each in self._wanted() for pair in self._columns(*each)]
        # Seconds and steps cannot share an axis, so the longest field's kind is kept.
        in_steps = max(made, key=lambda each: len(each[2].lines))[1] if made else False
        fields = {column: found for column, is_in_steps, found in made if is_in_steps == in_steps}
        if not (chosen := fields and add_columns(self.parsed, "log", [*fields], in_steps)):
            return
        reading = f"The sizes were read from the log's {quoted(chosen)}."
        self.parsed.assume(reading, "`--column` names another field.")
        np.asarray(self.text.unread)[[at for each in chosen for at in fields[each].lines]] = False
        if len(chosen) == 1 and chosen[0].coords is None and not self.parsed.hints.columns:
            labels = [" ".join(words) for words in self._prefixes(fields[chosen[0]])]
            if are_labels(labels):
                as_categories(self.parsed, labels)


@reader(Phase.LOG)
def read(block: Block, parsed: Parsed) -> None:
    log = _Log(block, parsed)
    # Another tool's series would be of the same processes.
    if not any(each.length > 1 for each in parsed.instances.values()):
        try:
            log.add()
        except ReadError as error:
            parsed.errors.append(error)
    found = max(log.found.values(), key=lambda each: len(each.lines), default=_Field())
    if len(found.lines) >= MIN_UNTIMED_LINES and found.name:
        unknown = f"`{found.name}` is not known to be memory in use."
        parsed.add_error(f"{unknown} If it is, add `--column '{found.name}'`.", found.lines[0] + 1)
    parsed.skipped += [at + 1 for at in log.step_lines if block.text.unread[at]]
