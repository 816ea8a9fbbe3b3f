"""Reads one recorder's folder into the model of a host. `reader` then merges the hosts."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from memwhy.device import SITES_GAUGE
from memwhy.holder import POSITIONS_GAUGE
from memwhy.model import recording as model
from memwhy.model.gauges import Detail, GpuUsage, HostUsage, JobTotals, ProcessMemory, TracedHeap
from memwhy.model.notes import Note
from memwhy.model.roles import Launch
from memwhy.model.series import Readings, Shares
from memwhy.model.sites import Site
from memwhy.runtimes import name_roles, with_names
from memwhy.store import coverage, layout, records, rows
from memwhy.store.blocks import BlockReader
from memwhy.store.gpus import GpuRecords
from memwhy.store.records import JOB
from memwhy.store.rows import G
from memwhy.store.runs import files_of, newest
from memwhy.store.stacks import SiteBuilder

# A quick read keeps only this many ended processes, since a service may start one every few seconds
# for months.
QUICK_ENDS = 1000


def _with_parents_positions(processes: Iterable[model.Process]) -> tuple[model.Process, ...]:
    """Give each process the main-thread positions of its nearest ancestor that has any.

    The processes must come in the order of their starts.
    """
    found: dict[str | None, model.Process] = {}
    for process in processes:
        parent = found.get(process.parent)
        positions = parent and (parent.positions or parent.parents_positions)
        found[process.id] = replace(process, parents_positions=positions) if positions else process
    return tuple(found.values())


class RecorderFiles:
    """The records of one recorder's log, symbols and newest tails, sorted by kind.

    The constructor reads the files. Call `host` once to build the model, which uses up the
    readings. `sites` is shared between recorders, so that equal stacks become one `Site`. With no
    `detail_bytes` the read is a quick one: see `reader.read_recording`.
    """

    def __init__(self, folder: Path, sites: dict[object, Site], detail_bytes: int) -> None:
        self.finish: records.FinishRecord | None = None
        self._gaps: set[str] = set()
        self._stacks = SiteBuilder(sites)
        self._gpus = GpuRecords()
        self._processes: dict[int, records.ProcessRecord] = {}
        self._ends: dict[int, records.EndedRecord] = {}
        self._peaks: dict[int, list[records.PeakRecord]] = defaultdict(list)
        self._refusals: dict[int, records.RefusalRecord] = {}
        self._windows: dict[int, list[records.WindowRecord]] = defaultdict(list)
        self._libraries: dict[int | None, tuple[str, ...]] = {}
        self._limits: dict[tuple[str, int | None], records.LimitRecord] = {}
        self._segments: dict[str, records.SegmentRecord] = {}
        self._environments: dict[str, records.EnvironmentRecord] = {}
        self._brief: list[records.BriefRecord] = []
        self._marks: list[records.MarkRecord] = []
        self._notes: dict[int, list[records.NoteRecord]] = defaultdict(list)
        self._facts: dict[int, dict[str, str]] = defaultdict(dict)
        self._failures: dict[tuple[str, str], int] = {}
        self._columns: dict[str, list[str]] = {}
        self._rows: dict[str, rows.ReadingRows] = defaultdict(rows.ReadingRows)
        self._share_rows: dict[str, rows.SiteRows] = defaultdict(rows.SiteRows)
        self._offset_s = 0.0
        self._is_quick = not detail_bytes
        self._presence = coverage.Presence(folder)
        lasting, tails = files_of(folder)
        is_cut = not (folder / layout.LOG).is_file()
        for path in lasting + newest(tails, detail_bytes):
            blocks, has_finish = BlockReader(str(path)), False
            with suppress(FileNotFoundError):  # the recorder has just removed this tail
                for record in blocks:
                    has_finish |= isinstance(record, records.FinishRecord)
                    self._add(record)
            is_cut |= blocks.is_cut or (path.name == layout.LOG and not has_finish)
            if blocks.is_damaged:
                self._gaps.add("damaged")
        if not self.finish:
            self._gaps.add("unfinished")
        elif is_cut:
            self._gaps.add("damaged")

    def _add(self, record: records.AnyRecord) -> None:
        match record:
            case records.ReadingsRecord():
                self._rows[record.gauge].add(record.rows)
            case records.SharesRecord():
                self._share_rows[record.gauge].add(record.rows)
            case records.FinishRecord():
                self.finish = record
            case records.ColumnsRecord():
                self._columns[record.gauge] = record.names
            case records.ProcessRecord():
                self._processes[record.key] = record
            case records.EndedRecord():
                self._ends[record.key] = record
            case records.PeakRecord():
                self._peaks[record.key].append(record)
            case records.RefusalRecord():
                self._refusals[record.key] = record
                if limit_bytes := record.address_limit_bytes:
                    self._add(
                        records.LimitRecord(
                            source="address-space", value=limit_bytes, key=record.key
                        )
                    )
            case records.WindowRecord():
                self._windows[record.key].append(record)
            case records.LibrariesRecord():
                self._libraries[record.id] = tuple(record.paths)
            case records.LimitRecord():
                self._limits[record.source, record.key] = record
            case records.SegmentRecord():
                self._segments[record.id] = record
            case records.EnvironmentRecord():
                self._environments[record.interpreter] = record
            case records.BriefRecord():
                self._brief.append(record)
            case records.MarkRecord():
                self._marks.append(record)
            case records.FactRecord():
                self._facts[record.key][record.name] = record.text
            case records.NoteRecord():
                self._notes[record.key].append(record)
            case records.FailureRecord():
                self._failures[record.step, record.error] = record.count
                self._gaps.add("readings-failed")
            case records.GpuRecord() | records.GpuOpenedRecord() | records.GpuOutsiderRecord():
                self._gpus.add(record)
            case _:
                self._stacks.add(record)

    def _seconds(self, time_ms: int) -> float:
        """Convert a record's time to seconds since the whole run's start."""
        return time_ms / 1000 + self._offset_s

    def _readings(self, kind: type[G], subject: int, gauge: str) -> G:
        return self._rows[gauge].take(subject, kind, self._columns.get(gauge, []), self._offset_s)

    def _shares(self, subject: int, gauge: str) -> Shares:
        return self._share_rows[gauge].take(subject, self._stacks.site, self._offset_s)

    def _other_gauges(self, key: int) -> dict[str, Readings]:
        """Take the process's remaining gauges. Call this after those with a field of their own."""
        names = (name for name in self._columns if not name.startswith(records.ON_GPU))
        return {n: self._readings(Readings, key, n) for n in names if key in self._rows[n].subjects}

    def _notes_of(self, key: int) -> tuple[Note[object], ...]:
        site = self._stacks.site
        return tuple(
            Note(note.topic, self._seconds(note.time_ms), note.body, tuple(map(site, note.sites)))
            for note in self._notes.get(key, ())
        )

    def _peak(self, peak: records.PeakRecord) -> model.Peak:
        sites: Counter[Site] = Counter()
        for id_, size_bytes in peak.sites.items():
            sites[self._stacks.site(id_)] += size_bytes
        return model.Peak(self._seconds(peak.time_ms), peak.rss_bytes, sites)

    def _refusal(self, key: int) -> model.Refusal | None:
        found = self._refusals.get(key)
        if found is None:
            return None
        time_s = self._seconds(found.time_ms)
        site = None if found.site is None else self._stacks.site(found.site)
        return model.Refusal(
            time_s, found.size_bytes, found.mappings, found.address_limit_bytes, site
        )

    def _window(self, found: records.WindowRecord) -> model.Window:
        site = None if found.site is None else self._stacks.site(found.site)
        return model.Window(found.size_bytes, found.is_private, found.library, site)

    def _survivors(self, end: records.EndedRecord | None) -> dict[Site, tuple[int, int]] | None:
        """Return (bytes, blocks) by site for what was still allocated after Python's shutdown."""
        if end is None or end.survivors is None:
            return None
        found: dict[Site, tuple[int, int]] = {}
        for id_, (size_bytes, blocks) in end.survivors.items():
            before = found.get(site := self._stacks.site(id_), (0, 0))
            found[site] = (before[0] + size_bytes, before[1] + blocks)
        return found

    def _end_ms(self, info: records.ProcessRecord) -> int:
        """Return when a process ended or, if it has not, when it was last read."""
        if info.key in self._ends:
            return self._ends[info.key].time_ms
        memory = self._rows["memory"]
        return memory.extent_ms(info.key)[1] if info.key in memory.subjects else info.start_ms

    def _process(
        self, info: records.ProcessRecord, host: str, ids: dict[int, str], role: tuple[str, str]
    ) -> model.Process:
        """Build one process. `ids` maps keys to the model's ids, and `role` is (label, group)."""
        key, end, end_s = info.key, self._ends.get(info.key), self._seconds(self._end_ms(info))
        memory = self._readings(ProcessMemory, key, "memory")
        peaks = tuple(map(self._peak, self._peaks[key]))
        known_peaks = [peak.rss_bytes for peak in peaks] + [end.peak_rss_bytes if end else 0]
        # Readings from before exec show the parent's memory, so they count only if there is no end
        # record.
        seen_bytes = 0 if end else int((memory.anonymous + memory.file + memory.shared).peak)
        process = model.Process(
            id=ids[key],
            host=host,
            pid=info.pid,
            label=role[0],
            group=role[1],
            start_s=self._seconds(info.start_ms),
            end_s=end_s,
            parent=ids.get(info.parent or JOB),
            command=tuple(info.command),
            is_root=info.is_root,
            is_fork=info.is_fork,
            traced=info.traced,
            has_ended=end is not None,
            status=end.status if end else None,
            is_left_running=bool(self.finish and key in self.finish.left_running),
            peak_rss_bytes=max(seen_bytes, *known_peaks),
            refusal=self._refusal(key),
            last_shared_bytes=end.shared_bytes if end else 0,
            windows=tuple(map(self._window, self._windows[key])),
            gaps=tuple(info.gaps),
            python=info.python,
            interpreter=info.interpreter,
            settings=info.settings,
            launcher=info.launcher,
            libraries=self._libraries.get(info.libraries, ()),
            memory=memory,
            detail=self._readings(Detail, key, "detail"),
            heap=self._readings(TracedHeap, key, "heap"),
            sites=self._shares(key, "sites"),
            device_sites=self._shares(key, SITES_GAUGE),
            positions=self._shares(key, POSITIONS_GAUGE),
            profile=self._shares(key, records.PROFILE),
            makers=self._shares(key, "makers"),
            regions=self._shares(key, "regions"),
            peaks=peaks,
            survivors=self._survivors(end),
            shutdown_s=None
            if not end or end.shutdown_ms is None
            else end_s - end.shutdown_ms / 1000,
            gauges=self._other_gauges(key),
            notes=self._notes_of(key),
            facts=self._facts[key],
            executable=info.executable,
        )
        return with_names(process)

    def _process_records(self, start: records.StartRecord) -> list[records.ProcessRecord]:
        """Return the records of the processes to report, in the order of their starts.

        A process whose record was lost to damage gets a placeholder, so that its readings are kept.
        """
        for key in self._rows["memory"].subjects:
            if key not in self._processes:
                first_ms, _ = self._rows["memory"].extent_ms(key)
                self._processes[key] = records.ProcessRecord(
                    key=key, pid=0, start_ticks=key, start_ms=first_ms
                )
        for info in self._processes.values():
            if info.is_root and not info.command:
                info.command = start.command
        past = self._old_ended_keys() if self._is_quick else ()
        infos = [info for info in self._processes.values() if info.is_root or info.key not in past]
        return sorted(infos, key=lambda info: (info.start_ms, info.key))

    def _old_ended_keys(self) -> set[int]:
        """Return the keys of the ended processes that a quick read leaves out.

        The latest to end stay, and so do the latest to fail.
        """
        ends = sorted(self._ends.values(), key=lambda end: end.time_ms)
        kept = ends[-QUICK_ENDS:] + [end for end in ends if end.status][-QUICK_ENDS:]
        return self._ends.keys() - {end.key for end in kept}

    def _totalled_brief(self) -> tuple[model.Brief, ...]:
        """Total the short-lived processes by name."""
        by_name = defaultdict(list)
        for record in self._brief:
            by_name[record.name].append(record)
        return tuple(
            model.Brief(name, sum(r.count for r in found), max(r.peak_rss_bytes for r in found))
            for name, found in by_name.items()
        )

    def host(self, start: records.StartRecord, name: str, offset_s: float) -> model.Host:
        """Build the host. This recorder started `offset_s` after the run's first."""
        self._offset_s = offset_s
        infos = self._process_records(start)
        ids = {
            info.key: f"{name}:{info.pid}:{info.start_ticks or f'k{info.key}'}" for info in infos
        }
        roles = name_roles(
            [
                Launch(
                    *(info.key, info.parent, info.name, info.command, info.titles, info.is_fork),
                    launcher=info.launcher,
                    libraries=self._libraries.get(info.libraries, ()),
                    life_s=(self._end_ms(info) - info.start_ms) / 1000,
                    facts=self._facts.get(info.key, {}),
                )
                for info in infos
            ]
        )
        processes = _with_parents_positions(
            self._process(x, name, ids, roles[x.key]) for x in infos
        )
        job, finish = self._readings(JobTotals, JOB, "job"), self.finish
        last_s = max([offset_s, *job.end_s[-1:], *(process.end_s for process in processes)])
        stopped_ms = finish.stopped_ms if finish else None
        end_s = self._seconds(finish.time_ms) if finish else float(last_s)
        unread_s = coverage.unread(job.start_s.tolist(), job.end_s.tolist(), end_s)
        if not len(job) and end_s - offset_s > coverage.LONGEST_PAUSE_S and "job" in self._columns:
            unread_s = ((offset_s, end_s),)
        gaps = self._gaps.union(finish.gaps if finish else ())
        gaps |= {"readings-stop" if to_s >= end_s else "readings-missing" for _, to_s in unread_s}
        last_ms = int((last_s - offset_s) * 1000)
        return model.Host(
            name=name,
            boot_id=start.boot_id,
            end_s=end_s,
            processes=processes,
            job=job,
            usage=rows.without_unknown(self._readings(HostUsage, JOB, "host")),
            limits=tuple(
                model.Limit(limit.source, limit.value, limit.unit, ids.get(limit.key or JOB))
                for limit in self._limits.values()
                if limit.key is None or limit.key in ids
            ),
            segments=tuple(
                model.SharedSegment(
                    each.name,
                    each.size_bytes,
                    each.resident_bytes,
                    tuple(ids[key] for key in each.keys if key in ids),
                )
                for each in self._segments.values()
            ),
            environments=tuple(
                model.Environment(each.interpreter, each.version, each.pip, each.conda)
                for each in self._environments.values()
            ),
            gpus=tuple(
                self._gpus.gpus(name, ids, partial(self._readings, GpuUsage), self._seconds)
            ),
            brief=self._totalled_brief(),
            marks=tuple((self._seconds(mark.time_ms), mark.name) for mark in self._marks),
            system=start.system,
            gaps=tuple(sorted(gaps)),
            is_live=not finish and self._presence.is_at_work(start, last_ms),
            unread_s=unread_s,
            notes=self._notes_of(JOB),
            failures=tuple(model.Failure(*kind, count) for kind, count in self._failures.items()),
            stopped_s=None if stopped_ms is None else self._seconds(stopped_ms),
        )
