/* See lookup.c. */
#ifndef MEMWHY_LOOKUP_H
#define MEMWHY_LOOKUP_H

#include "hooks/next.h"

struct target {
    const char *name;
    const char *version;        /* of the symbol, or NULL for any */
    const char *library;        /* part of the file name of the library that usually has it */
    const char *caller_library; /* part of a file name to compare with the caller's, or NULL */
};

struct found {
    void *function;
    bool is_from_library; /* the call came from the target's `caller_library` */
};

#pragma GCC visibility push(hidden)

/* The function that the code at `caller` would reach without the tracer, or NULL. */
void *lookup_function(const struct target *target, uintptr_t caller);
/* The same, remembered for each call site. The target's name must be a string literal. */
struct found lookup_cached(const struct target *target, uintptr_t caller);
/* Follows each dlclose, since another library may come to have the same addresses. */
void lookups_forget(void);

#pragma GCC visibility pop

#endif
