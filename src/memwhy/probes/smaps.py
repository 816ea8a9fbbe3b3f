"""Parses /proc/PID/smaps into totals of what a process's memory is made of.

Reading that file blocks the process's mmap calls, so callers read it seldom.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from memwhy.probes import proc

# glibc maps the heap of each thread arena at a multiple of this.
ARENA_BYTES = 64 << 20
# A managed heap of up to about 30 GiB may lie below this, so that its pointers fit in 32 bits.
COMPRESSED_HEAP_END = 32 << 30
# A mapping that follows an inaccessible one of at most this size, and has at least the second size,
# is taken for a thread's stack.
MAX_GUARD_BYTES = 64 << 10
LEAST_STACK_BYTES = 16 << 10

# The names of the kinds of anonymous memory.
MAIN_HEAP = "[heap]"
THREAD_HEAPS = "[thread heaps]"
STACKS = "[stacks]"
ANONYMOUS = "[anonymous mappings]"
HUGE_PAGES = "[huge pages]"

_MAPPING = re.compile(
    rb"([0-9a-f]+)-([^ ]+) (....) ([^ ]+) ([^ ]+ \d+) *(.*)\n"
    rb"[^R]*Rss: +([^ ]+) kB\nPss: +([^ ]+) kB\n(?:.*\n){2,3}?"
    rb"Private_Clean: +([^ ]+) kB\nPrivate_Dirty: +([^ ]+) kB\n.*\nAnonymous: +([^ ]+) kB\n"
    rb"(?:KSM:.*\n)?(?:LazyFree: +([^ ]+) kB\n)?"
    rb"[^V]*(?:V[^V]*)*?VmFlags:(.*)\n"
)
# hugetlb pages are in neither Rss nor Pss. Here "shared" means only that two processes map them.
_HUGE = re.compile(
    rb"^([0-9a-f]+)-.*\n(?:[A-Z].*\n)*?Shared_Hugetlb: +(\d+) kB\nPrivate_Hugetlb: +(\d+) kB",
    re.MULTILINE,
)
_EXECUTABLE, _SHARED = b"xs"
_SHARED_MEMORY = (b"/dev/shm/", b"/memfd:", b"/SYSV", b"/dev/zero", b"[anon_shmem", b"/run/shm/")


@dataclass(slots=True)
class FileMappings:
    """All of one process's mappings of one file or shared-memory segment."""

    name: str
    is_shared_memory: bool
    size_bytes: int = 0  # as far as it is mapped
    rss_bytes: int = 0
    pss_bytes: int = 0
    huge_shared_bytes: int = 0  # shared hugetlb pages, which no PSS includes
    # One process may map the same pages several times, so the most at each offset is kept.
    rss_by_offset: dict[bytes, int] = field(default_factory=dict)

    @property
    def distinct_bytes(self) -> int:
        """The resident bytes, with a page that is mapped several times counted once."""
        return min(self.size_bytes, sum(self.rss_by_offset.values()))


@dataclass(slots=True)
class Smaps:
    """The totals of one process, in bytes. They leave out the mappings of the tracer's table."""

    pss: int = 0
    anonymous_pss: int = 0
    anonymous_private: int = 0
    anonymous_shared: int = 0  # with the processes that it forked, or was forked from
    largest_anonymous: int = 0  # the most private bytes in one mapping, the main heap aside
    low_anonymous: int = 0  # in unnamed mappings below COMPRESSED_HEAP_END
    lazy_free: int = 0  # given back with MADV_FREE, and not yet taken by the kernel
    huge_private: int = 0  # hugetlb pages in private mappings
    huge_inherited: int = 0  # those of them that a fork still shares, which no PSS has
    has_shared_huge: bool = False  # it has a shared hugetlb mapping, touched or not
    table_bytes: int = 0
    count: int = 0  # of mappings
    anonymous_regions: Counter[str] = field(default_factory=Counter)
    # Start, end, anonymous bytes and whether it is executable, of each mapping of no file.
    anonymous_spans: list[tuple[int, int, int, bool]] = field(default_factory=list)
    files: dict[bytes, FileMappings] = field(default_factory=dict)  # by device and inode
    libraries: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)  # the names of the mapped tracer's tables

    def mapped_bytes(self, is_shared_memory: bool) -> int:
        """Return the RSS of the mapped shared memory, or else of the other mapped files."""
        files = self.files.values()
        return sum(file.rss_bytes for file in files if file.is_shared_memory == is_shared_memory)


