"""Measures large static variables, such as Fortran's module arrays and common blocks.

No call allocates them, so the tracer cannot see them. Each is given a site with one frame, at its
own address, and the resolver names that as it does any other.
"""

from contextlib import closing, suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from memwhy.probes.code import origins
from memwhy.probes.elf import Elf
from memwhy.probes.pagemap import Pagemap
from memwhy.probes.tracer import table
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.catalog import Site
from memwhy.record.processes.image import Image
from memwhy.record.processes.member import Member

LEAST_BYTES = 2 << 20
MOST_IN_A_FILE = 16
NAME = "static variable"


@dataclass
class _Found:
    files: set[str] = field(default_factory=set)
    ranges: dict[Site, tuple[int, int]] = field(default_factory=dict)


class Statics(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._variables: dict[str, list[tuple[int, int]]] = {}  # by file
        self._found: WeakKeyDictionary[Image, _Found] = WeakKeyDictionary()

    def _variables_in(self, path: str) -> list[tuple[int, int]]:
        if path not in self._variables:
            is_jobs = origins.of_binary(path) not in (origins.INTERPRETER, origins.RUNTIME)
            found = Elf(path).variables(LEAST_BYTES) if is_jobs else []
            self._variables[path] = sorted(found, key=lambda each: -each[1])[:MOST_IN_A_FILE]
        return self._variables[path]

    def note_smaps(self, member: Member) -> None:
        if not (member.image and member.smaps):
            return
        found, catalog = self._found.setdefault(member.image, _Found()), self.context.catalog
        for path in filter(self._variables_in, member.smaps.libraries - found.files):
            bias = Elf(path).bias_in(member.handle.folder, path)
            for address, size_bytes in self._variables[path] if bias is not None else ():
                frame = catalog.frame_id(table.Frame(path, address), member.info.pid)
                site = catalog.site("mapping", (frame,), ())
                site.name, site.block_bytes = NAME, size_bytes
                found.ranges[site] = (bias or 0) + address, size_bytes
        found.files |= member.smaps.libraries
        self.visit(member)

    def visit(self, member: Member) -> None:
        found = self._found.get(member.image) if member.image else None
        if not (member.image and found and found.ranges):
            return
        has_forked = bool(member.image.header and member.image.header.has_forked)
        with suppress(OSError), closing(Pagemap(member.handle.folder, has_forked)) as pages:
            for site, (address, size_bytes) in found.ranges.items():
                resident_bytes = pages.resident_bytes(address, size_bytes, is_shared=False)
                if resident_bytes >= LEAST_BYTES / 2:
                    member.image.statics[site] = resident_bytes, size_bytes
