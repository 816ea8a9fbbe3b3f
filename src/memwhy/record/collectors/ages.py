"""Records when the live blocks of each allocation site were allocated.

A leak has survivors of every age, and a full cache only young ones. The tracer's samples carry
their time of allocation, so this works for native code too, with no walk of the heap.
"""

import time
from collections import defaultdict

from memwhy.holder import AGES, Births
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess

CPU_SHARE = 0.0005
# A process's life is cut into this many equal periods, and this many sites are recorded.
BUCKETS, SITES = 8, 12
# A process's ages are recorded again after this share of its own age, within these bounds.
AGE_SHARE, LEAST_GAP_S, MOST_GAP_S = 0.25, 8, 3600


class Ages(Collector):
    """Writes a histogram of ages for the largest sites of each traced process."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        self._due_s: dict[TrackedProcess, float] = {}

    def _record(self, process: TrackedProcess, age_s: float) -> None:
        """Write the bytes that each site still holds from each period of the process's life."""
        if not (process.image and (header := process.image.table.header())):
            return
        table = process.image.table
        samples, sites = table.all_samples(header), table.sites_on(header, None)
        hashes = {site.slot: site.hash for site in sites if site.kind in ("block", "object")}
        now_s, by_site = time.monotonic(), defaultdict[int, list[int]](lambda: [0] * BUCKETS)
        for _, _, weight_bytes, born_ns, _, slot in samples:
            if site_hash := hashes.get(slot):
                bucket = int(BUCKETS * (1 - (now_s - born_ns / 1e9) / age_s))
                if not 0 <= bucket < BUCKETS:
                    bucket = 0 if bucket < 0 else BUCKETS - 1
                by_site[site_hash][bucket] += weight_bytes
        # Sites are ranked without the first period: what is left from start-up says least, however
        # large.
        ranked = sorted(by_site, key=lambda site: (sum(by_site[site][1:]), by_site[site][0]))
        if ids := process.image.site_ids(ranked[-SITES:]):
            body = Births(span_s=age_s, born_bytes=tuple((*by_site[each],) for each in ids))
            self.context.note(process, AGES, body, list(ids.values()))

    def visit(self, process: TrackedProcess) -> None:
        now_s = self.context.now_ms() / 1000
        due_s = self._due_s.setdefault(process, now_s + LEAST_GAP_S)
        if now_s < due_s or not process.is_kept or self._budget.wait_s(now_s, len(self._due_s)):
            return
        age_s = max(LEAST_GAP_S, now_s - process.info.start_ms / 1000)
        self._due_s[process] = now_s + min(max(LEAST_GAP_S, AGE_SHARE * age_s), MOST_GAP_S)
        before_s = time.process_time()
        self._record(process, age_s)
        self._budget.spend(time.process_time() - before_s)

    def note_end(self, process: TrackedProcess) -> None:
        self._due_s.pop(process, None)

    note_exec = note_end
