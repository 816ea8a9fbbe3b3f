"""Follows the marks file, to which the job appends a line at the end of each step of its work."""

import os
import re
from collections import Counter
from contextlib import suppress

from memwhy.masking.secrets import has_secret, mask_and_cut

READ_BYTES = 1 << 18
MAX_NAME_CHARS = 200
# A kind is a writer and a name without its digits. Beyond this many, the rarer half is dropped.
MAX_KINDS = 4096
RECENT_NAMES = 64


class Marks:
    """Counts steps. Several ranks may mark the same step, and a job may mark several kinds of step,
    so the count is that of the most frequent kind from any one writer."""

    def __init__(self, path: str) -> None:
        self.steps = 0
        self._path = path
        self._offset = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._recent: dict[str, None] = {}

    def _is_repeat(self, line: str) -> bool:
        """Whether a numbered line such as "round 3" has come before. It is then another rank's, and
        not another step."""
        is_repeat = line in self._recent and any(map(str.isdigit, line))
        self._recent[line] = None
        if len(self._recent) > RECENT_NAMES:
            del self._recent[next(iter(self._recent))]
        return is_repeat

    def _count(self, line: str) -> str | None:
        """Count a line, and return its name if it is a new step."""
        name, _, writer = line.partition("\tpid=")
        if not writer and self._is_repeat(name):
            return None
        kind = (writer, re.sub(r"\d+", "", name))
        if kind not in self._counts and len(self._counts) >= MAX_KINDS:
            self._counts = Counter(dict(self._counts.most_common(MAX_KINDS // 2)))
        self._counts[kind] += 1
        if self._counts[kind] <= self.steps:
            return None
        self.steps += 1
        return name

    def move_to(self, path: str) -> None:
        """Follow the copy of the file at `path` from now on."""
        self._path = path

    def empty_if_over(self, most_bytes: int) -> None:
        """Truncate the file once it is larger than this. A service may append a line at each
        request, for months."""
        if self._offset > most_bytes:
            with suppress(OSError):
                if os.path.getsize(self._path) == self._offset:  # all have been counted
                    os.truncate(self._path, 0)
                    self._offset = 0

    def read_new(self, most_names: int) -> list[str]:
        """Count the lines that are new, and return the masked names of at most `most_names`
        steps."""
        try:
            if os.stat(self._path).st_size == self._offset:
                return []
            with open(self._path, "rb") as file:
                # The job may write with > instead of >>.
                file.seek(self._offset if os.fstat(file.fileno()).st_size > self._offset else 0)
                start, data = file.tell(), file.read(READ_BYTES)
        except OSError:
            return []
        whole = data[: data.rfind(b"\n") + 1 or (READ_BYTES if len(data) == READ_BYTES else 0)]
        self._offset = start + len(whole)
        lines = (line.strip() for line in whole.decode("utf-8-sig", "replace").split("\n"))
        names = [name for line in lines if line and (name := self._count(line))]
        self._erase_secrets(start, whole)
        return [mask_and_cut(name, MAX_NAME_CHARS) for name in names[:most_names]]

    def _erase_secrets(self, start: int, lines: bytes) -> None:
        """Overwrite these lines with spaces if they hold a secret. The file is part of the
        recording, and a job that writes to it directly masks nothing. The lines have been counted,
        and writers append beyond them."""
        if not has_secret(lines.decode("latin-1")):
            return
        with suppress(OSError), open(self._path, "r+b") as file:
            file.seek(start)
            if file.read(len(lines)) == lines:
                file.seek(start)
                file.write(re.sub(rb"[^\n]", b" ", lines))
