"""Source lines, copied while the job runs so that the report can show them anywhere."""

import functools
import os
import stat

from memwhy.masking.secrets import mask_text

MAX_FILE_BYTES = 4 << 20
MAX_LINE_CHARS = 200


@functools.lru_cache(maxsize=8)
def _lines(path: str) -> list[bytes]:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            return []
        with open(path, "rb") as file:
            return file.read().splitlines()
    except OSError:
        return []


def source_line(path: str, number: int) -> str | None:
    line = b"".join(_lines(path)[number - 1 : number]).decode("utf-8-sig", "replace").strip()
    return mask_text(line[: 8 * MAX_LINE_CHARS])[:MAX_LINE_CHARS] or None
