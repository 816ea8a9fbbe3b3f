"""What two walks agree on. Each reads a heap that changes under it, so neither is believed alone.

The first walk follows the blocks that one span of time has added. The second follows those again,
and the blocks of the next span. A holder counts if it kept the old ones and took on new ones.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from memwhy.holder import Holder
from memwhy.holders import grouping
from memwhy.holders.grouping import Found, Group
from memwhy.holders.heap import Sample
from memwhy.holders.paths import Path

# A smaller share may be a handful of stale pointers.
LEAST_SHARE = 0.05
MAX_HOLDERS = 5
# The first span's rate may rest on few samples, so it only bounds the second's, by this factor.
RATE_SLACK = 2
# A value that is built anew each time, as by `+=` or `concat`, is a few large blocks.
REBUILT_BLOCKS, REBUILT_BYTES = 64, 32 << 10


class Walk(NamedTuple):
    start_s: float
    end_s: float
    counted_s: float  # when its containers' entries were read
    samples: Sequence[Sample]
    paths: Mapping[int, Path]

    def rate(self, size_bytes: int) -> float:
        return size_bytes / (self.end_s - self.start_s)


def _growth(first: Walk, second: Walk) -> dict[Hashable, dict[int, tuple[int, int]]]:
    """The containers that gained entries between the walks: by mark and address, then and now."""
    counts: dict[Hashable, dict[int, tuple[int, int]]] = defaultdict(dict)
    for path in first.paths.values():
        for index, step in enumerate(path.steps if path.state == "kept" else ()):
            if step.entries is not None and step.recount:
                seen = counts[grouping.mark_of(path.steps, index)]
                if step.address not in seen:
                    seen[step.address] = step.entries, step.recount() or 0
    for mark, now in _containers(second.paths.values()).items():
        if len(now) == 1 and len(counts.get(mark, ())) == 1:  # it may have been built anew
            [(address, entries)], [(then, _)] = now.items(), counts[mark].values()
            counts[mark] = {address: (then, entries)}
    return {
        mark: seen
        for mark, seen in counts.items()
        if 2 * sum(now > then for then, now in seen.values()) > len(seen)
    }


def _containers(paths: Iterable[Path]) -> dict[Hashable, dict[int, int]]:
    found: dict[Hashable, dict[int, int]] = defaultdict(dict)
    for path in paths:
        for index, step in enumerate(path.steps if path.state == "kept" else ()):
            if step.entries is not None:
                found[grouping.mark_of(path.steps, index)][step.address] = step.entries
    return found


def _sorted(
    samples: Sequence[Sample], paths: Mapping[int, Path], grown: Mapping[Hashable, object]
) -> list[Found]:
    """The holder is the innermost container that grew, or else where the paths part."""
    fan = grouping.fans_out(paths.values())

    def cut(path: Path) -> int:
        if path.state != "kept":
            return 0
        places = [index for index, step in enumerate(path.steps) if step.entries is not None]
        growing = (each for each in reversed(places) if grouping.mark_of(path.steps, each) in grown)
        return next(growing, fan(path))

    pairs = ((sample, paths.get(sample.address)) for sample in samples)
    return [Found(sample, path, cut(path)) for sample, path in pairs if path]


def _has_stayed(then: Found, now: Found | None) -> bool:
    """A chain whose newest link escaped both walks would seem lost, but with another head."""
    if now is None or grouping.key_of(then) != grouping.key_of(now):
        return False
    return then.path.state != "lost" or then.path.steps[0].address == now.path.steps[0].address


def _without_tended(first: Walk, second: Walk) -> Walk:
    """What is lost cannot gain new parts. If it has, a pointer to it is kept out of sight."""
    heads = {path.steps[0].address for path in first.paths.values() if path.state == "lost"}
    heads.discard(0)  # a lost ring has none
    tended = (
        each.address
        for each in second.samples
        if (path := second.paths.get(each.address)) and path.state == "lost"
        if each.address != path.steps[0].address and path.steps[0].address in heads
    )
    return second._replace(paths={**second.paths, **dict.fromkeys(tended, Path("unsure"))})


def _rebuilt_bytes(old: Group, new: Group) -> int:
    sizes = [[found.sample.size_bytes for found in group.members] for group in (old, new)]
    is_few = all(len(each) <= REBUILT_BLOCKS and max(each) >= REBUILT_BYTES for each in sizes)
    is_kept = new.members[0].path.state == "kept"
    return sum(sizes[1]) - sum(sizes[0]) if is_few and is_kept else 0


def _with_pace(held: Holder, counts: Mapping[int, tuple[int, int]], apart_s: float) -> Holder:
    if held.entries is not None and counts:
        gains = [now - then for then, now in counts.values()]
        held = replace(held, entries_per_second=sum(gains) / len(gains) / apart_s)
    if len(counts) > 1:
        held = replace(held, capacity=None)  # each has its own, and how many there are is not known
    return held


def agree(first: Walk, second: Walk, package_of: Callable[[Found], str | None]) -> list[Holder]:
    """`second.paths` has the first's samples too. Largest first."""
    second = _without_tended(first, second)
    grown = _growth(first, second)
    olds = grouping.grouped(_sorted(first.samples, first.paths, grown))
    again = {found.sample: found for found in _sorted(first.samples, second.paths, grown)}
    news = grouping.grouped(_sorted(second.samples, second.paths, grown))
    rates: dict[Hashable, float] = {}
    for key in olds.keys() & news.keys():
        old, new = olds[key], news[key]
        if key not in grown and not Group(old.members + new.members).has_one_name:
            continue
        stayed = Group([each for each in old.members if _has_stayed(each, again.get(each.sample))])
        # A queue may have passed the old blocks on, and a list has moved its own to grow.
        kept_bytes = old.bytes if key in grown else stayed.bytes
        rate = min(second.rate(new.bytes), RATE_SLACK * first.rate(kept_bytes))
        if not stayed.members or len(new.members) == 1:
            rebuilt = second.rate(_rebuilt_bytes(old, new))
            rate = min(rate, rebuilt) if rate and rebuilt > 0 else max(rate, rebuilt)
        rates[key] = rate
    # A container that gained entries is no stale pointer, and a filling cache must not hide it.
    unbounded_rate = sum(rate for key, rate in rates.items() if not news[key].is_bounded)
    totals = {key: unbounded_rate if key in grown else sum(rates.values()) for key in rates}
    large = (key for key in rates if rates[key] >= max(1.0, LEAST_SHARE * totals[key]))
    keys = sorted(large, key=lambda key: -rates[key])
    apart_s = second.counted_s - first.counted_s
    return [
        _with_pace(
            replace(grouping.holder_of(news[key], package_of), bytes_per_second=rates[key]),
            grown.get(key, {}),
            apart_s,
        )
        for key in keys[:MAX_HOLDERS]
    ]
