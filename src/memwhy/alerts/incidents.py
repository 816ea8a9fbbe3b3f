"""Follows each cause of a problem from verdict to verdict, to decide when to alert.

An *incident* is one cause. It *pages*, or alerts, once it has been a problem for the *hold* time,
and is *resolved* once it has stayed away as long.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from memwhy.alerts.causes import AlertCause, causes_in
from memwhy.alerts.live_status import LiveStatus
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.model.report import Finding

# An incident is resolved after an absence as long as the hold, and of at least this long.
LEAST_ABSENCE_S = 10
# With no --on-resolved hook a page stays open, so a cause that returns within this time does not
# page again.
FORGET_AFTER_S = 3600
# A run that is younger than this may not have rediscovered the previous run's causes yet.
YOUNG_S = 60
ID_BYTES = 8


class Page(msgspec.Struct, frozen=True):
    """One alert."""

    id: str  # by which a pager pairs it with its end
    summary: str


class Incident(msgspec.Struct):
    """One cause, and how long it has been present or absent."""

    cause: AlertCause
    page: Page | None = None  # the alert that reported it
    lasted_s: float = 0  # its time as a problem, less its time absent
    absent_s: float = 0
    is_resolved: bool = False


class Changes(NamedTuple):
    """The pages that one verdict opens and resolves."""

    paged: dict[int, Page]  # by the finding's index in the report
    resolved: list[Page]


def _is_urgent(finding: Finding, status: LiveStatus) -> bool:
    """Whether the growth will reach its limit in less time than it has lasted so far."""
    ahead_s, began_s = finding.seconds_to_limit, finding.began_seconds
    if ahead_s is None or began_s is None or finding not in status.growing:
        return False
    return ahead_s < (status.report.duration_seconds or 0) - began_s


class Incidents:
    """The incidents of one run. `hold_s` is how long a problem must last before it pages."""

    def __init__(self, hold_s: float, pages_again: bool) -> None:
        """`pages_again` says that resolutions are announced, so a cause that returns pages
        again."""
        self.known: list[Incident] = []
        self._hold_s = hold_s
        self._pages_again = pages_again
        self._judged_s: float | None = None

    def _matching(self, cause: AlertCause) -> Incident | None:
        return next((each for each in self.known if each.cause.is_same_as(cause)), None)

    def _incidents_of(self, finding: Finding, status: LiveStatus) -> Iterator[Incident]:
        """Yield the incident of each of a problem's causes, creating or reopening it if need be."""
        for cause in causes_in(finding, status.report):
            if not (incident := self._matching(cause)):
                self.known.append(incident := Incident(cause))
            incident.cause = incident.cause.refined_by(cause)
            if incident.is_resolved and status.is_current(finding):
                incident.is_resolved, incident.lasted_s = False, 0
                incident.page = None if self._pages_again else incident.page
            yield incident

    def _showing(self, status: LiveStatus, is_problem: bool) -> Iterator[Incident]:
        """Yield the incidents that are problems now, or with `is_problem` false those in doubt."""
        for finding in filter(status.is_current, status.report.findings):
            if finding.severity == "problem" if is_problem else finding.kind == UNSETTLED:
                yield from filter(None, map(self._matching, causes_in(finding, status.report)))

    def _advance_clocks(self, status: LiveStatus, passed_s: float) -> None:
        """Advance each incident's clocks. One that is in doubt comes no nearer to a page, nor to
        being resolved."""
        problems, doubted = ({*map(id, self._showing(status, x))} for x in (True, False))
        is_young = (status.report.duration_seconds or 0) < min(YOUNG_S, self._hold_s)
        for incident in self.known:
            if id(incident) in problems:
                if not incident.absent_s:
                    incident.lasted_s += passed_s
                incident.absent_s = 0
            elif id(incident) not in doubted and not is_young:
                incident.lasted_s = max(0, min(self._hold_s, incident.lasted_s) - passed_s)
                incident.absent_s += passed_s

    def _new_pages(self, status: LiveStatus) -> Iterator[tuple[int, Page]]:
        """Yield a new page, with its finding's index, for each problem that is due one."""
        for index, finding in enumerate(status.report.findings):
            if finding.severity != "problem" or finding.victims:
                continue
            unpaged = [each for each in self._incidents_of(finding, status) if not each.page]
            is_urgent = _is_urgent(finding, status)
            if any(is_urgent or each.lasted_s >= self._hold_s for each in unpaged):
                page = Page(os.urandom(ID_BYTES).hex(), finding.summary)
                for incident in unpaged:  # the page names them all
                    incident.page = page
                yield index, page

    def _open_pages(self) -> dict[Page, None]:
        return {each.page: None for each in self.known if each.page and not each.is_resolved}

    def update(self, status: LiveStatus, now_s: float) -> Changes:
        """Take in the latest verdict. A page is resolved when the last of its causes is."""
        self._advance_clocks(status, 0 if self._judged_s is None else now_s - self._judged_s)
        self._judged_s = now_s
        paged = dict(self._new_pages(status))
        were_open, gone_s = self._open_pages(), max(self._hold_s, LEAST_ABSENCE_S)
        for incident in self.known:
            incident.is_resolved = incident.absent_s >= gone_s
        # A process that has ended keeps its finding, which must not page again.
        listed = [x for each in status.problems for x in causes_in(each, status.report)]
        self.known = [
            each
            for each in self.known
            if not each.is_resolved
            or (each.page and each.absent_s < FORGET_AFTER_S)
            or any(map(each.cause.is_same_as, listed))
        ]
        return Changes(paged, [page for page in were_open if page not in self._open_pages()])
