"""Picks the few environment variables and kernel settings that are recorded. No other variable is
ever written, as any may hold a secret."""

import functools
import os
import re

from memwhy.masking.secrets import mask_and_cut
from memwhy.probes import proc
from memwhy.probes.runtimes.identity import MEMORY_VARIABLES, OPTION_LISTS, memory_options

MAX_VALUE_CHARS = 1024

_MEMORY = re.compile(
    r"MALLOC_(ARENA_MAX|ARENA_TEST|MMAP_THRESHOLD_|MMAP_MAX_|TRIM_THRESHOLD_|TOP_PAD_|CONF)"
    r"|GLIBC_TUNABLES|LD_PRELOAD|_RJEM_MALLOC_CONF|(TCMALLOC|MIMALLOC)_[A-Z_]+"
    r"|PYTHON(MALLOC|TRACEMALLOC|_GIL|OPTIMIZE|DEVMODE)|NUMPY_MADVISE_HUGEPAGE"
    r"|(OMP|OPENBLAS|MKL|NUMEXPR|RAYON|BLIS)_NUM_THREADS|G?OMP_STACKSIZE|KMP_STACKSIZE|POLARS_MAX_THREADS"
    rf"|ARROW_DEFAULT_MEMORY_POOL|{MEMORY_VARIABLES}"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MODULE_LOADING)|(HIP|ROCR)_VISIBLE_DEVICES"
    r"|TF_(FORCE_GPU_ALLOW_GROWTH|GPU_ALLOCATOR)|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|XLA_PYTHON_CLIENT_(PREALLOCATE|MEM_FRACTION|ALLOCATOR)|XLA_CLIENT_MEM_FRACTION"
    r"|RAY_(memory_usage_threshold|memory_monitor_refresh_ms|object_store_memory)"
    r"|SLURM_MEM_PER_(NODE|CPU|GPU)|SLURM_CPUS_ON_NODE|SLURM_JOB_END_TIME"
    r"|I_MPI_FABRICS|FI_PROVIDER|UCX_TLS|UCX_MEM_EVENTS|OMPI_MCA_(pml|btl|osc)"
)
_LAUNCHER = (
    *("PMI_RANK", "PMI_SIZE", "PMI_SPAWNED", "MPI_LOCALRANKID"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_RANK"),
    *("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    *("PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONHASHSEED"),
    *("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"),
)


@functools.lru_cache(maxsize=4)  # sibling processes mostly have the same variables
def _memory_variables(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(_MEMORY.fullmatch, names))


def memory_settings(environment: dict[str, str]) -> dict[str, str]:
    """Return the variables that affect memory use, masked, and without memwhy's own preload."""
    settings = {name: environment[name] for name in _memory_variables(tuple(environment))}
    for name in OPTION_LISTS:
        settings[name] = memory_options(environment.get(name, ""))
    preloads = re.split("[ :]", settings.get("LD_PRELOAD", ""))
    settings["LD_PRELOAD"] = ":".join(path for path in preloads if path and "libmemwhy" not in path)
    return {
        name: mask_and_cut(value, MAX_VALUE_CHARS)
        for name, value in settings.items()
        if value or name.endswith("VISIBLE_DEVICES")
    }


def launcher_settings(environment: dict[str, str]) -> dict[str, str]:
    """Return the numbers by which a launcher tells a process its place in the job."""
    found = {name: environment[name] for name in _LAUNCHER if environment.get(name, "").isdecimal()}
    return found | {n: "set" for n in ("OMPI_PARENT_PORT", "SLURM_PTY_PORT") if n in environment}


def system_settings() -> dict[str, str]:
    """Return the host's kernel, processors and memory settings."""
    files = {
        "transparent_hugepage": "/sys/kernel/mm/transparent_hugepage/enabled",
        "overcommit_memory": "/proc/sys/vm/overcommit_memory",
        "swappiness": "/proc/sys/vm/swappiness",
    }
    system = os.uname()
    found = {
        name: proc.text(data).strip() for name, path in files.items() if (data := proc.read(path))
    }
    return found | {
        "kernel": system.release,
        "machine": system.machine,
        "cpus": str(len(os.sched_getaffinity(0))),
    }
