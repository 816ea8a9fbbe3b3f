"""Attaches remedies to a finding: cures that need no change to the job's code.

A remedy is an environment variable to set or a package to upgrade. `memwhy try` runs the job with
each of them.
"""

from collections.abc import Iterator
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.pools import pool_name
from memwhy.diagnose.accounts.private import has_other_malloc
from memwhy.diagnose.findings.gpu.gpu_cures import frameworks_of, has_expandable_segments
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.recording import Process
from memwhy.model.report import Finding, Remedy


def _setting(name: str, value: str) -> Remedy:
    return Remedy(cure=f"{name}={value}", settings={name: value})


_FEW_ARENAS = _setting("MALLOC_ARENA_MAX", "1")
_OTHER_ALLOCATORS = (
    Remedy(cure="jemalloc", settings={"LD_PRELOAD": "libjemalloc.so.2"}),
    Remedy(cure="tcmalloc", settings={"LD_PRELOAD": "libtcmalloc_minimal.so.4"}),
)
# Setting either threshold also turns off glibc's dynamic thresholds, which otherwise rise as large
# blocks are freed.
_GLIBC_REMEDIES = (
    _setting("MALLOC_MMAP_THRESHOLD_", "131072"),
    _setting("MALLOC_TRIM_THRESHOLD_", "0"),
    *_OTHER_ALLOCATORS,
)
_JEMALLOC_DECAY = "dirty_decay_ms:0,muzzy_decay_ms:0"
_POOL_REMEDIES = {
    "arrow": (
        _setting("ARROW_DEFAULT_MEMORY_POOL", "system"),
        _setting("ARROW_DEFAULT_MEMORY_POOL", "jemalloc"),
    ),
    "polars": (_setting("_RJEM_MALLOC_CONF", _JEMALLOC_DECAY),),
    "libjemalloc": (_setting("MALLOC_CONF", _JEMALLOC_DECAY),),
    "libtcmalloc": (
        _setting("TCMALLOC_RELEASE_RATE", "10"),
        _setting("TCMALLOC_AGGRESSIVE_DECOMMIT", "1"),
    ),
    "libmimalloc": (
        _setting("MIMALLOC_PURGE_DELAY", "0"),
        _setting("MIMALLOC_DECOMMIT_DELAY", "0"),
    ),
}
_FRAMEWORK_REMEDIES = {
    "PyTorch": (_setting("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),),
    "TensorFlow": (
        _setting("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
        _setting("TF_GPU_ALLOCATOR", "cuda_malloc_async"),
    ),
    "JAX": (
        _setting("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
        _setting("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
    ),
}


def _allocator_remedies(process: Process, finding: Finding) -> Iterator[Remedy]:
    """Yield settings that make the process's allocators return freed memory sooner."""
    pools = {pool_name(site) or site.name or "" for site in process.sites.sites}
    names = " ".join([*pools, *process.libraries]).lower()
    is_fragmentation = finding.kind == "fragmentation"
    for name, remedies in _POOL_REMEDIES.items():
        yield from remedies if name in names else ()
    if is_fragmentation and "Python's arenas" in finding.summary:
        yield _setting("PYTHONMALLOC", "malloc")
    traced_bytes = sum(site.bytes for site in finding.sites)
    has_lines = is_majority(traced_bytes, finding.growth_bytes or 0)
    if (is_fragmentation or not has_lines) and not has_other_malloc(process):
        yield from [_FEW_ARENAS] if process.memory.threads.peak > 1 else ()
        yield from _GLIBC_REMEDIES


def _setting_remedies(process: Process, finding: Finding) -> Iterator[Remedy]:
    """Yield the settings that could help: a GPU framework's, a runtime's or an allocator's.

    Allocators' settings are for fragmentation, and for memory that no holder is known to keep.
    """
    has_known_holder = any(each.state != "unsure" for each in finding.holders[:1])
    if finding.memory == "gpu":
        is_kept = finding.bytes_per_second and (has_known_holder or finding.sites)
        frameworks = [] if is_kept or has_expandable_segments(process) else frameworks_of(process)
        yield from (remedy for name in frameworks for remedy in _FRAMEWORK_REMEDIES[name])
    elif runtime_settings := runtimes.settings_for(finding.memory, finding.kind == "leak"):
        yield from (_setting(*each) for each in runtime_settings.items())
    elif finding.memory == "heap" and (finding.kind == "fragmentation" or not has_known_holder):
        yield from _allocator_remedies(process, finding)


def _is_in_force(remedy: Remedy, process: Process) -> bool:
    """True if the process already ran with these settings."""
    return all(value in process.settings.get(name, "") for name, value in remedy.settings.items())


def with_remedies(job: Job, finding: Finding) -> Finding:
    """Return the finding with its `remedies`. Pasted text gets none, as it has no job to rerun."""
    if job.recording.mode == "pasted" or not finding.processes:
        return finding
    process = job.recording.processes[finding.processes[0]]
    settings = [x for x in _setting_remedies(process, finding) if not _is_in_force(x, process)]
    # `memwhy try` can install only Python packages, and not another runtime's.
    is_other_runtime = ledger_of(process).heaps and not process.python
    names = () if is_other_runtime else finding.libraries
    releases = (Remedy(cure=f"the newest {name}", package=name) for name in names)
    return replace(finding, remedies=(*settings, *releases))
