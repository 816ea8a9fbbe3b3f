/* C++ new and delete, for jobs that preload an allocator with operators of its own.
 *
 * This is built into a second library, used only for such jobs. Elsewhere `new` reaches the
 * malloc hook anyway, and defining it would displace the operators that a plug-in brings. */
#include "hooks/next.h"

/* A child may have dropped the allocator from LD_PRELOAD, and have no C++ runtime in sight. */
static void *plain_new(size_t size) {
    return next.malloc(size ? size : 1);
}

static void *plain_aligned_new(size_t size, size_t alignment) {
    return next.memalign(alignment, size ? size : 1);
}

static void plain_delete(void *block) {
    next.free(block);
}

static void *find(void **known, const char *name, void *fallback) {
    void *function = LOAD(*known);
    if (unlikely(!function)) {
        next_resolve();
        function = dlsym(RTLD_NEXT, name);
        STORE(*known, function = function ? function : fallback);
    }
    return function;
}

/* Every form takes at most three word-sized arguments, and passing extra ones is harmless.
 * If the operator behind this one calls malloc, that has counted the block already. */
#define NEW(name, fallback)                                                                        \
    EXPORT void *name(size_t size, uintptr_t second, uintptr_t third) {                            \
        static void *known;                                                                        \
        void *(*real)(size_t, uintptr_t, uintptr_t) = find(&known, #name, fallback);               \
        uint64_t left_bytes = self.countdown.left_bytes;                                           \
        void *block = real(size, second, third);                                                   \
        return left_bytes == self.countdown.left_bytes ? block_counted(block, size) : block;       \
    }

#define DELETE(name)                                                                               \
    EXPORT void name(void *block, uintptr_t second, uintptr_t third) {                             \
        static void *known;                                                                        \
        void (*real)(void *, uintptr_t, uintptr_t) = find(&known, #name, plain_delete);            \
        if (unlikely(maybe_sampled(block)))                                                        \
            samples_remove_block(block);                                                           \
        real(block, second, third);                                                                \
    }

#define OPERATORS(new, delete)                                                                     \
    NEW(new##m, plain_new)                                                                         \
    NEW(new##mRKSt9nothrow_t, plain_new)                                                           \
    NEW(new##mSt11align_val_t, plain_aligned_new)                                                  \
    NEW(new##mSt11align_val_tRKSt9nothrow_t, plain_aligned_new)                                    \
    DELETE(delete##Pv)                                                                             \
    DELETE(delete##Pvm)                                                                            \
    DELETE(delete##PvRKSt9nothrow_t)                                                               \
    DELETE(delete##PvSt11align_val_t)                                                              \
    DELETE(delete##PvmSt11align_val_t)                                                             \
    DELETE(delete##PvSt11align_val_tRKSt9nothrow_t)

OPERATORS(_Znw, _Zdl)
OPERATORS(_Zna, _Zda)

/* jemalloc's own entry points. A program may release with these what it got from malloc. */
DELETE(dallocx)
DELETE(sdallocx)
