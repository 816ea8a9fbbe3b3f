"""Follows each cause from verdict to verdict: until it has lasted, and then until it has gone."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from memwhy.alerts.causes import Cause, causes_in
from memwhy.alerts.standing import Standing
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.model.report import Finding

# A cause has gone when it has not shown for as long as the hold, and for at least this long.
LEAST_ABSENCE_S = 10
# With no hook for its end, the page stands, and a cause that is back sooner than this sends none.
FORGET_AFTER_S = 3600
# A run that is younger than this may not have found a cause of the run before it yet.
YOUNG_S = 60
ID_BYTES = 8


class Page(msgspec.Struct, frozen=True):
    id: str  # by which a pager pairs it with its end
    summary: str


class Incident(msgspec.Struct):
    cause: Cause
    page: Page | None = None  # that told of it
    lasted_s: float = 0  # its time as a problem, less its time as none
    absent_s: float = 0
    is_resolved: bool = False


class Changes(NamedTuple):
    paged: dict[int, Page]  # by the finding's place in the report
    resolved: list[Page]


def _is_urgent(finding: Finding, standing: Standing) -> bool:
    """Whether its limit is nearer than its growth has lasted."""
    ahead_s, began_s = finding.seconds_to_limit, finding.began_seconds
    if ahead_s is None or began_s is None or finding not in standing.growing:
        return False
    return ahead_s < (standing.report.duration_seconds or 0) - began_s


class Incidents:
    def __init__(self, hold_s: float, pages_again: bool) -> None:
        """`pages_again` says that ends are announced, so that a cause that returns is news."""
        self.known: list[Incident] = []
        self._hold_s = hold_s
        self._pages_again = pages_again
        self._judged_s: float | None = None

    def _matching(self, cause: Cause) -> Incident | None:
        return next((each for each in self.known if each.cause.is_same_as(cause)), None)

    def _of_problem(self, finding: Finding, standing: Standing) -> Iterator[Incident]:
        for cause in causes_in(finding, standing.report):
            if not (incident := self._matching(cause)):
                self.known.append(incident := Incident(cause))
            incident.cause = incident.cause.refined_by(cause)
            if incident.is_resolved and standing.goes_on(finding):
                incident.is_resolved, incident.lasted_s = False, 0
                incident.page = None if self._pages_again else incident.page
            yield incident

    def _showing(self, standing: Standing, is_problem: bool) -> Iterator[Incident]:
        """The incidents that are problems now, or else those that are in doubt."""
        for finding in filter(standing.goes_on, standing.report.findings):
            if finding.severity == "problem" if is_problem else finding.kind == UNSETTLED:
                yield from filter(None, map(self._matching, causes_in(finding, standing.report)))

    def _let_time_pass(self, standing: Standing, passed_s: float) -> None:
        """A cause that is in doubt comes no nearer to a page, nor to its end."""
        problems, doubted = ({*map(id, self._showing(standing, x))} for x in (True, False))
        is_young = (standing.report.duration_seconds or 0) < min(YOUNG_S, self._hold_s)
        for incident in self.known:
            if id(incident) in problems:
                incident.lasted_s += passed_s * (not incident.absent_s)
                incident.absent_s = 0
            elif id(incident) not in doubted and not is_young:
                incident.lasted_s = max(0, min(self._hold_s, incident.lasted_s) - passed_s)
                incident.absent_s += passed_s

    def _pages(self, standing: Standing) -> Iterator[tuple[int, Page]]:
        for index, finding in enumerate(standing.report.findings):
            if finding.severity != "problem" or finding.victims:
                continue
            untold = [each for each in self._of_problem(finding, standing) if not each.page]
            is_urgent = _is_urgent(finding, standing)
            if any(is_urgent or each.lasted_s >= self._hold_s for each in untold):
                page = Page(os.urandom(ID_BYTES).hex(), finding.summary)
                for incident in untold:  # the page names them all
                    incident.page = page
                yield index, page

    def _open_pages(self) -> dict[Page, None]:
        return {each.page: None for each in self.known if each.page and not each.is_resolved}

    def update(self, standing: Standing, now_s: float) -> Changes:
        """A page is resolved when the last of its causes has gone."""
        self._let_time_pass(standing, 0 if self._judged_s is None else now_s - self._judged_s)
        self._judged_s = now_s
        paged = dict(self._pages(standing))
        were_open, gone_s = self._open_pages(), max(self._hold_s, LEAST_ABSENCE_S)
        for incident in self.known:
            incident.is_resolved = incident.absent_s >= gone_s
        # A process that has ended keeps its finding, which must not page again.
        listed = [x for each in standing.problems for x in causes_in(each, standing.report)]
        self.known = [
            each
            for each in self.known
            if not each.is_resolved
            or (each.page and each.absent_s < FORGET_AFTER_S)
            or any(map(each.cause.is_same_as, listed))
        ]
        return Changes(paged, [page for page in were_open if page not in self._open_pages()])
