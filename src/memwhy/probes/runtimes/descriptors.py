"""How many file descriptors a process has open, of which kinds, and how many it may have."""

import os
import random
import re
from collections import Counter
from typing import NamedTuple, Self

from memwhy.probes import proc
from memwhy.probes.runtimes.probe import UNKNOWN, Probe, Target

# The kinds are estimated from this many descriptors, and again once the count has changed by this
# share.
SAMPLED_LINKS, RESAMPLE_SHARE = 64, 0.2
# Where the kernel gives no count, each descriptor listed adds this much to the wait before the next
# poll.
WAIT_PER_LISTED_S = 0.001
# A process that has always had fewer than this is near no limit, and gets no readings.
MIN_RECORDED = 16
_LIMIT = re.compile(rb"Max open files +(\d+)")
_KINDS = {"socket:": "sockets", "pipe:": "pipes", "/": "files"}


class DescriptorCounts(NamedTuple):
    """The gauge's columns. The counts by kind are estimates from a sample."""

    open: int
    sockets: int
    files: int
    pipes: int
    limit: int  # the soft RLIMIT_NOFILE


def _kind_of(link: str) -> str:
    return next((kind for prefix, kind in _KINDS.items() if link.startswith(prefix)), "others")


class DescriptorProbe(Probe):
    """Polls the number of open descriptors of every process."""

    gauge, columns = "descriptors", DescriptorCounts._fields
    has_own_limits = False

    def __init__(self) -> None:
        super().__init__()
        self._sampled_count = -SAMPLED_LINKS
        self._shares: dict[str, float] = {}
        self._limit = UNKNOWN
        self._due_s = 0.0

    @classmethod
    def find(cls, target: Target) -> Self | None:
        return cls()

    def _sample(self, folder: str) -> None:
        numbers = os.listdir(f"{folder}/fd")
        chosen = random.sample(numbers, min(len(numbers), SAMPLED_LINKS))
        links = [link for each in chosen if (link := proc.read_link(f"{folder}/fd/{each}"))]
        self._shares = {kind: n / len(links) for kind, n in Counter(map(_kind_of, links)).items()}
        limit = _LIMIT.search(proc.read(f"{folder}/limits") or b"")
        self._limit = int(limit[1]) if limit else self._limit

    def read(self, target: Target) -> DescriptorCounts | None:
        if target.has_ended or target.age_s < self._due_s:
            return None
        try:
            # From Linux 6.2 on, the folder's size is the count.
            if not (count := os.stat(f"{target.folder}/fd").st_size):
                count = len(os.listdir(f"{target.folder}/fd"))
                self._due_s = target.age_s + count * WAIT_PER_LISTED_S
            if max(count, self._sampled_count) < MIN_RECORDED:
                return None
            if abs(count - self._sampled_count) > RESAMPLE_SHARE * max(count, SAMPLED_LINKS):
                self._sample(target.folder)
                self._sampled_count = max(count, MIN_RECORDED)
        except OSError:
            return None
        kinds = (
            round(count * self._shares.get(kind, 0)) for kind in DescriptorCounts._fields[1:-1]
        )
        return DescriptorCounts._make([count, *kinds, self._limit]) if count else None
