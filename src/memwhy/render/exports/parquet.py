"""The series as Parquet."""

import io
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from memwhy.comparison.side import Side
from memwhy.render.exports.series import NUMBERS, TEXTS, rows_of, time_column

ROWS_PER_GROUP = 1 << 17


def export(side: Side) -> bytes:
    types = {time_column(side): pa.float64()} | dict.fromkeys(TEXTS, pa.string())
    schema = pa.schema(types | dict.fromkeys(NUMBERS, pa.int64()))
    rows = rows_of(side)
    with pq.ParquetWriter(file := io.BytesIO(), schema, compression="zstd") as writer:
        while group := list(islice(rows, ROWS_PER_GROUP)):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))
    return file.getvalue()
