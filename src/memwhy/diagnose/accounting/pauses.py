"""Removes the time in which a job was suspended, as by Ctrl-Z, a scheduler or `docker pause`.

Memory that stands still then is no evidence, so growth is judged on a clock that leaves it out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np

from memwhy.diagnose.accounting.ledger import between_readings
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.estimate import IDLE_CPU_MS
from memwhy.diagnose.series.floor import MINOR_SHARE, runs_of
from memwhy.model.recording import Host, Process, Recording
from memwhy.model.series import Readings, Series, Shares
from memwhy.model.sites import Site

T = TypeVar("T")
Span = tuple[float, float]

# A shorter stop is lost among the readings.
MIN_PAUSE_S = 1
# A pause shrinks to this, so that the readings on its two sides keep times of their own.
REMNANT_S = 0.1
# The model's fields that are points in time.
_TIME_FIELDS = ("start_s", "end_s", "time_s", "since_s", "stopped_s", "shutdown_s")


def stops_of(process: Process) -> list[Span]:
    """Return the intervals in which a process was suspended.

    A reading with the `stopped` flag covers the time since the reading before.
    """
    stopped = process.memory.stopped
    firsts, afters = runs_of(stopped.low > 0)
    starts_s, ends_s = stopped.end_s[np.maximum(firsts - 1, 0)], stopped.end_s[afters - 1]
    return [
        (a, b)
        for a, b in zip(starts_s.tolist(), ends_s.tolist(), strict=True)
        if b - a >= MIN_PAUSE_S
    ]


def sizeable(processes: Sequence[Process]) -> list[Process]:
    """Leave out small helper processes, whose suspension is not the job's."""
    least_bytes = MINOR_SHARE * max((each.peak_rss_bytes for each in processes), default=0)
    return [each for each in processes if each.peak_rss_bytes >= least_bytes]


def _gain(series: Series, span: Span) -> float:
    return float(np.ptp(between_readings(series, np.array(span))))


def _stood_still(processes: Sequence[Process], span: Span) -> bool:
    """Whether none of the processes worked or grew. With no CPU times, that is not known."""
    alive = [each for each in processes if each.start_s < span[1] and each.end_s > span[0]]
    most_cpu_ms = IDLE_CPU_MS * (span[1] - span[0])
    return any(len(each.memory.cpu_ms) for each in alive) and all(
        _gain(each.memory.cpu_ms, span) < most_cpu_ms and _gain(each.private, span) < NOISE_BYTES
        for each in alive
    )


def _merged(spans: Sequence[Span]) -> list[Span]:
    """Merge overlapping intervals."""
    merged: list[Span] = []
    for start_s, end_s in sorted(spans):
        if merged and start_s <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end_s)
        else:
            merged.append((start_s, end_s))
    return merged


def _suspended_gaps(host: Host) -> Iterator[Span]:
    """Yield the gaps in the readings during which the job was suspended along with the recorder.

    A scheduler stops both, which leaves only a gap. The job may run for a moment at either end, so
    the test is that it used far less CPU in the gap than it usually does.
    """
    edges_s = np.array([(0, host.end_s), *host.unread_s])
    used_ms = np.zeros(len(edges_s))
    for cpu_ms in filter(None, (process.memory.cpu_ms for process in host.processes)):
        used_ms += np.ptp(np.interp(edges_s, cpu_ms.start_s, cpu_ms.low), axis=1)
    total_ms, *gaps_ms = used_ms.tolist()
    for span, inside_ms in zip(host.unread_s, gaps_ms, strict=True):
        outside_ms, length_s = total_ms - inside_ms, span[1] - span[0]
        is_slight = inside_ms * (host.end_s - length_s) < MINOR_SHARE * outside_ms * length_s
        if is_slight and span[1] < host.end_s:
            yield span


class RunningClock:
    """Maps a recording's times to a clock that leaves out its pauses, and back."""

    def __init__(self, recording: Recording) -> None:
        processes = list(recording.processes.values())
        stops = [span for each in sizeable(processes) for span in stops_of(each)]
        spans = [span for span in _merged(stops) if _stood_still(processes, span)]
        # With several hosts a gap may be one recorder's alone, while the job goes on elsewhere.
        spans += _suspended_gaps(recording.hosts[0]) if len(recording.hosts) == 1 else ()
        self.pauses = _merged(spans)
        lengths_s = np.array([end_s - start_s - REMNANT_S for start_s, end_s in self.pauses])
        self.paused_s = float(lengths_s.sum())
        self._edges_s = np.ravel(self.pauses)
        # The time that has been left out up to each edge.
        self._skipped_s = np.ravel([lengths_s.cumsum() - lengths_s, lengths_s.cumsum()], "F")

    def _running_s(self, times_s: Any) -> Any:
        return times_s - np.interp(times_s, self._edges_s, self._skipped_s)

    def recorded_s(self, running_s: float) -> float:
        """Convert a time on the running clock back to the recording's own."""
        if not self.pauses:
            return running_s
        edges_s = self._edges_s - self._skipped_s
        return running_s + float(np.interp(running_s, edges_s, self._skipped_s))

    def _table(self, table: Series | Readings | Shares) -> Any:
        """Move a table to the running clock. Only the last reading inside a pause is kept."""
        places = np.searchsorted(self._edges_s, table.start_s)
        is_kept = (places % 2 == 0) | (np.diff(places, append=-1) != 0)
        arrays = {n: v[is_kept] for n, v in vars(table).items() if isinstance(v, np.ndarray)}
        times = {name: self._running_s(arrays[name]) for name in ("start_s", "end_s")}
        return replace(table, **(arrays | times))

    def without_pauses(self, part: T) -> T:
        """Return a copy of a recording, or of any part of one, with times on the running clock."""
        copy: Any = part
        if isinstance(part, Series | Readings | Shares):
            copy = self._table(part)
        elif isinstance(part, tuple):
            copy = tuple(map(self.without_pauses, part))
        elif isinstance(part, Mapping):
            copy = {key: self.without_pauses(value) for key, value in part.items()}
        elif is_dataclass(part) and not isinstance(part, Site | type):
            values = {field.name: self._field(part, field.name) for field in fields(part)}
            copy = replace(part, **values)
        return copy  # type: ignore[no-any-return]

    def _field(self, owner: object, name: str) -> object:
        value = getattr(owner, name)
        if name in _TIME_FIELDS and value is not None:
            return float(self._running_s(value))
        if name == "opened":  # a GPU's times, by process
            return {id_: float(self._running_s(time_s)) for id_, time_s in value.items()}
        return self.without_pauses(value)
