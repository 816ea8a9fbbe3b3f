"""Turns one tracer's table into totals by site. A process has a new table after each exec."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from memwhy.probes.pagemap import Pagemap
from memwhy.probes.proc import Handle
from memwhy.probes.tracer import table
from memwhy.record.processes.catalog import Catalog, Site
from memwhy.store.writer import Share, Shares

# How many sites of each coarseness a reading lists: whole stacks, then two levels of folds.
LISTED_SITES = (32, 16, 12)
MAKERS = ("thread", "spawn", "segment", "window")


class Heap(NamedTuple):
    """Bytes that the samples stand for, by allocator. `free` is glibc's last answer, or -1."""

    blocks: int
    objects: int
    pymalloc: int
    mappings: int
    interval: int
    free: int


class Snapshot(NamedTuple):
    sites: Shares
    makers: Shares
    heap: Heap


class Image:
    def __init__(
        self, path: str, handle: Handle, catalog: Catalog, on_renamed: Callable[[int], None]
    ) -> None:
        self.table = table.Table(path)
        self.header = self.table.header()
        self._handle = handle
        self._folder = handle.link("cwd") or ""
        self._catalog = catalog
        self._on_renamed = on_renamed
        self._frames: dict[int, int] = {}
        self._stacks: dict[int, Site] = {}
        self._full_blocks: set[table.Span] = set()
        self._resident_shares: dict[int, float] = {}
        self._settled: tuple[bytes, Snapshot] | None = None

    def read_header(self) -> table.Header | None:
        self.header = self.table.header() or self.header
        return self.header

    def _frame_ids(self, numbers: Sequence[int]) -> tuple[int, ...]:
        for number in set(numbers).difference(self._frames):
            frame = self.table.frame(number)
            self._frames[number] = self._catalog.frame_id(frame, self._handle.pid, self._folder)
        return tuple(map(self._frames.__getitem__, numbers))

    def _site(self, entry: table.Site) -> Site | None:
        site = self._stacks.get(entry.hash)
        if site is None:
            stack = self.table.stack(entry)
            if stack is None:
                return None
            native, python = map(self._frame_ids, stack)
            site = self._stacks[entry.hash] = self._catalog.site(entry.kind, native, python)
        site.block_bytes = entry.block_bytes or None
        if entry.type_name and not site.name:
            site.name = self.table.string(entry.type_name)
            self._on_renamed(site.id)
        return site

    def _untouched_shares(
        self, header: table.Header, entries: list[table.Site]
    ) -> dict[int, float]:
        """For each slot, the share of its large blocks and mappings that is not in memory."""
        kinds = {each.slot: each.kind for each in entries if each.span_bytes}
        untouched: dict[int, float] = defaultdict(float)
        spans = self.table.spans(header)
        self._full_blocks &= spans
        with closing(Pagemap(self._handle.folder)) as pagemap:
            for span in filter(table.is_sound, spans - self._full_blocks):
                address, size_bytes, weight_bytes, slot = span
                kind = kinds.get(slot, "pymalloc")
                if kind == "pymalloc":  # it fills one arena before it opens the next
                    continue
                resident = pagemap.resident_bytes(address, size_bytes, kind == "shared")
                if resident < size_bytes and weight_bytes:
                    untouched[slot] += weight_bytes * (1 - resident / size_bytes)
                # A block stays in memory until it is freed. A mapping's pages may be given back.
                elif kind == "block":
                    self._full_blocks.add(span)
        weights: dict[int, int] = defaultdict(int)
        for _, _, weight_bytes, slot in filter(table.is_sound, spans if untouched else ()):
            weights[slot] += weight_bytes
        return {slot: missing / weights[slot] for slot, missing in untouched.items()}

    def _largest(self, totals: dict[Site, Share]) -> Shares:
        """The largest stacks one by one, and the rest folded into ever coarser sites."""
        shares: Shares = {}
        for count in (*LISTED_SITES, len(totals)):
            ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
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
        free = header.free_heap_bytes if header.free_heap_readings else -1
        if self._settled and self._settled[0] == raw and self._settled[1].heap.free == free:
            return self._settled[1]
        entries = self.table.sites(raw, header)
        try:
            untouched = self._untouched_shares(header, entries)
        except OSError:
            return None  # reserved bytes must not pass for resident ones
        totals: dict[Site, Share] = {}
        makers: dict[Site, Share] = {}
        by_kind: dict[str, float] = defaultdict(float)
        self._resident_shares = {}
        for entry in entries:
            if (site := self._site(entry)) is None:
                continue
            if entry.kind in MAKERS:
                makers[site] = _sum(makers.get(site), (entry.blocks, entry.blocks))
                continue
            resident = max(0, entry.live_bytes - entry.span_bytes * untouched.get(entry.slot, 0))
            if resident < entry.live_bytes:
                self._resident_shares[entry.hash] = resident / entry.live_bytes
            by_kind[entry.kind] += resident
            if entry.kind != "pymalloc":
                totals[site] = _sum(totals.get(site), (resident, entry.live_bytes))
        if len(self._stacks) > 2 * header.site_count:
            self._stacks = {e.hash: self._stacks[e.hash] for e in entries if e.hash in self._stacks}
        heap = Heap(
            blocks=int(by_kind["block"]),
            objects=int(by_kind["object"]),
            pymalloc=int(by_kind["pymalloc"]),
            mappings=int(by_kind["mapping"] + by_kind["reservation"] + by_kind["pool"]),
            interval=header.interval_bytes,
            free=free,
        )
        snapshot = Snapshot(self._largest(totals), self._largest(makers), heap)
        self._settled = None if untouched or heap.mappings else (raw, snapshot)
        return snapshot

    def _entries(self, with_idle: bool) -> list[table.Site]:
        header = self.read_header()
        return self.table.sites(self.table.raw_sites(header), header, with_idle) if header else []

    def site_id(self, hash_: int) -> int | None:
        sites = (self._site(each) for each in self._entries(with_idle=False) if each.hash == hash_)
        site = next(sites, None)
        return self._catalog.report(site) if site else None

    def shared_bytes(self) -> int:
        """The size of its writable shared mappings, touched or not."""
        entries = self._entries(with_idle=False)
        return sum(entry.live_bytes for entry in entries if entry.kind == "shared")

    def at_peak(self) -> dict[int, int]:
        """What was allocated when the traced total was at its largest, between readings too."""
        totals: dict[Site, Share] = {}
        for entry in self._entries(with_idle=True):
            is_counted = entry.peak_bytes and entry.kind in ("block", "object", "mapping", "shared")
            if is_counted and (site := self._site(entry)):
                resident = entry.peak_bytes * self._resident_shares.get(entry.hash, 1)
                totals[site] = _sum(totals.get(site), (resident, 0))
        return {site: int(share[0]) for site, share in self._largest(totals).items()}

    def survivors(self) -> dict[int, tuple[int, int]] | None:
        """Bytes and blocks by site that Python's shutdown did not free, if it ran in full."""
        entries = self._entries(with_idle=False)
        if not (self.header and self.header.python_shut_down):
            return None
        totals: dict[Site, Share] = {}
        for entry in entries:
            if entry.kind in ("block", "object") and (site := self._site(entry)):
                resident = entry.live_bytes * self._resident_shares.get(entry.hash, 1)
                totals[site] = _sum(totals.get(site), (resident, entry.blocks))
        return {site: (int(a), int(b)) for site, (a, b) in self._largest(totals).items()}


def _sum(total: Share | None, share: Share) -> Share:
    return (total[0] + share[0], total[1] + share[1]) if total else share
