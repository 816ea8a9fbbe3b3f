"""Takes snapshots of a traced test's live memory by line, while it waits between two steps.

They come straight from the tracer's table of samples, which is shared memory. The recording would
be too coarse to show a leak of a few bytes a repetition.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from memwhy.model.sites import Frame, Site
from memwhy.probes.code import origins
from memwhy.probes.code.program import PythonProgram
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.tracer import table
from memwhy.pytest_plugin.steps import StepSnapshot

_HELD_KINDS = ("block", "object", "mapping", "shared", "pool")
# The files of pytest and of this plugin.
_RUNNER = re.compile(r"/(_pytest|pluggy|memwhy/pytest_plugin)/|/memwhy/_marks\.py|/pytest/__main")

# A line of the user's code, or None for allocations whose stack has no such line.
Line = Frame | None


def _table_path(pid: int) -> str | None:
    """Return the path of the tracer's table, from the process's mappings."""
    paths = (line.partition(" /")[2] for line in Path(f"/proc/{pid}/maps").read_text().split("\n"))
    names = ((path, table.parse_name(os.path.basename(path))) for path in paths)
    return next((f"/{path}" for path, name in names if name and name[0] == pid), None)


class TableReader:
    """Reads the table of the process `pid`. Raises OSError if it has no table, or has gone."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.path = _table_path(pid) or ""
        self._table = table.TracerTable(self.path)
        self._program = PythonProgram(table.created_wall_ns(self.path))
        self._frames: dict[int, Frame] = {}
        self._sites: dict[int, Site | None] = {}

    def close(self) -> None:
        self._table.close()

    def _frame(self, number: int) -> Frame:
        if number not in self._frames:
            found = self._table.frame(number) or table.TableFrame("?")
            is_runners = _RUNNER.search(found.file)
            origin = origins.PACKAGE if is_runners else origins.of_python_file(found.file)
            shown = self._program.shown(found)
            self._frames[number] = Frame(
                shown.function, shown.file, found.line, origin=origin, source=shown.source
            )
        return self._frames[number]

    def _site(self, entry: table.TableSite) -> Site | None:
        """Return the site of a table entry, or None if it is pytest's own.

        pytest keeps a little of each repetition too, which is not the test's leak.
        """
        stack = tuple(map(self._frame, (self._table.stack(entry) or ((), ()))[1]))
        files = (frame.file or "" for frame in stack)
        name = self._program.type_name(self._table.string(entry.type_name), files) or None
        site = Site(entry.kind, stack, name=name, block_bytes=entry.block_bytes or None)
        inner = next((frame for frame in stack if frame.origin != origins.STANDARD), None)
        return None if not site.caller and inner and _RUNNER.search(inner.file or "") else site

    def _resident_bytes(self) -> tuple[int, int]:
        """Return the process's RSS, and the part of it that is in files or shared memory."""
        pages = Path(f"/proc/{self._pid}/statm").read_text().split()
        return int(pages[1]) * PAGE_BYTES, int(pages[2]) * PAGE_BYTES

    def rss_bytes(self) -> int:
        """Return the process's RSS as a recording counts it, without the tracer's own memory."""
        header = self._table.header()
        return self._resident_bytes()[0] - (header.own_bytes if header else 0)

    def snapshot(self) -> StepSnapshot[Line]:
        """Return the live samples of each line, and the private RSS, as they are now."""
        header = self._table.header()
        if header is None or header.lost_samples:
            raise OSError("the tracer's table is damaged or full")
        for entry in self._table.sites(self._table.raw_sites(header), header):
            if entry.hash not in self._sites and entry.kind in _HELD_KINDS:
                self._sites[entry.hash] = self._site(entry)
        lines: dict[Line, dict[Hashable, tuple[int, int]]] = defaultdict(dict)
        for sample in self._table.live_samples():
            if site := self._sites.get(sample.site_hash):
                key = sample.address, sample.born_s
                lines[site.caller][key] = sample.weight_bytes, sample.size_bytes
        rss_bytes, mapped_bytes = self._resident_bytes()
        return StepSnapshot(lines, rss_bytes - mapped_bytes)

    def site_of(self, line: Line) -> Site | None:
        """Return the line's latest site, whose stack has Python frames alone."""
        return next((s for s in reversed(self._sites.values()) if s and s.caller == line), None)
