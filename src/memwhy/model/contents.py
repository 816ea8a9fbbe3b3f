"""What one look finds in a process's heap. Its fields are the JSON's: see docs/holders.md."""

from dataclasses import dataclass

from memwhy.holder import Holder

FORMAT = 1


@dataclass(frozen=True)
class TypeTotal:
    """The objects themselves, without what they keep. Native types are estimated."""

    name: str
    count: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ProcessContents:
    """The holders, `other_bytes` and `unplaced_bytes` add up to `live_bytes`."""

    pid: int
    name: str
    rss_bytes: int
    live_bytes: int
    free_bytes: int
    holders: tuple[Holder, ...]
    other_bytes: int
    unplaced_bytes: int
    types: tuple[TypeTotal, ...]


@dataclass(frozen=True, kw_only=True)
class Contents:
    format: int = FORMAT
    processes: tuple[ProcessContents, ...]
