/* Hooks on the malloc family. Each charges the request to the thread's countdown of bytes, and
 * passes it to the real allocator. The request that ends the countdown is sampled.
 *
 * A call that is not sampled costs a subtraction, a branch and a jump. libstdc++'s and libc++'s
 * operator new, and Rust's default allocator, come through here. */
#include "hooks/next.h"

#include <errno.h>

/* Return what glibc spends on a request of `size` bytes: that and a header of one word, rounded up
 * to a multiple of 16, and at least 32. */
static size_t chunk_bytes(size_t size) {
    return size < 24 ? 32 : (size + 23) & ~(size_t)15;
}

void *sample_block(void *block, size_t size) {
    /* python/objects.c has already drawn the sample if it diverted this request from pymalloc. */
    bool is_object = self.object_bytes;
    double chance = is_object ? self.object_chance : sampler_restart(&self.countdown, size);
    if (!block && size) {
        refusal_note(size);
    } else if (block && chance && sampler_should_record(size, chance) && tracer_enter(true)) {
        samples_add(is_object ? SITE_OBJECT : SITE_BLOCK, block,
                    is_object ? self.object_bytes : chunk_bytes(size), chance);
        tracer_leave();
    }
    return block;
}

/* The slow paths are functions of their own, so that the hooks need no stack frame. */
static NOINLINE void *sampled_malloc(size_t size) {
    return sample_block(next.malloc(size), size);
}

static NOINLINE void *sampled_calloc(size_t count, size_t size) {
    return sample_block(next.calloc(count, size), count * size);
}

static NOINLINE void *sampled_realloc(void *block, size_t size) {
    if (maybe_sampled(block))
        samples_remove_block(block);
    return count_block(next.realloc(block, size), size);
}

static COLD void sampled_free(void *block, uintptr_t caller) {
    python_note_free(caller);
    samples_remove_block(block);
    next.free(block);
}

EXPORT void *malloc(size_t size) {
    if (unlikely(countdown_ends(&self.countdown, size)))
        return sampled_malloc(size);
    return next.malloc(size);
}

EXPORT void *calloc(size_t count, size_t size) {
    if (unlikely(countdown_ends(&self.countdown, count * size)))
        return sampled_calloc(count, size);
    return next.calloc(count, size);
}

/* A realloc counts as a free and a new block, so a buffer is charged to whoever grew it last. */
EXPORT void *realloc(void *block, size_t size) {
    uint64_t left_bytes;
    if (unlikely(maybe_sampled(block) || __builtin_sub_overflow(self.countdown.left_bytes,
                                                                size + CHARGE_BYTES, &left_bytes)))
        return sampled_realloc(block, size);
    self.countdown.left_bytes = left_bytes;
    return next.realloc(block, size);
}

EXPORT void free(void *block) {
    if (unlikely(maybe_sampled(block)))
        sampled_free(block, CALLER);
    else
        next.free(block);
}

EXPORT void *memalign(size_t alignment, size_t size) {
    return count_block(NEXT(memalign)(alignment, size), size);
}

EXPORT void *aligned_alloc(size_t alignment, size_t size) {
    return count_block(NEXT(aligned_alloc)(alignment, size), size);
}

EXPORT void *valloc(size_t size) {
    return count_block(NEXT(valloc)(size), size);
}

EXPORT int posix_memalign(void **block, size_t alignment, size_t size) {
    int error = NEXT(posix_memalign)(block, alignment, size);
    if (error != EINVAL)
        count_block(error ? NULL : *block, size);
    return error;
}
