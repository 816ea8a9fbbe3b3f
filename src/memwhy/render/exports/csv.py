"""Exports the processes' memory samples as CSV."""

import csv
import io

from memwhy.diagnose.accounting.job import Job
from memwhy.model.report import Report
from memwhy.render.exports.series import NUMBER_COLUMNS, TEXT_COLUMNS, rows_of, time_column
from memwhy.render.mask import AnyMask
from memwhy.render.text import printable


def _without_formulas(text: str) -> str:
    """Return the text with a quote before anything that a spreadsheet would run as a formula.

    Some spreadsheets split cells at semicolons, so each piece between those is checked.
    """
    return ";".join(
        f"'{piece}" if piece.lstrip(' "').startswith(tuple("=+-@")) else piece
        for piece in printable(text).split(";")
    )


def is_own(path: str) -> bool:
    """True if the file starts with this export's header."""
    headings = ",".join([*TEXT_COLUMNS, *NUMBER_COLUMNS]).encode() + b"\n"
    with open(path, "rb") as file:
        return file.readline(2 * len(headings)).partition(b",")[2] == headings


def export(job: Job, report: Report, mask: AnyMask) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([time_column(job), *TEXT_COLUMNS, *NUMBER_COLUMNS])
    escaped_cache: dict[str, str] = {}
    for row in rows_of(job, mask):
        writer.writerow(
            escaped_cache.get(cell) or escaped_cache.setdefault(cell, _without_formulas(cell))
            if isinstance(cell, str)
            else cell
            for cell in row
        )
    return text.getvalue().encode()
