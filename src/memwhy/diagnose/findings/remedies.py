"""The cures that need no change to the job's code. `memwhy try` runs the job with each."""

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
# Either threshold also keeps glibc from raising the other as large blocks are freed.
_OF_GLIBC = (
    _setting("MALLOC_MMAP_THRESHOLD_", "131072"),
    _setting("MALLOC_TRIM_THRESHOLD_", "0"),
    *_OTHER_ALLOCATORS,
)
_JEMALLOC_DECAY = "dirty_decay_ms:0,muzzy_decay_ms:0"
_OF_POOLS = {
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
_OF_FRAMEWORKS = {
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


def _of_allocators(process: Process, finding: Finding) -> Iterator[Remedy]:
    """For memory that no holder is known to keep, and that an allocator may be holding back."""
    pools = {pool_name(site) or site.name or "" for site in process.sites.sites}
    names = " ".join([*pools, *process.libraries]).lower()
    is_free = finding.kind == "fragmentation"
    for name, remedies in _OF_POOLS.items():
        yield from remedies if name in names else ()
    if is_free and "Python's arenas" in finding.summary:
        yield _setting("PYTHONMALLOC", "malloc")
    traced_bytes = sum(site.bytes for site in finding.sites)
    has_lines = is_majority(traced_bytes, finding.growth_bytes or 0)
    if (is_free or not has_lines) and not has_other_malloc(process):
        yield from [_FEW_ARENAS] if process.memory.threads.peak > 1 else ()
        yield from _OF_GLIBC


def _of_settings(process: Process, finding: Finding) -> Iterator[Remedy]:
    is_named = any(each.state != "unsure" for each in finding.holders[:1])
    if finding.memory == "gpu":
        is_kept = finding.bytes_per_second and (is_named or finding.sites)
        frameworks = [] if is_kept or has_expandable_segments(process) else frameworks_of(process)
        yield from (x for name in frameworks for x in _OF_FRAMEWORKS[name])
    elif own := runtimes.settings_for(finding.memory, finding.kind == "leak"):
        yield from (_setting(*each) for each in own.items())
    elif finding.memory == "heap" and (finding.kind == "fragmentation" or not is_named):
        yield from _of_allocators(process, finding)


def _is_in_force(remedy: Remedy, process: Process) -> bool:
    return all(value in process.settings.get(name, "") for name, value in remedy.settings.items())


def with_remedies(job: Job, finding: Finding) -> Finding:
    if job.recording.mode == "pasted":
        return finding
    processes = (job.recording.processes[id_] for id_ in finding.processes[:1])
    settings = [x for p in processes for x in _of_settings(p, finding) if not _is_in_force(x, p)]
    # `try` installs Python's packages, and not those of a runtime with a heap of its own.
    process = job.recording.processes[finding.processes[0]] if finding.processes else None
    is_foreign = process and ledger_of(process).heaps and not process.python
    names = () if is_foreign else finding.libraries
    releases = (Remedy(cure=f"the newest {name}", package=name) for name in names)
    return replace(finding, remedies=(*settings, *releases))
