"""Turns the table of one process's tracer into resident bytes by allocation site.

The table has an entry for each stack, with the bytes that its live samples stand for. Large blocks
and mappings are also listed one by one, as *spans*, so that their untouched pages can be
subtracted. A table belongs to one program image: after an exec, the process has a new one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from memwhy.probes.code.program import PythonProgram
from memwhy.probes.pagemap import IS_OFFERED
from memwhy.probes.proc import Handle
from memwhy.probes.tracer import table
from memwhy.record.processes.catalog import UNKNOWN_FRAME, Catalog, CatalogSite
from memwhy.record.processes.residency import PartialSpan, Residency
from memwhy.store.ageing.spans import Share, Shares

# How many sites of each coarseness a reading lists: whole stacks, then three levels of folds.
LISTED_SITES = (32, 16, 12, 4)
# Imports fill hundreds of stacks, and would crowd out a small one of the job's own work.
IMPORT_WEIGHT = 0.1
# These kinds of site count what they created, and hold no bytes.
MAKER_KINDS = ("thread", "spawn", "segment", "window")
# The kinds of site that hold memory. The others are counts, or lie beneath sites of these kinds.
HELD_KINDS = ("block", "object", "mapping", "reservation", "shared")
# A site's record is written again whenever its blocks, if this large, have grown by this factor.
LARGE_BLOCK_BYTES, BLOCK_GROWTH = 1 << 20, 1.25
# A site has blocks of several sizes if its latest and its mean differ by this factor. A sample
# stands for a whole number of blocks, so the mean alone can be off by a half.
MIXED_SIZES_FACTOR = 1.6
# The present is the peak if RSS is above the tracer's saved peak by this factor. Less may be a heap
# that was freed and stays resident: see tracer/table/peak.c.
PRESENT_PEAK_FACTOR = 1.05
# How often the table is read again if the job changes its peak in the middle of a read.
PEAK_TRIES = 3
# Touched pool memory is attributed to one library if that library has this share of all pools.
MAIN_POOL_SHARE = 0.9
# If the lines' RSS gains exceed the size of the pools by this factor, they have another cause.
TOUCH_TOLERANCE = 1.2


Sizes = dict[table.TableSite, float]


class SampledTotals(NamedTuple):
    """Bytes that the samples stand for, by allocator."""

    blocks: int
    objects: int
    pymalloc: int
    mappings: int
    interval: int


class PeakSites(NamedTuple):
    """Resident bytes by site id at a process's peak."""

    time_s: float | None  # on the clock of time.monotonic(); None if it is now, or was the end
    sites: dict[int, int]


class TableTotals(NamedTuple):
    """One reading of a table. `sites` has resident and reserved bytes by site id, and `makers` the
    number of threads, processes and segments that each site has created."""

    sites: Shares
    makers: Shares
    heap: SampledTotals


def _has_several_sizes(entry: table.TableSite) -> bool:
    """Whether the size of the site's latest block is far from the mean of its live ones."""
    if entry.kind not in ("block", "object") or entry.live_bytes < LARGE_BLOCK_BYTES:
        return False
    least, most = sorted((entry.live_bytes, entry.blocks * entry.block_bytes))
    return entry.blocks > 1 and most > MIXED_SIZES_FACTOR * least


