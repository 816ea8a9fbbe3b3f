"""The result of one heap walk, as plain data. agreement.py and ranking.py need nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memwhy.holders.checksums import BlockChecksums
from memwhy.holders.heap import Sample
from memwhy.holders.paths import Path

# Sample weights for probes: blocks that were chosen because they grew or are new. Unlike a random
# sample, a probe stands for no other blocks.
CONTAINER_WEIGHT, ENTRY_WEIGHT = 0, 1


class RetainedSize(NamedTuple):
    """What one holder retains: the blocks that no root reaches except through it."""

    name: str
    size_bytes: int
    retained: frozenset[int]  # addresses of the samples and of the other holders among them
    limit: int | None = None  # inferred from an attribute such as `max_entries`


@dataclass(frozen=True, kw_only=True)
class WalkEvidence:
    """What one walk found about its span, the time since the census before it.

    The keys of every mapping are addresses.
    """

    start_s: float
    end_s: float
    counted_s: float  # when the lengths of the containers on the paths were read
    samples: Sequence[Sample]  # of the blocks that are new in the span, and the probes
    paths: Mapping[int, Path]  # to those samples, and to the previous walk's
    # Entries gained per second, by each container that both censuses listed.
    entry_rates: Mapping[int, float] = field(default_factory=dict)
    weights: Mapping[int, RetainedSize] = field(default_factory=dict)
    # For each weak container, some of the objects whose death would remove an entry.
    referents: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # Second paths to samples, which avoid every holder that was weighed.
    detours: Mapping[int, Path] = field(default_factory=dict)
    # A checksum of the start of each sample's block, taken before the traversal.
    contents: BlockChecksums = field(default_factory=dict)
    # Whether each container that was watched has been seen to lose an entry.
    removals: Mapping[int, bool] = field(default_factory=dict)

    def with_removals(self, removals: Mapping[int, bool]) -> "WalkEvidence":
        return replace(self, removals=removals)

    def rate(self, size_bytes: float) -> float:
        """Return a gain over the span in bytes per second."""
        return size_bytes / (self.end_s - self.start_s)
