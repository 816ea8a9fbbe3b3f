"""The series as CSV."""

import csv
import io

from memwhy.comparison.side import Side
from memwhy.render.exports.series import NUMBERS, TEXTS, rows_of, time_column
from memwhy.render.text import printable


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and may split cells at semicolons."""
    parts = printable(text).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(tuple("=+-@")) + part for part in parts)


def export(side: Side) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([time_column(side), *TEXTS, *NUMBERS])
    inert: dict[str, str] = {}
    for row in rows_of(side):
        writer.writerow(
            inert.get(cell) or inert.setdefault(cell, _inert(cell))
            if isinstance(cell, str)
            else cell
            for cell in row
        )
    return text.getvalue().encode()
