"""Cuts a recording down to an interval, for --since and --until.

The result reads like a recording of `memwhy watch` that began at the interval's start.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from memwhy.model.gpu import Gpu
from memwhy.model.notes import Note
from memwhy.model.recording import Host, Period, Process, Recording
from memwhy.model.series import Readings, Series, Shares

S = TypeVar("S", bound=Series | Readings | Shares)
T = TypeVar("T")

# An untraced peak is dated by when it was noticed, which may be as late as the process's end. So it
# is attributed to the interval only if it stands this far above everything before.
NEW_PEAK_FACTOR = 1.1
# These gaps depend on where the recording ends, so they are worked out again for the interval.
_TIME_DEPENDENT_GAPS = ("unfinished", "readings-stop", "readings-missing")


@dataclass(frozen=True)
class _Interval:
    """The times to keep. Each method returns part of the model, cut and shifted to start at 0."""

    since_s: float
    until_s: float

    def contains(self, time_s: float) -> bool:
        return self.since_s <= time_s <= self.until_s

    def time_s(self, time_s: float) -> float:
        """Clamp a time to the interval, and count it from the interval's start."""
        return min(max(time_s, self.since_s), self.until_s) - self.since_s

    def table(self, table: S) -> S:
        """Keep the rows inside.

        A span that is partly outside goes, as its extremes may be there.
        """
        kept = (table.start_s >= self.since_s) & (table.end_s <= self.until_s)
        if not kept.any():
            return type(table)()
        columns = {n: v[kept] for n, v in vars(table).items() if not isinstance(v, tuple)}
        for name in ("start_s", "end_s"):
            columns[name] -= self.since_s
        return replace(table, **columns)

    def _cut_table_fields(self, owner: T) -> T:
        kinds = (Series, Readings, Shares)
        fields = vars(owner).keys() & owner.__dataclass_fields__  # type: ignore[attr-defined]
        tables = {n: self.table(v) for n in fields if isinstance(v := getattr(owner, n), kinds)}
        return replace(owner, **tables)  # type: ignore[type-var]

    def _cut_tables(self, tables: Mapping[str, S]) -> dict[str, S]:
        return {name: cut for name, table in tables.items() if len(cut := self.table(table))}

    def _notes(self, notes: Iterable[Note[object]]) -> tuple[Note[object], ...]:
        """Shift all notes and drop none: a holder may have been found just outside the interval."""
        return tuple(replace(note, time_s=note.time_s - self.since_s) for note in notes)

    def process(self, whole: Process) -> Process:
        part = self._cut_table_fields(whole)
        earlier = [peak.rss_bytes for peak in whole.peaks if peak.time_s < self.since_s]
        earlier += whole.rss.high[whole.rss.start_s < self.since_s].tolist()
        least_bytes = NEW_PEAK_FACTOR * max(earlier, default=0)
        peaks = [
            replace(peak, time_s=self.time_s(peak.time_s))
            for peak in whole.peaks
            if self.contains(min(peak.time_s, whole.end_s)) and peak.rss_bytes > least_bytes
        ]
        is_inside = self.contains(whole.start_s) and self.contains(whole.end_s)
        peak_bytes = max([int(part.rss.peak), *(peak.rss_bytes for peak in peaks)])
        refusal = whole.refusal
        part = replace(
            part,
            start_s=self.time_s(whole.start_s),
            end_s=self.time_s(whole.end_s),
            peaks=tuple(peaks),
            peak_rss_bytes=whole.peak_rss_bytes if is_inside else peak_bytes,
            refusal=refusal and replace(refusal, time_s=self.time_s(refusal.time_s)),
            gauges=self._cut_tables(whole.gauges),
            notes=self._notes(whole.notes),
            # Blocks that survived Python's shutdown may have been allocated before the interval.
            survivors=whole.survivors if is_inside else None,
            shutdown_s=whole.shutdown_s and self.time_s(whole.shutdown_s),
        )
        if whole.end_s <= self.until_s:
            return part
        return replace(part, has_ended=False, status=None, is_left_running=False, refusal=None)

    def gpu(self, whole: Gpu, ids: set[str]) -> Gpu:
        return replace(
            self._cut_table_fields(whole),
            held=self._cut_tables({id_: held for id_, held in whole.held.items() if id_ in ids}),
            opened={
                id_: self.time_s(time_s)
                for id_, time_s in whole.opened.items()
                if id_ in ids and time_s <= self.until_s
            },
            outsiders=tuple(
                replace(each, since_s=self.time_s(each.since_s))
                for each in whole.outsiders
                if each.since_s <= self.until_s
            ),
        )

    def host(self, whole: Host) -> Host:
        inside = [
            p for p in whole.processes if p.start_s <= self.until_s and p.end_s >= self.since_s
        ]
        ids = {process.id for process in inside}
        unread_s = [(self.time_s(a), self.time_s(b)) for a, b in whole.unread_s]
        unread_s = [(a, b) for a, b in unread_s if a < b]
        end_s, has_end = self.time_s(whole.end_s), whole.end_s <= self.until_s
        gaps = {gap for gap in whole.gaps if gap not in _TIME_DEPENDENT_GAPS}
        gaps |= {"readings-stop" if to_s >= end_s else "readings-missing" for _, to_s in unread_s}
        gaps |= {"unfinished"}.intersection(whole.gaps if has_end else ())
        segments = [
            replace(each, processes=tuple(id_ for id_ in each.processes if id_ in ids))
            for each in whole.segments
            if not each.processes or ids.intersection(each.processes)
        ]
        stopped_s = whole.stopped_s
        return replace(
            self._cut_table_fields(whole),
            end_s=end_s,
            processes=tuple(
                self.process(each if each.parent in ids else replace(each, parent=None))
                for each in inside
            ),
            limits=tuple(each for each in whole.limits if not each.process or each.process in ids),
            segments=tuple(segments),
            gpus=tuple(self.gpu(gpu, ids) for gpu in whole.gpus),
            brief=(),  # short-lived processes are stored without times
            marks=tuple((t - self.since_s, name) for t, name in whole.marks if self.contains(t)),
            notes=self._notes(whole.notes),
            gaps=tuple(sorted(gaps)),
            stopped_s=self.time_s(stopped_s) if stopped_s and stopped_s <= self.until_s else None,
            is_live=whole.is_live and has_end,
            unread_s=tuple(unread_s),
        )


def within(whole: Recording, since_s: float, until_s: float) -> Recording:
    """Return the part of a recording between two times.

    Its times count from `since_s`, and `started_wall_s` moves with them.
    """
    has_end = until_s >= whole.duration_s
    if since_s <= 0 and has_end:
        return whole
    # The last readings are taken just after the job's end.
    cut = _Interval(max(0.0, since_s), float("inf") if has_end else until_s)
    return replace(
        whole,
        hosts=tuple(cut.host(host) for host in whole.hosts if host.end_s >= since_s),
        started_wall_s=whole.started_wall_s and whole.started_wall_s + cut.since_s,
        earlier_runs=() if cut.since_s else whole.earlier_runs,
        status=whole.status if has_end else None,
        period=Period(cut.since_s, min(until_s, whole.duration_s), whole.duration_s),
    )
