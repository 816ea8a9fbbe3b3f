"""Decides what is worth an alert: each problem once, and each approach to a limit once."""

from dataclasses import dataclass
from typing import Literal

from memwhy.alerts.standing import Standing
from memwhy.model.report import Finding, ReportedLimit

# A limit is near when this much of it is in use, or when it is this close in time: a verdict takes
# a few seconds, and a checkpoint the rest.
NEAR_SHARE, NEAR_S = 0.9, 15
# A verdict may waver. A problem that comes back sooner than this is still the same one.
FORGET_AFTER_S = 3600
# Without a problem to explain it, the job must have gained this share of the limit between looks.
RISE_SHARE = 0.01


@dataclass(frozen=True)
class Event:
    name: Literal["problem", "limit"]
    finding: int | None = None  # its place in the report


class Events:
    def __init__(self) -> None:
        self._seen_s: dict[tuple[str, ...], float] = {}
        self._job_bytes: int | None = None

    def _is_new(self, keys: set[tuple[str, ...]], now_s: float) -> bool:
        is_new = bool(keys - self._seen_s.keys())
        self._seen_s |= dict.fromkeys(keys, now_s)
        return is_new

    @staticmethod
    def _keys(finding: Finding, standing: Standing) -> set[tuple[str, ...]]:
        """Workers that take each other's place have one problem, and so has growth whose cause
        becomes clearer. Each death is news."""
        if finding.victims:
            return {("death", victim) for victim in finding.victims}
        kind = finding.kind
        if finding.bytes_per_second:
            kind = "gpu-growth" if finding.memory == "gpu" else "growth"
        groups = {p.group for p in standing.report.processes if p.id in finding.processes}
        return {(kind, group) for group in groups or {""}}

    def _near(self, standing: Standing) -> list[ReportedLimit]:
        job_bytes = sum(part.bytes for part in standing.parts)
        gain_bytes = 0 if self._job_bytes is None else job_bytes - self._job_bytes
        self._job_bytes = job_bytes
        ahead_s = {
            each.limit: each.seconds_to_limit
            for each in reversed(standing.growing)
            if each.seconds_to_limit is not None
        }
        near = []
        for limit, use in standing.uses.items():
            is_full = use >= NEAR_SHARE * limit.value
            if limit.id in ahead_s:
                is_near = is_full or ahead_s[limit.id] <= NEAR_S
            else:  # a job can fill its limit before there is a verdict
                is_rising = limit.unit == "bytes" and gain_bytes > RISE_SHARE * limit.value
                is_near = is_full and is_rising and standing.report.verdict != "healthy"
            near += [limit] * is_near
        return near

    def of(self, standing: Standing, now_s: float) -> list[Event]:
        self._seen_s = {k: s for k, s in self._seen_s.items() if now_s - s < FORGET_AFTER_S}
        events = [
            Event("problem", index)
            for index, each in enumerate(standing.report.findings)
            if each.severity == "problem" and self._is_new(self._keys(each, standing), now_s)
        ]
        near = self._near(standing) if standing.is_live else []
        if self._is_new({("limit", limit.id) for limit in near}, now_s):
            events.append(Event("limit"))
        return events
