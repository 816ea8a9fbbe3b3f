"""Turns what the readers found into the model of a recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from memwhy.masking.commands import mask_command
from memwhy.masking.secrets import mask_text
from memwhy.model.gauges import Detail, GpuUsage, HostUsage, JobTotals, Jvm, Memory
from memwhy.model.gpu import Gpu
from memwhy.model.pasted import Death, Pasted
from memwhy.model.recording import Environment, Host, Limit, Process, Recording
from memwhy.model.roles import Launch
from memwhy.model.series import Series, Shares
from memwhy.model.sites import Site
from memwhy.pasted.axis import Axis
from memwhy.pasted.evidence import Evidence, Instance, Track
from memwhy.pasted.gpu_numbers import match_refusals
from memwhy.pasted.kills import cast_kills, deaths_of
from memwhy.runtimes import name_roles

HOST = "pasted"
MAX_LABEL_CHARS = 80
_MEMORY = ("anonymous", "file", "shared", "swapped")
_DETAIL = ("pss", "anonymous_pss", "shared_pss", "stacks")
# Kubernetes ends a pod's name with its revision and five characters, all without vowels.
_POD = re.compile(r"(?:-[b-df-hj-np-tv-z\d]{6,10})?-[b-df-hj-np-tv-xz24-9]{5}(?=$|[/ ])")
# Times from here up are seconds since 1970.
_EPOCH_S = 1e9
_NO_SHARES, _NO_DETAIL, _NO_JVM = Shares(), Detail(), Jvm()


def _distinct(evidence: Evidence) -> dict[Instance, Instance]:
    """Where several tools show one pid, the one with the most to say stands for them all."""
    by_pid: dict[object, dict[str, list[Instance]]] = defaultdict(lambda: defaultdict(list))
    for (source, key), instance in evidence.instances.items():
        by_pid[instance.pid or (source, key)][source].append(instance)
    chosen: dict[Instance, Instance] = {}
    for sources in by_pid.values():
        best = max(sources.values(), key=lambda same: (same[0].length, len(same[0].names)))
        command = max((same[0].command for same in sources.values()), key=len)
        if len(best) == 1:
            best[0].command = command
        chosen |= {
            each: each if same is best else best[0] for same in sources.values() for each in same
        }
    return chosen


def _regions(instance: Instance, time_s: float) -> Shares:
    if not instance.regions:
        return _NO_SHARES
    sites = tuple(Site(kind, name=mask_text(name)) for kind, name in instance.regions)
    sizes, times = np.array([list(instance.regions.values())], np.float32), np.array([time_s])
    return Shares(sites, times, times, sizes, sizes, sizes)


def _named(label: str) -> tuple[str, str]:
    label = mask_text(label)[:MAX_LABEL_CHARS]
    group = re.sub(r"[ _-]?\b\d+\b|(?<=rank)\d+|(?<=worker)\d+", "", _POD.sub("", label)) or label
    return label, "ranks" if group == "rank" else group


def _split(track: Track) -> None:
    """Growth is judged on what is a process's own, which USS or PSS tell better than RSS."""
    every: list[dict[str, Any]] = [*track.samples, *(run for _, run in track.runs)]
    for sample in every:
        if "anonymous" not in sample:
            rss = sample["rss"]
            own = sample.get("uss", sample.get("pss", rss))
            sample |= {"anonymous": own, "file": abs(rss - own)}


def _titles(command: list[str]) -> list[str]:
    """A server may write its role over its command, as in `gunicorn: worker`."""
    return [" ".join(command)] if command and command[0].endswith(":") else []


