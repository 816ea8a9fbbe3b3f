"""Groups a text's parsed blocks into runs of the program, without ever joining two runs."""

import re
from collections import Counter

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.axis import Axis
from memwhy.pasted.blocks import MAX_GAPS, MIN_REPEATS, RUN_NAME, Excerpt
from memwhy.pasted.parsed import Track

# A series continues after a pause if it resumes within this share of its growth so far.
MAX_JUMP_SHARE = 0.25
# These tools show parts, sums or peaks of processes, so they do not conflict with a listing.
_COMPLEMENTARY = {"jstat", "gc", "docker", "kubectl", "slurm"}


def _kinds(part: Excerpt) -> frozenset[str]:
    """Return the tools that supplied the block's sizes, or else its package managers."""
    lists = [name for name in ("pip", "conda") if getattr(part.parsed, name)]
    return frozenset({source for source, _ in part.parsed.tracks} - {"slurm"} or lists)


def _absorb(run: Excerpt, part: Excerpt) -> None:
    run.label = run.label if run.parsed.tracks and run.label else part.label or run.label
    run.parsed.absorb(part.parsed)
    run.lines += part.lines


def _sizes(track: Track) -> Array:
    name = min(track.names & {"rss", "used"} or track.names, default="")
    own = [sample.get(name, 0) for sample in track.samples]
    return np.concatenate([own, *(run[name] for _, run in track.series if name)])


def _continues(last: Excerpt, part: Excerpt, is_repeated: bool) -> bool:
    """True if `part` has later samples of the same series as `last`."""
    ours, theirs = last.parsed.tracks, part.parsed.tracks
    shared = [(ours[key], track) for key, track in theirs.items() if key in ours]
    if not shared:
        return False
    old, new = max(shared, key=lambda pair: pair[1].length)
    if new.length == 1 and not old.series:
        return is_repeated and len(shared) > len(theirs) / 2
    before, after = Axis([old, new], last.parsed.calendar).coords.values()
    gap = after.min() - before.max()  # NaN if either has no times and no steps
    if gap < 0 or old.in_steps != new.in_steps:
        return False
    longest = max(np.diff(np.sort(each)).max(initial=0) for each in (before, after))
    sizes, first = _sizes(old), _sizes(new)[:1]
    # A single line in between, with no blank one, may be the program's own output.
    is_adjacent = part.lines[0] - last.lines[-1] <= 2
    scale = np.maximum(sizes[-1:] - sizes[:1], sizes[-1:] / 4 if is_adjacent else 0)
    is_level = (abs(first - sizes[-1:]) < MAX_JUMP_SHARE * scale).any()
    return bool(gap <= MAX_GAPS * longest or (is_level and not RUN_NAME.search(part.label)))


def _pids(part: Excerpt) -> set[int]:
    found = part.parsed.instances.items()
    return {each.pid for (source, _), each in found if each.length and source not in _COMPLEMENTARY}


def _conflicts(run: Excerpt, part: Excerpt) -> bool:
    """True if both are from one tool, or have series or processes that may be of two runs."""
    ours, theirs = run.parsed, part.parsed
    has_package = ours.pip.keys() & theirs.pip.keys() or ours.conda.keys() & theirs.conda.keys()
    series = [[x for x in side.tracks.values() if x.length > 1] for side in (ours, theirs)]
    are_apart = all(series) and any(each.series for each in [*series[0], *series[1]])
    are_apart |= bool(_pids(run) and _pids(part) and not _pids(run) & _pids(part) - {0})
    return bool(has_package or are_apart or _kinds(run) & _kinds(part) - {"pip", "conda"})


def _heading(part: Excerpt) -> object:
    """Return a key that is equal for a loop's snapshots, whose headings differ only in a number."""
    words = re.sub(r"\d|s\b", "", part.label)
    return part if RUN_NAME.search(part.label) else (_kinds(part), words)


def group_runs(parts: list[Excerpt]) -> list[Excerpt]:
    """Return the runs in text order. Error messages stay apart, unless there is only one run."""
    repeats, series, runs = Counter(map(_heading, parts)), list[Excerpt](), list[Excerpt]()
    latest: dict[frozenset[str], Excerpt] = {}
    for part in (part for part in parts if not part.is_message):
        last = latest.get(_kinds(part))
        if last and _continues(last, part, repeats[_heading(part)] >= MIN_REPEATS):
            _absorb(last, part)
        else:
            series.append(part)
            latest[_kinds(part)] = part
    counts = Counter(map(_kinds, series))
    for part in [*series, *(part for part in parts if part.is_message)]:
        # If there is one such block for each run, pair them in order. Otherwise use the latest run.
        fitting = runs if counts[_kinds(part)] == len(runs) else runs[-1:]
        run = next((each for each in fitting if not _conflicts(each, part)), None)
        if run and not (part.is_message and runs[1:]):
            _absorb(run, part)
        else:
            runs.append(part)
    return sorted(runs, key=lambda run: run.lines[0])
