"""Turns what the formats found into the model of a recording."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from memwhy.model.gauges import Detail, GpuUsage, HostUsage, JobTotals, Memory
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Environment, Host, Limit, Process, Recording
from memwhy.model.roles import Launch, name_roles
from memwhy.model.series import Readings, Series, Shares
from memwhy.model.sites import Site
from memwhy.pasted.evidence import Evidence, Instance, Track

G = TypeVar("G", bound=Readings)
HOST = "pasted"
_MEMORY = ("anonymous", "file", "shared", "swapped")
_DETAIL = ("pss", "anonymous_pss", "shared_pss", "stacks")


def _has_places(track: Track) -> bool:
    """One time for several samples was the time of only the first."""
    places = track.places
    return None not in places and (len(set(places)) > len(places) / 2 or len(places) < 2)


class _Axis:
    """The longest track says whether places are seconds or steps."""

    def __init__(self, tracks: list[Track]) -> None:
        longest = max(tracks, key=lambda track: len(track.places), default=Track())
        self._is_counted = not _has_places(longest)
        self.in_steps = len(longest.places) > 1 and (longest.in_steps or self._is_counted)
        known = [place for place in longest.places if place is not None] or [0]
        self._first, self._length = min(known), max(known) - min(known)

    def readings(self, kind: type[G], track: Track, names: Iterable[str]) -> G:
        if self._is_counted or None in track.places:
            places = np.arange(len(track.places), dtype=float)
        else:
            places = np.array(track.places, float) - self._first
            # A table from another moment than the series still belongs with it.
            places = places.clip(0, self._length) if len(places) == 1 else places
        names = tuple(names)
        if not names or not len(places):
            return kind()
        times, last = np.unique(places[::-1], return_index=True)
        values = np.array([[s.get(name, 0) for name in names] for s in track.samples], float)
        values = values[::-1][last].clip(0, 2.0**60)
        return kind(names, times, times, values, values)


def _distinct(evidence: Evidence) -> list[Instance]:
    """Where several tools show one pid, the one with the most to say is believed."""
    by_pid: dict[object, dict[str, list[Instance]]] = defaultdict(lambda: defaultdict(list))
    for (source, key), instance in evidence.instances.items():
        by_pid[instance.pid or (source, key)][source].append(instance)
    chosen = []
    for sources in by_pid.values():
        best = max(
            sources.values(),
            key=lambda same: (len(same[0].samples), *map(len, same[0].samples[:1])),
        )
        commands = [same[0].command for same in sources.values() if same[0].command != "process"]
        if len(best) == 1:
            best[0].command = max(commands, key=len, default=best[0].command)
        chosen += best
    return chosen


def _regions(instance: Instance, time_s: float) -> Shares:
    if not instance.regions:
        return Shares()
    sites = tuple(Site(kind, name=name) for kind, name in instance.regions)
    sizes, times = np.array([list(instance.regions.values())], np.float32), np.array([time_s])
    return Shares(sites, times, times, sizes, sizes, sizes)


def _processes(instances: list[Instance], axis: _Axis) -> Iterator[Process]:
    launches = [
        Launch(key, None, "", each.command.split(), (), False, {}, (), 0)
        for key, each in enumerate(instances, 1)
    ]
    roles = name_roles(launches)
    for key, instance in enumerate(instances, 1):
        label, group = roles[key]
        if instance.label:
            label, group = instance.label, re.sub(r" ?\d+", "", instance.label) or instance.label
            group = "ranks" if group == "rank" else group
        is_split = all("anonymous" in sample for sample in instance.samples)
        for sample in instance.samples:
            sample.setdefault("anonymous", sample.get("rss", 0))
        memory = axis.readings(Memory, instance, _MEMORY)
        has_pss = all("pss" in sample for sample in instance.samples)
        end_s = float(memory.end_s.max(initial=0))
        yield Process(
            id=f"{HOST}:{instance.pid}:{key}",
            host=HOST,
            pid=instance.pid,
            label=label,
            group=group,
            start_s=float(memory.start_s.min(initial=end_s)),
            end_s=end_s,
            command=tuple(instance.command.split()) * (instance.command != "process"),
            peak_rss_bytes=int((memory.anonymous + memory.file + memory.shared).peak),
            gaps=() if is_split else ("rss-only",),
            is_root=key == 1,
            in_steps=axis.in_steps,
            memory=memory,
            detail=axis.readings(Detail, instance, _DETAIL * has_pss),
            regions=_regions(instance, end_s),
        )


def _job(processes: tuple[Process, ...]) -> JobTotals:
    sizes = [p.detail.pss or p.rss for p in processes if len(p.memory)]
    if not sizes:
        return JobTotals()
    times = max(sizes, key=len).start_s
    slack = float(np.median(np.diff(times))) / 2 if len(times) > 1 else np.inf
    values = np.zeros((len(times), 2))
    for size in sizes:
        is_there = (times >= size.start_s[0] - slack) & (times <= size.end_s[-1] + slack)
        values[is_there, 0] += np.interp(times[is_there], size.start_s, size.high)
        values[is_there, 1] += 1
    return JobTotals(("total", "processes"), times, times, values, values)


def _gpus(evidence: Evidence, processes: tuple[Process, ...], axis: _Axis) -> Iterator[Gpu]:
    ids = {process.pid: process.id for process in processes}
    for label, device in evidence.gpus.items():
        own = {
            ids[pid]: axis.readings(GpuUsage, track, ["used"]).used
            for (gpu, pid), track in evidence.on_gpus.items()
            if gpu == label
        }
        used, total = axis.readings(GpuUsage, device, ["used"]).used, device.total_bytes
        yield Gpu(
            *(HOST, label, device.name, label, int(total) if total else None),
            used=used,
            free=Series.of_points(used.start_s, total - used.low) if total else Series(),
            held={id_: series for id_, series in own.items() if len(series)},
            opened={
                id_: float(series.start_s[0]) if len(series) else 0 for id_, series in own.items()
            },
            is_list_unclear=not own and used.peak > 0.05 * (total or 0),
        )


def _stand_ins(evidence: Evidence, hosts: list[Track]) -> list[Instance]:
    """Where no process is listed, a series of totals is judged as if it were one."""
    whole = Instance(command="process", label="the host")
    if hosts and len(hosts[-1].samples) > 1:
        for place, sample in zip(hosts[-1].places, hosts[-1].samples, strict=True):
            own = sample.get("used", 0) + sample.get("anonymous", 0) + sample.get("shared", 0)
            left = sample.get("available")
            whole.add(place, rss=sample["total"] - left if left and "total" in sample else own)
    has_series = any(len(track.samples) > 1 for track in [whole, *evidence.gpus.values()])
    return [whole] * has_series


def to_recording(evidence: Evidence, name: str) -> Recording:
    hosts = sorted(evidence.hosts.values(), key=lambda t: (len(t.samples), len(t.samples[0])))
    instances = _distinct(evidence) or _stand_ins(evidence, hosts)
    axis = _Axis([*instances, *hosts, *evidence.gpus.values(), *evidence.on_gpus.values()])
    processes = tuple(_processes(instances, axis))
    samples = hosts[-1].samples if hosts else [{}]
    columns = [name for name in samples[0] if all(name in sample for sample in samples)]
    usage = axis.readings(HostUsage, hosts[-1], columns) if hosts else HostUsage()
    gpus = tuple(_gpus(evidence, processes, axis))
    total_bytes = int(usage.total.peak)
    ends = [p.end_s for p in processes] + [*usage.end_s, *(t for g in gpus for t in g.used.end_s)]
    packages = Environment("", None, evidence.pip, evidence.conda)
    host = Host(
        HOST,
        end_s=float(max(ends, default=0)),
        processes=processes,
        job=_job(processes),
        usage=usage,
        limits=(Limit("host", total_bytes),) * bool(total_bytes),
        environments=(packages,) * bool(packages.pip or packages.conda),
        gpus=gpus,
    )
    return Recording((host,), path=name, mode="pasted", trace=False, in_steps=axis.in_steps)
