"""Explains a runtime's own out-of-memory error in pasted text.

Java, Node, Go, numpy, TensorFlow and XLA each have a function here that says which limit was met,
and gives the cure. `Death.parts` has whatever further figures and flags the error gave.
"""

from typing import NamedTuple

from memwhy.diagnose.series.floor import is_majority
from memwhy.model.pasted import Death
from memwhy.runtimes.jvm.counters import DIRECT, HEAP, METASPACE
from memwhy.runtimes.jvm.heaps import DIRECT_CURE
from memwhy.units import GIB, format_size

# An array from this size up is beyond an ordinary machine, whatever else is in memory.
LARGE_ARRAY_BYTES = 16 * GIB
_GROWTH_SETTINGS = {
    "tensorflow": "TF_FORCE_GPU_ALLOW_GROWTH=true",
    "xla": "XLA_PYTHON_CLIENT_PREALLOCATE=false",
}
_HEAP_CURE = (
    "Raise `-Xmx` only if all of it is needed. `-XX:+HeapDumpOnOutOfMemoryError` writes a dump "
    "that shows what keeps the objects."
)
# By `Death.source`: what happened, and the cure.
_JAVA_ERRORS = {
    HEAP: ("ran out of Java heap", _HEAP_CURE),
    DIRECT: (
        "ran out of direct buffer memory",
        f"{DIRECT_CURE} Raise `-XX:MaxDirectMemorySize` only if all of it is needed.",
    ),
    METASPACE: (
        "ran out of metaspace, which holds its classes",
        "Raise `-XX:MaxMetaspaceSize` (before Java 8, `-XX:MaxPermSize`) if the program needs this "
        "many classes. If they keep coming, `jcmd PID VM.classloader_stats` shows which class "
        "loaders pile up.",
    ),
    "threads": (
        "could not start another thread",
        "A larger heap does not help. `jcmd PID Thread.print` shows which threads pile up. If all "
        "are needed, raise `ulimit -u` or the container's `pids.max`, or lower `-Xss`.",
    ),
    "array": (
        "was asked for an array longer than Java allows",
        "No limit can be raised for this. Check how that length is computed, or work in parts.",
    ),
    "host": (
        "was refused memory by the system, outside its Java heap",
        "Lower `-Xmx` to leave room for the rest of the process, or give the host more. "
        "`-XX:NativeMemoryTracking=summary` shows what else the JVM takes.",
    ),
    "unknown": (
        "threw an OutOfMemoryError that does not say which memory ran out",
        "Paste the whole error, with its `Caused by` lines.",
    ),
}


class Explanation(NamedTuple):
    """The words of a finding, and the kind of memory that ran out."""

    summary: str
    cure: str
    memory: str = "heap"


def _figures(death: Death) -> str:
    """Return the sizes that the error gave, as a clause that starts with a colon, or ""."""
    sizes = {
        "it asked for {}": death.asked_bytes,
        "{} was in use": death.used_bytes,
        "the limit is {}": death.limit_bytes,
    }
    facts = [words.format(format_size(size)) for words, size in sizes.items() if size]
    return f": {', '.join(facts)}" if facts else ""


def _full_collections(death: Death) -> Explanation:
    """Explain a GC log that ends in back-to-back old collections which free too little."""
    left = format_size(death.used_bytes or 0)
    gain_bytes = (death.used_bytes or 0) - death.parts["first"]
    rise = f", {format_size(gain_bytes)} more than the first" if gain_bytes > 0 else ""
    start = "The JVM ran out of Java heap" if "thrown" in death.parts else "The Java heap is full"
    return Explanation(
        f"{start}: {death.parts['full collections']:,} old collections in a row freed too little. "
        f"The last left {left} of {format_size(death.limit_bytes or 0)}{rise}.",
        _HEAP_CURE,
        HEAP,
    )


def _javacpp(death: Death) -> Explanation:
    """Explain a refusal by JavaCPP, which caps the native memory of its JVM."""
    pointers_bytes = death.parts.get("pointers")
    summary = f"JavaCPP refused native memory, outside the Java heap{_figures(death)}."
    cure = (
        "Close each tensor or `Pointer` when it is done with, by try-with-resources or in a "
        "`PointerScope`: the GC frees them late or never."
    )
    if pointers_bytes is not None and not is_majority(pointers_bytes, death.used_bytes or 0):
        summary += (
            f" The memory that JavaCPP itself counts is only {format_size(pointers_bytes)}, so the "
            "rest is the Java heap's or a native library's own."
        )
    return Explanation(
        summary,
        f"{cure} If all of it is needed, raise `-Dorg.bytedeco.javacpp.maxPhysicalBytes`, "
        "which bounds the whole process, and `-Dorg.bytedeco.javacpp.maxBytes`.",
    )


