/* Fills in `next`, the table of the real functions behind the tracer's hooks, with dlsym. */
#include "hooks/next.h"

/* `next` starts with these stubs, which resolve it on first use, so that the fast paths need no
 * test for start-up. An old glibc's dlsym allocates too, and copes with getting NULL. */
static void *bootstrap_malloc(size_t size) {
    return next.resolving ? NULL : NEXT(malloc)(size);
}

static void *bootstrap_calloc(size_t count, size_t size) {
    return next.resolving ? NULL : NEXT(calloc)(count, size);
}

static void *bootstrap_realloc(void *block, size_t size) {
    return next.resolving ? NULL : NEXT(realloc)(block, size);
}

static void bootstrap_free(void *block) {
    if (!next.resolving)
        NEXT(free)(block);
}

struct next_functions next = {
    .malloc = bootstrap_malloc,
    .calloc = bootstrap_calloc,
    .realloc = bootstrap_realloc,
    .free = bootstrap_free,
};

void next_resolve(void) {
    if (next.resolving || next.resolved)
        return;
    next.resolving = true;
    struct next_functions found = {.resolved = true};
#define FIND(name) found.name = dlsym(RTLD_NEXT, #name);
    NEXT_FUNCTIONS(FIND)
#undef FIND
    next = found;
}
