"""The last step of reading: builds a `Recording` from what the readers parsed for one run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from statistics import mode
from typing import Any

import numpy as np

from memwhy.masking.commands import mask_command
from memwhy.masking.secrets import mask_text
from memwhy.model.gauges import Detail, GpuUsage, HostUsage, JobTotals, ProcessMemory
from memwhy.model.gpu import Gpu
from memwhy.model.pasted import RUNTIMES, Death, Pasted
from memwhy.model.recording import Environment, Host, Limit, Process, Recording
from memwhy.model.roles import Launch
from memwhy.model.series import Series, Shares
from memwhy.model.sites import Site
from memwhy.pasted.axis import Axis
from memwhy.pasted.kills import deaths_of, link_kills, match_gpus
from memwhy.pasted.parsed import Instance, Parsed, Track
from memwhy.pasted.text import MAX_LABEL_CHARS
from memwhy.runtimes import name_roles
from memwhy.runtimes.jvm.counters import GAUGE, Counters

HOST = "pasted"
_MEMORY = ("anonymous", "file", "shared", "swapped")
_DETAIL = ("pss", "anonymous_pss", "shared_pss", "stacks")
# Kubernetes ends a pod's name with a revision hash and five characters, all without vowels.
_POD = re.compile(r"(?:-[b-df-hj-np-tv-z\d]{6,10})?-[b-df-hj-np-tv-xz24-9]{5}(?=$|[/ ])")
# Times from here up are seconds since 1970.
_EPOCH_S = 1e9
_TOTAL_GROUPS = {"docker": "containers", "kubectl": "containers", "death": "deaths", "nmt": "JVM"}
_NO_SHARES, _NO_DETAIL, _NO_HEAP = Shares(), Detail(), Counters()


def _merge_same_pids(parsed: Parsed) -> dict[Instance, Instance]:
    """Map each instance to the one that represents its pid: the one with the most samples."""
    by_pid: dict[object, dict[str, list[Instance]]] = defaultdict(lambda: defaultdict(list))
    for (source, key), instance in parsed.instances.items():
        by_pid[instance.pid or (source, key)][source].append(instance)
    chosen: dict[Instance, Instance] = {}
    for sources in by_pid.values():
        best = max(sources.values(), key=lambda same: (same[0].length, len(same[0].names)))
        command = max((same[0].command for same in sources.values()), key=len)
        if len(best) == 1:
            best[0].command = command
        for same in sources.values():
            chosen |= {each: each if same is best else best[0] for each in same}
    return chosen


def _regions(instance: Instance, time_s: float) -> Shares:
    if not instance.regions:
        return _NO_SHARES
    sites = tuple(Site(kind, name=mask_text(name)) for kind, name in instance.regions)
    sizes, times = np.array([list(instance.regions.values())], np.float32), np.array([time_s])
    return Shares(sites, times, times, sizes, sizes, sizes)


def _label_and_group(label: str) -> tuple[str, str]:
    label = mask_text(label)[:MAX_LABEL_CHARS]
    group = re.sub(r"[ _-]?\b\d+\b|(?<=rank)\d+|(?<=worker)\d+", "", _POD.sub("", label)) or label
    return label, "ranks" if group == "rank" else group


def _processes(instances: list[Instance], axis: Axis) -> Iterator[Process]:
    commands = [mask_command(each.command.split()) for each in instances]
    numbered = [*enumerate(zip(instances, commands, strict=True), 1)]
    # A server may overwrite its command line with its role, as in `gunicorn: worker`.
    titles = {key: [" ".join(x)] for key, (_, x) in numbered if x and x[0].endswith(":")}
    launches = [
        Launch(key, None, "the program", command, titles.get(key, []), False, {}, (), 0)
        for key, (each, command) in numbered
        if not each.label
    ]
    roles = name_roles(launches)
    for key, (instance, command) in numbered:
        label, group = _label_and_group(instance.label) if instance.label else roles[key]
        names, is_heap = instance.names, instance.measure in ("heap", "share")
        every: list[dict[str, Any]] = [*instance.samples, *(run for _, run in instance.series)]
        for sample in (each for each in every if "rss" in each and "anonymous" not in each):
            # Growth is judged on private memory, which USS or PSS estimates better than RSS.
            own = sample.get("uss", sample.get("pss", sample["rss"]))
            sample |= {"anonymous": own, "file": abs(sample["rss"] - own)}
        memory = axis.readings(ProcessMemory, instance, () if is_heap else _MEMORY)
        heap = axis.readings(Counters, instance, sorted(names)) if is_heap else _NO_HEAP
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
            command=() if key in titles else tuple(command),
            peak_rss_bytes=int(memory.high[:, :3].sum(axis=1).max()) if len(memory) else 0,
            gaps=() if "anonymous" in names or not len(memory) else ("rss-only",),
            is_root=key == 1,
            in_steps=axis.in_steps,
            memory=memory,
            detail=axis.readings(Detail, instance, detail) if "pss" in names else _NO_DETAIL,
            gauges={GAUGE: heap} if is_heap else {},
            regions=_regions(instance, float(end_s)),
        )


def _job_totals(processes: list[Process], measure: str) -> JobTotals:
    if not (sizes := [p.detail.pss or p.rss for p in processes if len(p.memory)]):
        return JobTotals()
    times = (longest := max(sizes, key=len)).start_s
    if len(times) == 1:  # the peaks of a scheduler's jobs were not simultaneous
        total = (max if measure == "peak" else sum)(float(size.high[0]) for size in sizes)
        values = np.array([[total, len(sizes)]])
        return JobTotals(("total", "processes"), times, times, values, values)
    # The longest series supplies the sample times, and the others extend them at both ends.
    slack = float(np.median(np.diff(times))) / 2
    every = np.concatenate([size.start_s for size in sizes])
    others = every[(every < times[0] - slack) | (every > longest.end_s[-1] + slack)]
    _, firsts = np.unique(np.round(others / (2 * slack)), return_index=True)
    times = np.sort(np.concatenate([times, others[firsts]]))
    low, high = np.zeros((2, len(times), 2))
    for size in sizes:
        there = slice(*times.searchsorted([size.start_s[0] - slack, size.end_s[-1] + slack]))
        for values, own in ((low, size.low), (high, size.high)):
            values[there, 0] += np.interp(times[there], size.start_s, own)
            values[there, 1] += 1
    return JobTotals(("total", "processes"), times, times, low, high)


def _gpus(parsed: Parsed, processes: tuple[Process, ...], axis: Axis) -> Iterator[Gpu]:
    ids, users = {p.pid: p.id for p in processes}, defaultdict[str, dict[str, Series]](dict)
    for (label, pid), track in parsed.on_gpus.items():
        users[label][ids[pid]] = axis.readings(GpuUsage, track, ["used"]).used
    for label, device in parsed.gpus.items():
        used, total = axis.readings(GpuUsage, device, ["used"]).used, device.total_bytes
        own, name = users[label], mask_text(label)
        if not own and len(used) > 1:  # all that is known of the job is its use of the GPU
            own = {p.id: used for p in processes if p.label == f"the job on {name}"}
        yield Gpu(
            *(HOST, name, mask_text(device.name), name, int(total) if total else None),
            used=used,
            free=Series.of_points(used.start_s, total - used.high) if total else Series(),
            held={id_: series for id_, series in own.items() if len(series)},
            opened={id_: float(min(series.start_s, default=0)) for id_, series in own.items()},
            is_list_unclear=not (own or parsed.kills) and used.peak > 0.05 * (total or 0),
        )


def _add_placeholders(parsed: Parsed, hosts: list[Track]) -> None:
    """Add a placeholder process for a GPU's or the host's series that no process accounts for."""
    listed = {label for label, _ in parsed.on_gpus}
    for label, device in parsed.gpus.items():
        if device.length > 1 and label not in listed:
            parsed.instance("gpu", label, label=f"the job on {label}")
    has_sizes = any(each.length for each in parsed.instances.values())
    if hosts and len(hosts[-1].samples) > 1 and not has_sizes:
        whole = parsed.instance("host", None, label="the host")
        whole.measure = "use"
        for stamp, sample in zip(hosts[-1].stamps, hosts[-1].samples, strict=True):
            own = sample.get("used", 0) + sample.get("anonymous", 0) + sample.get("shared", 0)
            left = sample.get("available")
            whole.add(stamp, rss=sample["total"] - left if left and "total" in sample else own)


def _limits(ids: Mapping[Instance, str], deaths: list[Death], host_bytes: float) -> list[Limit]:
    own = [Limit(*each.limit, process=id_) for each, id_ in ids.items() if each.limit]
    whole = {}
    for death in deaths[:1]:  # other deaths' limits may differ; their findings name them
        is_own = death.killer in ("cuda", *RUNTIMES) or any(x.process in death.victims for x in own)
        if death.limit_bytes and not is_own:
            whole = {death.source: death.limit_bytes}
            whole.setdefault("host", death.parts.get("total", 0))
    whole["host"] = int(host_bytes) or whole.get("host", 0)
    return [*(Limit(source, value) for source, value in whole.items() if value), *own]


def _adjust_process(process: Process, is_share: bool, on_gpu: Series | None) -> Process:
    """Drop gauges that hold percentages, and take a GPU-only process's lifetime from the GPU."""
    if is_share:
        return replace(process, gauges={})
    if on_gpu and not len(process.memory):
        return replace(process, start_s=float(on_gpu.start_s[0]), end_s=float(on_gpu.end_s[-1]))
    return process


