"""The whole job's memory on this host, with each shared page counted once.

Summed RSS counts a shared page in every process. PSS does not, but is costly, and mixing an old
reading with a new one counts pages twice after a fork. So each full round of smaps yields a
correction, which is applied to the quick readings until the next round ends.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from memwhy.probes import shm
from memwhy.probes.smaps import Smaps
from memwhy.record.processes.member import Member
from memwhy.store import records

# A segment is written again when it has grown by this factor, or has new users.
NOTABLE_GROWTH = 1.05
MAX_SEGMENT_RECORDS = 4000
MAX_FOLLOWED_FILES = 200_000
# The kernel dates a process to a hundredth of a second.
START_SLACK_S = 0.02


@dataclass
class _Mapped:
    name: str
    is_shared_memory: bool
    size_bytes: int = 0
    most_rss_bytes: int = 0
    pss_bytes: int = 0
    fresh_pss_bytes: int = 0  # from the processes that were read in this round
    huge_shared_bytes: int = 0
    earlier_bytes: int = 0
    keys: set[int] = field(default_factory=set)

    @property
    def resident_bytes(self) -> int:
        """An old PSS is too large once others have come to share the pages, so it cannot raise
        the figure. The rest are lower bounds: PSS leaves out processes outside the job."""
        kept_bytes = min(self.pss_bytes, self.earlier_bytes)
        fresh_bytes = self.fresh_pss_bytes + self.huge_shared_bytes
        return min(self.size_bytes, max(self.most_rss_bytes, fresh_bytes, kept_bytes))


def _families(members: Collection[Member]) -> Iterable[list[Member]]:
    """Processes that may share anonymous pages, the eldest first."""
    families = defaultdict(list)
    for member in members:
        root = member
        while root.info.is_fork and root.parent:
            root = root.parent
        families[root].append(member)
    return families.values()


class Footprint:
    def __init__(self) -> None:
        self._counted_elsewhere: dict[Member, int] = {}
        self._mapped: dict[bytes, _Mapped] = {}
        self._last_round: dict[Member, Smaps] = {}
        self._mapped_bytes = 0
        self._created: dict[bytes, int] = {}
        self._creators: dict[int, int] = {}
        self._nameless: dict[Member, list[shm.Segment]] = {}
        self._own: dict[bytes, tuple[shm.Segment, int]] = {}
        self._written: dict[bytes, records.SegmentRecord] = {}
        self._records_left = MAX_SEGMENT_RECORDS
        self.segment_bytes = 0
        self.segment_count = 0
        self.segment_size_bytes = 0

    def welcome(self, member: Member) -> None:
        self._creators[member.handle.pid] = member.key
        if len(self._creators) > MAX_FOLLOWED_FILES:
            del self._creators[next(iter(self._creators))]
        if member.info.is_fork and member.memory:
            self._counted_elsewhere[member] = member.memory.anonymous

    def forget(self, member: Member) -> None:
        """It has ended or called exec, and shares no anonymous page any more."""
        for known in (self._counted_elsewhere, self._nameless):
            known.pop(member, None)

    def note_created(self, path: bytes, key: int) -> None:
        if len(self._created) < MAX_FOLLOWED_FILES:
            self._created[path] = key

    def note_descriptors(self, member: Member) -> None:
        self._nameless[member] = shm.open_nameless_files(member.handle.folder)

    def measure_segments(self) -> None:
        """Shared memory that the job made, whether or not anyone maps it."""
        files = {path: shm.stat_file(path) for path in self._created}
        self._created = {path: key for path, key in self._created.items() if files[path]}
        own = [(file, self._created[path]) for path, file in files.items() if file]
        own += [(file, member.key) for member, held in self._nameless.items() for file in held]
        own += [
            (segment, self._creators[pid])
            for segment, pid in shm.system_v_segments().items()
            if pid in self._creators
        ]
        self._own = {segment.id: (segment, key) for segment, key in own}
        self.segment_bytes = sum(segment.resident_bytes for segment, _ in self._own.values())
        self.segment_count = len(self._own)
        self.segment_size_bytes = sum(segment.size_bytes for segment, _ in self._own.values())
        self._mapped_bytes = sum(
            mapped.resident_bytes for id_, mapped in self._mapped.items() if id_ not in self._own
        )

    def _divide_anonymous(self, family: list[Member]) -> None:
        """PSS adds up only if all of it is from after the last fork. Until it is, the eldest
        answers for the pages that the family shares."""
        forked_s = max(member.info.start_ms for member in family) / 1000 + START_SLACK_S
        for member in family:
            member.has_new_kin = len(family) > 1 and member.swept[0] < forked_s
        is_outdated = any(member.has_new_kin for member in family)
        for member in family:
            if smaps := member.smaps:
                by_pss = smaps.anonymous_private + smaps.anonymous_shared - smaps.anonymous_pss
                by_pss -= smaps.huge_inherited * (member is family[0])
                by_age = smaps.anonymous_shared * (member is not family[0])
                self._counted_elsewhere[member] = by_age if is_outdated else by_pss

    def end_round(self, members: Collection[Member]) -> None:
        for family in _families(members):
            self._divide_anonymous(family)
        earlier, self._mapped = self._mapped, {}
        readings = {member: member.smaps for member in members if member.smaps}
        for member, smaps in readings.items():
            is_fresh = smaps is not self._last_round.get(member)
            for id_, file in smaps.files.items():
                mapped = self._mapped.get(id_)
                if mapped is None:
                    mapped = self._mapped[id_] = _Mapped(file.name, file.is_shared_memory)
                    mapped.earlier_bytes = earlier[id_].resident_bytes if id_ in earlier else 0
                mapped.size_bytes = max(mapped.size_bytes, file.size_bytes)
                mapped.most_rss_bytes = max(mapped.most_rss_bytes, file.distinct_bytes)
                mapped.pss_bytes += file.pss_bytes
                mapped.fresh_pss_bytes += file.pss_bytes * is_fresh
                mapped.huge_shared_bytes = max(mapped.huge_shared_bytes, file.huge_shared_bytes)
                mapped.keys.add(member.key)
        self._last_round = readings
        self.measure_segments()

    def total_bytes(self, members: Collection[Member]) -> int:
        anonymous = mapped_now = 0
        for member in members:
            if memory := member.memory:
                anonymous += max(0, memory.anonymous - self._counted_elsewhere.get(member, 0))
                mapped_now += memory.file + memory.shared
        anonymous += sum(member.gpu_host_bytes for member in members)
        return anonymous + min(self._mapped_bytes, mapped_now) + self.segment_bytes

    def changed_segments(self) -> list[records.SegmentRecord]:
        found = {
            id_: (mapped.name, mapped.size_bytes, mapped.resident_bytes, mapped.keys)
            for id_, mapped in self._mapped.items()
            if mapped.is_shared_memory
        }
        for id_, (own, key) in self._own.items():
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
