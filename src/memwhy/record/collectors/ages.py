"""Records when each site's live blocks were born. A leak has survivors of every age, and a full
cache only young ones. The tracer's samples show that for native code too, with no walk."""

import time
from collections import defaultdict

from memwhy.holder import AGES, Births
from memwhy.record.collectors.budget import Budget
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.member import Member

CPU_SHARE = 0.0005
BUCKETS, SITES = 8, 12
# A process's ages are recorded again after this share of its own age, within these bounds.
AGE_SHARE, LEAST_GAP_S, MOST_GAP_S = 0.25, 8, 3600


class Ages(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = Budget(CPU_SHARE)
        self._due_s: dict[Member, float] = {}

    def _record(self, member: Member, age_s: float) -> None:
        if not (member.image and (header := member.image.table.header())):
            return
        table = member.image.table
        samples, sites = table.all_samples(header), table.sites_on(header, None)
        hashes = {site.slot: site.hash for site in sites if site.kind in ("block", "object")}
        now_s, by_site = time.monotonic(), defaultdict[int, list[int]](lambda: [0] * BUCKETS)
        for _, _, weight_bytes, born_ns, _, slot in samples:
            if site_hash := hashes.get(slot):
                bucket = int(BUCKETS * (1 - (now_s - born_ns / 1e9) / age_s))
                if not 0 <= bucket < BUCKETS:
                    bucket = 0 if bucket < 0 else BUCKETS - 1
                by_site[site_hash][bucket] += weight_bytes
        # What is left from start-up says least, however large it is.
        ranked = sorted(by_site, key=lambda site: (sum(by_site[site][1:]), by_site[site][0]))
        if ids := member.image.site_ids(ranked[-SITES:]):
            body = Births(span_s=age_s, born_bytes=tuple((*by_site[each],) for each in ids))
            self.context.note(member, AGES, body, list(ids.values()))

    def visit(self, member: Member) -> None:
        now_s = self.context.now_ms() / 1000
        due_s = self._due_s.setdefault(member, now_s + LEAST_GAP_S)
        if now_s < due_s or not member.is_kept or self._budget.wait_s(now_s, len(self._due_s)):
            return
        age_s = max(LEAST_GAP_S, now_s - member.info.start_ms / 1000)
        self._due_s[member] = now_s + min(max(LEAST_GAP_S, AGE_SHARE * age_s), MOST_GAP_S)
        before_s = time.process_time()
        self._record(member, age_s)
        self._budget.spend(time.process_time() - before_s)

    def note_end(self, member: Member) -> None:
        self._due_s.pop(member, None)

    note_exec = note_end
