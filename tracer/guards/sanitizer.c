/* Hooks dl_iterate_phdr, so that a program built with AddressSanitizer starts under the tracer.
 *
 * AddressSanitizer refuses to start unless its library is the first that the loader lists. An
 * option turns that check off, but a program may have options of its own, and the environment is
 * the job's. So the tracer leaves itself out of the list while the sanitizer starts. */
#include "hooks/next.h"

#pragma weak __asan_init
void __asan_init(void);

typedef int visitor(struct dl_phdr_info *, size_t, void *);

/* The caller's callback and its argument. */
struct visit {
    visitor *function;
    void *argument;
};

/* Pass `library` to the callback in `argument`, a struct visit, unless it is the tracer. */
static int visit_unless_tracer(struct dl_phdr_info *library, size_t size, void *argument) {
    const struct visit *visit = argument;
    bool is_tracer = library->dlpi_addr == (uintptr_t)__ehdr_start;
    return is_tracer ? 0 : visit->function(library, size, visit->argument);
}

static NOINLINE int iterate_without_tracer(visitor *function, void *argument) {
    return next.dl_iterate_phdr(visit_unless_tracer, &(struct visit){function, argument});
}

/* An allocator may unwind its stack while dlsym is still looking for the real function. */
EXPORT int dl_iterate_phdr(visitor *function, void *argument) {
    if (unlikely(next.resolving))
        return 0;
    next_resolve();
    if (unlikely(!is_constructed) && __asan_init)
        return iterate_without_tracer(function, argument);
    return next.dl_iterate_phdr(function, argument);
}
