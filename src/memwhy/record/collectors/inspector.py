"""Takes the two costly readings of a process: its tracer's table of allocation sites, and its
smaps.

From them it also works out the process's *gaps*: codes for what cannot be recorded, such as the
reason why the tracer is not loaded.
"""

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
from memwhy.probes.tracer.events import EventKind, TracerEvent
from memwhy.record.helpers.resolver import Interpreter, Resolver
from memwhy.record.processes.catalog import Catalog
from memwhy.record.processes.image import SampledTotals
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records
from memwhy.store.ageing.spans import Shares
from memwhy.store.writer import Writer

# A reading lists this many of the largest regions. A process on a GPU has a score of large
# libraries, each worth knowing, so it gets the larger number.
LISTED_REGIONS, LISTED_GPU_REGIONS = 12, 48
# smaps are read at least this often, even if nothing seems to have changed.
IDLE_SMAPS_S = 120
# Reading smaps blocks a process's mmap calls, for at most this share of its time. A process that
# has not changed gets a pause that is longer by this factor.
BLOCKED_SHARE, QUIET_REST_FACTOR = 0.01, 5
# A change in RSS must exceed both of these to call for new smaps.
NOTABLE_BYTES, NOTABLE_SHARE = 256 << 10, 0.01
_MUSL = re.compile(r"/ld-musl-[^/]*$|musl/(lib/)?libc\.so$")
_LOADER = re.compile(r"/ld(64)?[-.][^/]*$")
_LIBC = re.compile(r"/libc[-.][^/]*$|/libmemwhy|/ld-musl-")
# These gaps are worked out again from each smaps.
_UNTRACED_GAPS = {
    f"untraced:{c}" for c in ("static", "environment", "contained", "refused", "hidden")
}
CUDA_DRIVER = re.compile(r"/libcuda\.so")


class SmapsTotals(NamedTuple):
    """The totals that are recorded from one smaps. All are bytes, except the count of
    `mappings`."""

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


GAUGES = {"heap": SampledTotals._fields, "detail": SmapsTotals._fields}


def _smaps_totals(parsed: smaps.Smaps) -> SmapsTotals:
    shared = [
        file
        for file in parsed.files.values()
        if file.is_shared_memory and not runtimes.is_own_heap(file.name)
    ]
    has_cuda = any(map(CUDA_DRIVER.search, parsed.libraries))
    files = parsed.files.values() if has_cuda else ()
    return SmapsTotals(
        pss=parsed.pss,
        private=parsed.anonymous_private,
        inherited=parsed.anonymous_shared,
        main_heap=parsed.anonymous_regions[smaps.MAIN_HEAP],
        thread_heaps=parsed.anonymous_regions[smaps.THREAD_HEAPS],
        stacks=parsed.anonymous_regions[smaps.STACKS],
        shared_size=sum(file.size_bytes for file in shared),
        shared_resident=sum(file.distinct_bytes for file in shared),
        mappings=parsed.count,
        anonymous_pss=parsed.anonymous_pss,
        shared_pss=sum(f.pss_bytes for f in parsed.files.values() if f.is_shared_memory),
        largest=parsed.largest_anonymous,
        low=parsed.low_anonymous,
        gpu_driver=sum(f.pss_bytes for f in files if f.name.startswith("/dev/nvidia")),
        gpu_pinned=sum(f.pss_bytes for f in files if f.name.startswith("/dev/zero")),
        lazy_free=parsed.lazy_free,
    )


def _lacks_tables_variable(process: TrackedProcess) -> bool:
    """Whether MEMWHY_TABLES was removed from the environment. A process title may overwrite the
    variables, but then LD_PRELOAD is gone too."""
    names = process.environment.keys()
    return not process.image and "LD_PRELOAD" in names and "MEMWHY_TABLES" not in names


def _is_loading(process: TrackedProcess, libraries: set[str]) -> bool:
    """Whether the dynamic loader may not have mapped the tracer yet. It maps preloaded libraries
    first, so once libc is there, the tracer would be."""
    if any(map(_LIBC.search, libraries)):
        return False
    return any(map(_LOADER.search, libraries)) or not process.handle.is_static()


def _missing_variables_gap(process: TrackedProcess) -> str:
    """Return the gap for a process that did not get the tracer's environment variables."""
    return "untraced:contained" if process.handle.has_own_mounts() else "untraced:environment"


