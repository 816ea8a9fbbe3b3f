"""Ray: workers named for their actors, an object store, and a monitor that kills workers."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence

from memwhy.model.recording import Host, Limit, Process
from memwhy.model.roles import Launch
from memwhy.runtimes.curves import around, taken
from memwhy.runtimes.interface import FULL_SHARE, Caveat, KnownSegment, Runtime, RuntimeLimit

DEFAULT_THRESHOLD = 0.95
IDLE = "ray::IDLE"
_WORKER = re.compile(r"ray/_private/workers/(default|setup)_worker\.py")
_DAEMONS = {"gcs_server": "Ray GCS", "raylet": "Ray object store"}
_STORE = KnownSegment(
    "Ray's object store",
    "Once it is full, Ray spills objects to disk: `ray memory` shows who holds references to them.",
    full_share=0.8,
)


def _threshold(raylet: Process) -> float:
    """Return the share of a node's memory at which Ray kills workers, or 0 if it never does."""
    if raylet.settings.get("RAY_memory_monitor_refresh_ms") == "0":
        return 0
    try:
        return float(raylet.settings.get("RAY_memory_usage_threshold", ""))
    except ValueError:
        return DEFAULT_THRESHOLD


class Ray(Runtime):
    def role(self, launch: Launch) -> str | None:
        # A worker's title names its actor, and for a while the method that it runs too.
        titles = [*launch.command[:1], *launch.titles]
        named = [title.split(".")[0].split()[0] for title in titles if title.startswith("ray::")]
        if named:
            return next((title for title in reversed(named) if title != IDLE), IDLE)
        is_worker = launch.program.startswith("python") and _WORKER.search(" ".join(launch.command))
        return IDLE if is_worker else None

    def part(self, launch: Launch, children: Sequence[Launch]) -> str | None:
        is_driver = any(child.program == "gcs_server" for child in children)
        return "Ray driver" if is_driver else _DAEMONS.get(launch.program)

    def segment(self, name: str) -> KnownSegment | None:
        return _STORE if "/plasma" in name else None

    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        given = {limit.source: limit.value for limit in host.limits if not limit.process}
        raylet = next((p for p in host.processes if p.group == "raylet"), None)
        if "ray" in given or not (raylet and "host" in given and 0 < _threshold(raylet) <= 1):
            return
        total_bytes = min(given["host"], given.get("cgroup", given["host"]))
        is_in_cgroup = total_bytes < given["host"]
        use = host.usage.cgroup_held if is_in_cgroup else taken(host.usage.available, total_bytes)
        yield RuntimeLimit(
            limit=Limit("ray", int(_threshold(raylet) * total_bytes)),
            title="the Ray node",
            setting="RAY_memory_usage_threshold",
            counted=use,
            held=use,
            death="{was} killed by Ray's memory monitor",
        )

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        bound = bounds.get("ray")
        if not (bound and process.signal == signal.SIGKILL and process.group.startswith("ray::")):
            return None
        is_full = around(bound.held, process.end_s).peak >= FULL_SHARE * bound.limit.value
        return bound if is_full else None

    def unseen(self, command: Sequence[str]) -> Caveat | None:
        if not re.search(r"\bray start\b(?!.*--block)", " ".join(command)):
            return None
        return Caveat(
            "`ray start` returned, and the node that it left running is no longer recorded.",
            "Add --block, and give every node the same -o DIR and --job-id ID.",
        )
