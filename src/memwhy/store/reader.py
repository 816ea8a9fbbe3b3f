"""Opens a recording, and merges the folders of its recorders into one `Recording`.

Paths that a recording mentions, such as source files, are never opened.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.errors import MemwhyError
from memwhy.model.gauges import JobTotals
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Host, Recording
from memwhy.model.sites import Site
from memwhy.store import records
from memwhy.store.recorder_files import RecorderFiles
from memwhy.store.runs import find_run, read_start, restarted_from

# Launchers start their hosts up to this far apart.
MIN_CLOCK_SKEW_S = 2
# How much of the tails (the files with every recent reading) is read: an hour of some 32 busy
# processes. It takes up to eight times this in memory.
DETAIL_BYTES = 48 << 20


def _sum_totals(parts: list[JobTotals]) -> JobTotals:
    """Sum several recorders' totals for one host. Each counts from its first span to its last."""
    parts = [part for part in parts if len(part)]
    parts = [part for part in parts if part.names == parts[0].names]
    if len(parts) < 2:
        return parts[0] if parts else JobTotals()
    longest = max(parts, key=len)
    outside = [
        p.start_s[(p.start_s < longest.start_s[0]) | (p.start_s > longest.end_s[-1])] for p in parts
    ]
    times = np.unique(np.concatenate([longest.start_s, *outside]))
    low, high = np.zeros((2, len(times), len(longest.names)))
    for part in parts:
        is_on = (times >= part.start_s[0]) & (times <= part.end_s[-1])
        spans = np.searchsorted(part.start_s, times[is_on], "right") - 1
        low[is_on] += part.low[spans]
        high[is_on] += part.high[spans]
    return JobTotals(longest.names, times, times, low, high)


def _merge_gpus(parts: list[Gpu]) -> Iterator[Gpu]:
    """Merge several recorders' views of each GPU.

    One recorder lists another's processes as outsiders, so those entries are dropped.
    """
    for uuid in dict.fromkeys(part.uuid for part in parts):
        same = [part for part in parts if part.uuid == uuid]
        longest = max(same, key=lambda part: len(part.used))
        held = {id_: series for part in same for id_, series in part.held.items()}
        pids = {id_.split(":")[-2] for id_ in held}
        yield replace(
            longest,
            held=held,
            opened={id_: time_s for part in same for id_, time_s in part.opened.items()},
            outsiders=tuple(each for each in longest.outsiders if str(each.pid) not in pids),
        )


def _merge_hosts(parts: list[Host]) -> Host:
    """Merge several recorders of one host. Host-wide readings are taken from the longest."""
    longest = max(parts, key=lambda part: part.end_s)
    if len(parts) == 1:
        return longest
    unfinished = [part for part in parts if "unfinished" in part.gaps]
    return replace(
        longest,
        processes=tuple({p.id: p for part in parts for p in part.processes}.values()),
        job=_sum_totals([part.job for part in parts]),
        limits=tuple({(x.source, x.process): x for part in parts for x in part.limits}.values()),
        segments=tuple(segment for part in parts for segment in part.segments),
        environments=tuple(
            {e.interpreter: e for part in parts for e in part.environments}.values()
        ),
        gpus=tuple(_merge_gpus([gpu for part in parts for gpu in part.gpus])),
        marks=max((part.marks for part in parts), key=len),
        brief=tuple(brief for part in parts for brief in part.brief),
        gaps=tuple(sorted({gap for part in parts for gap in part.gaps})),
        notes=tuple(note for part in parts for note in part.notes),
        failures=tuple(failure for part in parts for failure in part.failures),
        is_live=bool(unfinished) and all(part.is_live for part in unfinished),
        unread_s=tuple(sorted(stretch for part in parts for stretch in part.unread_s)),
    )


def _host_name(start: records.StartRecord, starts: list[records.StartRecord]) -> str:
    """Return the host's name, with its boot id if another machine or boot has that name too."""
    is_ambiguous = any(each.host == start.host and each.boot_id != start.boot_id for each in starts)
    return f"{start.host}/{start.boot_id[:8]}" if is_ambiguous else start.host


def _has_wrong_clock(host: Host, start_s: float, earlier: list[Host]) -> bool:
    """Whether a host's wall clock is ahead of those of the `earlier` hosts.

    The parts of a job run together. So a clock is wrong if its part seems to start after the others
    end, or to run just as long as they do but later.
    """
    if not earlier or start_s < MIN_CLOCK_SKEW_S:
        return False
    end_s = max(each.end_s for each in earlier)
    return start_s > end_s or abs(host.end_s - start_s - end_s) < start_s / 2


class _EarlierRun(NamedTuple):
    """A run that came before a restart. It is read only on demand."""

    path: str
    started_wall_s: float

    def read(self) -> Recording:
        return read_recording([self.path], detail_bytes=0)


def _read(sources: Sequence[str], detail_bytes: int) -> Recording:
    runs = [find_run(source) for source in sources]
    folders = dict.fromkeys(folder.resolve() for run in runs for folder in run.recorders)
    starts = {folder: start for folder in folders if (start := read_start(folder))}
    if not starts:
        raise MemwhyError(
            f"the run in {str(runs[0].path)!r} holds no record: its recorder has not written yet, "
            "or could not. Check the disk's free space and quota, and record the job again."
        )
    first = min(starts.values(), key=lambda start: start.wall_s)
    sites: dict[object, Site] = {}
    folders_of = defaultdict(list)
    for folder, start in sorted(starts.items(), key=lambda item: item[1].wall_s):
        folders_of[_host_name(start, list(starts.values()))].append(folder)
    statuses = []

    def read_host(name: str, zero_wall_s: float) -> Host:
        parts = []
        for folder in folders_of[name]:
            files = RecorderFiles(folder, sites, detail_bytes // len(starts))
            parts.append(files.host(starts[folder], name, starts[folder].wall_s - zero_wall_s))
            statuses.append(files.finish.status if files.finish else None)
        host = _merge_hosts(parts)
        if len(starts) < len(folders):
            return replace(host, gaps=(*host.gaps, "empty-recorder"))
        return host

    hosts: dict[str, Host] = {}
    for name, own in folders_of.items():
        host, wall_s = read_host(name, first.wall_s), starts[own[0]].wall_s
        is_rebooted = any(each.name.split("/")[0] == starts[own[0]].host for each in hosts.values())
        if not is_rebooted and _has_wrong_clock(host, wall_s - first.wall_s, [*hosts.values()]):
            host = read_host(name, wall_s)
        hosts[name] = host
    return Recording(
        hosts=tuple(host for _, host in sorted(hosts.items())),
        command=tuple(first.command),
        path=str(runs[0].path),
        started_wall_s=first.wall_s,
        status=next(filter(None, statuses), statuses[0]),
        mode=first.mode,
        trace=all(start.trace for start in starts.values()),
        other_runs=tuple(runs[0].others),
        earlier_runs=tuple(_EarlierRun(*each) for each in restarted_from(runs[0], first)),
    )


def read_recording(sources: Sequence[str], detail_bytes: int = DETAIL_BYTES) -> Recording:
    """Read the latest run of each source, and merge them as the hosts of one job.

    The logs cover the whole run coarsely, and up to `detail_bytes` of tails add every reading of
    its latest part. With 0, reading is quick however long the run: only the last minute or two are
    in full, and of thousands of ended processes only the latest are kept. Raises MemwhyError.
    """
    try:
        return _read(sources, detail_bytes)
    except OSError as error:
        raise MemwhyError(
            f"cannot read {str(error.filename)!r}: {error.strerror}. Run as the recording's owner."
        ) from None
