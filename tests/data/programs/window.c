/* Rank 0 spawns two workers, and all three share a window of 5,000 bytes. */
#include <mpi.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm other, everyone;
    MPI_Comm_get_parent(&other);
    int is_worker = other != MPI_COMM_NULL;
    if (!is_worker)
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(other, is_worker, &everyone);
    char *table;
    MPI_Win window;
    MPI_Win_allocate_shared(is_worker ? 0 : 5000, 1, MPI_INFO_NULL, everyone, &table, &window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
