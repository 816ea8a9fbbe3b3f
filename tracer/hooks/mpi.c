/* Hooks MPI_Win_allocate_shared, to tell the recorder whether each window really is in shared
 * memory. Sampling alone would miss a small window.
 *
 * No MPI header is needed: a handle is an int in MPICH and a pointer in Open MPI, and either passes
 * through a register untouched. */
#include "hooks/lookup.h"

#include <errno.h>

enum {
    MAX_WINDOW_EVENTS = 32,         /* for shared windows, and again for private ones */
    MPI_MAX_LIBRARY_VERSION = 8192, /* MPICH's limit, which is above Open MPI's */
    MPI_ERR_OTHER = 15,             /* returned if no library has the real function */
};

enum { SLEEP_NS = 10 * 1000 * 1000, MAX_SLEEPS = 100 };

typedef int allocate_function(intptr_t size, intptr_t displacement_unit, uintptr_t info,
                              uintptr_t communicator, void **base, void *window);

static void *find_mpi_function(const char *name, uintptr_t caller) {
    return lookup_function(&(struct lookup_target){.name = name, .library = "mpi"}, caller);
}

/* Wait until the recorder has found this process, for at most about a second in its lifetime. A job
 * whose window is private is broken already, and often ends before its ranks have been seen. */
static void wait_for_recorder(void) {
    static int sleeps;
    if (!syscalls_begin())
        return;
    while (sleeps++ < MAX_SLEEPS && !LOAD(table->header.is_known))
        SYSCALL(nanosleep, &(struct timespec){.tv_nsec = SLEEP_NS});
    syscalls_end();
}

/* Report this rank's part of a new window, `size` bytes at `base`, as shared or private. `caller`
 * is the hook's return address, through which the MPI library is found. */
static NOINLINE void note_window(intptr_t size, uintptr_t communicator, void *base,
                                 uintptr_t caller) {
    static unsigned event_counts[2];
    int (*count_ranks)(uintptr_t, int *) = find_mpi_function("PMPI_Comm_size", caller);
    int (*get_version)(char *, int *) = find_mpi_function("PMPI_Get_library_version", caller);
    int count = 0, length;
    if (!count_ranks || count_ranks(communicator, &count) || count < 2)
        return; /* one rank may rightly keep its window to itself */
    char version[MPI_MAX_LIBRARY_VERSION] = "";
    if (get_version)
        get_version(version, &length);
    if (!tracer_enter(true))
        return;
    bool is_private = false;
    if (size > 0 && table_lock()) {
        is_private = mapping_is_private((uintptr_t)base);
        table_unlock();
    }
    uint16_t site =
        event_counts[is_private]++ < MAX_WINDOW_EVENTS ? site_count_current(SITE_WINDOW) : 0;
    uint64_t hash = table->sites[site].hash;
    tracer_leave();
    if (is_private)
        wait_for_recorder();
    if (site)
        event_send(is_private ? EVENT_PRIVATE_WINDOW : EVENT_WINDOW, 0, size, hash, version);
}

/* Call `real` with the arguments after `caller`, and report the window if that succeeds. Returns
 * MPI's error code. */
static int allocate_window(allocate_function *real, uintptr_t caller, intptr_t size,
                           intptr_t displacement_unit, uintptr_t info, uintptr_t communicator,
                           void **base, void *window) {
    if (!real)
        return MPI_ERR_OTHER;
    int error = real(size, displacement_unit, info, communicator, base, window);
    int saved_errno = errno;
    if (!error && traced_pid)
        note_window(size, communicator, *base, caller);
    errno = saved_errno;
    return error;
}

EXPORT int MPI_Win_allocate_shared(intptr_t size, intptr_t displacement_unit, uintptr_t info,
                                   uintptr_t communicator, void **base, void *window) {
    next_resolve();
    allocate_function *real = find_mpi_function("MPI_Win_allocate_shared", CALLER);
    return allocate_window(real, CALLER, size, displacement_unit, info, communicator, base, window);
}

/* mpi4py calls this large-count form if any library defines it, and the tracer does. An MPI that
 * lacks it gets the older form, which differs only in the width of `displacement_unit`. */
EXPORT int MPI_Win_allocate_shared_c(intptr_t size, intptr_t displacement_unit, uintptr_t info,
                                     uintptr_t communicator, void **base, void *window) {
    next_resolve();
    allocate_function *real = find_mpi_function("MPI_Win_allocate_shared_c", CALLER);
    if (!real && displacement_unit <= INT32_MAX)
        real = find_mpi_function("MPI_Win_allocate_shared", CALLER);
    return allocate_window(real, CALLER, size, displacement_unit, info, communicator, base, window);
}