def _java(death: Death, _: str) -> Explanation:
    if death.source == "javacpp":
        return _javacpp(death)
    if "full collections" in death.parts:
        return _full_collections(death)
    what, cure = _JAVA_ERRORS[death.source]
    other = "stack" if death.source == "threads" else "heap"
    memory = death.source if death.source in (HEAP, DIRECT, METASPACE) else other
    return Explanation(f"The JVM {what}{_figures(death)}.", cure, memory)


def _node(death: Death, _: str) -> Explanation:
    left = f": its last collection left {format_size(death.used_bytes)}" if death.used_bytes else ""
    return Explanation(
        f"Node reached the limit of its JavaScript heap{left}.",
        "That limit is V8's own, whatever the host has free. Raise `--max-old-space-size` only if "
        "all of it is needed. `--heapsnapshot-near-heap-limit=1` writes a snapshot that shows what "
        "keeps the objects.",
        "node-heap",
    )


def _go(death: Death, _: str) -> Explanation:
    return Explanation(
        f"The system refused Go's runtime more memory{_figures(death)}.",
        "Go's heap has no limit of its own: check the host's free memory, `ulimit -v`, and that "
        "the build is not 32-bit. `GOMEMLIMIT` makes it collect sooner, and a heap profile from "
        "`net/http/pprof` shows what is kept.",
        "go-heap",
    )


def _numpy(death: Death, _: str) -> Explanation:
    asked_bytes = death.asked_bytes or 0
    summary = f"numpy was refused {format_size(asked_bytes)} for one {death.subject or 'array'}."
    if asked_bytes >= LARGE_ARRAY_BYTES:
        return Explanation(
            summary,
            "Check that this shape is meant, as broadcasting or a join may have multiplied it. If "
            "it is, work in chunks, or use a smaller type, a sparse matrix or `numpy.memmap`.",
        )
    return Explanation(
        summary,
        "Either other data had filled the memory, or `ulimit -v` or a 32-bit Python bounds it. "
        "Free what is no longer needed, work in chunks, or use a smaller type.",
    )


def _tensorflow_or_xla(death: Death, victim: str) -> Explanation:
    """Explain a refusal in TensorFlow or XLA, whose allocator takes most of a GPU at start-up."""
    name = "XLA" if death.killer == "xla" else "TensorFlow"
    who = name if victim == "the job" else f"{name} in {victim}"
    place = "the host" if death.source == "host" else death.place or "the GPU"
    asked = format_size(death.asked_bytes) if death.asked_bytes else "memory"
    purpose = f" for a {death.subject}" if death.subject else ""
    refused = f"{who} was refused {asked}{purpose} on {place}."
    setting, limit = _GROWTH_SETTINGS[death.killer], format_size(death.limit_bytes or 0)
    if taken_bytes := death.parts.get("taken"):
        start = f"{refused} It" if death.parts["refusals"] else who
        return Explanation(
            f"{start} found only {limit} free on that GPU, where another process had set aside "
            f"{format_size(taken_bytes)}.",
            f"{name} takes nearly all of a GPU as it starts, whether it needs it or not. Set "
            f"`{setting}` for every process, the parent too, or hide the GPU from those that do "
            "not need it with `CUDA_VISIBLE_DEVICES=`.",
            "gpu",
        )
    if death.limit_bytes:
        used = f", of which {format_size(death.used_bytes)} was in use" if death.used_bytes else ""
        refused += f" It had {limit} there{used}."
    if needed_bytes := death.parts.get("program"):
        refused += f" The compiled program needs {format_size(needed_bytes)} in all."
    smaller = "Use a smaller batch or input, or lower precision."
    if death.source == "host" or place == "the TPU":
        return Explanation(refused, smaller, "gpu" if death.source == "gpu" else "heap")
    shared = (
        f"Each {name} process takes most of a GPU as it starts, so if `nvidia-smi` shows others "
        f"there, set `{setting}` for all of them."
    )
    # If the CUDA driver refused, another process probably has the memory. If the framework's
    # allocator refused, this process has filled its own share. The likelier cure comes first.
    cure = f"{shared} If not, {smaller.lower()}" if death.parts["driver"] else f"{smaller} {shared}"
    return Explanation(refused, cure, "gpu")


_EXPLAINERS = {"java": _java, "node": _node, "go": _go, "numpy": _numpy}


def explain_error(death: Death, victim: str) -> Explanation:
    """Explain a runtime's error. `victim` is the label of the process that raised it."""
    explanation = _EXPLAINERS.get(death.killer, _tensorflow_or_xla)(death, victim)
    origin = f" The request came from {death.caller}." if death.caller else ""
    return explanation._replace(summary=explanation.summary + origin)
