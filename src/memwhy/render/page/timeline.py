"""What the page's charts draw: every series on one even grid of times."""

from typing import Any

import numpy as np

from memwhy.diagnose.accounting.history import highest_in_each, kinds_over_time
from memwhy.diagnose.accounting.job import Job
from memwhy.model.naming import name_limit
from memwhy.model.recording import Process
from memwhy.model.report import Report
from memwhy.model.series import Array
from memwhy.render.description.report import CRASHES
from memwhy.render.mask import NoMask
from memwhy.render.text import printable

# The grid is as fine as it can be with this many points over all processes, in a page of 2 MB.
POINTS, LEAST_TIMES, MOST_TIMES = 80_000, 40, 1200
MOST_PROCESSES, MOST_MARKS = 4096, 300
UNIT_BYTES = 16 << 10


def _packed(values: Array) -> list[int]:
    """Each as its difference from the one before, which is shorter to write."""
    return [int(each) for each in np.diff(np.round(values / UNIT_BYTES), prepend=0)]


def _process(process: Process, edges_s: Array, suspects: set[str], mask: NoMask) -> dict[str, Any]:
    first = max(0, int(np.searchsorted(edges_s, process.start_s, "right")) - 1)
    edges_s = edges_s[first : int(np.searchsorted(edges_s, process.end_s, "right")) + 1]
    kinds = kinds_over_time(process, edges_s)
    return {
        "id": process.id,
        "label": printable(mask.text(process.label)),
        "group": printable(mask.text(process.group)),
        "host": printable(process.host),
        "start": round(process.start_s, 3),
        "end": round(process.end_s, 3),
        "death": CRASHES.get(process.signal or 0),
        "suspect": process.id in suspects,
        "first": first,
        "kinds": {kind: _packed(sizes) for kind, sizes in kinds.items() if sizes.any()},
    }


def timeline_of(job: Job, report: Report, mask: NoMask, parts: int = 1) -> dict[str, Any] | None:
    """`parts` is how many timelines share the page."""
    recording = job.recording
    if job.points < 3 or not recording.duration_s > 0:
        return None
    suspects = {id_ for f in report.findings if f.severity == "problem" for id_ in f.processes}
    measured = [process for process in job.processes if len(process.memory)]
    ranked = sorted(measured, key=lambda p: (p.id not in suspects, -p.peak_rss_bytes))
    shown = set(ranked[:MOST_PROCESSES])
    count = int(np.clip(POINTS // parts // max(1, len(shown)), LEAST_TIMES, MOST_TIMES))
    edges_s = np.linspace(0, recording.duration_s, min(count, 2 * job.points) + 1)
    marks = max((host.marks for host in recording.hosts), key=len)
    return {
        "unit": UNIT_BYTES,
        "step": edges_s[1],
        "count": len(edges_s) - 1,
        "inSteps": recording.in_steps,
        "processes": [_process(p, edges_s, suspects, mask) for p in measured if p in shown],
        "segments": {
            printable(host.name): _packed(highest_in_each(host.job.segments, edges_s))
            for host in recording.hosts
        },
        "gpus": [
            {
                "label": printable(f"{gpu.label} on {gpu.host}"),
                "host": printable(gpu.host),
                "total": gpu.total_bytes,
                "used": _packed(highest_in_each(gpu.used, edges_s)),
                "held": {i: _packed(highest_in_each(s, edges_s)) for i, s in gpu.held.items()},
            }
            for gpu in job.gpus
            if gpu.opened
        ],
        "limits": [
            {"host": printable(limit.host), "name": name_limit(limit), "value": limit.value}
            for limit in report.limits
            if limit.source in ("host", "cgroup", "scheduler", "ray", "user")
        ],
        "marks": [
            (round(time_s, 3), printable(mask.mark(name)))
            for time_s, name in marks[:: len(marks) // MOST_MARKS + 1]
        ],
    }
