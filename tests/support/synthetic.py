"""Recordings made from formulas, for the tests of the pure diagnosis. Sizes are in MiB."""

import numpy as np

from memwhy.model.gauges import Detail, HostUsage, JobTotals, ProcessMemory, TracedHeap
from memwhy.model.recording import Host, Limit, Process, Recording
from memwhy.model.series import Shares
from memwhy.model.sites import Frame, Site
from memwhy.runtimes.jvm.counters import GAUGE, Counters

MIB = 1 << 20
T = np.linspace(0, 60, 301)
COUNTS = (
    "threads",
    "processes",
    "count",
    "steps",
    "mappings",
    "collections",
    "kills",
    "cpu_ms",
    "stopped",
)
MEMORY = {"anonymous": 0, "file": 0, "shared": 0, "swapped": 0, "virtual": 0, "threads": 1}


def readings(kind, times, **columns):
    values = np.stack(
        [
            np.broadcast_to(column, times.shape) * (1.0 if name.endswith(COUNTS) else MIB)
            for name, column in columns.items()
        ],
        axis=1,
    )
    return kind(tuple(columns), times, times, values, values)


def shares(times, sites, reserved=None, unit=MIB):
    def table(columns):
        return np.stack([np.broadcast_to(c, times.shape) * unit for c in columns], 1, dtype="f")

    if not sites:
        return Shares()
    low = table(sites.values())
    return Shares(tuple(sites), times, times, low, low, table((sites | (reserved or {})).values()))


def site(line, kind="block", package=None, function="work", library=None):
    stack = [Frame(function, "/home/job.py", line, origin="user", source=f"line {line}")]
    if package or library:
        origin = "package" if package else "system"
        name = library or f"{package}.so"
        stack.insert(0, Frame(function, None, None, name, 1, origin, package, package and "1.0"))
    return Site(kind, tuple(stack), block_bytes=4096)


def process(anonymous, sites=None, *, label="job", group=None, times=T, reserved=None, **fields):
    columns = MEMORY | {"anonymous": anonymous}
    columns |= {name: fields.pop(name) for name in (*MEMORY, "cpu_ms", "stopped") if name in fields}
    for gauge, kind in {"detail": Detail, "heap": TracedHeap}.items():
        if gauge in fields:
            fields[gauge] = readings(kind, times, **fields[gauge])
    if counters := fields.pop("jvm", None):
        fields["gauges"] = {
            **fields.get("gauges", {}),
            GAUGE: readings(Counters, times, **counters),
        }
    memory = readings(ProcessMemory, times, **columns)
    usual = {
        "host": "node",
        "traced": sites is not None,
        "peak_rss_bytes": int((memory.anonymous + memory.file + memory.shared).peak),
    }
    return Process(
        id=label,
        pid=1,
        label=label,
        group=group or label,
        start_s=float(times[0]),
        end_s=float(times[-1]),
        memory=memory,
        sites=shares(times, sites, reserved),
        **(usual | fields),
    )


def host(*processes, name="node", limits=(), job=None, usage=None, **fields):
    times = np.unique(np.concatenate([each.memory.start_s for each in processes]))

    def total(values_of):
        return sum(
            np.interp(times, each.memory.start_s, values_of(each), 0, 0) for each in processes
        )

    size = total(lambda each: each.rss.low) / MIB
    columns = {"total": size, "processes": total(lambda each: np.ones(len(each.memory)))}
    columns |= {"segments": 0, "segment_count": 0, "segment_size": 0, "steps": 0} | (job or {})
    return Host(
        name,
        end_s=float(times[-1]),
        processes=processes,
        job=readings(JobTotals, times, **columns),
        usage=readings(
            HostUsage, times, **({"available": 2**20 - size, "oom_kills": 0} | (usage or {}))
        ),
        limits=(Limit("host", 2**20 * MIB), *limits),
        **fields,
    )


def recording(*processes, **options):
    return Recording((host(*processes, **options),), path="recording")
