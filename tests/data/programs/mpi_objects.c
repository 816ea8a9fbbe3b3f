/* Usage: mpi_objects datatype|communicator|group|request COUNT SECONDS.
 * Makes COUNT of them ten times a second, and frees none. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int lengths[64], offsets[64], data[8];

static void step(const char *kind, int count, int rank) {
    MPI_Datatype type;
    MPI_Comm communicator;
    MPI_Group all, some;
    MPI_Request request;
    if (!strcmp(kind, "datatype"))
        for (int n = 0; n < count; n++)
            MPI_Type_indexed(64, lengths, offsets, MPI_DOUBLE, &type);
    if (!strcmp(kind, "communicator"))
        for (int n = 0; n < count; n++)
            MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    if (!strcmp(kind, "group"))
        for (int n = 0; n < count; n++)
            MPI_Group_incl(all, 1, &rank, &some);
    MPI_Group_free(&all);
    if (!strcmp(kind, "request"))
        for (int n = 0; n < count; n++) {
            MPI_Irecv(data, 1, MPI_INT, rank, 0, MPI_COMM_WORLD, &request);
            MPI_Send(data + 4, 1, MPI_INT, rank, 0, MPI_COMM_WORLD);
        }
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < 64; i++)
        lengths[i] = 1 + i % 3, offsets[i] = 8 * i;
    for (int n = 0; n < 10 * atoi(argv[3]); n++) {
        step(argv[1], atoi(argv[2]), rank);
        usleep(100000);
    }
    return MPI_Finalize();
}
