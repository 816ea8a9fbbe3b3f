"""What one walk found, as plain data. Agreement and ranking need nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memwhy.holders.checksums import Contents
from memwhy.holders.heap import Sample
from memwhy.holders.paths import Path

# A probe is a block that was chosen for what it is, and stands for no others. So it weighs little.
CONTAINER_WEIGHT, ENTRY_WEIGHT = 0, 1


class Weight(NamedTuple):
    """What only one object or root leads to."""

    name: str
    size_bytes: int
    retained: frozenset[int]  # the samples and the other weighed objects that are among that
    limit: int | None = None  # a bound that is written beside it


@dataclass(frozen=True, kw_only=True)
class Walk:
    """Each mapping is by address."""

    start_s: float
    end_s: float
    counted_s: float  # when the entries on its paths were read
    samples: Sequence[Sample]  # of the blocks that its span added, and the probes
    paths: Mapping[int, Path]  # of those, and of the samples of the walk before
    # Entries gained a second between the censuses, by each container that both listed.
    paces: Mapping[int, float] = field(default_factory=dict)
    weights: Mapping[int, Weight] = field(default_factory=dict)
    # Of each weak container, some of the objects whose death would remove an entry.
    referents: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # Second paths to samples, which avoid every weighed object.
    detours: Mapping[int, Path] = field(default_factory=dict)
    # How each sample's block began, before the traversal.
    contents: Contents = field(default_factory=dict)
    # Whether each container that was watched has been seen to lose an entry.
    removals: Mapping[int, bool] = field(default_factory=dict)

    def with_removals(self, removals: Mapping[int, bool]) -> "Walk":
        return replace(self, removals=removals)

    def rate(self, size_bytes: float) -> float:
        return size_bytes / (self.end_s - self.start_s)
