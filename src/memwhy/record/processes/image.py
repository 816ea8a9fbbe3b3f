"""Turns one tracer's table into totals by site. A process has a new table after each exec."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from memwhy.probes.code.program import Program
from memwhy.probes.pagemap import IS_OFFERED
from memwhy.probes.proc import Handle
from memwhy.probes.tracer import table
from memwhy.record.processes.catalog import UNKNOWN_FRAME, Catalog, Site
from memwhy.record.processes.residency import Residency, Unsure
from memwhy.store.ageing.spans import Share, Shares

# How many sites of each coarseness a reading lists: whole stacks, then three levels of folds.
LISTED_SITES = (32, 16, 12, 4)
# Imports fill hundreds of stacks, and would crowd out a small one of the job's own work.
IMPORT_WEIGHT = 0.1
MAKERS = ("thread", "spawn", "segment", "window")
# The others are either counts, or lie beneath sites of these kinds.
HELD_KINDS = ("block", "object", "mapping", "reservation", "shared")
# A site is written anew whenever its large blocks have grown by this factor.
LARGE_BLOCK_BYTES, BLOCK_GROWTH = 1 << 20, 1.25
# A sample stands for a whole number of blocks, so their mean size can be off by a half.
UNLIKE_FACTOR = 1.6
# Growth by this factor since the tracer last kept its totals makes the present the peak. Less may
# be a heap that was freed and stays large: see tracer/table/peak.c.
PRESENT_PEAK_FACTOR = 1.05
PEAK_TRIES = 3
# Lines are said to have filled a library's pool if it holds this much of all pools.
MAIN_POOL_SHARE = 0.9
# Lines that together grew by more than this, against what the pools hold, grew by something else.
TOUCH_TOLERANCE = 1.2


Sizes = dict[table.Site, float]


class Heap(NamedTuple):
    """Bytes that the samples stand for, by allocator."""

    blocks: int
    objects: int
    pymalloc: int
    mappings: int
    interval: int


class Peak(NamedTuple):
    time_s: float | None  # on the clock of time.monotonic(); None if it is now, or was the end
    sites: dict[int, int]


class Snapshot(NamedTuple):
    sites: Shares
    makers: Shares
    heap: Heap


def _has_several_sizes(entry: table.Site) -> bool:
    """Whether its latest block is unlike the mean of its live ones."""
    if entry.kind not in ("block", "object") or entry.live_bytes < LARGE_BLOCK_BYTES:
        return False
    least, most = sorted((entry.live_bytes, entry.blocks * entry.block_bytes))
    return entry.blocks > 1 and most > UNLIKE_FACTOR * least


class Image:
    def __init__(
        self,
        path: str,
        handle: Handle,
        program: Program,
        catalog: Catalog,
        on_changed: Callable[[int], None],
    ) -> None:
        self.table = table.Table(path)
        self.header = self.table.header()
        self._handle = handle
        self.program = program
        self._catalog = catalog
        self._on_changed = on_changed
        self._frames: dict[int, int] = {}
        self._stacks: dict[int, Site] = {}
        self.residency = Residency(handle)
        # Large variables, measured by a collector: resident and whole bytes. They never shrink.
        self.statics: dict[Site, Share] = {}
        self._inside_pool: tuple[int, ...] = ()
        self._settled: tuple[bytes, Snapshot] | None = None

    @cached_property
    def first_command(self) -> list[str]:
        return self.table.arguments()

    def read_header(self) -> table.Header | None:
        self.header = self.table.header() or self.header
        return self.header

    def _frame_ids(self, numbers: Sequence[int]) -> tuple[int, ...]:
        for number in set(numbers).difference(self._frames):
            frame = self.table.frame(number)
            self._frames[number] = self._catalog.frame_id(frame, self._handle.pid, self.program)
        return tuple(map(self._frames.__getitem__, numbers))

    def _site(self, entry: table.Site) -> Site | None:
        site = self._stacks.get(entry.hash)
        if site is None:
            stack = self.table.stack(entry)
            if stack is None:
                return None
            native, python = map(self._frame_ids, stack)
            kind = entry.kind
            if kind == "touch":  # its native frames are those of the object that came afterwards
                kind, native = "reservation", self._inside_pool
            site = self._stacks[entry.hash] = self._catalog.site(kind, native, python)
        site.block_bytes = entry.block_bytes or None
        if not site.has_several_sizes and _has_several_sizes(entry):
            site.has_several_sizes = True
            self._on_changed(site.id)
        if entry.type_name and not site.name:
            files = map(self._catalog.file_of, site.python)
            site.name = self.program.type_name(self.table.string(entry.type_name), files)
            self._on_changed(site.id)
        if entry.block_bytes > max(LARGE_BLOCK_BYTES, BLOCK_GROWTH * site.told_bytes):
            site.told_bytes = entry.block_bytes
            self._on_changed(site.id)
        return site

    def _shared_out(self, sizes: Sizes, touches: Sizes) -> Sizes:
        """Pools' bytes go to the lines that made them resident: see tracer/python/touches.c."""
        pools = {entry: size for entry, size in sizes.items() if entry.kind == "reservation"}
        pool_bytes, touched_bytes = sum(pools.values()), sum(touches.values())
        if not 0 < touched_bytes <= TOUCH_TOLERANCE * pool_bytes:
            return {}
        by_maker: dict[tuple[int, ...], float] = defaultdict(float)
        for entry, size in pools.items():
            by_maker[site.native[:1] if (site := self._site(entry)) else ()] += size
        main = [maker for maker, size in by_maker.items() if size >= MAIN_POOL_SHARE * pool_bytes]
        self._inside_pool = (UNKNOWN_FRAME, *main[0]) if main else ()
        given_bytes = min(pool_bytes, touched_bytes)
        shared = {entry: size * given_bytes / touched_bytes for entry, size in touches.items()}
        return shared | {e: size * (1 - given_bytes / pool_bytes) for e, size in pools.items()}

    def _largest(self, totals: dict[Site, Share]) -> Shares:
        """The largest stacks one by one, and the rest folded into ever coarser sites."""
        shares: Shares = {}
        for count in (*LISTED_SITES, len(totals)):
            ranked = sorted(totals.items(), key=_precedence, reverse=True)
            totals = {}
            for rank, (site, share) in enumerate(ranked):
                if rank < count or site.fold is None:
                    id_ = self._catalog.report(site)
                    shares[id_] = _sum(shares.get(id_), share)
                else:
                    totals[site.fold] = _sum(totals.get(site.fold), share)
        return shares

    def snapshot(self) -> Snapshot | None:
        header = self.read_header()
        if header is None:
            return None
        raw = self.table.raw_sites(header)
        if self._settled and self._settled[0] == raw and IS_OFFERED and not self.statics:
            return self._settled[1]
        entries = self.table.sites(raw, header)
        try:
            untouched = self.residency.measure(header, entries, self.table.spans(header))
        except OSError:
            return None  # reserved bytes must not pass for resident ones
        sizes: Sizes = {
            entry: max(0, entry.live_bytes - entry.span_bytes * untouched.get(entry.slot, 0))
            for entry in entries
            if entry.kind not in (*MAKERS, "refusal", "touch")
        }
        by_kind: dict[str, float] = defaultdict(float)
        for entry, size in sizes.items():
            by_kind[entry.kind] += size
        sizes |= self._shared_out(sizes, {e: e.live_bytes for e in entries if e.kind == "touch"})
        totals = dict(self.statics)
        for entry, size in sizes.items():
            if entry.kind != "pymalloc" and (site := self._site(entry)):
                reserved_bytes = size if entry.kind == "touch" else entry.live_bytes
                totals[site] = _sum(totals.get(site), (size, reserved_bytes))
        makers: dict[Site, Share] = {}
        for entry in entries:
            if entry.kind in MAKERS and (site := self._site(entry)):
                makers[site] = _sum(makers.get(site), (entry.blocks, entry.blocks))
        if len(self._stacks) > 2 * header.site_count:
            self._stacks = {e.hash: self._stacks[e.hash] for e in entries if e.hash in self._stacks}
        heap = Heap(
            blocks=int(by_kind["block"]),
            objects=int(by_kind["object"]),
            pymalloc=int(by_kind["pymalloc"]),
            mappings=int(by_kind["mapping"] + by_kind["reservation"] + by_kind["pool"]),
            interval=header.interval_bytes,
        )
        snapshot = Snapshot(self._largest(totals), self._largest(makers), heap)
        self._settled = None if untouched or heap.mappings else (raw, snapshot)
        return snapshot

    def _entries(self, with_idle: bool) -> list[table.Site]:
        header = self.read_header()
        return self.table.sites(self.table.raw_sites(header), header, with_idle) if header else []

    def site_ids_of(self, entries: Iterable[table.Site]) -> list[int]:
        return [self._catalog.report(site) for site in map(self._site, entries) if site]

    def device_totals(self, sizes: Mapping[table.Site, int]) -> Shares:
        """These sizes of a device's sites, by the ids under which they are recorded."""
        totals: dict[Site, Share] = {}
        for entry, size in sizes.items():
            if size and (site := self._site(entry)):
                totals[site] = _sum(totals.get(site), (size, size))
        return self._largest(totals)

    def site_ids(self, hashes: Collection[int], device: int | None = None) -> dict[int, int]:
        """By hash, the id under which each of these stacks is recorded, if it still has blocks."""
        entries = self.table.sites_on(header, device) if (header := self.read_header()) else []
        sites = {entry.hash: self._site(entry) for entry in entries if entry.hash in hashes}
        return {hash_: self._catalog.report(site) for hash_, site in sites.items() if site}

    def shared_bytes(self) -> int:
        """The size of its writable shared mappings, touched or not."""
        entries = self._entries(with_idle=False)
        return sum(entry.live_bytes for entry in entries if entry.kind == "shared")

    def _listed(self, sizes: Sizes) -> dict[int, int]:
        totals = dict(self.statics)
        for entry, size in sizes.items():
            if size >= 1 and (site := self._site(entry)):
                totals[site] = _sum(totals.get(site), (size, 0))
        return {site: int(share[0]) for site, share in self._largest(totals).items()}

    def _still(self) -> tuple[table.Header, list[table.Site], set[table.Span]] | None:
        """Sites and spans that agree on the peak, although the job may be changing them."""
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

    def _resident(self, sizes: Sizes, unsure: list[Unsure], room_bytes: float) -> dict[int, int]:
        """What was not measured gets the memory that nothing else explains, and no more."""
        touches = {entry: sizes.pop(entry) for entry in [*sizes] if entry.kind == "touch"}
        by_slot = {entry.slot: entry for entry in sizes}
        for each in unsure:
            if entry := by_slot.get(each.slot):
                sizes[entry] = max(0, sizes[entry] - each.missing_bytes)
        room_bytes -= sum(sizes.values()) + sum(share[0] for share in self.statics.values())
        for each in unsure:
            if room_bytes > 0 and (entry := by_slot.get(each.slot)):
                sizes[entry] += min(room_bytes, each.most_bytes)
                room_bytes -= each.most_bytes
        return self._listed(sizes | self._shared_out(sizes, touches))

    def peak(self, rss_bytes: int, file_bytes: int) -> Peak | None:
        """Resident bytes by site when the process was as large as this, between readings too."""
        if (found := self._still()) is None:
            return None
        header, entries, spans = found
        own_bytes = header.own_bytes + header.promoted_objects * table.PROMOTED_OBJECT_BYTES
        is_now = rss_bytes + own_bytes > max(
            header.peak_bytes * PRESENT_PEAK_FACTOR, header.high_water_bytes
        )
        if is_now:
            sizes = {entry: float(entry.live_bytes) for entry in entries}
            return Peak(
                None, self._resident(sizes, self.residency.now(spans), rss_bytes - file_bytes)
            )
        sizes = {entry: float(entry.peak_bytes) for entry in entries}
        unsure = self.residency.at_peak(header, spans)
        unsure += [Unsure(e.slot, 0, e.dropped_bytes) for e in entries if e.dropped_bytes]
        return Peak(header.peak_ns / 1e9, self._resident(sizes, unsure, rss_bytes - file_bytes))

    def refused_site(self) -> int | None:
        slot = header.refused_site if (header := self.read_header()) else 0
        entries = (each for each in self._entries(with_idle=False) if each.slot == slot)
        return next(iter(self.site_ids_of(entries)), None)

    def held_at_end(self, was_refused: bool, most_bytes: int) -> dict[int, int]:
        """Resident bytes by site at its last refusal, or else when it ended."""
        if (found := self._still()) is None:
            return {}
        _, entries, spans = found
        if not was_refused:
            sizes = {entry: float(entry.live_bytes) for entry in entries}
            return self._resident(sizes, self.residency.now(spans), most_bytes)
        # What the failure has freed since can no longer be measured, but it mostly was the peak.
        sizes = {entry: float(min(entry.refusal_bytes, entry.peak_bytes)) for entry in entries}
        unsure = self.residency.now(spans)
        unsure += [Unsure(e.slot, 0, e.refusal_bytes - sizes[e]) for e in entries]
        return self._resident(sizes, unsure, most_bytes)

    def survivors(self) -> dict[int, tuple[int, int]] | None:
        """Bytes and blocks by site that Python's shutdown did not free, if it ran in full."""
        entries = self._entries(with_idle=False)
        if not (self.header and self.header.python_shut_down):
            return None
        missing: dict[int, float] = defaultdict(float)
        for each in self.residency.now(self.table.spans(self.header)):
            missing[each.slot] += each.missing_bytes * each.was_measured
        totals: dict[Site, Share] = {}
        for entry in entries:
            if entry.kind in ("block", "object") and (site := self._site(entry)):
                resident = max(0, entry.live_bytes - missing[entry.slot])
                totals[site] = _sum(totals.get(site), (resident, entry.blocks))
        return {site: (int(a), int(b)) for site, (a, b) in self._largest(totals).items()}


def _precedence(item: tuple[Site, Share]) -> tuple[float, float]:
    site, (resident_bytes, reserved_bytes) = item
    return resident_bytes * (IMPORT_WEIGHT if site.is_import else 1), reserved_bytes


def _sum(total: Share | None, share: Share) -> Share:
    return (total[0] + share[0], total[1] + share[1]) if total else share
