"""Exports the processes' memory samples as Parquet."""

import io
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from memwhy.diagnose.accounting.job import Job
from memwhy.model.report import Report
from memwhy.render.exports.series import NUMBER_COLUMNS, TEXT_COLUMNS, rows_of, time_column
from memwhy.render.mask import AnyMask

ROWS_PER_GROUP = 1 << 17


def is_own(path: str) -> bool:
    """True if the file has this export's main columns."""
    try:
        return {*TEXT_COLUMNS, *NUMBER_COLUMNS[:3]} <= set(pq.read_schema(path).names)
    except pa.ArrowException:
        return False


def export(job: Job, report: Report, mask: AnyMask) -> bytes:
    types = {time_column(job): pa.float64()} | dict.fromkeys(TEXT_COLUMNS, pa.string())
    schema = pa.schema(types | dict.fromkeys(NUMBER_COLUMNS, pa.int64()))
    rows = rows_of(job, mask)
    with pq.ParquetWriter(file := io.BytesIO(), schema, compression="zstd") as writer:
        while group := list(islice(rows, ROWS_PER_GROUP)):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))
    return file.getvalue()
