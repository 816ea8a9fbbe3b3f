"""Sets up the runtimes' own profilers, which change the job and so start only when a flag asks."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from memwhy.probes.runtimes.probe import Profiler

JFR, HEAP_PROF = "jfr", "heap-prof"


def folder_of(profiler: str, run_folder: str) -> str:
    """Return the folder where the job's processes on this host leave that profiler's files."""
    return os.path.join(os.path.abspath(run_folder), f"{profiler}-{os.uname().nodename}")


def profiler_named(name: str) -> type[Profiler]:
    """Return the profiler's class. It is imported lazily, as most runs use none."""
    if name == JFR:
        from memwhy.probes.runtimes.jvm.flight_recorder import FlightRecorder

        return FlightRecorder
    from memwhy.probes.runtimes.node import HeapProfiler

    return HeapProfiler


def with_profilers(
    environment: Mapping[str, str], profilers: Collection[str], run_folder: str
) -> dict[str, str]:
    """Create each profiler's folder, and return the job's environment with the profilers on."""
    changed = dict(environment)
    for name in profilers:
        os.makedirs(folder := folder_of(name, run_folder), exist_ok=True)
        changed |= profiler_named(name).variables(environment, folder)
    return changed


def clear_up(profilers: Collection[str], run_folder: str, is_job_over: bool) -> None:
    """Delete the profilers' files. The folders stay until the job is over, since a daemon of the
    job may still start a process that needs them."""
    for folder in (folder_of(name, run_folder) for name in profilers):
        with suppress(OSError):
            for name in os.listdir(folder):
                os.unlink(os.path.join(folder, name))
            if is_job_over:
                os.rmdir(folder)