def _processes(instances: list[Instance], axis: Axis) -> Iterator[Process]:
    commands = [mask_command(each.command.split()) for each in instances]
    launches = [
        Launch(key, None, "the program", command, _titles(command), False, {}, (), 0)
        for key, (each, command) in enumerate(zip(instances, commands, strict=True), 1)
        if not each.label
    ]
    roles = name_roles(launches)
    for key, (instance, command) in enumerate(zip(instances, commands, strict=True), 1):
        label, group = _named(instance.label) if instance.label else roles[key]
        names = instance.names
        is_heap = instance.measure in ("heap", "share")
        if not is_heap:
            _split(instance)
        memory = axis.readings(Memory, instance, _MEMORY * (not is_heap))
        heap = axis.readings(Jvm, instance, sorted(names)) if is_heap else _NO_JVM
        seen = heap if is_heap else memory
        start_s, end_s = (seen.start_s[0], seen.end_s[-1]) if len(seen) else (0, 0)
        detail = _DETAIL if "anonymous_pss" in names else ("pss",)
        yield Process(
            id=f"{HOST}:{instance.pid}:{key}",
            host=HOST,
            pid=instance.pid,
            label=label,
            group=group,
            start_s=float(start_s),
            end_s=float(end_s),
            command=() if _titles(command) else tuple(command),
            peak_rss_bytes=int(memory.high[:, :3].sum(axis=1).max()) if len(memory) else 0,
            gaps=() if "anonymous" in names or not len(memory) else ("rss-only",),
            is_root=key == 1,
            in_steps=axis.in_steps,
            memory=memory,
            detail=axis.readings(Detail, instance, detail) if "pss" in names else _NO_DETAIL,
            jvm=heap,
            regions=_regions(instance, float(end_s)),
        )


def _job(processes: tuple[Process, ...], measure: str) -> JobTotals:
    sizes = [p.detail.pss or p.rss for p in processes if len(p.memory)]
    if not sizes:
        return JobTotals()
    longest = max(sizes, key=len)
    if len(longest) == 1:
        # The peaks of a scheduler's jobs did not come together.
        total = (max if measure == "peak" else sum)(float(size.high[0]) for size in sizes)
        values = np.array([[total, len(sizes)]])
        return JobTotals(("total", "processes"), longest.start_s, longest.start_s, values, values)
    # The longest series gives the times, and the others do where it has none.
    slack = float(np.median(np.diff(longest.start_s))) / 2
    every = np.concatenate([size.start_s for size in sizes])
    others = every[(every < longest.start_s[0] - slack) | (every > longest.end_s[-1] + slack)]
    _, firsts = np.unique(np.round(others / (2 * slack)), return_index=True)
    times = np.sort(np.concatenate([longest.start_s, others[firsts]]))
    low, high = np.zeros((2, len(times), 2))
    for size in sizes:
        there = slice(*times.searchsorted([size.start_s[0] - slack, size.end_s[-1] + slack]))
        for values, own in ((low, size.low), (high, size.high)):
            values[there, 0] += np.interp(times[there], size.start_s, own)
            values[there, 1] += 1
    return JobTotals(("total", "processes"), times, times, low, high)


def _gpus(evidence: Evidence, processes: tuple[Process, ...], axis: Axis) -> Iterator[Gpu]:
    ids = {process.pid: process.id for process in processes}
    users: dict[str, dict[str, Series]] = defaultdict(dict)
    for (label, pid), track in evidence.on_gpus.items():
        users[label][ids[pid]] = axis.readings(GpuUsage, track, ["used"]).used
    for label, device in evidence.gpus.items():
        used, total = axis.readings(GpuUsage, device, ["used"]).used, device.total_bytes
        own, name = users[label], mask_text(label)
        if not own and len(used) > 1:  # all that is known of the job is its use of the GPU
            own = {p.id: used for p in processes if p.label == f"the job on {name}"}
        yield Gpu(
            *(HOST, name, mask_text(device.name), name, int(total) if total else None),
            used=used,
            free=Series.of_points(used.start_s, total - used.high) if total else Series(),
            held={id_: series for id_, series in own.items() if len(series)},
            opened={
                id_: float(series.start_s[0]) if len(series) else 0 for id_, series in own.items()
            },
            is_list_unclear=not (own or evidence.kills) and used.peak > 0.05 * (total or 0),
        )


def _stand_in(evidence: Evidence, hosts: list[Track]) -> None:
    """Where no process has a series, one of the host or of a GPU is judged as if it had."""
    listed = {label for label, _ in evidence.on_gpus}
    for label, device in evidence.gpus.items():
        if device.length > 1 and label not in listed:
            evidence.instance("gpu", label, label=f"the job on {label}")
    has_sizes = any(each.length for each in evidence.instances.values())
    if hosts and len(hosts[-1].samples) > 1 and not has_sizes:
        whole = evidence.instance("host", None, label="the host")
        whole.measure = "use"
        for stamp, sample in zip(hosts[-1].stamps, hosts[-1].samples, strict=True):
            own = sample.get("used", 0) + sample.get("anonymous", 0) + sample.get("shared", 0)
            left = sample.get("available")
            whole.add(stamp, rss=sample["total"] - left if left and "total" in sample else own)


