/* Checks that an MPI shared window really is shared. Sampling would miss a small one.
 *
 * No MPI header is needed: a handle is an int in MPICH and a pointer in Open MPI, and either
 * passes through a register untouched. */
#include "hooks/lookup.h"

#include <errno.h>

enum { MAX_WINDOW_EVENTS = 32, MPI_MAX_LIBRARY_VERSION = 8192, MPI_ERR_OTHER = 15 };

enum { NAP_NS = 10 * 1000 * 1000, MAX_NAPS = 100 };

typedef int allocate_function(intptr_t size, intptr_t unit, uintptr_t info, uintptr_t ranks,
                              void **base, void *window);

static void *find(const char *name, uintptr_t caller) {
    return lookup_function(&(struct target){.name = name, .library = "mpi"}, caller);
}

/* Such a job is broken already, and often over before the recorder has seen who its ranks are. */
static void wait_for_recorder(void) {
    static int naps;
    if (!calls_begin())
        return;
    while (naps++ < MAX_NAPS && !LOAD(table->header.is_known))
        CALL(nanosleep, &(struct timespec){.tv_nsec = NAP_NS});
    calls_end();
}

static NOINLINE void note_window(intptr_t size, uintptr_t ranks, void *base, uintptr_t caller) {
    static unsigned events[2];
    int (*count_ranks)(uintptr_t, int *) = find("PMPI_Comm_size", caller);
    int (*get_version)(char *, int *) = find("PMPI_Get_library_version", caller);
    int count = 0, length;
    if (!count_ranks || count_ranks(ranks, &count) || count < 2)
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
    uint16_t site = events[is_private]++ < MAX_WINDOW_EVENTS ? site_count_current(SITE_WINDOW) : 0;
    uint64_t hash = table->sites[site].hash;
    tracer_leave();
    if (is_private)
        wait_for_recorder();
    if (site)
        event_send(is_private ? EVENT_PRIVATE_WINDOW : EVENT_WINDOW, 0, size, hash, version);
}

static int allocate(allocate_function *real, uintptr_t caller, intptr_t size, intptr_t unit,
                    uintptr_t info, uintptr_t ranks, void **base, void *window) {
    if (!real)
        return MPI_ERR_OTHER;
    int error = real(size, unit, info, ranks, base, window), saved_errno = errno;
    if (!error && traced_pid)
        note_window(size, ranks, *base, caller);
    errno = saved_errno;
    return error;
}

EXPORT int MPI_Win_allocate_shared(intptr_t size, intptr_t unit, uintptr_t info, uintptr_t ranks,
                                   void **base, void *window) {
    next_resolve();
    allocate_function *real = find("MPI_Win_allocate_shared", CALLER);
    return allocate(real, CALLER, size, unit, info, ranks, base, window);
}

/* mpi4py calls this form if any library has it, and now one does. An MPI that lacks it gets the
 * older form, which differs only in the width of `unit`. */
EXPORT int MPI_Win_allocate_shared_c(intptr_t size, intptr_t unit, uintptr_t info, uintptr_t ranks,
                                     void **base, void *window) {
    next_resolve();
    allocate_function *real = find("MPI_Win_allocate_shared_c", CALLER);
    if (!real && unit <= INT32_MAX)
        real = find("MPI_Win_allocate_shared", CALLER);
    return allocate(real, CALLER, size, unit, info, ranks, base, window);
}
