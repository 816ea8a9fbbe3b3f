"""Columns of numbers, whose decimal mark may be a point or a comma, and which may have units."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.unclear import Unclear

_NUMBER = r"[-+]?(?:\d[\d.,' ]{0,40}?|[.,]\d{1,30})(?:e[-+]?\d{1,2})?"
_PLAIN = re.compile(_NUMBER, re.IGNORECASE)
WITH_UNIT = re.compile(rf"({_NUMBER}) ?([a-z]{{1,9}}|%)?", re.IGNORECASE)
_MARKS: dict[str | None, str] = {"point": ".", "comma": ","}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ODD_GROUP = re.compile(r"[., '](?!\d{3}(\D|$))")
_MISSING = re.compile(r"|nan|na|n/a|#.*|null|none|undefined|no data|-+|[-+]?inf\w*", re.IGNORECASE)
SAMPLED_CELLS = 200


def is_number(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text))


def _shown_mark(text: str) -> str | None:
    marks = re.findall(r"[.,]", text)
    if not marks or _EITHER.fullmatch(text):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these cells show beyond doubt. `1,234` alone shows none."""
    found = filter(None, map(WITH_UNIT.fullmatch, cells))
    marks = {_shown_mark(each[1]) for each in found} - {None}
    return marks.pop() if len(marks) == 1 else None


def _mark_by_size(cells: Iterable[str]) -> str | None:
    """Beside 960, in the same unit, 1.020 is a thousand and twenty, and so is 1,020."""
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
class Cells:
    """One column's texts. `mark` gives the decimal mark where the column itself shows none."""

    name: str
    texts: Sequence[str]
    lines: Sequence[int]
    mark: Callable[[], str | None]
    told: str | None = None  # point or comma

    def _mark(self, distinct: list[str], is_whole: bool) -> str:
        sample = distinct[:: max(1, len(distinct) // (10 * SAMPLED_CELLS))]
        mark = _MARKS.get(self.told) or decimal_mark(sample) or _mark_by_size(sample) or self.mark()
        comma = next((text for text in distinct if "," in text), None)
        if mark is None and is_whole:
            return "." if comma else ","
        if mark is None and comma:
            raise self.two_ways(comma)
        return mark or "."

    def two_ways(self, text: str) -> Unclear:
        return Unclear(
            f"{text!r} in {self.name!r} could have a decimal mark or a thousands separator. Add "
            "`--decimal comma` or `--decimal point`.",
            self.lines[self.texts.index(text)],
        )

    def _refuse(self, text: str) -> Unclear:
        return Unclear(
            f"{text[:40]!r} in {self.name!r} is not a size or a time. Correct it.",
            self.lines[self.texts.index(text)],
        )

    def _plain(self, is_whole: bool, unit: str) -> Array | None:
        """Nearly every long column is one that numpy can read at once, less its one unit."""
        texts = "\n".join([*self.texts, ""]).split(f"{unit}\n")[:-1] if unit else self.texts
        if len(texts) != len(self.texts):
            return None
        try:
            numbers = np.array(texts, float)
        except ValueError:
            return None
        sample = [*self.texts[:: max(1, len(texts) // SAMPLED_CELLS)], self.texts[-1]]
        if any("." in text for text in sample) and self._mark(sample, is_whole) != ".":
            return None
        return np.where(np.isinf(numbers), np.nan, numbers)

    def read(self, is_whole: bool, unit_of: Callable[[str], float | None]) -> tuple[Array, bool]:
        """NaN where one is missing. Returns also whether the cells have units, which are applied.

        `is_whole` says that the numbers have no fractions, so that any mark parts thousands.
        """
        first = WITH_UNIT.fullmatch(self.texts[0])
        suffix = first[2] if first and first[2] and unit_of(first[2]) else ""
        numbers, has_units = self._plain(is_whole and not suffix, suffix), bool(suffix)
        if numbers is not None:
            numbers *= (suffix and unit_of(suffix)) or 1
        else:
            distinct = [*dict.fromkeys(self.texts)]
            parts = {text: WITH_UNIT.fullmatch(text.strip()) for text in distinct}
            has_units = any(found and found[2] for found in parts.values())
            mark, known = self._mark(distinct, is_whole and not has_units), {}
            for text, found in parts.items():
                number = _to_number(found[1], mark) if found else None
                unit = (
                    unit_of(found[2]) if found and found[2] else None if has_units and number else 1
                )
                if number is not None and unit:
                    known[text] = number * unit
                elif (
                    _MISSING.fullmatch(text.strip())
                    or self.texts.index(text) == len(self.texts) - 1 > 0
                ):
                    known[text] = np.nan  # the last line may have been cut short
                else:
                    raise self._refuse(text)
            numbers = np.fromiter(map(known.__getitem__, self.texts), float, len(self.texts))
        if (numbers < 0).any():
            raise self._refuse(self.texts[int(np.argmax(numbers < 0))])
        return numbers, has_units