def _limits(
    evidence: Evidence, ids: Mapping[Instance, str], deaths: tuple[Death, ...], usage: HostUsage
) -> tuple[Limit, ...]:
    own = {ids[each]: each.limit for each in ids if each.limit}
    whole = dict(evidence.limits)
    for death in deaths[:1]:  # the others' limits may differ, and their findings name them
        if death.limit_bytes and death.source != "gpu" and not own.keys() & {*death.victims}:
            whole[death.source] = death.limit_bytes
            if "total" in death.parts:
                whole["host"] = death.parts["total"]
    whole |= {"host": int(usage.total.peak)} if usage.total.peak else {}
    return (
        *(Limit(source, value) for source, value in whole.items()),
        *(Limit(source, value, process=id_) for id_, (source, value) in own.items()),
    )


def _placed(process: Process, is_share: bool, on_gpu: Series | None) -> Process:
    """Percentages must not pass for sizes. One seen only on a GPU lived while it was seen there."""
    if is_share:
        return replace(process, jvm=_NO_JVM)
    if on_gpu and not len(process.memory):
        return replace(process, start_s=float(on_gpu.start_s[0]), end_s=float(on_gpu.end_s[-1]))
    return process


def _measure(instances: list[Instance]) -> str:
    measures = Counter(each.measure for each in instances if each.length)
    return measures.most_common(1)[0][0] if measures else "RSS"


def to_recording(evidence: Evidence, name: str) -> Recording:
    for track in [*evidence.instances.values(), *evidence.hosts.values()]:
        track.drop_empty()
    hosts = [track for track in evidence.hosts.values() if track.length]
    hosts.sort(key=lambda track: (track.length, len(track.names)))
    _stand_in(evidence, hosts)
    match_refusals(evidence)
    cast = cast_kills(evidence)
    chosen = _distinct(evidence)
    instances = [*dict.fromkeys(chosen.values())]
    tracks = [*instances, *hosts, *evidence.gpus.values(), *evidence.on_gpus.values()]
    axis, measure = Axis(tracks, evidence.stamps_s()), _measure(instances)
    processes = tuple(_processes(instances, axis))
    own_ids = {each: process.id for each, process in zip(instances, processes, strict=True)}
    ids = {each: own_ids[best] for each, best in chosen.items()}
    deaths = deaths_of(cast, ids)
    usage = axis.readings(HostUsage, hosts[-1], sorted(hosts[-1].names)) if hosts else HostUsage()
    gpus = tuple(_gpus(evidence, processes, axis))
    ends = [p.end_s for p in processes] + [*usage.end_s, *(t for g in gpus for t in g.used.end_s)]
    packages = Environment("", None, evidence.pip, evidence.conda)
    shares = {
        p.id: p.jvm for p, each in zip(processes, instances, strict=True) if each.measure == "share"
    }
    on_gpus = {id_: held for gpu in gpus for id_, held in gpu.held.items()}
    processes = tuple(_placed(each, each.id in shares, on_gpus.get(each.id)) for each in processes)
    host = Host(
        HOST,
        end_s=float(max([*ends, *(p.end_s for p in processes)], default=0)),
        processes=processes,
        job=_job(processes, measure),
        usage=usage,
        limits=_limits(evidence, ids, deaths, usage),
        environments=(packages,) * bool(packages.pip or packages.conda),
        gpus=gpus,
    )
    started_s = axis.first if axis.first >= _EPOCH_S and not axis.in_steps else 0
    if started_s and evidence.calendar.has_dates:
        started_s = evidence.calendar.wall_s(started_s)
    return Recording(
        (host,),
        path=name,
        started_wall_s=started_s if started_s < 10 * _EPOCH_S else 0,
        mode="pasted",
        trace=False,
        in_steps=axis.in_steps,
        pasted=Pasted(
            deaths=deaths,
            measure=measure,
            states={ids[each]: mask_text(each.state) for each in ids if each.state},
            tasks={ids[each]: each.tasks for each in ids if each.tasks},
            shares=shares,
            assumptions=tuple(
                (mask_text(reading), mask_text(way))
                for reading, way in evidence.assumptions.items()
            ),
        ),
    )
