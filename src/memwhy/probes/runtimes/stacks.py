"""Records `ulimit -s` for programs that use OpenMP or Fortran, which put large arrays on stacks."""

import re
from typing import Self

from memwhy.probes import proc
from memwhy.probes.runtimes.probe import Probe, Target

_LIBRARY = re.compile(r"/lib(gomp|omp|iomp5|nvomp|gfortran|ifcore\w*|flang\w*|nvf)[-.][^/]*$")


class StackLimit(Probe):
    @classmethod
    def find(cls, target: Target) -> Self | None:
        return cls() if any(map(_LIBRARY.search, target.smaps.libraries)) else None

    def read(self, target: Target) -> None:
        limits = b"" if self.facts else proc.read(f"{target.folder}/limits")
        if size := re.search(rb"Max stack size +(\w+)", limits or b""):
            self.facts["stack-limit"] = size[1].decode()
