"""The costly readings of one process: its tracer's table, and its smaps."""

import errno
import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from memwhy.probes import proc, runtimes, smaps
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.tracer import table
from memwhy.probes.tracer.events import Event, Kind
from memwhy.record.helpers.resolver import Interpreter, Resolver
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.image import Heap
from memwhy.record.processes.member import Member
from memwhy.store import records
from memwhy.store.ageing.spans import Shares
from memwhy.store.writer import Writer

LISTED_REGIONS = 12
IDLE_SMAPS_S = 120
# Reading smaps blocks a process's mmap calls, for at most this share of its time.
BLOCKED_SHARE, QUIET_REST_FACTOR = 0.01, 5
NOTABLE_BYTES, NOTABLE_SHARE = 256 << 10, 0.01
_MUSL = re.compile(r"/ld-musl-[^/]*$|musl/(lib/)?libc\.so$")
_LOADER = re.compile(r"/ld(64)?[-.][^/]*$")
_LIBC = re.compile(r"/libc[-.][^/]*$|/libmemwhy|/ld-musl-")
# These are worked out afresh from each smaps.
_CAUSES = {f"untraced:{c}" for c in ("static", "environment", "contained", "refused", "hidden")}
CUDA_DRIVER = re.compile(r"/libcuda\.so")


class Detail(NamedTuple):
    """Bytes, but for `mappings`."""

    pss: int
    private: int  # anonymous pages that only this process maps
    inherited: int  # anonymous pages that it still shares across a fork
    main_heap: int
    thread_heaps: int
    stacks: int
    shared_size: int  # shared memory that is mapped, touched or not
    shared_resident: int
    mappings: int
    anonymous_pss: int
    shared_pss: int
    largest: int  # the most that one anonymous mapping holds, the main heap aside
    low: int  # anonymous pages at the low addresses where a runtime may put its heap
    gpu_driver: int  # in mappings of the driver's device files
    gpu_pinned: int  # in anonymous shared mappings, which is how CUDA pins memory
    lazy_free: int


GAUGES = {"heap": Heap._fields, "detail": Detail._fields}


def _detail(found: smaps.Smaps) -> Detail:
    shared = [
        file
        for file in found.files.values()
        if file.is_shared_memory and not runtimes.is_own_heap(file.name)
    ]
    has_cuda = any(map(CUDA_DRIVER.search, found.libraries))
    files = found.files.values() if has_cuda else ()
    return Detail(
        pss=found.pss,
        private=found.anonymous_private,
        inherited=found.anonymous_shared,
        main_heap=found.anonymous_regions[smaps.MAIN_HEAP],
        thread_heaps=found.anonymous_regions[smaps.THREAD_HEAPS],
        stacks=found.anonymous_regions[smaps.STACKS],
        shared_size=sum(file.size_bytes for file in shared),
        shared_resident=sum(file.distinct_bytes for file in shared),
        mappings=found.count,
        anonymous_pss=found.anonymous_pss,
        shared_pss=sum(f.pss_bytes for f in found.files.values() if f.is_shared_memory),
        largest=found.largest_anonymous,
        low=found.low_anonymous,
        gpu_driver=sum(f.pss_bytes for f in files if f.name.startswith("/dev/nvidia")),
        gpu_pinned=sum(f.pss_bytes for f in files if f.name.startswith("/dev/zero")),
        lazy_free=found.lazy_free,
    )


def _lacks_tables_variable(member: Member) -> bool:
    """A process title may overwrite the variables, but then it takes LD_PRELOAD too."""
    names = member.environment.keys()
    return not member.image and "LD_PRELOAD" in names and "MEMWHY_TABLES" not in names


def _is_loading(member: Member, libraries: set[str]) -> bool:
    """The loader maps preloaded libraries first, so once libc is there, the tracer would be."""
    if any(map(_LIBC.search, libraries)):
        return False
    return any(map(_LOADER.search, libraries)) or not member.handle.is_static()


def _without_variables(member: Member) -> str:
    return "untraced:contained" if member.handle.has_own_mounts() else "untraced:environment"


