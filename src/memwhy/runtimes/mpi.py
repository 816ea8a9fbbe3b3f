"""Advice for MPI leaks: objects that a program must free, and the library's pools for them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.runtimes.callers import MAX_SITES_CHECKED, at_line, source_of
from memwhy.runtimes.curves import calls
from memwhy.runtimes.interface import Runtime

# In a stripped library, only the size of its blocks shows a pool.
POOL_BLOCK_BYTES = 256 << 10


class _Object(NamedTuple):
    what: str
    made_by: str  # the names of the calls, in lower case and without "MPI_"
    methods: str  # mpi4py's names for them
    cure: str
    python_cure: str = "`.Free()`"


_OBJECTS = (
    _Object(
        "datatype",
        r"type_(create_(?!keyval)\w+|h?vector|h?indexed|contiguous|struct|dup|commit)",
        r"Create_(h?vector|h?indexed\w*|contiguous|struct|subarray|darray|resized)|Commit",
        "`MPI_Type_free`",
    ),
    _Object(
        "communicator",
        r"comm_(i?dup|split|create(?!_keyval|_errhandler))\w*|(cart|\w*graph)_(create\w*|sub)"
        r"|intercomm_(create\w*|merge)",
        r"I?[dD]up\w*|Clone|Split\w*|Create_(cart|\w*graph\w*|group|intercomm)|Merge",
        "`MPI_Comm_free`",
    ),
    _Object(
        "group",
        r"comm_(remote_)?group|(win|file)_get_group"
        r"|group_((range_)?(in|ex)cl|union|intersection|difference)",
        r"Get_group|Incl|Excl",
        "`MPI_Group_free`",
    ),
    _Object(
        "window",
        r"win_(create(?!_keyval|_errhandler)|allocate)\w*",
        r"Win\.(Create|Allocate)\w*",
        "`MPI_Win_free`",
    ),
    _Object("persistent request", r"(?!file)\w+_init", r"[A-Z]\w+_init", "`MPI_Request_free`"),
    _Object(
        "request",
        r"i([bsr]?send\w*|m?recv|barrier|bcast|\w*(gather|scatter|reduce|scan|alltoall)\w*)"
        r"|r(put|get|\w*accumulate)",
        r"[Ii]([bsr]?send|recv|barrier|bcast|\w*(gather|scatter|reduce|alltoall)\w*)",
        "`MPI_Wait`, a successful `MPI_Test` or `MPI_Request_free`",
        "`.Wait()`, a successful `.Test()` or `.Free()`",
    ),
    _Object("info object", r"info_(create|dup|set)", r"Info\.Create", "`MPI_Info_free`"),
    _Object("operation", r"op_create", r"Op\.Create", "`MPI_Op_free`"),
    _Object("file handle", r"file_open", r"File\.Open", "`MPI_File_close`", "`.Close()`"),
    _Object("block", r"alloc_mem", r"Alloc_mem", "`MPI_Free_mem`", "`MPI.Free_mem`"),
)
# C's names, their profiling and large-count forms, and Fortran's with each compiler's endings.
_CALL = re.compile(r"p?mpi_(\w+?)(?:_c|_f|_f08(?:ts)?)?_*|ompi_(\w+)_f", re.I)
_LIBRARY = re.compile(r"/lib(mpi\w*|open-pal|mca_\w+|fabric|uc[pst])[-.][^/]*$|/mca_\w+\.so$")
_POOL = re.compile(r"free_list_grow|mpool_grow|bufpool_grow|MPIR_Handle_|genq\w*_pool")


def _calls_of(site: Site) -> Iterator[str]:
    """Yield the site's MPI calls, outermost first, in lower case and without "MPI_". A tail call
    leaves no frame, so the calls on the source line follow."""
    for frame in reversed(site.stack):
        if call := _CALL.fullmatch(frame.function or ""):
            yield (call[1] or call[2]).lower()
    yield from re.findall(r"\bmpi_(\w+) *\(", source_of(site).lower())


def _created_at(site: Site) -> _Object | None:
    """Return the kind of MPI object that the site creates, by its call or its mpi4py method."""
    call = next(_calls_of(site), None)
    for each in _OBJECTS:
        if (
            re.fullmatch(each.made_by, call)
            if call
            else re.search(rf"\.({each.methods})\(", source_of(site))
        ):
            return each
    return None


def _is_in_library(site: Site) -> bool:
    return any(_LIBRARY.search(frame.library or "") for frame in site.stack)


def _cure(made: _Object, site: Site, has_others: bool) -> str:
    is_python = any(frame.is_python for frame in site.stack)
    call = f"{made.python_cure} ({made.cure})" if is_python else made.cure
    others = ", with what MPI adds for it in other calls," if has_others else ""
    return (
        f"Each MPI {made.what} made{at_line(site)} is kept{others} until the program frees it. "
        f"End each one with {call}."
    )


class Mpi(Runtime):
    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        if not _is_in_library(sites[0]):
            return None
        for site in filter(_is_in_library, sites[:MAX_SITES_CHECKED]):
            if made := _created_at(site):
                return _cure(made, site, has_others=site is not sites[0])
        if not calls(sites[0], _POOL) and (sites[0].block_bytes or 0) < POOL_BLOCK_BYTES:
            return None
        return (
            "MPI grew a pool of its own for whichever call came next, so the line may be innocent. "
            "Look for requests with no `MPI_Wait` or `MPI_Request_free`, and for messages that are "
            "never received."
        )
