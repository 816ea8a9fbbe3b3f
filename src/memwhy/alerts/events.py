"""Decides what sets off a hook: a problem that has lasted, its end, a death, and a near limit."""

from dataclasses import dataclass
from typing import Literal

from memwhy.alerts.incidents import FORGET_AFTER_S, Incidents, Page
from memwhy.alerts.standing import Standing
from memwhy.model.report import ReportedLimit

# A limit is near when this much of it is in use, or when it is this close in time: a verdict takes
# a few seconds, and a checkpoint the rest.
NEAR_SHARE, NEAR_S = 0.9, 15
# Without a problem to explain it, the job must have gained this share of the limit between looks.
RISE_SHARE = 0.01


@dataclass(frozen=True)
class Event:
    name: Literal["problem", "limit", "resolved"]
    finding: int | None = None  # a problem's place in the report
    page: Page | None = None  # a death and a limit have none


class Events:
    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._seen_s: dict[str, float] = {}  # by the id of a victim or a limit
        self._job_bytes: int | None = None

    def _is_new(self, ids: set[str], now_s: float) -> bool:
        is_new = bool(ids - self._seen_s.keys())
        self._seen_s |= dict.fromkeys(ids, now_s)
        return is_new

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
            if each.severity == "problem" and self._is_new({*each.victims}, now_s)
        ]
        changes = self._incidents.update(standing, now_s)
        events += [Event("problem", index, each) for index, each in changes.paged.items()]
        events += [Event("resolved", page=each) for each in changes.resolved]
        near = self._near(standing) if standing.is_live else []
        if self._is_new({limit.id for limit in near}, now_s):
            events.append(Event("limit"))
        return events
