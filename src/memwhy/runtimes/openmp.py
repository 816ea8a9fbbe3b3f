"""Explains a segfault in OpenMP or Fortran code, which puts large arrays on fixed-size stacks."""

import re
import signal

from memwhy.model.recording import Process
from memwhy.runtimes.interface import Runtime
from memwhy.runtimes.settings import whole_number
from memwhy.statuses import exit_code_of
from memwhy.units import format_size

_OPENMP = re.compile(r"/lib(gomp|omp|iomp5|nvomp)[-.][^/]*$")
_FORTRAN = re.compile(r"/lib(gfortran|ifcore\w*|flang\w*|nvf)[-.][^/]*$")
_STACK_SETTINGS = ("KMP_STACKSIZE", "OMP_STACKSIZE", "GOMP_STACKSIZE")
# Intel's Fortran runtime catches the signal, and exits with this.
_INTEL_SIGSEGV_EXIT_CODE = 174


class OpenMp(Runtime):
    def crash_hint(self, process: Process) -> str | None:
        has_openmp = any(map(_OPENMP.search, process.libraries))
        has_fortran = any(map(_FORTRAN.search, process.libraries))
        is_intels = has_fortran and exit_code_of(process.status or 0) == _INTEL_SIGSEGV_EXIT_CODE
        if not (has_openmp or has_fortran) or not (process.signal == signal.SIGSEGV or is_intels):
            return None
        limit = process.facts.get("stack-limit", "unknown")
        limit_bytes = whole_number(limit)
        sizes = f"`ulimit -s` was {format_size(limit_bytes) if limit_bytes else limit}"
        if has_openmp:
            given = [
                f"`{n}` {process.settings[n]}" for n in _STACK_SETTINGS if n in process.settings
            ]
            sizes += (
                f", and {' and '.join(given) or '`OMP_STACKSIZE` not set'} for OpenMP's threads"
            )
        return f"One possible cause is a local array that is too large for its stack: {sizes}."
