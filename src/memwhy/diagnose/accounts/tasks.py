"""Finds a runtime's lightweight threads, its tasks, that pile up.

They are reported as part of the account for that runtime's heap.
"""

from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounts.account import POOL_SWING, Account, Evidence
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.rate import Rate
from memwhy.runtimes import ManagedHeap, TaskGroup


def piling_tasks(heap: ManagedHeap, work: Work) -> dict[TaskGroup, Rate]:
    """Return each group of tasks, by the statement that starts them, that grows. Fastest first."""
    rates = {each: estimate(each.count, work, POOL_SWING) for each in heap.tasks}
    steady = {each: rate for each, rate in rates.items() if rate and rate.is_steady}
    return dict(sorted(steady.items(), key=lambda item: -item[1].mid))


def with_tasks(whole: Account, sized: Rate | None, piling: dict[TaskGroup, Rate]) -> Account:
    """Add piling tasks to a heap's account. `sized` is the growth of the heap itself, if any.

    Their stacks lie outside the heap, and their count shows the growth sooner than its size does.
    """
    stacks = {each.site: Stretch.of(rate).gain(each.size) for each, rate in piling.items()}
    stacks_rate = sum(stacks[each.site] * rate.mid / rate.growth for each, rate in piling.items())
    counted = next(iter(piling.values()))
    rate = counted.scaled(max(1.0, stacks_rate + (sized.mid if sized else 0)) / counted.mid)
    counts = {each.site: own.mid for each, own in piling.items()}
    shares = {site: count / sum(counts.values()) for site, count in counts.items()}
    sites = whole.sites or {site: share * rate.growth for site, share in shares.items()}
    return replace(whole, rate=rate, sites=sites, evidence=Evidence.COUNTS)
