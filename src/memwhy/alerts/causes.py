"""What a page is about, in terms that outlast a process, a verdict and a restart."""

import msgspec

from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.report import Finding, Report

# A holder beside a finding's first is a cause of its own from this share of the growth.
OWN_CAUSE_SHARE = 0.2


class Cause(msgspec.Struct, frozen=True):
    """An account, by what is known of it so far. Its line and its holder may be found later."""

    kind: str  # for growth, the kind of memory alone: its finding's kind may yet change
    roles: frozenset[str]
    line: str | None = None
    holders: frozenset[str] = frozenset()  # several, if they keep the same objects

    def is_same_as(self, other: "Cause") -> bool:
        """By the most exact evidence that both have."""
        if self.kind != other.kind:
            return False
        if self.holders and other.holders:
            return bool(self.holders & other.holders)
        if self.line and other.line:
            return self.line == other.line
        return bool(self.roles & other.roles) or self.roles == other.roles

    def refined_by(self, later: "Cause") -> "Cause":
        roles, holders = self.roles | later.roles, self.holders | later.holders
        return Cause(self.kind, roles, later.line or self.line, holders)


def name_of(holder: Holder) -> str | None:
    """Lost blocks have no path, and differ only by their line."""
    return holder.path[0] if holder.state == "kept" and holder.path else None


def causes_in(finding: Finding, report: Report) -> list[Cause]:
    """One finding has several if more than one container gains in the same heap."""
    is_growth = finding.bytes_per_second or finding.memory == "descriptors"
    kind = f"growth of {finding.memory}" if is_growth else finding.kind
    roles = frozenset(each.group for each in report.processes if each.id in finding.processes)
    caller = finding.sites[0].caller if finding.sites else None
    line = f"{caller.file.rpartition('/')[2]}:{caller.line}" if caller else None
    causes: list[Cause] = []
    for index, holder in enumerate(finding.holders):
        if not (name := name_of(holder)) or (index and holder.share < OWN_CAUSE_SHARE):
            continue
        cause = Cause(kind, roles, holder.allocated_at or line, frozenset({name}))
        if causes and SAME_OBJECTS in holder.traits:
            cause = cause.refined_by(causes.pop())
        causes.append(cause)
    return causes or [Cause(kind, roles, line)]