def _anonymous_region(start: int, end: int, path: bytes, flags: bytes, guard_end: int) -> str:
    """Return the kind of a mapping's anonymous memory. `guard_end` is where the last guard mapping
    ended."""
    if path == b"[heap]":
        return MAIN_HEAP
    if start % ARENA_BYTES == 0 and end - start <= ARENA_BYTES and b" nr" in flags and not path:
        return THREAD_HEAPS
    has_guard = start == guard_end or b" gu" in flags
    if path == b"[stack]" or (has_guard and end - start >= LEAST_STACK_BYTES and not path):
        return STACKS
    return proc.text(path) or ANONYMOUS


def _add_private_huge(smaps: Smaps, shared: int, private: int) -> None:
    smaps.huge_private += shared + private
    smaps.huge_inherited += shared
    smaps.anonymous_shared += shared
    smaps.anonymous_private += private
    smaps.anonymous_pss += private
    smaps.pss += private
    smaps.anonymous_regions[HUGE_PAGES] += shared + private


def parse(data: bytes, tables_folder: bytes | None = None) -> Smaps:
    """Return the totals of an smaps file. Files in `tables_folder` are the tracer's tables."""
    smaps = Smaps()
    guard_end = 0
    # A mapping that grows while the file is read is listed again each time, and the last one
    # counts.
    mappings = {mapping[0]: mapping for mapping in _MAPPING.findall(data)}.values()
    smaps.count = len(mappings)
    has_huge = any(b" ht" in flags for flags in {mapping[-1] for mapping in mappings})
    huge = {first: sizes for first, *sizes in _HUGE.findall(data)} if has_huge else {}
    for first, last, access, offset, inode, path, *sizes, flags in mappings:
        # `sizes` has Rss, Pss, Private_Clean, Private_Dirty, Anonymous and LazyFree, in KiB.
        start, end = int(first, 16), int(last, 16)
        is_file = inode != b"00:00 0"
        if not is_file:
            if access == b"---p" and end - start <= MAX_GUARD_BYTES:
                guard_end = end
        elif tables_folder and path.startswith(tables_folder):
            smaps.tables.add(proc.text(path[len(tables_folder) + 1 :]))
            smaps.table_bytes += int(sizes[0]) << 10
            continue
        elif access[2] == _EXECUTABLE:
            smaps.libraries.add(proc.text(path))
        is_huge = has_huge and b" ht" in flags
        if sizes[0] == b"0" and access[3] != _SHARED and not is_huge:
            continue
        rss, pss, anonymous = int(sizes[0]) << 10, int(sizes[1]) << 10, int(sizes[4]) << 10
        if is_huge:
            huge_shared, pss = (int(kib) << 10 for kib in huge.get(first, (0, 0)))
            if access[3] != _SHARED:
                _add_private_huge(smaps, huge_shared, pss)
                continue
            rss, smaps.has_shared_huge = huge_shared + pss, True
        smaps.pss += pss
        anonymous_pss = pss * anonymous // rss if anonymous else 0
        if anonymous:
            clean, dirty = int(sizes[2]) << 10, int(sizes[3]) << 10
            private = min(anonymous, dirty if is_file else clean + dirty)
            anonymous_pss = max(anonymous_pss, private)
            smaps.anonymous_pss += anonymous_pss
            smaps.anonymous_private += private
            smaps.lazy_free += int(sizes[5] or 0) << 10
            if not is_file:
                smaps.anonymous_spans.append((start, end, anonymous, access[2] == _EXECUTABLE))
            if path != b"[heap]":
                smaps.largest_anonymous = max(smaps.largest_anonymous, private)
            if end <= COMPRESSED_HEAP_END and not path:
                smaps.low_anonymous += anonymous
            smaps.anonymous_shared += anonymous - private
            smaps.anonymous_regions[_anonymous_region(start, end, path, flags, guard_end)] += (
                anonymous
            )
        if is_file:
            id_ = b"sysv " + inode.split()[1] if path.startswith(b"/SYSV") else inode
            file = smaps.files.get(id_) or smaps.files.setdefault(
                id_, FileMappings(proc.text(path), is_huge or path.startswith(_SHARED_MEMORY))
            )
            if (reach := int(offset, 16) + end - start) > file.size_bytes:
                file.size_bytes = reach
            if (own := rss - anonymous) > file.rss_by_offset.get(offset, 0):
                file.rss_by_offset[offset] = own
            file.rss_bytes += own
            if is_huge:
                file.huge_shared_bytes += rss - pss
            file.pss_bytes += pss - anonymous_pss
    return smaps
