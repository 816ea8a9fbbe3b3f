/* Hooks on C++ new and delete, for jobs that preload an allocator with operators of its own.
 *
 * Only libmemwhy-new.so has this file, and only such jobs use that library. Elsewhere `new` reaches
 * the malloc hook anyway, and defining it would displace the operators that a plug-in brings. */
#include "hooks/next.h"

/* Fallbacks for when no real operator exists. A child may have dropped the allocator from
 * LD_PRELOAD, and have no C++ runtime loaded. */
static void *plain_new(size_t size) {
    return next.malloc(size ? size : 1);
}

static void *plain_aligned_new(size_t size, size_t alignment) {
    return next.memalign(alignment, size ? size : 1);
}

static void plain_delete(void *block) {
    next.free(block);
}

/* Apply NEW or DELETE to the mangled name of each overload: plain, nothrow, aligned and sized.
 * `new` and `delete` are the names' prefixes, for single objects or for arrays. */
/* clang-format off */
#define FORMS(NEW, DELETE, new, delete) \
    NEW(new##m, plain_new) \
    NEW(new##mRKSt9nothrow_t, plain_new) \
    NEW(new##mSt11align_val_t, plain_aligned_new) \
    NEW(new##mSt11align_val_tRKSt9nothrow_t, plain_aligned_new) \
    DELETE(delete##Pv) \
    DELETE(delete##Pvm) \
    DELETE(delete##PvRKSt9nothrow_t) \
    DELETE(delete##PvSt11align_val_t) \
    DELETE(delete##PvmSt11align_val_t) \
    DELETE(delete##PvSt11align_val_tRKSt9nothrow_t)

/* The last two are jemalloc's. A program may release with them what it got from malloc. */
#define OPERATORS(NEW, DELETE) \
    FORMS(NEW, DELETE, _Znw, _Zdl) FORMS(NEW, DELETE, _Zna, _Zda) DELETE(dallocx) DELETE(sdallocx)
/* clang-format on */

#define DECLARE(name, ...) static void *real_##name;
OPERATORS(DECLARE, DECLARE)

/* Return the next definition of `name` after the tracer's, or NULL. */
static void *look_up_next(const char *name) {
    void *function = dlsym(RTLD_NEXT, name);
    if (!function)
        dlerror(); /* the job must not find this failure there */
    return function;
}

void operators_resolve(void) {
#define RESOLVE(name, ...) STORE(real_##name, look_up_next(#name));
    OPERATORS(RESOLVE, RESOLVE)
}

/* Return the real operator `name`, or else `fallback`, and keep it in `*cached`. An operator may be
 * needed before the tracer's constructor, or arrive with a later dlopen. */
static void *find_operator(void **cached, const char *name, void *fallback) {
    void *function = LOAD(*cached);
    if (unlikely(!function)) {
        next_resolve();
        function = look_up_next(name);
        STORE(*cached, function = function ? function : fallback);
    }
    return function;
}

/* Every form takes at most three word-sized arguments, and passing extra ones is harmless. If the
 * countdown moved during the call, the real operator called malloc, which has counted the block. */
#define HOOK_NEW(name, fallback)                                                                   \
    EXPORT void *name(size_t size, uintptr_t second, uintptr_t third) {                            \
        void *(*real)(size_t, uintptr_t, uintptr_t) =                                              \
            find_operator(&real_##name, #name, fallback);                                          \
        uint64_t distance = countdown_distance(&self.countdown);                                   \
        void *block = real(size, second, third);                                                   \
        return distance == countdown_distance(&self.countdown) ? count_block(block, size) : block; \
    }

#define HOOK_DELETE(name)                                                                          \
    EXPORT void name(void *block, uintptr_t second, uintptr_t third) {                             \
        void (*real)(void *, uintptr_t, uintptr_t) =                                               \
            find_operator(&real_##name, #name, plain_delete);                                      \
        if (unlikely(maybe_sampled(block)))                                                        \
            samples_remove_block(block);                                                           \
        real(block, second, third);                                                                \
    }

OPERATORS(HOOK_NEW, HOOK_DELETE)
