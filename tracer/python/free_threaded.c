/* Samples the objects of a free-threaded Python, which all come from its own mimalloc.
 *
 * Its GC finds objects by walking mimalloc's heaps, so a sampled object cannot be moved to malloc
 * as objects.c does for other builds. Instead free is wrapped too, and with no GIL each thread uses
 * its own countdown. */
#include "python/allocator.h"
#include "tracer.h"

enum { SEGMENT_BYTES = 32 << 20 }; /* mimalloc maps no less for its blocks */

static void (*get_allocator)(int domain, struct python_allocator *);
static void (*set_allocator)(int domain, struct python_allocator *);
static struct python_allocator originals[DOMAINS - DOMAIN_MEM]; /* each is its wrapper's context */
static uintptr_t interpreter_start;
static bool was_tried, is_wrapped;

void python_heaps_init(const struct module *module) {
    get_allocator = module_symbol(module, "PyMem_GetAllocator");
    set_allocator = module_symbol(module, "PyMem_SetAllocator");
    interpreter_start = module->start;
}

/* Handle a request for `size` bytes that ended the countdown: restart that, and record a sample of
 * `block`, rounded up to 16 bytes, or a failed allocation if it is NULL. Returns `block`. */
static NOINLINE void *sample_object(void *block, size_t size) {
    double chance = sampler_restart(&self.countdown, size);
    if (!block && size) {
        refusal_note(size);
    } else if (block && chance && sampler_should_record(size, chance) && tracer_enter(true)) {
        samples_add(SITE_OBJECT, block, size ? (size + 15) & ~(size_t)15 : 16, chance);
        tracer_leave();
    }
    return block;
}

/* Remove the sample of `block`, if any, and check whether Python has begun to shut down. */
static COLD void remove_object_sample(void *block) {
    python_note_free(interpreter_start);
    samples_remove_block(block);
}

static void *heap_malloc(void *context, size_t size) {
    const struct python_allocator *original = context;
    if (unlikely(countdown_ends(&self.countdown, size)))
        return sample_object(original->malloc(NULL, size), size);
    return original->malloc(NULL, size);
}

/* Python has checked that the product does not overflow. */
static void *heap_calloc(void *context, size_t count, size_t size) {
    const struct python_allocator *original = context;
    if (unlikely(countdown_ends(&self.countdown, count * size)))
        return sample_object(original->calloc(NULL, count, size), count * size);
    return original->calloc(NULL, count, size);
}

static void *heap_realloc(void *context, void *block, size_t size) {
    const struct python_allocator *original = context;
    if (unlikely(maybe_sampled(block)))
        remove_object_sample(block);
    if (unlikely(countdown_ends(&self.countdown, size)))
        return sample_object(original->realloc(NULL, block, size), size);
    return original->realloc(NULL, block, size);
}

static void heap_free(void *context, void *block) {
    const struct python_allocator *original = context;
    if (unlikely(maybe_sampled(block)))
        remove_object_sample(block);
    original->free(NULL, block);
}

/* Wrap the MEM and OBJECT domains. Returns false, and changes nothing, if either has hooks already.
 * By its first segment Python has chosen its allocators, and has no other thread yet. */
static bool wrap_allocators(void) {
    for (int index = 0; index < DOMAINS - DOMAIN_MEM; index++) {
        get_allocator(DOMAIN_MEM + index, &originals[index]);
        if (originals[index].context)
            return false; /* debug hooks */
    }
    for (int index = 0; index < DOMAINS - DOMAIN_MEM; index++)
        set_allocator(DOMAIN_MEM + index,
                      &(struct python_allocator){&originals[index], heap_malloc, heap_calloc,
                                                 heap_realloc, heap_free});
    return true;
}

bool python_is_heap(uintptr_t caller, size_t size) {
    if (size < SEGMENT_BYTES || !get_allocator || !set_allocator || !is_python_code(caller))
        return false;
    if (!was_tried) {
        was_tried = true;
        is_wrapped = wrap_allocators();
    }
    return is_wrapped;
}
