/* Start-up: find the functions behind the hooks. */
#include "hooks/next.h"

/* The fast paths call these with no test for start-up. An old dlsym asks for memory itself,
 * and copes with a refusal. */
static void *first_malloc(size_t size) {
    return next.resolving ? NULL : NEXT(malloc)(size);
}

static void *first_calloc(size_t count, size_t size) {
    return next.resolving ? NULL : NEXT(calloc)(count, size);
}

static void *first_realloc(void *block, size_t size) {
    return next.resolving ? NULL : NEXT(realloc)(block, size);
}

static void first_free(void *block) {
    if (!next.resolving)
        NEXT(free)(block);
}

struct next_functions next = {
    .malloc = first_malloc,
    .calloc = first_calloc,
    .realloc = first_realloc,
    .free = first_free,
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
