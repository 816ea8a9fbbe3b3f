"""Parses columns of numbers, whose decimal mark may be a point or a comma, with optional units."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.series.meanings import UNITS

_NUMBER = r"[-+]?(?:\d[\d.,' ]{0,40}?|[.,]\d{1,30})(?:e[-+]?\d{1,2})?"
PLAIN = re.compile(_NUMBER, re.IGNORECASE)
WITH_UNIT = re.compile(rf"({_NUMBER}) ?([a-z]{{1,9}}|%)?", re.IGNORECASE)
_MARKS: dict[str | None, str] = {"point": ".", "comma": ","}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ODD_GROUP = re.compile(r"[., '](?!\d{3}(\D|$))")
_MISSING = re.compile(r"|nan|na|n/a|#.*|null|none|undefined|no data|-+|[-+]?inf\w*", re.IGNORECASE)
_NO_SIZE = "is not a size or a time. Correct it."
TWO_WAYS = "could be a fraction or thousands. Add `--decimal comma` or `--decimal point`."
SAMPLED_CELLS = 200


def _shown_mark(text: str) -> str | None:
    marks = re.findall(r"[.,]", text)
    if not marks or _EITHER.fullmatch(text):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark if the cells prove it, or else None. `1,234` alone proves nothing."""
    found = filter(None, map(WITH_UNIT.fullmatch, cells))
    marks = {_shown_mark(each[1]) for each in found} - {None}
    return marks.pop() if len(marks) == 1 else None


def _mark_by_size(cells: Iterable[str]) -> str | None:
    """Infer the decimal mark from magnitudes: next to 960, both 1.020 and 1,020 mean 1020."""
    found = [*filter(None, map(WITH_UNIT.fullmatch, cells))]
    marked = [each for each in found if _EITHER.fullmatch(each[1])]
    if not marked:
        return None
    least = min(marked, key=lambda each: int(each[1][:-4]))
    whole = [int(each[1]) for each in found if each[1].isdecimal() and each[2] == least[2]]
    is_next = 10 * int(least[1][:-4]) < max(whole, default=0) < 1000
    return ".,".replace(least[1][-4], "") if is_next else None


def _to_number(text: str, mark: str) -> float | None:
    whole, _, fraction = text.partition(mark)
    if not whole.isdecimal() and _ODD_GROUP.search(whole):
        return None
    try:
        return float(re.sub(r"[.,' ]", "", whole) + (f".{fraction}" if fraction else ""))
    except ValueError:
        return None


@dataclass(eq=False)
class RawCells:
    """One column's texts. `mark` gives the decimal mark where the column itself shows none."""

    name: str
    texts: Sequence[str]
    lines: Sequence[int]
    mark: Callable[[], str | None]
    hint: str | None = None  # `--decimal`: point or comma

    @cached_property
    def unit(self) -> str | None:
        """The unit written in the cells, if any. A unit of size is preferred to any other."""
        spread = self.texts[:: max(1, len(self.texts) // SAMPLED_CELLS)]
        texts = chain(spread, islice(filter(None, self.texts), SAMPLED_CELLS))
        units = [x[2] for x in map(WITH_UNIT.fullmatch, map(str.strip, texts)) if x and x[2]]
        return min(units, key=lambda unit: unit.lower() not in UNITS, default=None)

    def _mark(self, distinct: list[str], is_whole: bool) -> str:
        sample = distinct[:: max(1, len(distinct) // (10 * SAMPLED_CELLS))]
        mark = _MARKS.get(self.hint) or decimal_mark(sample) or _mark_by_size(sample) or self.mark()
        comma = next((text for text in distinct if "," in text), None)
        if mark is None and is_whole:
            return "." if comma else ","
        if mark is None and comma:
            raise self.error(comma, TWO_WAYS)
        return mark or "."

    def error(self, text: str, fault: str) -> ReadError:
        line = self.lines[self.texts.index(text)]
        return ReadError(f"{text[:40]!r} in {self.name!r} {fault}", line)

    def _value(self, text: str, mark: str, unit_of: Callable[[str], float | None]) -> float:
        found = WITH_UNIT.fullmatch(text.strip())
        number = _to_number(found[1], mark) if found else None
        unit = unit_of(found[2]) if found and found[2] else None if self.unit and number else 1
        if number is not None and unit:
            return number * unit
        is_last = text == self.texts[-1] and self.texts.index(text) == len(self.texts) - 1 > 0
        if _MISSING.fullmatch(text.strip()) or is_last:  # that line may have been cut short
            return np.nan
        raise self.error(text, _NO_SIZE)

    def read(self, is_whole: bool, unit_of: Callable[[str], float | None]) -> Array:
        """Return the numbers with the cells' own units applied, and NaN where one is missing.
        `is_whole` means that bare numbers are integers, so any mark is a thousands separator."""
        sample = [*self.texts[:: max(1, len(self.texts) // SAMPLED_CELLS)], self.texts[-1]]
        try:
            numbers = np.array(self.texts, float)
            if any("." in text for text in sample) and self._mark(sample, is_whole) != ".":
                raise ValueError
        except ValueError:
            distinct = [*dict.fromkeys(self.texts)]
            mark = self._mark(distinct, is_whole and not self.unit)
            known = {text: self._value(text, mark, unit_of) for text in distinct}
            numbers = np.fromiter(map(known.__getitem__, self.texts), float, len(self.texts))
        numbers[np.isinf(numbers)] = np.nan
        if (numbers < 0).any():
            raise self.error(self.texts[int(np.argmax(numbers < 0))], _NO_SIZE)
        return numbers
