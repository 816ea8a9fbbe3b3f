"""Decides which events call a hook: a problem that has lasted, its end, a death, and a near
limit."""

from dataclasses import dataclass
from typing import Literal

from memwhy.alerts.incidents import FORGET_AFTER_S, Incidents, Page
from memwhy.alerts.live_status import LiveStatus
from memwhy.model.report import ReportedLimit

# A limit is near when this much of it is in use, or when it is this close in time: a verdict takes
# a few seconds, and a checkpoint the rest.
NEAR_SHARE, NEAR_S = 0.9, 15
# With no problem to explain it, the job must have gained this share of the limit since the last
# verdict.
RISE_SHARE = 0.01


@dataclass(frozen=True)
class AlertEvent:
    """One call of a hook. `name` is given to it as MEMWHY_EVENT."""

    name: Literal["problem", "limit", "resolved"]
    finding: int | None = None  # a problem's index among the report's findings
    page: Page | None = None  # None for a death or a limit


class Events:
    """Turns a sequence of verdicts into events, each of which is given once."""

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        # When each dead process or near limit was last seen, by id.
        self._seen_s: dict[str, float] = {}
        self._job_bytes: int | None = None

    def _is_new(self, ids: set[str], now_s: float) -> bool:
        """Note these ids as seen, and return whether any was not seen before."""
        is_new = bool(ids - self._seen_s.keys())
        self._seen_s |= dict.fromkeys(ids, now_s)
        return is_new

    def _near_limits(self, status: LiveStatus) -> list[ReportedLimit]:
        """Return the limits that the job is about to reach."""
        job_bytes = sum(part.bytes for part in status.parts)
        gain_bytes = 0 if self._job_bytes is None else job_bytes - self._job_bytes
        self._job_bytes = job_bytes
        ahead_s = {
            each.limit: each.seconds_to_limit
            for each in reversed(status.growing)
            if each.seconds_to_limit is not None
        }
        near = []
        for limit, use in status.uses.items():
            is_full = use >= NEAR_SHARE * limit.value
            if limit.id in ahead_s:
                is_near = is_full or ahead_s[limit.id] <= NEAR_S
            else:  # a job can fill its limit before there is a verdict
                is_rising = limit.unit == "bytes" and gain_bytes > RISE_SHARE * limit.value
                is_near = is_full and is_rising and status.report.verdict != "healthy"
            if is_near:
                near.append(limit)
        return near

    def of(self, status: LiveStatus, now_s: float) -> list[AlertEvent]:
        """Take in the latest verdict, and return the events that it sets off."""
        self._seen_s = {k: s for k, s in self._seen_s.items() if now_s - s < FORGET_AFTER_S}
        events = [
            AlertEvent("problem", index)
            for index, each in enumerate(status.report.findings)
            if each.severity == "problem" and self._is_new({*each.victims}, now_s)
        ]
        changes = self._incidents.update(status, now_s)
        events += [AlertEvent("problem", index, each) for index, each in changes.paged.items()]
        events += [AlertEvent("resolved", page=each) for each in changes.resolved]
        near = self._near_limits(status) if status.is_live else []
        if self._is_new({limit.id for limit in near}, now_s):
            events.append(AlertEvent("limit"))
        return events
