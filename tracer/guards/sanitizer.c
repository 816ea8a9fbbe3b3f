/* AddressSanitizer refuses to start unless its library is the first that the loader lists. An
 * option turns that check off, but a program may have options of its own, and the environment is
 * the job's. So the tracer leaves itself out of the list while the sanitizer starts. */
#include "hooks/next.h"

#pragma weak __asan_init
void __asan_init(void);

typedef int visitor(struct dl_phdr_info *, size_t, void *);

struct visit {
    visitor *function;
    void *argument;
};

static int visit_others(struct dl_phdr_info *library, size_t size, void *argument) {
    const struct visit *visit = argument;
    bool is_tracer = library->dlpi_addr == (uintptr_t)__ehdr_start;
    return is_tracer ? 0 : visit->function(library, size, visit->argument);
}

static NOINLINE int list_others(visitor *function, void *argument) {
    return next.dl_iterate_phdr(visit_others, &(struct visit){function, argument});
}

/* An allocator may unwind its stack while dlsym is still looking for the real function. */
EXPORT int dl_iterate_phdr(visitor *function, void *argument) {
    if (unlikely(next.resolving))
        return 0;
    next_resolve();
    if (unlikely(!is_constructed) && __asan_init)
        return list_others(function, argument);
    return next.dl_iterate_phdr(function, argument);
}
