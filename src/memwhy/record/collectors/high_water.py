"""Decides when memory stands at a new high that is worth a snapshot of its holders. It reads
nothing."""

from dataclasses import dataclass

# A high is new from this factor above the size at the last snapshot.
NEW_FACTOR = 1.05
# Memory that is still rising gets a snapshot after this factor, since it may fall, or the process
# be killed, right at the top.
CLIMB_FACTOR = 1.3
# A size that gains under this share from one reading to the next has stopped rising.
LEVEL_SHARE = 0.01
# A size that has not risen for this long may well be the top.
LASTING_S = 5
# A snapshot may have caught a rise just short of its top, with a variable still half built. So a
# size that has stood level for this long gets another, while this share of the budget is not spent.
SETTLED_S, SETTLED_BUDGET_SHARE = 1, 0.25
# Snapshots take this share of a core, plus the larger share until they have used an allowance.
CPU_SHARE, EARLY_CPU_SHARE, ALLOWANCE_S = 0.0025, 0.5, 8


def snapshot_budget_s(now_s: float) -> float:
    """Return the CPU time that all snapshots may have taken by now."""
    return min(ALLOWANCE_S, EARLY_CPU_SHARE * now_s) + CPU_SHARE * now_s


@dataclass
class HighWaterMark:
    """Follows the size of one process's own memory, or of its tensors on one GPU."""

    least_bytes: int  # a smaller size is of no interest
    _snapshot_bytes: int = 0  # the size at the last snapshot
    _snapshot_s: float = 0  # the time of that reading
    _size_bytes: int = 0
    _read_s: float = 0
    _risen_s: float = 0
    _is_level: bool = False

    def add(self, size_bytes: int, read_s: float) -> None:
        """Take in a size that was read at `read_s`. A reading that is given again is ignored."""
        if read_s > self._read_s:
            self._is_level = size_bytes <= self._size_bytes * (1 + LEVEL_SHARE)
            self._risen_s = self._risen_s if self._is_level else read_s
            self._size_bytes, self._read_s = size_bytes, read_s

    def is_due(self, spent_share: float) -> bool:
        """Whether to take a snapshot now. The larger the share of the budget that is spent, the
        higher a high must be, so that some is left for the top."""
        has_lasted = self._read_s - self._risen_s >= LASTING_S
        factor = NEW_FACTOR + (0 if has_lasted else (CLIMB_FACTOR - NEW_FACTOR) * spent_share)
        has_settled = self._snapshot_s < self._risen_s <= self._read_s - SETTLED_S
        if has_settled and spent_share < SETTLED_BUDGET_SHARE:
            factor = 1 + LEVEL_SHARE
        is_new = self._size_bytes >= max(self.least_bytes, factor * self._snapshot_bytes)
        return is_new and (
            self._is_level or self._size_bytes >= CLIMB_FACTOR * self._snapshot_bytes
        )

    def note_snapshot(self) -> None:
        self._snapshot_bytes, self._snapshot_s = self._size_bytes, self._read_s

    def note_postponed(self) -> None:
        """Note that the process was still importing, so this size is due again once it stands
        level."""
        self._snapshot_bytes = int(self._snapshot_bytes / NEW_FACTOR**2)
