"""What `memwhy report` finds in a runtime's own heap snapshots. Its fields are the JSON's."""

from dataclasses import dataclass

from memwhy.holder import Holder
from memwhy.model.contents import TypeTotal

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class SnapshotContents:
    """Of two snapshots, each holder's and type's bytes and count are what it gained."""

    format: int = FORMAT
    files: tuple[str, ...]  # the earlier first
    heap: str  # such as "JavaScript heap"
    live_bytes: int
    gained_bytes: int | None  # None for one snapshot
    holders: tuple[Holder, ...]
    types: tuple[TypeTotal, ...]
