"""Decides which blocks belong to one run. Two runs are never joined."""

import re
from collections import Counter

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.axis import Axis
from memwhy.pasted.blocks import LEAST_REPEATS, MOST_GAPS, RUN_NAME, Part
from memwhy.pasted.evidence import Track

# A series goes on after a pause if it picks up within this share of its gain from where it was.
MOST_JUMP_SHARE = 0.25
# These are parts of a process, sums of processes or their peaks, and may stand beside a listing.
_BESIDE = {"jstat", "gc", "docker", "kubectl", "slurm"}


def _kinds(part: Part) -> frozenset[str]:
    """The tools whose sizes it has, or else those whose packages it lists."""
    lists = [name for name in ("pip", "conda") if getattr(part.evidence, name)]
    return frozenset({source for source, _ in part.evidence.tracks} - {"slurm"} or lists)


def _absorb(run: Part, part: Part) -> None:
    run.label = run.label if run.evidence.tracks and run.label else part.label or run.label
    run.evidence.absorb(part.evidence)
    run.lines += part.lines


def _sizes(track: Track) -> Array:
    name = min(track.names & {"rss", "used"} or track.names, default="")
    own = [sample.get(name, 0) for sample in track.samples]
    return np.concatenate([own, *(run[name] for _, run in track.runs if name)])


def _goes_on(last: Part, part: Part, is_repeated: bool) -> bool:
    """Whether `part` has later readings of what `last` shows."""
    ours, theirs = last.evidence.tracks, part.evidence.tracks
    shared = [(ours[key], track) for key, track in theirs.items() if key in ours]
    if not shared:
        return False
    old, new = max(shared, key=lambda pair: pair[1].length)
    if new.length == 1 and not old.runs:
        return is_repeated and len(shared) > len(theirs) / 2
    before, after = Axis([old, new], last.evidence.calendar).places.values()
    gap = after.min() - before.max()  # NaN if either has no times and no steps
    if gap < 0 or old.in_steps != new.in_steps:
        return False
    longest = max(np.diff(np.sort(each)).max(initial=0) for each in (before, after))
    sizes, first = _sizes(old), _sizes(new)[:1]
    # A single line in between, with no blank one, may be the program's own.
    is_adjacent = part.lines[0] - last.lines[-1] <= 2
    scale = np.maximum(sizes[-1:] - sizes[:1], sizes[-1:] / 4 if is_adjacent else 0)
    is_level = (abs(first - sizes[-1:]) < MOST_JUMP_SHARE * scale).any()
    return bool(gap <= MOST_GAPS * longest or (is_level and not RUN_NAME.search(part.label)))


def _pids(part: Part) -> set[int]:
    found = part.evidence.instances.items()
    return {each.pid for (source, _), each in found if each.length and source not in _BESIDE}


def _conflicts(run: Part, part: Part) -> bool:
    """Whether both show the same thing, or series or processes that need not be of one time."""
    ours, theirs = run.evidence, part.evidence
    has_package = ours.pip.keys() & theirs.pip.keys() or ours.conda.keys() & theirs.conda.keys()
    series = [[x for x in side.tracks.values() if x.length > 1] for side in (ours, theirs)]
    are_apart = all(series) and any(each.runs for each in [*series[0], *series[1]])
    are_apart |= bool(_pids(run) and _pids(part) and not _pids(run) & _pids(part) - {0})
    return bool(has_package or are_apart or _kinds(run) & _kinds(part) - {"pip", "conda"})


def _heading(part: Part) -> object:
    """Snapshots under one heading, but for its number, are readings in a loop."""
    words = re.sub(r"\d|s\b", "", part.label)
    return part if RUN_NAME.search(part.label) else (_kinds(part), words)


def runs_of(parts: list[Part]) -> list[Part]:
    """In the order of the text. Messages are a part of their own, unless there is only one run."""
    repeats, series, runs = Counter(map(_heading, parts)), list[Part](), list[Part]()
    latest: dict[frozenset[str], Part] = {}
    for part in (part for part in parts if not part.is_message):
        last = latest.get(_kinds(part))
        if last and _goes_on(last, part, repeats[_heading(part)] >= LEAST_REPEATS):
            _absorb(last, part)
        else:
            series.append(part)
            latest[_kinds(part)] = part
    counts = Counter(map(_kinds, series))
    for part in [*series, *(part for part in parts if part.is_message)]:
        # If each run has such a block, the first is the first run's. Otherwise it is the latest's.
        fitting = runs if counts[_kinds(part)] == len(runs) else runs[-1:]
        run = next((each for each in fitting if not _conflicts(each, part)), None)
        if run and not (part.is_message and runs[1:]):
            _absorb(run, part)
        else:
            runs.append(part)
    return sorted(runs, key=lambda run: run.lines[0])
