"""Builds the evidence of walks by hand, as if from a heap whose holders are known."""

import itertools
from dataclasses import dataclass, field

from memwhy.holders.agreement import Agreement
from memwhy.holders.evidence import RetainedSize, WalkEvidence
from memwhy.holders.heap import Sample
from memwhy.holders.paths import Anchor, Path, Step, name_of
from memwhy.holders.ranking import rank

SPAN_S = 10
MAIN = Step(0x100, type="module", anchor=Anchor(""))
_addresses = itertools.count(0x10_000, 0x100)


def address():
    return next(_addresses)


@dataclass
class Container:
    """A global, or an attribute or an element of another."""

    link: str
    type: str = "list"
    entries: int | None = 100
    capacity: int | None = None
    owner: "Container | None" = None
    retained_bytes: int = 1_000_000
    limit: int | None = None
    address: int = field(default_factory=address)

    @property
    def steps(self):
        own = Step(self.address, self.link, self.type, entries=self.entries, capacity=self.capacity)
        return (*(self.owner.steps if self.owner else [MAIN]), own)


class Span:
    """What one walk finds."""

    def __init__(self, number):
        self.number, self.samples, self.paths, self.entry_rates = number, [], {}, {}
        self.weights, self.more = {}, {}

    def blocks(self, steps_to, count, size_bytes, state="kept", weight_bytes=None):
        found = [address() for _ in range(count)]
        for each in found:
            self.samples.append(Sample(each, size_bytes, weight_bytes or size_bytes))
            self.paths[each] = Path(state, steps_to(each))
        return found

    def gain(self, container, *, entries=0, net_bytes=0, blocks=10, size_bytes=1000, weigh=True):
        """The container takes on new blocks, whatever it drops meanwhile."""
        if container.entries is not None:
            container.entries += entries
            self.entry_rates[container.address] = entries / SPAN_S
        container.retained_bytes += net_bytes
        steps = container.steps
        found = self.blocks(lambda at: (*steps, Step(at, "item", "bytes")), blocks, size_bytes)
        if weigh:
            self.weigh(container, found)
        return found

    def weigh(self, container, retained):
        self.weights[container.address] = RetainedSize(
            name_of(container.steps),
            container.retained_bytes,
            frozenset([container.address, *retained]),
            container.limit,
        )

    def lose(self, count, size_bytes):
        return self.blocks(lambda at: (Step(at, is_native=True),), count, size_bytes, "lost")

    def walk(self, earlier_paths=()):
        end_s = SPAN_S * self.number
        return WalkEvidence(
            start_s=end_s - SPAN_S,
            end_s=end_s,
            counted_s=end_s,
            samples=self.samples,
            paths={**dict(earlier_paths), **self.paths},
            entry_rates=self.entry_rates,
            weights=self.weights,
            **self.more,
        )


def agreement_of(work, *, old_blocks_stay=True):
    """`work` fills in each of two spans."""
    first, second = Span(1), Span(2)
    work(first)
    work(second)
    return Agreement(first.walk(), second.walk(first.paths if old_blocks_stay else ()))


def holders_of(work, **options):
    return [each.holder for each in rank(agreement_of(work, **options), lambda found: None)]


def rates_of(work, **options):
    """By name, in their order."""
    holders = holders_of(work, **options)
    return [(each.path[0] if each.path else each.state, round(each.rate)) for each in holders]
