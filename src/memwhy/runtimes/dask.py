"""Dask: each worker has a nanny, which kills it when its RSS nears its `memory_limit`."""

import signal
from collections.abc import Iterator, Mapping, Sequence

from memwhy.model.recording import Host, Limit, Process
from memwhy.model.roles import Launch
from memwhy.model.sites import Site
from memwhy.runtimes.curves import around
from memwhy.runtimes.interface import FULL_SHARE, Caveat, Runtime, RuntimeLimit

SOURCE, WORKER = "dask", "Dask worker"
_SEED = "6640"  # Dask gives this PYTHONHASHSEED to the workers that it spawns
_LIMIT, _SHARE = "dask-memory-limit", "dask-terminate"
_SIGNALS = (signal.SIGTERM, signal.SIGKILL)


def _settings(process: Process, host: Host) -> tuple[int, float] | None:
    """Return a worker's `memory_limit` in bytes, and the share of it at which it is killed. A
    worker that died before it was read gets its siblings' settings, if those all agree."""
    candidates = [process] if _LIMIT in process.facts else host.processes
    found = {
        (each.facts[_LIMIT], each.facts.get(_SHARE, ""))
        for each in candidates
        if _LIMIT in each.facts and each.parent == process.parent
    }
    try:
        ((limit_bytes, share),) = found
        return int(limit_bytes), float(share)
    except ValueError:
        return None


def _extrapolated_rss(process: Process) -> float:
    """Extrapolate the RSS from the last two readings to the time of the process's end."""
    times_s, sizes = process.rss.start_s[-2:], process.rss.high[-2:]
    if len(sizes) < 2 or times_s[1] <= times_s[0]:
        return 0
    pace = (sizes[1] - sizes[0]) / (times_s[1] - times_s[0])
    return float(sizes[1] + pace * (process.end_s - times_s[1]))


class Dask(Runtime):
    def role(self, launch: Launch) -> str | None:
        is_spawned = "multiprocessing.spawn" in " ".join(launch.command)
        is_seeded = launch.launcher.get("PYTHONHASHSEED") == _SEED
        if is_spawned and is_seeded:
            return None if launch.is_fork else WORKER
        return WORKER if "dask-worker" in launch.facts else None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if process.group != WORKER or not sites[0].caller:
            return None
        return (
            "Either the client still holds these tasks' futures, which `del` or `client.cancel` "
            "frees, or the tasks keep data in a global or a cache. Dask can neither spill nor free "
            "the second kind: bound it, or run `client.restart()` between batches."
        )

    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        for process in host.processes:
            found = _settings(process, host) if process.group == WORKER else None
            if found and found[1]:
                yield RuntimeLimit(
                    limit=Limit(SOURCE, found[0], process=process.id),
                    title="the Dask worker",
                    setting="memory_limit",
                    counted=process.rss,
                    held=process.rss,
                    fatal_share=found[1],
                    death=f"{{was}} killed by Dask's nanny at {found[1]:.0%} of the worker's limit",
                    cure="A running task's memory cannot be spilled. Split the task into smaller "
                    "ones, run fewer threads a worker, or raise `memory_limit`.",
                )

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        bound = bounds.get(SOURCE)
        if not bound or not process.has_ended or process.signal not in _SIGNALS:
            return None
        # The last reading may lag, but the kernel's peak does not.
        last_bytes = around(process.rss, process.end_s).peak
        earlier_bytes = process.rss.between(0, process.end_s - 1).peak
        top_bytes = process.peak_rss_bytes if earlier_bytes <= last_bytes else last_bytes
        top_bytes = max(top_bytes, _extrapolated_rss(process))
        return bound if top_bytes >= FULL_SHARE * bound.fatal_share * bound.limit.value else None

    def blind_spot(self, host: Host) -> Caveat | None:
        workers = [process for process in host.processes if process.group == WORKER]
        if all(each.signal not in _SIGNALS or _settings(each, host) for each in workers):
            return None
        return Caveat(
            "A Dask worker was killed, and its `memory_limit` could not be read.",
            'Look for "exceeded 95% memory budget" in the log of its nanny.',
        )
