"""The types behind the tables of cures: a `Cure`, and the `Facts` that its premise tests."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from memwhy.diagnose.accounting.holders import variable_and_function
from memwhy.holder import Holder, Trait
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedSite

UNKNOWN_HOLDER = Holder(state="unsure")


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The evidence about one finding and its main holder, with short tests for premises to use."""

    holder: Holder = UNKNOWN_HOLDER  # the finding's main holder
    second: Holder | None = None  # an unbounded holder that keeps the same objects
    finding: Finding | None = None  # None for a one-off inspection of a heap
    process: Process | None = None
    libraries: tuple[str, ...] = ()  # the packages that are involved

    @property
    def name(self) -> str:
        """The holder's name as the report shows it, such as "cache" or "self.items in run()"."""
        return "".join(self.holder.path[:1])

    @property
    def reported_site(self) -> ReportedSite | None:
        """The finding's largest allocation site."""
        return self.finding.sites[0] if self.finding and self.finding.sites else None

    @property
    def is_kept(self) -> bool:
        return self.holder.state == "kept"

    @property
    def is_in_user_code(self) -> bool:
        """True if the holder is a variable or a container that the user's own code can change."""
        return self.is_kept and not (self.holder.package or self.has(Trait.PRIVATE))

    def is_kind(self, *kinds: str) -> bool:
        return self.finding is not None and self.finding.kind in kinds

    def has(self, trait: Trait) -> bool:
        return trait in self.holder.traits

    def is_named(self, *names: str) -> bool:
        """True if one of these is a variable or an attribute in the holder's name."""
        variable, _ = variable_and_function(self.holder)
        return not {*re.findall(r"\w+", variable)}.isdisjoint(names)

    def is_attribute(self, *names: str) -> bool:
        """True if the holder itself has one of these names, and is not only reached through it."""
        variable, _ = variable_and_function(self.holder)
        return variable.rpartition(".")[2] in names

    def has_type_on_path(self, *prefixes: str) -> bool:
        """True if a type on the reference path from the root starts with one of these prefixes."""
        return any(each.startswith(prefixes) for each in self.holder.types)

    def has_frame_in(self, path: str, function: str = "") -> bool:
        """True if the largest site has a frame whose file contains `path` and whose function starts
        with `function`."""
        return any(
            path in (each.library or each.file or "") and (each.function or "").startswith(function)
            for each in (self.reported_site.stack if self.reported_site else ())
        )

    def is_role(self, *prefixes: str) -> bool:
        """True if the process's role, such as "DataLoader worker", starts with one of these."""
        return self.process is not None and self.process.group.startswith(prefixes)


class Cure(NamedTuple):
    """A change that stops the growth, given its premise. Each has a test that applies it."""

    name: str
    premise: Callable[[Facts], object]  # the cure applies if this returns a true value
    advice: str  # a template, with the facts as `f` and the premise's value as `match`
    is_for_user: bool = True  # False if a library that makes this mistake must fix it itself

    def advice_for(self, facts: Facts) -> str | None:
        """Return the filled-in advice, or None if the premise does not hold."""
        match = self.premise(facts)
        return self.advice.format(f=facts, match=match) if match else None


class Lead(Cure):
    """Advice that only says where to look.

    Unlike a `Cure`, it promises no fix, so needs no test.
    """
