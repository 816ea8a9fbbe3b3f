"""An MPI job whose rank 0 collects every rank's part. Usage: mpiexec -n N python particles.py"""

import time

import numpy as np
from mpi4py import MPI

PARTICLES_PER_RANK = 2_000_000


def main():
    comm = MPI.COMM_WORLD
    positions = np.full((PARTICLES_PER_RANK, 3), float(comm.rank))
    if comm.rank == 0:
        everyone = np.empty((comm.size, *positions.shape))
        everyone[0] = positions
        for rank in range(1, comm.size):
            comm.Recv(everyone[rank], rank)
    else:
        comm.Send(positions, 0)
    comm.Barrier()
    time.sleep(3)  # stands in for writing the result


main()
