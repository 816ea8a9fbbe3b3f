"""The series as CSV."""

import csv
import io

from memwhy.diagnose.accounting.job import Job
from memwhy.model.report import Report
from memwhy.render.exports.series import NUMBERS, TEXTS, rows_of, time_column
from memwhy.render.mask import NoMask
from memwhy.render.text import printable


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, and may split cells at semicolons."""
    parts = printable(text).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(tuple("=+-@")) + part for part in parts)


def is_own(path: str) -> bool:
    headings = ",".join([*TEXTS, *NUMBERS]).encode() + b"\n"
    with open(path, "rb") as file:
        return file.readline(2 * len(headings)).partition(b",")[2] == headings


def export(job: Job, report: Report, mask: NoMask) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([time_column(job), *TEXTS, *NUMBERS])
    inert: dict[str, str] = {}
    for row in rows_of(job, mask):
        writer.writerow(
            inert.get(cell) or inert.setdefault(cell, _inert(cell))
            if isinstance(cell, str)
            else cell
            for cell in row
        )
    return text.getvalue().encode()
