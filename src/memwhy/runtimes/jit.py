"""Advice for leaks in Python's JIT compilers, which keep every program that they have compiled."""

import re
from collections.abc import Sequence

from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.runtimes.interface import Runtime

# A compiler allocates at so many stacks that its largest sites are folded ones, which have lost its
# frames. This many of the unfolded ones are checked.
MAX_SITES_CHECKED = 8
# The keys match files that run only during compilation, and the values explain recompilation.
_COMPILERS = {
    r"/jax/_src/(compiler|interpreters/(mlir|pxla|partial_eval))\.py": (
        "JAX compiles this function again at every step, and keeps each program. That comes from "
        "a static argument or a shape that changes, or from calling `jax.jit` in the loop. Pass "
        "what changes as an ordinary argument, pad to fixed shapes, and call `jax.jit` once. "
        "`JAX_EXPLAIN_CACHE_MISSES=1` says which it is."
    ),
    r"/torch/_dynamo/(convert_frame|output_graph|symbolic_convert|guards)\.py": (
        "`torch.compile` compiles again at every step, and keeps each program. Compile one "
        "function or module once, outside the loop, and pass what changes as a tensor. "
        "`TORCH_LOGS=recompiles` says what changed."
    ),
    r"/tensorflow/python/.*/(func_graph|tracing_compilation)\.py": (
        "`tf.function` traces and compiles again at every step, and keeps each graph. Pass tensors "
        "in place of Python numbers, give it an `input_signature`, and make it outside the loop."
    ),
    r"/numba/core/(compiler|codegen|lowering)\.py": (
        "numba compiles again at every step, and never frees the code. Define the jitted function "
        "once, outside the loop, and pass what changes as an argument."
    ),
}


def _cure(site: Site) -> str | None:
    files = "\n".join(frame.file or "" for frame in site.stack if frame.is_python)
    return next(
        (cure for compiling, cure in _COMPILERS.items() if re.search(compiling, files)), None
    )


class Jit(Runtime):
    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        """Give a compiler's cure if it is on most of the full stacks of the top line of code."""
        whole = [x for x in sites if x.caller == sites[0].caller and not x.is_folded]
        cures = [*filter(None, map(_cure, whole[:MAX_SITES_CHECKED]))]
        return cures[0] if 2 * len(cures) > len(whole[:MAX_SITES_CHECKED]) else None
