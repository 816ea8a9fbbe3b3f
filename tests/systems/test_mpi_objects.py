"""MPI objects that are never freed, under each MPI and from each language."""

import subprocess

import pytest
from support import PROGRAMS, conda_environment, environment_with, needs

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]
INTEL = "impi-devel"
each_mpi = pytest.mark.parametrize("mpi", ["mpich", "openmpi", INTEL])


@pytest.fixture
def ranks(record):
    def run(prefix, *command):
        settings = {
            "PATH": f"{prefix}/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": f"{prefix}/lib",
            "I_MPI_FABRICS": "shm",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        return record("mpiexec", "-n", "2", *command, env=settings, offline=True)

    return run


def compiled(folder, prefix, compiler, source, library):
    needs(compiler)
    flags = ["-g", f"-I{prefix}/include", f"-Wl,-rpath,{prefix}/lib", "-o", folder / "job"]
    libraries = [next(prefix.glob(f"lib/{name}.so.*")) for name in (library, "libmpi")]
    subprocess.run([compiler, PROGRAMS / source, *libraries, *flags], check=True)
    return "./job"


@each_mpi
@pytest.mark.parametrize(
    ("kind", "count", "cure"),
    [
        ("datatype", 300, "MPI_Type_free"),
        ("communicator", 15, "MPI_Comm_free"),  # MPICH has only 2,048
        ("group", 3000, "MPI_Group_free"),
        ("request", 1000, "MPI_Wait"),
    ],
)
def test_from_c(ranks, tmp_path, mpi, kind, count, cure):
    if (mpi, kind) == (INTEL, "communicator"):
        count = 100  # fewer fit into what its allocator took at the start
    prefix = environment_with(mpi).parent
    job = compiled(tmp_path, prefix, "cc", "mpi_objects.c", "libmpi")
    assert cure in ranks(prefix, job, kind, count, 12).problems[0]["advice"]


def test_a_small_leak_inside_intels_allocator_is_not_healthy(ranks, tmp_path):
    prefix = environment_with(INTEL).parent
    job = compiled(tmp_path, prefix, "cc", "mpi_objects.c", "libmpi")
    assert ranks(prefix, job, "communicator", 15, 40).report["verdict"] != "healthy"


@each_mpi
def test_from_fortran(ranks, tmp_path, mpi):
    # The other two have no Fortran library in their wheels.
    prefix = environment_with(mpi).parent if mpi == INTEL else conda_environment(mpi)
    library = "libmpi_mpifh" if mpi == "openmpi" else "libmpifort"
    job = compiled(tmp_path, prefix, "gfortran", "mpi_datatypes.f90", library)
    assert "MPI_Type_free" in ranks(prefix, job).problems[0]["advice"]


@each_mpi
def test_from_mpi4py(ranks, mpi):
    prefix = environment_with(mpi, "mpi4py").parent
    run = ranks(prefix, "python", PROGRAMS / "mpi_datatypes.py")
    assert "`.Free()` (`MPI_Type_free`)" in run.problems[0]["advice"]