class TracedImage:
    """Reads the tracer's table at `path`. `on_changed` is given the id of each site whose record
    has to be written again."""

    def __init__(
        self,
        path: str,
        handle: Handle,
        program: PythonProgram,
        catalog: Catalog,
        on_changed: Callable[[int], None],
    ) -> None:
        self.table = table.TracerTable(path)
        self.header = self.table.header()
        self._handle = handle
        self.program = program
        self._catalog = catalog
        self._on_changed = on_changed
        self._frames: dict[int, int] = {}  # the catalog's ids, by the table's frame numbers
        self._stacks: dict[int, CatalogSite] = {}  # by the table's hashes
        self.residency = Residency(handle)
        self._was_all_resident = False  # of the spans, when they were last measured
        # The resident and total bytes of large static variables, which a collector measures. They
        # never shrink.
        self.statics: dict[CatalogSite, Share] = {}
        # The native frames that name the library whose pool the job's lines touch.
        self._pool_frames: tuple[int, ...] = ()
        # The last raw sites and their totals, if only a change in the table can change those.
        self._cached: tuple[bytes, TableTotals] | None = None

    @cached_property
    def first_command(self) -> list[str]:
        """The arguments that the program started with, before it could overwrite them."""
        return self.table.arguments()

    def read_header(self) -> table.Header | None:
        """Read the table's header again. If it is damaged, return the last sound one."""
        self.header = self.table.header() or self.header
        return self.header

    def _frame_ids(self, numbers: Sequence[int]) -> tuple[int, ...]:
        for number in set(numbers).difference(self._frames):
            frame = self.table.frame(number)
            self._frames[number] = self._catalog.frame_id(frame, self._handle.pid, self.program)
        return tuple(map(self._frames.__getitem__, numbers))

    def _site(self, entry: table.TableSite) -> CatalogSite | None:
        """Return the catalog's site for a table entry, with its name and block size brought up to
        date. Return None if the entry's slot has been reused meanwhile."""
        site = self._stacks.get(entry.hash)
        if site is None:
            stack = self.table.stack(entry)
            if stack is None:
                return None
            native, python = map(self._frame_ids, stack)
            kind = entry.kind
            # A touch's own native frames are those of a later, unrelated object.
            if kind == "touch":
                kind, native = "reservation", self._pool_frames
            site = self._stacks[entry.hash] = self._catalog.site(kind, native, python)
        site.block_bytes = entry.block_bytes or None
        if not site.has_several_sizes and _has_several_sizes(entry):
            site.has_several_sizes = True
            self._on_changed(site.id)
        if entry.type_name and not site.name:
            files = map(self._catalog.file_of, site.python)
            site.name = self.program.type_name(self.table.string(entry.type_name), files)
            self._on_changed(site.id)
        if entry.block_bytes > max(LARGE_BLOCK_BYTES, BLOCK_GROWTH * site.recorded_block_bytes):
            site.recorded_block_bytes = entry.block_bytes
            self._on_changed(site.id)
        return site

    def _attribute_pools(self, sizes: Sizes, touches: Sizes) -> Sizes:
        """Reassign the bytes of libraries' pools to the Python lines that made them resident.

        `touches` has each line's gain in RSS: see tracer/python/touches.c. Return the new sizes of
        those lines and of the pools, or nothing if the gains do not fit the pools.
        """
        pools = {entry: size for entry, size in sizes.items() if entry.kind == "reservation"}
        pool_bytes, touched_bytes = sum(pools.values()), sum(touches.values())
        if not 0 < touched_bytes <= TOUCH_TOLERANCE * pool_bytes:
            return {}
        by_maker: dict[tuple[int, ...], float] = defaultdict(float)
        for entry, size in pools.items():
            by_maker[site.native[:1] if (site := self._site(entry)) else ()] += size
        main = [maker for maker, size in by_maker.items() if size >= MAIN_POOL_SHARE * pool_bytes]
        self._pool_frames = (UNKNOWN_FRAME, *main[0]) if main else ()
        given_bytes = min(pool_bytes, touched_bytes)
        shared = {entry: size * given_bytes / touched_bytes for entry, size in touches.items()}
        return shared | {e: size * (1 - given_bytes / pool_bytes) for e, size in pools.items()}

    def _fold_small(self, totals: dict[CatalogSite, Share]) -> Shares:
        """Return the totals by site id: the largest stacks one by one, and the rest folded into
        ever coarser sites."""
        shares: Shares = {}
        for count in (*LISTED_SITES, len(totals)):
            ranked = sorted(totals.items(), key=_listing_rank, reverse=True)
            totals = {}
            for rank, (site, share) in enumerate(ranked):
                if rank < count or site.fold is None:
                    id_ = self._catalog.report(site)
                    shares[id_] = _add_shares(shares.get(id_), share)
                else:
                    totals[site.fold] = _add_shares(totals.get(site.fold), share)
        return shares

    def snapshot(self, is_same_size: bool) -> TableTotals | None:
        """Return the table's totals now, or None if it or the process's pagemap cannot be read.

        `is_same_size` says that the process's RSS and virtual size have stayed the same. If all its
        spans were resident, those that have taken their places are then taken to be so too.
        """
        header = self.read_header()
        if header is None:
            return None
        raw = self.table.raw_sites(header)
        if self._cached and self._cached[0] == raw and IS_OFFERED and not self.statics:
            return self._cached[1]
        entries = self.table.sites(raw, header)
        untouched: dict[int, float] = {}
        try:
            if not (is_same_size and self._was_all_resident):
                self._was_all_resident = False
                untouched = self.residency.measure(header, entries, self.table.raw_spans(header))
                self._was_all_resident = not untouched
        except OSError:
            return None  # reserved bytes must not pass for resident ones
        sizes: Sizes = {
            entry: max(0, entry.live_bytes - entry.span_bytes * untouched.get(entry.slot, 0))
            for entry in entries
            if entry.kind not in (*MAKER_KINDS, "refusal", "touch")
        }
        by_kind: dict[str, float] = defaultdict(float)
        for entry, size in sizes.items():
            by_kind[entry.kind] += size
        sizes |= self._attribute_pools(
            sizes, {e: e.live_bytes for e in entries if e.kind == "touch"}
        )
        totals = dict(self.statics)
        for entry, size in sizes.items():
            if entry.kind != "pymalloc" and (site := self._site(entry)):
                reserved_bytes = size if entry.kind == "touch" else entry.live_bytes
                totals[site] = _add_shares(totals.get(site), (size, reserved_bytes))
        makers: dict[CatalogSite, Share] = {}
        for entry in entries:
            if entry.kind in MAKER_KINDS and (site := self._site(entry)):
                makers[site] = _add_shares(makers.get(site), (entry.blocks, entry.blocks))
        if len(self._stacks) > 2 * header.site_count:
            self._stacks = {e.hash: self._stacks[e.hash] for e in entries if e.hash in self._stacks}
        heap = SampledTotals(
            blocks=int(by_kind["block"]),
            objects=int(by_kind["object"]),
            pymalloc=int(by_kind["pymalloc"]),
            mappings=int(by_kind["mapping"] + by_kind["reservation"] + by_kind["pool"]),
            interval=header.interval_bytes,
        )
        snapshot = TableTotals(self._fold_small(totals), self._fold_small(makers), heap)
        self._cached = None if untouched or heap.mappings else (raw, snapshot)
        return snapshot

    def _entries(self, with_idle: bool) -> list[table.TableSite]:
        header = self.read_header()
        return self.table.sites(self.table.raw_sites(header), header, with_idle) if header else []

    def site_ids_of(self, entries: Iterable[table.TableSite]) -> list[int]:
        """Return the ids under which these entries are recorded."""
        return [self._catalog.report(site) for site in map(self._site, entries) if site]

    def device_totals(self, sizes: Mapping[table.TableSite, int]) -> Shares:
        """Return the given sizes of a GPU's sites, by the ids under which they are recorded."""
        totals: dict[CatalogSite, Share] = {}
        for entry, size in sizes.items():
            if size and (site := self._site(entry)):
                totals[site] = _add_shares(totals.get(site), (size, size))
        return self._fold_small(totals)

    def site_ids(self, hashes: Collection[int], device: int | None = None) -> dict[int, int]:
        """Return the id under which each of these stacks is recorded, by hash, if the table still
        has it. `device` is a CUDA device's number, or None for the host."""
        entries = self.table.sites_on(header, device) if (header := self.read_header()) else []
        sites = {entry.hash: self._site(entry) for entry in entries if entry.hash in hashes}
        return {hash_: self._catalog.report(site) for hash_, site in sites.items() if site}

    def shared_bytes(self) -> int:
        """Return the size of the process's writable shared mappings, touched or not."""
        entries = self._entries(with_idle=False)
        return sum(entry.live_bytes for entry in entries if entry.kind == "shared")

    def least_peak_bytes(self) -> int:
        """Return a lower bound on the memory that the process itself took at its peak.

        The high-water mark includes what a fork inherited, and the samples include untouched pages.
        """
        entries = self._entries(with_idle=True)
        sampled_bytes = sum(entry.peak_bytes for entry in entries if entry.kind in HELD_KINDS)
        return min(sampled_bytes, self.header.high_water_bytes) if self.header else 0

    def _by_site_id(self, sizes: Sizes) -> dict[int, int]:
        """Return the sizes by site id, with the static variables added and the small sites
        folded."""
        totals = dict(self.statics)
        for entry, size in sizes.items():
            if size >= 1 and (site := self._site(entry)):
                totals[site] = _add_shares(totals.get(site), (size, 0))
        return {site: int(share[0]) for site, share in self._fold_small(totals).items()}

    def _consistent_read(
        self,
    ) -> tuple[table.Header, list[table.TableSite], set[table.Span]] | None:
        """Return a header, sites and spans that agree on the peak, although the job may be changing
        them. After PEAK_TRIES reads, the last one has to do."""
        found, kinds = None, (*HELD_KINDS, "touch")
        for _ in range(PEAK_TRIES):
            if (header := self.read_header()) is None:
                break
            spans, raw = self.table.spans(header), self.table.raw_sites(header)
            entries = [e for e in self.table.sites(raw, header, True) if e.kind in kinds]
            found = header, entries, spans
            gone = spans - self.table.spans(header)
            is_same_peak = (self.read_header() or header).peak_epoch == header.peak_epoch
            if is_same_peak and not any(span[3] <= header.peak_ns for span in gone):
                break
        return found

    def _resident(
        self, sizes: Sizes, partial: list[PartialSpan], room_bytes: float
    ) -> dict[int, int]:
        """Return resident bytes by site id, for a moment at which pagemap could not be read.

        Each span in `partial` first loses its missing bytes. It then gets back what it may have
        touched since, but only from the part of `room_bytes` that nothing else explains.
        """
        touches = {entry: sizes.pop(entry) for entry in [*sizes] if entry.kind == "touch"}
        by_slot = {entry.slot: entry for entry in sizes}
        for each in partial:
            if entry := by_slot.get(each.slot):
                sizes[entry] = max(0, sizes[entry] - each.missing_bytes)
        room_bytes -= sum(sizes.values()) + sum(share[0] for share in self.statics.values())
        for each in partial:
            if room_bytes > 0 and (entry := by_slot.get(each.slot)):
                sizes[entry] += min(room_bytes, each.most_bytes)
                room_bytes -= each.most_bytes
        return self._by_site_id(sizes | self._attribute_pools(sizes, touches))

    def peak(self, rss_bytes: int, file_bytes: int) -> PeakSites | None:
        """Return resident bytes by site at the process's peak, even if that fell between readings.
        `rss_bytes` is the peak's RSS, of which `file_bytes` is mapped files."""
        if (found := self._consistent_read()) is None:
            return None
        header, entries, spans = found
        own_bytes = header.own_bytes + header.promoted_objects * table.PROMOTED_OBJECT_BYTES
        is_now = rss_bytes + own_bytes > max(
            header.peak_bytes * PRESENT_PEAK_FACTOR, header.high_water_bytes
        )
        if is_now:
            sizes = {entry: float(entry.live_bytes) for entry in entries}
            return PeakSites(
                None, self._resident(sizes, self.residency.now(spans), rss_bytes - file_bytes)
            )
        sizes = {entry: float(entry.peak_bytes) for entry in entries}
        partial = self.residency.at_peak(header, spans)
        partial += [PartialSpan(e.slot, 0, e.dropped_bytes) for e in entries if e.dropped_bytes]
        return PeakSites(
            header.peak_ns / 1e9, self._resident(sizes, partial, rss_bytes - file_bytes)
        )

    def refused_site(self) -> int | None:
        """Return the id of the site whose allocation last failed, if there is one."""
        slot = header.refused_site if (header := self.read_header()) else 0
        entries = (each for each in self._entries(with_idle=False) if each.slot == slot)
        return next(iter(self.site_ids_of(entries)), None)

    def held_at_end(self, was_refused: bool, most_bytes: int) -> dict[int, int]:
        """Return resident bytes by site at the last failed allocation, or else at the process's
        end. Memory that could not be measured is counted only up to a total of `most_bytes`."""
        if (found := self._consistent_read()) is None:
            return {}
        _, entries, spans = found
        if not was_refused:
            sizes = {entry: float(entry.live_bytes) for entry in entries}
            return self._resident(sizes, self.residency.now(spans), most_bytes)
        # What was freed after the failure can no longer be measured, but the failure was usually
        # the peak.
        sizes = {entry: float(min(entry.refusal_bytes, entry.peak_bytes)) for entry in entries}
        partial = self.residency.now(spans)
        partial += [PartialSpan(e.slot, 0, e.refusal_bytes - sizes[e]) for e in entries]
        return self._resident(sizes, partial, most_bytes)

    def survivors(self) -> dict[int, tuple[int, int]] | None:
        """Return the bytes and blocks, by site, that Python's shutdown did not free. Return None
        unless the shutdown ran in full."""
        entries = self._entries(with_idle=False)
        if not (self.header and self.header.python_shut_down):
            return None
        missing: dict[int, float] = defaultdict(float)
        for each in self.residency.now(self.table.spans(self.header)):
            if each.was_measured:
                missing[each.slot] += each.missing_bytes
        totals: dict[CatalogSite, Share] = {}
        for entry in entries:
            if entry.kind in ("block", "object") and (site := self._site(entry)):
                resident = max(0, entry.live_bytes - missing[entry.slot])
                totals[site] = _add_shares(totals.get(site), (resident, entry.blocks))
        return {site: (int(a), int(b)) for site, (a, b) in self._fold_small(totals).items()}


def _listing_rank(item: tuple[CatalogSite, Share]) -> tuple[float, float]:
    """Return the sort key by which sites compete to be listed in full."""
    site, (resident_bytes, reserved_bytes) = item
    return resident_bytes * (IMPORT_WEIGHT if site.is_import else 1), reserved_bytes


def _add_shares(total: Share | None, share: Share) -> Share:
    return (total[0] + share[0], total[1] + share[1]) if total else share
