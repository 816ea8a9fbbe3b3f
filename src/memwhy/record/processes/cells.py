"""Names the notebook cells that stack frames are in, and reads their source.

A cell's file does not exist on disk. Only the IPython kernel has its text and its number, so they
are read from the kernel process's memory.
"""

import functools
import re
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.holders.sources.process import LiveProcess, Opener
from memwhy.probes.code import origins
from memwhy.probes.code.sources import shown_python_line
from memwhy.store import records

if TYPE_CHECKING:
    from memwhy.holders.objects.python.layouts import Python

# ipykernel names a cell for a hash of its text, and plain IPython for its number too.
_CELL = re.compile(r"/ipykernel_\d+/(?P<hash>\d+)\.py$|^<ipython-input-(?P<number>\d+)-\w+>$")
# The attributes that lead from IPython's module to its dict of cell numbers.
_PATH_TO_NUMBERS = ("InteractiveShell", "_instance", "compile", "_filename_map")
MAX_READ_CHARS = 2048


class _Kernel(NamedTuple):
    """Where one IPython kernel keeps its cells."""

    python: "Python"
    lines: int  # the address of `linecache.cache`
    numbers: int  # the address of IPython's dict from each cell's file to its number


def _find_kernel(memory: Memory) -> _Kernel:
    # Only a notebook's recorder pays for these imports.
    from memwhy.holders.objects.python.roots import roots_of

    roots = roots_of(memory)
    objects = roots.objects
    shell = roots.module("IPython.core.interactiveshell")
    lines = objects.attribute(roots.module("linecache"), "cache")
    numbers = functools.reduce(objects.attribute, _PATH_TO_NUMBERS, shell)
    return _Kernel(objects.python, lines, numbers)


class NotebookCells:
    """Reads cells, if `may_read` allows reading the job's memory. `opener` opens a pid's memory
    where this process may not."""

    def __init__(self, may_read: bool, opener: Opener | None) -> None:
        self._may_read, self._opener = may_read, opener
        self._kernels: dict[int, _Kernel] = {}
        self._titles: dict[str, str] = {}

    def _read(self, pid: int, file: str) -> tuple[int | None, list[str]]:
        """Return the cell's number and its lines. Raise `Unreadable` if the kernel cannot be
        read."""
        from memwhy.holders.objects.python.objects import Objects

        with closing(LiveProcess.open(pid, opener=self._opener)) as memory:
            memory.refresh()
            kernel = self._kernels[pid] = self._kernels.get(pid) or _find_kernel(memory)
            objects = Objects(memory, kernel.python)
            # An entry of the cache is a size, a time, the lines and a name.
            lines = sum(map(objects.items, objects.items(objects.lookup(kernel.lines, file))), ())
            texts = [(objects.text(line, MAX_READ_CHARS) or "").rstrip("\n") for line in lines]
            return objects.natural(objects.lookup(kernel.numbers, file)), texts

    def text_of(self, pid: int, file: str) -> str:
        """Return a cell's source, or an empty string if the file is no cell or cannot be read."""
        with suppress(Unreadable):
            if self._may_read and _CELL.search(file):
                return "\n".join(self._read(pid, file)[1])
        return ""

    def named(self, frame: records.FrameRecord, pid: int) -> records.FrameRecord:
        """Return a cell's frame with IPython's title for the cell, and the text of its line. Any
        other frame is returned unchanged."""
        if not (cell := _CELL.search(frame.file)):
            return frame
        number, text = None, None
        with suppress(Unreadable):
            if self._may_read:
                number, lines = self._read(pid, frame.file)
                text = shown_python_line(lines, frame.line or 0)
        shown_number = cell["number"] or number
        title = (
            f"Cell In[{shown_number}]" if shown_number is not None else f"Cell (id {cell['hash']})"
        )
        title = self._titles.setdefault(frame.file, title)
        return msgspec.structs.replace(frame, file=title, origin=origins.USER, source=text)
