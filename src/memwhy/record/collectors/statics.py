"""Measures large static variables, such as Fortran's module arrays and common blocks.

No call allocates them, so the tracer cannot see them. They are found in each library's ELF symbols.
Each is recorded as an allocation site with one frame, at the variable's own address, which is then
resolved to a name like any other frame.
"""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from memwhy.probes.code import origins
from memwhy.probes.elf import Elf
from memwhy.probes.pagemap import Pagemap
from memwhy.probes.tracer import table
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.catalog import CatalogSite
from memwhy.record.processes.image import TracedImage
from memwhy.record.processes.tracked_process import TrackedProcess

# Smaller variables are ignored, and so is one with under half of this resident.
LEAST_BYTES = 2 << 20
MOST_IN_A_FILE = 16
NAME = "static variable"


@dataclass
class _StaticRanges:
    """The files that have been searched for one process, and each variable's address and size."""

    files: set[str] = field(default_factory=set)
    ranges: dict[CatalogSite, tuple[int, int]] = field(default_factory=dict)


class Statics(Collector):
    """Finds the variables of each traced process, and keeps their resident sizes up to date."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._variables: dict[str, list[tuple[int, int]]] = {}  # by file
        self._by_image: WeakKeyDictionary[TracedImage, _StaticRanges] = WeakKeyDictionary()

    def _variables_in(self, path: str) -> list[tuple[int, int]]:
        """Return the address and size of a file's largest variables. The interpreter and the
        system's runtime libraries are not searched."""
        if path not in self._variables:
            is_job_code = origins.of_binary(path) not in (origins.INTERPRETER, origins.RUNTIME)
            found = Elf(path).variables(LEAST_BYTES) if is_job_code else []
            self._variables[path] = sorted(found, key=lambda each: -each[1])[:MOST_IN_A_FILE]
        return self._variables[path]

    def note_smaps(self, process: TrackedProcess) -> None:
        if not (process.image and process.smaps):
            return
        found, catalog = (
            self._by_image.setdefault(process.image, _StaticRanges()),
            self.context.catalog,
        )
        for path in filter(self._variables_in, process.smaps.libraries - found.files):
            bias = Elf(path).bias_in(process.handle.folder, path)
            for address, size_bytes in self._variables[path] if bias is not None else ():
                frame = catalog.frame_id(table.TableFrame(path, address), process.info.pid)
                site = catalog.site("mapping", (frame,), ())
                site.name, site.block_bytes = NAME, size_bytes
                found.ranges[site] = (bias or 0) + address, size_bytes
        found.files |= process.smaps.libraries
        self.visit(process)

    def visit(self, process: TrackedProcess) -> None:
        found = self._by_image.get(process.image) if process.image else None
        if not (process.image and found and found.ranges):
            return
        has_forked = bool(process.image.header and process.image.header.has_forked)
        with suppress(OSError), closing(Pagemap(process.handle.folder, has_forked)) as pages:
            for site, (address, size_bytes) in found.ranges.items():
                resident_bytes = pages.resident_bytes(address, size_bytes, is_shared=False)
                if resident_bytes >= LEAST_BYTES / 2:
                    process.image.statics[site] = resident_bytes, size_bytes
