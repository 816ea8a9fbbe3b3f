"""The result of `memwhy report` on a runtime's own heap snapshots. Its fields are the JSON's."""

from dataclasses import dataclass

from memwhy.holder import Holder

FORMAT = 1


@dataclass(frozen=True)
class ClassTotal:
    """The objects of one class, without what they refer to."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class SnapshotContents:
    """The contents of one snapshot or, for two, what each holder and type gained."""

    format: int = FORMAT
    files: tuple[str, ...]  # the earlier first
    heap: str  # the heap's name, for messages
    live_bytes: int
    gained_bytes: int | None  # None for one snapshot
    holders: tuple[Holder, ...]
    types: tuple[ClassTotal, ...]
