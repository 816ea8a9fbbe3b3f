"""Computes the whole job's memory on this host, with each shared page counted once.

Summed RSS counts a shared page in every process. PSS does not, but needs smaps, which are costly,
and mixing an old PSS with a new one counts pages twice after a fork. So each full round of smaps
yields a correction, which is applied to the polled RSS until the next round ends.

A *segment* is a piece of shared memory: a file in /dev/shm, a memfd or a System V segment.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from memwhy.probes import shm
from memwhy.probes.smaps import Smaps
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

# A segment is written again when it has grown by this factor, or has new users.
NOTABLE_GROWTH = 1.05
# These bound the recording, and the recorder's memory, for a job that creates segments without end.
MAX_SEGMENT_RECORDS = 4000
MAX_FOLLOWED_FILES = 200_000
# The kernel dates a process to a hundredth of a second.
START_SLACK_S = 0.02


@dataclass
class _SharedMapping:
    """One file or segment, summed over all the processes that map it."""

    name: str
    is_shared_memory: bool
    size_bytes: int = 0
    most_rss_bytes: int = 0  # in any one process
    pss_bytes: int = 0
    fresh_pss_bytes: int = 0  # from the processes that were read in this round
    huge_shared_bytes: int = 0
    earlier_bytes: int = 0  # `resident_bytes` after the round before
    keys: set[int] = field(default_factory=set)  # of the processes that map it

    @property
    def resident_bytes(self) -> int:
        """The best estimate of how much is resident. An old PSS is too large once others have come
        to share the pages, so it may not raise the figure. The other inputs are lower bounds, as
        PSS leaves out processes outside the job."""
        kept_bytes = min(self.pss_bytes, self.earlier_bytes)
        fresh_bytes = self.fresh_pss_bytes + self.huge_shared_bytes
        return min(self.size_bytes, max(self.most_rss_bytes, fresh_bytes, kept_bytes))


def _families(processes: Collection[TrackedProcess]) -> Iterable[list[TrackedProcess]]:
    """Group the processes that may share anonymous pages through fork. The eldest is first."""
    families = defaultdict(list)
    for process in processes:
        root = process
        while root.info.is_fork and root.parent:
            root = root.parent
        families[root].append(process)
    return families.values()


class Footprint:
    """The job's total memory, and the segments that it has created."""

    def __init__(self) -> None:
        # The anonymous bytes in each process's RSS that are counted in a relative.
        self._counted_elsewhere: dict[TrackedProcess, int] = {}
        self._mapped: dict[bytes, _SharedMapping] = {}  # by device and inode
        self._last_round: dict[TrackedProcess, Smaps] = {}
        self._mapped_bytes = 0
        self._created: dict[bytes, int] = {}  # each segment's path, with its creator's key
        self._creators: dict[int, int] = {}  # the key of each pid, for System V segments
        self._nameless: dict[TrackedProcess, list[shm.ShmSegment]] = {}
        # The job's own segments that still exist, each with its creator's key.
        self._own_segments: dict[bytes, tuple[shm.ShmSegment, int]] = {}
        self._written: dict[bytes, records.SegmentRecord] = {}
        self._records_left = MAX_SEGMENT_RECORDS
        self.segment_bytes = 0
        self.segment_count = 0
        self.segment_size_bytes = 0

    def note_start(self, process: TrackedProcess) -> None:
        """Note a new process. A fork is taken to share all its pages until smaps say otherwise."""
        self._creators[process.handle.pid] = process.key
        if len(self._creators) > MAX_FOLLOWED_FILES:
            del self._creators[next(iter(self._creators))]
        if process.info.is_fork and process.memory:
            self._counted_elsewhere[process] = process.memory.anonymous

    def forget(self, process: TrackedProcess) -> None:
        """Note that a process has ended or called exec, and shares no anonymous page any more."""
        for known in (self._counted_elsewhere, self._nameless):
            known.pop(process, None)

    def note_created(self, path: bytes, key: int) -> None:
        """Note a file in /dev/shm that the process with this key has created."""
        if len(self._created) < MAX_FOLLOWED_FILES:
            self._created[path] = key

    def note_descriptors(self, process: TrackedProcess) -> None:
        """Find the memfds and unlinked segments that a process keeps alive by a descriptor."""
        self._nameless[process] = shm.open_nameless_files(process.handle.folder)

    def measure_segments(self) -> None:
        """Measure the shared memory that the job has created, whether or not anyone maps it."""
        files = {path: shm.stat_file(path) for path in self._created}
        self._created = {path: key for path, key in self._created.items() if files[path]}
        own = [(file, self._created[path]) for path, file in files.items() if file]
        own += [(file, process.key) for process, held in self._nameless.items() for file in held]
        own += [
            (segment, self._creators[pid])
            for segment, pid in shm.system_v_segments().items()
            if pid in self._creators
        ]
        self._own_segments = {segment.id: (segment, key) for segment, key in own}
        self.segment_bytes = sum(
            segment.resident_bytes for segment, _ in self._own_segments.values()
        )
        self.segment_count = len(self._own_segments)
        self.segment_size_bytes = sum(
            segment.size_bytes for segment, _ in self._own_segments.values()
        )
        self._mapped_bytes = sum(
            mapped.resident_bytes
            for id_, mapped in self._mapped.items()
            if id_ not in self._own_segments
        )

    def _divide_anonymous(self, family: list[TrackedProcess]) -> None:
        """Decide how much of each process's anonymous memory is counted in its relatives. PSS adds
        up only if all of it was read after the last fork. Until then, the shared pages count in the
        eldest."""
        forked_s = max(process.info.start_ms for process in family) / 1000 + START_SLACK_S
        for process in family:
            process.has_outdated_pss = len(family) > 1 and process.at_last_smaps[0] < forked_s
        is_outdated = any(process.has_outdated_pss for process in family)
        for process in family:
            if smaps := process.smaps:
                by_pss = smaps.anonymous_private + smaps.anonymous_shared - smaps.anonymous_pss
                is_eldest = process is family[0]
                if is_eldest:  # no PSS has the shared hugetlb pages
                    by_pss -= smaps.huge_inherited
                by_age = 0 if is_eldest else smaps.anonymous_shared
                self._counted_elsewhere[process] = by_age if is_outdated else by_pss

    def end_round(self, processes: Collection[TrackedProcess]) -> None:
        """Recompute the corrections from the latest smaps of every process."""
        for family in _families(processes):
            self._divide_anonymous(family)
        earlier, self._mapped = self._mapped, {}
        readings = {process: process.smaps for process in processes if process.smaps}
        for process, smaps in readings.items():
            is_fresh = smaps is not self._last_round.get(process)
            for id_, file in smaps.files.items():
                mapped = self._mapped.get(id_)
                if mapped is None:
                    mapped = self._mapped[id_] = _SharedMapping(file.name, file.is_shared_memory)
                    mapped.earlier_bytes = earlier[id_].resident_bytes if id_ in earlier else 0
                mapped.size_bytes = max(mapped.size_bytes, file.size_bytes)
                mapped.most_rss_bytes = max(mapped.most_rss_bytes, file.distinct_bytes)
                mapped.pss_bytes += file.pss_bytes
                if is_fresh:
                    mapped.fresh_pss_bytes += file.pss_bytes
                mapped.huge_shared_bytes = max(mapped.huge_shared_bytes, file.huge_shared_bytes)
                mapped.keys.add(process.key)
        self._last_round = readings
        self.measure_segments()

    def total_bytes(self, processes: Collection[TrackedProcess]) -> int:
        """Return the job's memory now: the last poll's counters, with the corrections applied."""
        anonymous = mapped_now = 0
        for process in processes:
            if memory := process.memory:
                anonymous += max(0, memory.anonymous - self._counted_elsewhere.get(process, 0))
                mapped_now += memory.file + memory.shared
        anonymous += sum(process.gpu_host_bytes for process in processes)
        return anonymous + min(self._mapped_bytes, mapped_now) + self.segment_bytes

    def changed_segments(self) -> list[records.SegmentRecord]:
        """Return records for the segments that are new, have grown, or have new users."""
        found = {
            id_: (mapped.name, mapped.size_bytes, mapped.resident_bytes, mapped.keys)
            for id_, mapped in self._mapped.items()
            if mapped.is_shared_memory
        }
        for id_, (own, key) in self._own_segments.items():
            users = found[id_][3] if id_ in found else {key}
            found[id_] = (own.name, own.size_bytes, own.resident_bytes, users)
        changed = []
        for id_, (name, size_bytes, resident_bytes, keys) in found.items():
            old = self._written.get(id_)
            is_same = (
                old
                and keys <= {*old.keys}
                and resident_bytes <= old.resident_bytes * NOTABLE_GROWTH
            )
            if is_same or not self._records_left:
                continue
            self._records_left -= 1
            self._written[id_] = records.SegmentRecord(
                id=id_.decode(),
                name=name,
                size_bytes=size_bytes,
                resident_bytes=max(resident_bytes, old.resident_bytes if old else 0),
                keys=sorted(keys.union(old.keys if old else ())),
            )
            changed.append(self._written[id_])
        return changed
