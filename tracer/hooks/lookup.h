/* Finds the real function behind a hook on an optional library, such as CUDA, PyTorch or MPI.
 *
 * These functions use the dynamic loader, so no malloc hook may call them. */
#ifndef MEMWHY_LOOKUP_H
#define MEMWHY_LOOKUP_H

#include "hooks/next.h"

/* The function to find. */
struct lookup_target {
    const char *name;
    const char *version;        /* of the symbol, or NULL for any */
    const char *library;        /* part of the file name of the library that usually has it */
    const char *caller_library; /* part of a file name to compare with the caller's, or NULL */
};

struct lookup_result {
    void *function;
    bool is_from_caller_library; /* the call came from the target's `caller_library` */
};

#pragma GCC visibility push(hidden)

/* Return the `target` function that the code at `caller` would reach without the tracer, or NULL.
 * It clears dlerror's message, and may change errno. */
void *lookup_function(const struct lookup_target *target, uintptr_t caller);

/* As lookup_function, but cached for each call site, and with errno preserved. The target's name is
 * compared by address, so it must be a constant string. */
struct lookup_result lookup_cached(const struct lookup_target *target, uintptr_t caller);

/* Empty the cache. Call it after each dlclose, since another library may get the same addresses. */
void lookup_clear_cache(void);

#pragma GCC visibility pop

#endif
