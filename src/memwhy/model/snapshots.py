"""What `memwhy report` finds in a runtime's own heap snapshots. Its fields are the JSON's."""

from dataclasses import dataclass

from memwhy.holder import Holder

FORMAT = 1


@dataclass(frozen=True)
class ClassTotal:
    """The objects themselves, without what they keep."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class SnapshotContents:
    """Of two snapshots, each holder's and type's bytes and count are what it gained."""

    format: int = FORMAT
    files: tuple[str, ...]  # the earlier first
    heap: str  # in words
    live_bytes: int
    gained_bytes: int | None  # None for one snapshot
    holders: tuple[Holder, ...]
    types: tuple[ClassTotal, ...]
