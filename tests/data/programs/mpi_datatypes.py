"""Makes datatypes for 12 s, and frees none."""

import time

from mpi4py import MPI

lengths, offsets = [1 + i % 3 for i in range(64)], [8 * i for i in range(64)]
for _ in range(120):
    for _ in range(300):
        MPI.DOUBLE.Create_indexed(lengths, offsets)
    MPI.COMM_WORLD.Barrier()
    time.sleep(0.1)