def _why_untraced(member: Member, libraries: set[str]) -> str:
    if not any(map(_LOADER.search, libraries)):
        return "untraced:static"
    if "libmemwhy" not in member.environment.get("LD_PRELOAD", ""):
        return _without_variables(member)
    return "untraced:refused"


class Inspector:
    def __init__(
        self,
        writer: Writer,
        catalog: Catalog,
        resolver: Resolver,
        tables: str | None,
        now_ms: Callable[[], int],
    ) -> None:
        self._writer = writer
        self._catalog = catalog
        self._resolver = resolver
        self._tables = tables
        self._now_ms = now_ms
        self._library_sets: dict[frozenset[str], int] = {}

    def _reading(self, member: Member, gauge: str, values: tuple[int, ...]) -> None:
        member.write(partial(self._writer.reading, member.key, gauge, self._now_ms(), [*values]))

    def _shares(self, member: Member, gauge: str, shares: Shares) -> None:
        member.write(partial(self._writer.shares, member.key, gauge, self._now_ms(), shares))

    def note_header(self, member: Member) -> None:
        header = member.image.read_header() if member.image else None
        if not header or not member.image:
            return
        if header.python_version:
            member.info.python = member.image.table.string(header.python_version)
        for gap, is_open in (
            ("python-unsupported", header.python_state == table.PYTHON_UNSUPPORTED),
            ("foreign-malloc", header.foreign_malloc),
            ("samples-lost", header.lost_samples),
            ("sandboxed", header.is_filtered),
            ("stacks-lost", header.lost_stacks),
            ("sparse", header.is_thinned),
        ):
            if is_open:
                member.add_gap(gap)

    def note_no_table(self, member: Member, cause: int) -> None:
        member.add_gap(f"untraced:{errno.errorcode.get(cause, 'table')}")
        member.info.traced = False

    def note_window(self, member: Member, event: Event) -> None:
        member.has_window = True
        site = member.image.site_ids([event.extra]).get(event.extra) if member.image else None
        window = records.WindowRecord(
            key=member.key,
            time_ms=self._now_ms(),
            size_bytes=event.value,
            is_private=event.kind == Kind.PRIVATE_WINDOW,
            library=" ".join(re.split(r"[\n,]", proc.text(event.text))[0].split()),
            site=site,
        )
        member.write(partial(self._writer.fact, window, [site] if site else []))

    def read_sites(self, member: Member) -> None:
        snapshot = member.image.snapshot() if member.image else None
        if snapshot:
            self._reading(member, "heap", snapshot.heap)
            self._shares(member, "sites", snapshot.sites)
            if snapshot.makers:
                self._shares(member, "makers", snapshot.makers)

    def _regions(self, found: smaps.Smaps) -> Shares:
        regions = [
            (size, size, "anonymous", name) for name, size in found.anonymous_regions.items()
        ]
        files: dict[tuple[str, str], tuple[int, int]] = {}
        for file in found.files.values():
            # Segments that differ only in a number or a random part are one region.
            name = (
                re.sub(r"[0-9a-f]*\d[0-9a-f]*", "*", file.name)
                if file.is_shared_memory
                else file.name
            )
            key = ("shared" if file.is_shared_memory else "file", name)
            resident, size = files.get(key, (0, 0))
            files[key] = resident + file.distinct_bytes, size + file.size_bytes
        regions += [(*sizes, *key) for key, sizes in files.items()]
        # A process on a GPU has a score of large libraries, and each is worth knowing.
        count = LISTED_REGIONS * (4 if any(map(CUDA_DRIVER.search, found.libraries)) else 1)
        return {
            self._catalog.region(f"{kind}-region", name): (resident, size)
            for resident, size, kind, name in sorted(regions, reverse=True)[:count]
        }

    def _note_tracing(self, member: Member, found: smaps.Smaps) -> None:
        """Only while smaps are fresh: what is asked of a process that has ended proves nothing."""
        if not self._tables or _is_loading(member, found.libraries):
            return
        info = member.info
        info.gaps = [gap for gap in info.gaps if gap not in _CAUSES]
        if any(map(_MUSL.search, found.libraries)):
            member.add_gap("untraced:musl")
        elif not any("/libmemwhy" in path for path in found.libraries):
            member.add_gap(_why_untraced(member, found.libraries))
        elif _lacks_tables_variable(member):
            member.add_gap(_without_variables(member))
        elif member.environment.get("MEMWHY_TABLES", self._tables) != self._tables:
            member.add_gap("untraced:nested")
        elif not member.image and member.handle.lacks(self._tables):
            member.add_gap("untraced:hidden")
        info.traced = not any(gap.startswith("untraced:") for gap in info.gaps)

    def _note_libraries(self, member: Member, found: smaps.Smaps) -> None:
        info = member.info
        paths = frozenset(path for path in found.libraries if "/libmemwhy" not in path)
        if member.is_kept:
            if paths not in self._library_sets:
                self._library_sets[paths] = id_ = len(self._library_sets) + 1
                self._writer.fact(records.LibrariesRecord(id=id_, paths=sorted(paths)))
            info.libraries = self._library_sets[paths]

    def note_program(self, member: Member) -> None:
        """What a later comparison needs. Only processes that are kept are worth the cost."""
        if member.smaps:
            self._note_libraries(member, member.smaps)
        if path := member.interpreter:
            libraries = member.smaps.libraries if member.smaps else ()
            names = " ".join([member.info.executable, *libraries])
            named = re.search(r"python(\d\.\d+)[dmt]*(?:\.so\S*)?(?: |$)", names)
            version = member.info.python or (named[1] if named else None)
            folders = member.environment.get("PYTHONPATH", "").split(":")
            extra = tuple(folder for folder in folders if os.path.isabs(folder))
            member.info.interpreter = path
            self._resolver.ask_about_interpreter(Interpreter(path, version, extra))

    def _has_changed(self, member: Member, now_s: float) -> bool:
        """Each page that a process gains, loses or copies shows in its RSS or its faults."""
        last_s, faults, rss_bytes = member.swept
        if not member.smaps or not member.memory or now_s - last_s > IDLE_SMAPS_S:
            return True
        rest_s = member.smaps_cost_s / BLOCKED_SHARE
        if now_s - last_s < rest_s:
            return False
        notable_bytes = max(NOTABLE_BYTES, NOTABLE_SHARE * member.smaps.pss)
        if member.has_new_kin or abs(member.memory.rss - rss_bytes) > notable_bytes:
            return True
        is_family = member.smaps.anonymous_shared > notable_bytes
        has_faulted = (member.stat.faults - faults) * PAGE_BYTES > notable_bytes
        # What other processes do changes its share of their common pages, so look now and then.
        age_s = now_s - member.info.start_ms / 1000
        return (is_family and has_faulted) or now_s - last_s > max(
            age_s / 2, rest_s * QUIET_REST_FACTOR
        )

    def read_smaps(self, member: Member, read_ahead: bytes | None = None) -> bool:
        """Returns whether they were read afresh."""
        now_s = self._now_ms() / 1000
        is_fresh = self._has_changed(member, now_s)
        if is_fresh:
            before_s = time.process_time()
            data = read_ahead or proc.read_smaps(member.handle.folder)
            member.smaps_cost_s = time.process_time() - before_s
            found = smaps.parse(data or b"", os.fsencode(self._tables or "") or None)
            if not found.count:
                if data is None and member.handle.memory():
                    member.add_gap("denied")
                return False
            rss_bytes = member.memory.rss if member.memory else 0
            member.smaps, member.swept = found, (now_s, member.stat.faults, rss_bytes)
            if member.image and os.path.basename(member.image.table.path) not in found.tables:
                member.drop_image()  # it has called exec
            self._note_tracing(member, found)
            self._note_libraries(member, found)
            self._reading(member, "detail", _detail(found))
            self._shares(member, "regions", self._regions(found))
        return is_fresh
