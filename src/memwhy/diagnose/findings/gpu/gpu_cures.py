"""Detects a process's GPU framework, and says how to make it leave GPU memory to others."""

import re

from memwhy.model.recording import Process

_FRAMEWORKS = {
    "TensorFlow": re.compile(r"libtensorflow|_pywrap_tensorflow|/tensorflow[/.]"),
    "JAX": re.compile(r"/jaxlib/|/jax[/.]|jax_plugins|xla_cuda_plugin|xla_extension"),
    "PyTorch": re.compile(r"libtorch|libc10|-packages/torch[/.]"),
}
EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
_TRUE, _FALSE = ("true",), ("false", "False", "0")


def frameworks_of(process: Process) -> list[str]:
    """Return the frameworks that the process has loaded, by its libraries or else by its stacks."""
    files = {frame.file or "" for site in process.sites.sites for frame in site.stack}
    for paths in (process.libraries, files):
        text = "\n".join(paths)
        if found := [name for name, pattern in _FRAMEWORKS.items() if pattern.search(text)]:
            return found
    return []


def _tensorflow_cure(process: Process) -> str:
    if process.settings.get("TF_FORCE_GPU_ALLOW_GROWTH") in _TRUE:
        return (
            "TensorFlow already grows on demand here, and never gives memory back: cap it with "
            "`tf.config.set_logical_device_configuration`"
        )
    return (
        "TensorFlow takes nearly all of every GPU that it sees: set "
        f"TF_FORCE_GPU_ALLOW_GROWTH=true for {process.label}"
    )


def _jax_cure(process: Process) -> str:
    # JAX refuses to start with both names set, so the advice keeps to the one in use.
    new, old = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    name = new if process.settings.get(new) else old
    if process.settings.get("XLA_PYTHON_CLIENT_PREALLOCATE") in _FALSE:
        return (
            f"JAX already grows on demand here, and keeps what it took: lower {name}, or set "
            "XLA_PYTHON_CLIENT_ALLOCATOR=platform"
        )
    fraction = process.settings.get(name)
    taken = f"{name}={fraction}" if fraction else "75%"
    return (
        f"JAX takes {taken} of a GPU at once: set XLA_PYTHON_CLIENT_PREALLOCATE=false for "
        f"{process.label}"
    )


def has_expandable_segments(process: Process) -> bool:
    """True if PyTorch's `expandable_segments`, which avoids most fragmentation, is already on."""
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    return any("expandable_segments:True" in process.settings.get(name, "") for name in names)


def _pytorch_cure(process: Process) -> str:
    setting = "" if has_expandable_segments(process) else f", set {EXPANDABLE}"
    return (
        "PyTorch keeps freed GPU memory in its cache: drop the tensors and call "
        f"`torch.cuda.empty_cache()` in {process.label}{setting}, cap it with "
        "`torch.cuda.set_per_process_memory_fraction`"
    )


def hoarding_cure(process: Process) -> str:
    """Return the advice for a process that holds most of a GPU, given its frameworks and
    settings."""
    cures = {"TensorFlow": _tensorflow_cure, "JAX": _jax_cure, "PyTorch": _pytorch_cure}
    loaded = frameworks_of(process)
    # PyTorch takes only what it is asked for, so beside one that preallocates it is not the cause.
    chosen = [name for name in loaded if name != "PyTorch"] or loaded
    cure = "; ".join(cures[name](process) for name in chosen)
    cure = cure or f"Make {process.label} take GPU memory only as it needs it"
    return f"{cure}, or hide the GPUs from it with an empty CUDA_VISIBLE_DEVICES if it needs none."
