"""Source lines, copied while the job runs so that the report can show them anywhere."""

import linecache
import os
from itertools import islice

from memwhy.masking.secrets import mask_text

MAX_FILE_BYTES = 4 << 20
MAX_LINE_CHARS = 200
MOST_CACHED_FILES = 8


def shown_line(line: str) -> str | None:
    return mask_text(line.strip()[: 8 * MAX_LINE_CHARS])[:MAX_LINE_CHARS] or None


def source_line(path: str, number: int) -> str | None:
    if len(linecache.cache) > MOST_CACHED_FILES:
        linecache.clearcache()
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE_BYTES:
            return None
        if line := linecache.getline(path, number):
            return shown_line(line)
        # A compiler, unlike Python, takes a file in any encoding without being told which.
        with open(path, encoding="utf-8", errors="replace") as file:
            return shown_line("".join(islice(file, max(0, number - 1), number)))
    except OSError:
        return None
