"""Identifies the cause of a finding in terms that stay the same across verdicts, worker processes
and restarts, so that one problem alerts only once."""

import msgspec

from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.report import Finding, Report

# A holder other than a finding's first is a cause of its own if it has this share of the growth.
OWN_CAUSE_SHARE = 0.2


class AlertCause(msgspec.Struct, frozen=True):
    """One cause, by what is known of it so far. Its line and its holder may be found later."""

    kind: str  # for growth, only the kind of memory, as the finding's kind may yet change
    roles: frozenset[str]  # the groups of its processes
    line: str | None = None
    holders: frozenset[str] = frozenset()  # several, if they keep the same objects

    def is_same_as(self, other: "AlertCause") -> bool:
        """Compare by the most exact evidence that both have: the holder, the line, or the roles."""
        if self.kind != other.kind:
            return False
        if self.holders and other.holders:
            return bool(self.holders & other.holders)
        if self.line and other.line:
            return self.line == other.line
        return bool(self.roles & other.roles) or self.roles == other.roles

    def refined_by(self, later: "AlertCause") -> "AlertCause":
        """Return this cause with what a later sighting adds."""
        roles, holders = self.roles | later.roles, self.holders | later.holders
        return AlertCause(self.kind, roles, later.line or self.line, holders)


def name_of(holder: Holder) -> str | None:
    """Return the variable at the start of a holder's path. Lost blocks have no path, and differ
    only by their line."""
    return holder.path[0] if holder.state == "kept" and holder.path else None


def causes_in(finding: Finding, report: Report) -> list[AlertCause]:
    """Return a finding's causes: several if more than one container grows in the same heap."""
    is_growth = finding.bytes_per_second or finding.memory == "descriptors"
    kind = f"growth of {finding.memory}" if is_growth else finding.kind
    roles = frozenset(each.group for each in report.processes if each.id in finding.processes)
    caller = finding.sites[0].caller if finding.sites else None
    line = f"{caller.file.rpartition('/')[2]}:{caller.line}" if caller else None
    causes: list[AlertCause] = []
    for index, holder in enumerate(finding.holders):
        if not (name := name_of(holder)) or (index and holder.share < OWN_CAUSE_SHARE):
            continue
        cause = AlertCause(kind, roles, holder.allocated_at or line, frozenset({name}))
        if causes and SAME_OBJECTS in holder.traits:
            cause = cause.refined_by(causes.pop())
        causes.append(cause)
    return causes or [AlertCause(kind, roles, line)]