def to_recording(parsed: Parsed, name: str) -> Recording:
    for track in [*parsed.instances.values(), *parsed.hosts.values()]:
        # A heading with no figures below it leaves an empty sample, which is unknown, not zero.
        track.stamps = [*compress(track.stamps, track.samples)]
        track.samples = [*filter(None, track.samples)]
    hosts = [track for track in parsed.hosts.values() if track.length]
    hosts.sort(key=lambda track: (track.length, len(track.names)))
    _add_placeholders(parsed, hosts)
    match_gpus(parsed)
    linked = link_kills(parsed)
    chosen = _merge_same_pids(parsed)
    instances = [*dict.fromkeys(chosen.values())]
    tracks = [*instances, *hosts, *parsed.gpus.values(), *parsed.on_gpus.values()]
    axis = Axis(tracks, parsed.calendar)
    measure = mode([each.measure for each in instances if each.length] or ["RSS"])
    built = dict(zip(instances, _processes(instances, axis), strict=True))
    ids = {each: built[best].id for each, best in chosen.items()}
    deaths = [*deaths_of(linked, ids)]
    usage = axis.readings(HostUsage, hosts[-1], sorted(hosts[-1].names)) if hosts else HostUsage()
    gpus = tuple(_gpus(parsed, tuple(built.values()), axis))
    shares = {p.id: p.gauges[GAUGE] for each, p in built.items() if each.measure == "share"}
    on_gpus = {id_: held for gpu in gpus for id_, held in gpu.held.items()}
    processes = tuple(_adjust_process(p, p.id in shares, on_gpus.get(p.id)) for p in built.values())
    ends = [p.end_s for p in processes] + [*usage.end_s, *(t for g in gpus for t in g.used.end_s)]
    packages = Environment("", None, parsed.pip, parsed.conda)
    # Containers include their processes, and a death is from another time, so sum each apart.
    sides = defaultdict(list)
    for (source, _), each in parsed.instances.items():
        if chosen[each] is each:
            sides[_TOTAL_GROUPS.get(source, "")].append(built[each])
    totals = (_job_totals(side, measure) for side in sides.values())
    host = Host(
        HOST,
        end_s=float(max(ends, default=0)),
        processes=processes,
        job=max(totals, key=lambda job: (len(job), job.total.peak), default=JobTotals()),
        usage=usage,
        limits=tuple(_limits(ids, deaths, usage.total.peak)),
        environments=(packages,) if packages.pip or packages.conda else (),
        gpus=gpus,
    )
    started_s = axis.first if _EPOCH_S <= axis.first < 10 * _EPOCH_S and not axis.in_steps else 0
    if started_s and parsed.calendar.has_dates:
        started_s = parsed.calendar.wall_s(started_s)
    pasted = Pasted(
        deaths=tuple(deaths),
        measure=measure,
        states={ids[each]: mask_text(each.state) for each in ids if each.state},
        tasks={ids[each]: each.tasks for each in ids if each.tasks},
        shares=shares,
        containers=tuple(p.id for p in sides["containers"] if len(p.memory)),
        assumptions=tuple(parsed.assumptions.items()),
        **parsed.remarks,
    )
    recording = Recording((host,), path=name, mode="pasted", trace=False, pasted=pasted)
    return replace(recording, started_wall_s=started_s, in_steps=axis.in_steps)
