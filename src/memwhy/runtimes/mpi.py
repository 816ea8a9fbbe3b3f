"""MPI: the objects that a program must free, and the pools that the library keeps for them."""

import re
from collections.abc import Sequence

from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.runtimes.interface import Runtime

# C's names, their profiling and large-count forms, and Fortran's with their suffixes.
_CALL = re.compile(r"(?:p?mpi|ompi|MPIR|internal)_(\w+?)(?:_c|_f|_f08(?:ts)?|_impl)?_*", re.I)
_OBJECTS = (
    (r"type_(?!free|get|size|set).*", "datatype", "MPI_Type_free"),
    (r"comm_(i?dup|split|create).*|(cart|.*graph|intercomm)_(create.*|sub|merge)", "communicator",
     "MPI_Comm_free"),
)  # fmt: skip


class Mpi(Runtime):
    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        for frame in sites[0].stack if sites else ():
            call = _CALL.fullmatch(frame.function or "")
            for pattern, what, freed_by in _OBJECTS:
                if call and re.fullmatch(pattern, call[1].lower()):
                    return f"An MPI {what} is made here and never freed. Call {freed_by} on each."
        return None