def _why_untraced(process: TrackedProcess, libraries: set[str]) -> str:
    """Return the gap for a process that has not loaded the tracer."""
    if not any(map(_LOADER.search, libraries)):
        return "untraced:static"
    if "libmemwhy" not in process.environment.get("LD_PRELOAD", ""):
        return _missing_variables_gap(process)
    return "untraced:refused"


class Inspector:
    """Reads and records a process's table and smaps. `tables` is the tracers' folder, or None if
    the job is not traced."""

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
        self._changed_s = 0.0  # when a process of the job last started, changed or ended

    def _reading(self, process: TrackedProcess, gauge: str, values: tuple[int, ...]) -> None:
        process.write(partial(self._writer.reading, process.key, gauge, self._now_ms(), [*values]))

    def _shares(self, process: TrackedProcess, gauge: str, shares: Shares) -> None:
        process.write(partial(self._writer.shares, process.key, gauge, self._now_ms(), shares))

    def note_header(self, process: TrackedProcess) -> None:
        """Copy the Python version and the tracer's own troubles from its table into the record."""
        header = process.image.read_header() if process.image else None
        if not header or not process.image:
            return
        if header.python_version:
            process.info.python = process.image.table.string(header.python_version)
        for gap, applies in (
            ("python-unsupported", header.python_state == table.PYTHON_UNSUPPORTED),
            ("foreign-malloc", header.foreign_malloc),
            ("samples-lost", header.lost_samples),
            ("sandboxed", header.is_filtered),
            ("stacks-lost", header.lost_stacks),
            ("sparse", header.is_thinned),
        ):
            if applies:
                process.add_gap(gap)

    def note_no_table(self, process: TrackedProcess, cause: int) -> None:
        """Note that the tracer has no table. `cause` is an errno."""
        process.add_gap(f"untraced:{errno.errorcode.get(cause, 'table')}")
        process.info.traced = False

    def note_window(self, process: TrackedProcess, event: TracerEvent) -> None:
        """Record an MPI shared-memory window that the tracer has reported."""
        process.has_window = True
        site = process.image.site_ids([event.extra]).get(event.extra) if process.image else None
        window = records.WindowRecord(
            key=process.key,
            time_ms=self._now_ms(),
            size_bytes=event.value,
            is_private=event.kind == EventKind.PRIVATE_WINDOW,
            library=" ".join(re.split(r"[\n,]", proc.text(event.text))[0].split()),
            site=site,
        )
        process.write(partial(self._writer.fact, window, [site] if site else []))

    def read_sites(self, process: TrackedProcess, is_same_size: bool) -> None:
        """Record the totals of a traced process's allocation sites. See `TracedImage.snapshot`."""
        snapshot = process.image.snapshot(is_same_size) if process.image else None
        if snapshot:
            self._reading(process, "heap", snapshot.heap)
            self._shares(process, "sites", snapshot.sites)
            if snapshot.makers:
                self._shares(process, "makers", snapshot.makers)

    def _regions(self, parsed: smaps.Smaps) -> Shares:
        """Return the resident and mapped bytes of the largest regions, by site id."""
        regions = [
            (size, size, "anonymous", name) for name, size in parsed.anonymous_regions.items()
        ]
        files: dict[tuple[str, str], tuple[int, int]] = {}
        for file in parsed.files.values():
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
        has_cuda = any(map(CUDA_DRIVER.search, parsed.libraries))
        count = LISTED_GPU_REGIONS if has_cuda else LISTED_REGIONS
        return {
            self._catalog.region(f"{kind}-region", name): (resident, size)
            for resident, size, kind, name in sorted(regions, reverse=True)[:count]
        }

    def _note_tracing(self, process: TrackedProcess, parsed: smaps.Smaps) -> None:
        """Note whether the process is traced, and if not why. Call this only with fresh smaps: the
        checks prove nothing about a process that has ended."""
        if not self._tables or _is_loading(process, parsed.libraries):
            return
        info = process.info
        info.gaps = [gap for gap in info.gaps if gap not in _UNTRACED_GAPS]
        if any(map(_MUSL.search, parsed.libraries)):
            process.add_gap("untraced:musl")
        elif not any("/libmemwhy" in path for path in parsed.libraries):
            process.add_gap(_why_untraced(process, parsed.libraries))
        elif _lacks_tables_variable(process):
            process.add_gap(_missing_variables_gap(process))
        elif process.environment.get("MEMWHY_TABLES", self._tables) != self._tables:
            process.add_gap("untraced:nested")
        elif not process.image and process.handle.lacks(self._tables):
            process.add_gap("untraced:hidden")
        info.traced = not any(gap.startswith("untraced:") for gap in info.gaps)

    def _note_libraries(self, process: TrackedProcess, parsed: smaps.Smaps) -> None:
        """Record the loaded libraries. Processes with the same set share one record."""
        info = process.info
        paths = frozenset(path for path in parsed.libraries if "/libmemwhy" not in path)
        if process.is_kept:
            if paths not in self._library_sets:
                self._library_sets[paths] = id_ = len(self._library_sets) + 1
                self._writer.fact(records.LibrariesRecord(id=id_, paths=sorted(paths)))
            info.libraries = self._library_sets[paths]

    def note_program(self, process: TrackedProcess) -> None:
        """Record the libraries and the Python environment, which `memwhy compare` needs. Only a
        process with records of its own is worth the cost."""
        if process.smaps:
            self._note_libraries(process, process.smaps)
        if path := process.interpreter:
            libraries = process.smaps.libraries if process.smaps else ()
            names = " ".join([process.info.executable, *libraries])
            named = re.search(r"python(\d\.\d+)[dmt]*(?:\.so\S*)?(?: |$)", names)
            version = process.info.python or (named[1] if named else None)
            folders = process.environment.get("PYTHONPATH", "").split(":")
            extra = tuple(folder for folder in folders if os.path.isabs(folder))
            process.info.interpreter = path
            self._resolver.ask_about_interpreter(Interpreter(path, version, extra))

    def note_end(self) -> None:
        """Note that a process has ended, which leaves the others larger shares of common pages."""
        self._changed_s = self._now_ms() / 1000

    @staticmethod
    def _has_changed(process: TrackedProcess) -> bool:
        """Whether a process's own memory has changed notably since its last smaps. Each page that
        it gains, loses or copies shows in its RSS or its page faults."""
        if not process.smaps or not process.memory:
            return True
        _, faults, rss_bytes = process.at_last_smaps
        notable_bytes = max(NOTABLE_BYTES, NOTABLE_SHARE * process.smaps.pss)
        is_family = process.smaps.anonymous_shared > notable_bytes
        has_faulted = (process.stat.faults - faults) * PAGE_BYTES > notable_bytes
        has_resized = abs(process.memory.rss - rss_bytes) > notable_bytes
        return process.has_outdated_pss or has_resized or (is_family and has_faulted)

    def _is_smaps_due(self, process: TrackedProcess, now_s: float, is_large_job: bool) -> bool:
        """Whether smaps are worth reading again."""
        last_s, rest_s = process.at_last_smaps[0], process.smaps_cost_s / BLOCKED_SHARE
        if process.smaps and process.memory and now_s - last_s < min(rest_s, IDLE_SMAPS_S):
            return False
        if self._has_changed(process):
            self._changed_s = now_s
            return True
        # Other processes change its share of their common pages, so it is read now and then anyway.
        # In a large job those are mostly the job's own, so it is enough to follow their changes.
        age_s = now_s - process.info.start_ms / 1000
        is_stale = now_s - last_s > max(age_s / 2, rest_s * QUIET_REST_FACTOR)
        may_differ = not is_large_job or self._changed_s > last_s
        return (is_stale and may_differ) or now_s - last_s > IDLE_SMAPS_S

    def read_smaps(
        self, process: TrackedProcess, read_ahead: bytes | None, is_large_job: bool
    ) -> bool:
        """Read and record smaps if they are due, and return whether that was done. `read_ahead` is
        the file's content, if the caller has it already."""
        now_s = self._now_ms() / 1000
        is_fresh = self._is_smaps_due(process, now_s, is_large_job)
        if is_fresh:
            before_s = time.process_time()
            data = read_ahead or proc.read_smaps(process.handle.folder)
            process.smaps_cost_s = time.process_time() - before_s
            parsed = smaps.parse(data or b"", os.fsencode(self._tables or "") or None)
            if not parsed.count:
                if data is None and process.handle.memory():
                    process.add_gap("denied")
                return False
            rss_bytes = process.memory.rss if process.memory else 0
            process.smaps, process.at_last_smaps = parsed, (now_s, process.stat.faults, rss_bytes)
            if process.image and os.path.basename(process.image.table.path) not in parsed.tables:
                process.drop_image()  # the process has called exec
            self._note_tracing(process, parsed)
            self._note_libraries(process, parsed)
            self._reading(process, "detail", _smaps_totals(parsed))
            self._shares(process, "regions", self._regions(parsed))
        return is_fresh
