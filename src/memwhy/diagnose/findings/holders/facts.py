"""What was seen of a finding, in the form that a cure's premise asks about."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from memwhy.holder import Holder, Trait
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedSite

UNKNOWN_HOLDER = Holder(state="unsure")


@dataclass(frozen=True, kw_only=True)
class Facts:
    holder: Holder = UNKNOWN_HOLDER  # the first
    second: Holder | None = None  # an unbounded holder that keeps the same objects
    finding: Finding | None = None  # a heap that was only looked at has none
    process: Process | None = None
    libraries: tuple[str, ...] = ()  # the packages that are involved

    @property
    def name(self) -> str:
        return "".join(self.holder.path[:1])

    @property
    def reported_site(self) -> ReportedSite | None:
        return self.finding.sites[0] if self.finding and self.finding.sites else None

    @property
    def is_kept(self) -> bool:
        return self.holder.state == "kept"

    @property
    def is_users(self) -> bool:
        """Whether the holder is a variable or a container that the user's own code can change."""
        return self.is_kept and not (self.holder.package or self.has(Trait.PRIVATE))

    def is_kind(self, *kinds: str) -> bool:
        return self.finding is not None and self.finding.kind in kinds

    def has(self, trait: Trait) -> bool:
        return trait in self.holder.traits

    def is_named(self, *names: str) -> bool:
        """Whether one of these is a variable or an attribute in the holder's name."""
        return not {*re.findall(r"\w+", self.name.partition(" in ")[0])}.isdisjoint(names)

    def is_attribute(self, *names: str) -> bool:
        """Whether the holder itself has one of these names, and is not only reached through it."""
        return self.name.partition(" in ")[0].rpartition(".")[2] in names

    def passes(self, *prefixes: str) -> bool:
        """Whether a type on the way from the root starts with one of these."""
        return any(each.startswith(prefixes) for each in self.holder.types)

    def runs_in(self, path: str, function: str = "") -> bool:
        """Whether the largest site has a frame in a file with `path` in its name, and in a function
        whose name starts so."""
        return any(
            path in (each.library or each.file or "") and (each.function or "").startswith(function)
            for each in (self.reported_site.stack if self.reported_site else ())
        )

    def is_role(self, *prefixes: str) -> bool:
        return self.process is not None and self.process.group.startswith(prefixes)


class Cure(NamedTuple):
    """A change that stops the growth, given its premise. Each has a test that applies it."""

    name: str
    premise: Callable[[Facts], object]  # it holds if this gives a true value
    advice: str  # a template, which has the facts as `f` and the premise's value as `seen`
    is_users: bool = True  # False if a library that makes this mistake has to mend it itself

    def advice_for(self, facts: Facts) -> str | None:
        seen = self.premise(facts)
        return self.advice.format(f=facts, seen=seen) if seen else None


class Lead(Cure):
    """It says what was seen and where to look, and promises no change that works."""
