/* Samples the small blocks of pymalloc, Python's own allocator, which never reach malloc.
 *
 * Only allocation is wrapped. A sampled request is promoted: it is made one byte too large for
 * pymalloc, which then passes it to malloc. So the hook on free sees the block go, and
 * PyObject_Free costs nothing extra. */
#include "python/allocator.h"
#include "python/layout.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* pymalloc passes any larger request to malloc. */
    PYMALLOC_LIMIT_BYTES = 512,
    /* The arena allocator's calls to mmap lie this near its start. With huge pages it has two. */
    ARENA_FUNCTION_BYTES = 192,
};

/* CPython's PyObjectArenaAllocator. */
struct arena_allocator {
    void *context, *alloc, *free;
};

static void (*get_allocator)(int domain, struct python_allocator *);
static void (*set_allocator)(int domain, struct python_allocator *);
static void (*get_arena_allocator)(struct arena_allocator *);
static struct module interpreter;
static uintptr_t arena_caller;           /* the return address of Python's first arena mmap */
static struct python_allocator pymalloc; /* the original; all NULL until it is wrapped */
static void *(*unsampled_malloc)(void *context, size_t size); /* pymalloc's, or watched_malloc */
static struct countdown countdown;                            /* guarded by the GIL */

void python_objects_init(const struct module *module) {
    get_allocator = module_symbol(module, "PyMem_GetAllocator");
    set_allocator = module_symbol(module, "PyMem_SetAllocator");
    get_arena_allocator = module_symbol(module, "PyObject_GetArenaAllocator");
    interpreter = *module;
}

/* Handle a request of `size` bytes that ended the objects' countdown, and return the size to ask
 * pymalloc for. If the request is sampled, this thread's next malloc is set up to record it.
 * `*saved` gets the thread's own countdown, for end_promotion. */
static size_t begin_promotion(size_t size, struct countdown *saved) {
    double chance = sampler_restart(&countdown, size);
    *saved = self.countdown;
    if (!chance || !size || size > PYMALLOC_LIMIT_BYTES || !traced_pid)
        return size;
    self.object_chance = chance;
    self.object_bytes = (uint32_t)(size + 15) & ~15U;
    self.countdown.left_bytes = 0;
    return PYMALLOC_LIMIT_BYTES + 1;
}

/* Undo what begin_promotion set up, given the countdown that it `saved`. Returns `block`. */
static void *end_promotion(void *block, const struct countdown *saved) {
    if (self.object_bytes)
        self.countdown = *saved;
    self.object_bytes = 0;
    return block;
}

static NOINLINE void *sampled_malloc(void *context, size_t size) {
    struct countdown saved;
    return end_promotion(pymalloc.malloc(context, begin_promotion(size, &saved)), &saved);
}

static NOINLINE void *sampled_calloc(void *context, size_t size) {
    struct countdown saved;
    return end_promotion(pymalloc.calloc(context, 1, begin_promotion(size, &saved)), &saved);
}

static NOINLINE void *sampled_realloc(void *context, void *block, size_t size) {
    struct countdown saved;
    return end_promotion(pymalloc.realloc(context, block, begin_promotion(size, &saved)), &saved);
}

static void *object_malloc(void *context, size_t size) {
    if (unlikely(countdown_ends(&countdown, size)))
        return sampled_malloc(context, size);
    return LOAD(unsampled_malloc)(context, size);
}

/* pymalloc's malloc, with a call that lets python/touches.c time the gaps between objects. */
static void *watched_malloc(void *context, size_t size) {
    touches_note_object();
    return pymalloc.malloc(context, size);
}

bool python_watch_objects(bool is_wanted) {
    bool was_off = LOAD(unsampled_malloc) != watched_malloc;
    if (pymalloc.malloc)
        STORE(unsampled_malloc, is_wanted ? watched_malloc : pymalloc.malloc);
    return pymalloc.malloc && is_wanted && was_off;
}

/* Python has checked that the product does not overflow. */
static void *object_calloc(void *context, size_t count, size_t size) {
    if (unlikely(countdown_ends(&countdown, count * size)))
        return sampled_calloc(context, count * size);
    return pymalloc.calloc(context, count, size);
}

static void *object_realloc(void *context, void *block, size_t size) {
    if (unlikely(countdown_ends(&countdown, size)))
        return sampled_realloc(context, block, size);
    return pymalloc.realloc(context, block, size);
}

static void install_wrapper(int domain) {
    set_allocator(domain, &(struct python_allocator){NULL, object_malloc, object_calloc,
                                                     object_realloc, pymalloc.free});
}

bool python_set_object_wrapper(bool is_on) {
    struct python_allocator current;
    get_allocator(DOMAIN_OBJECT, &current);
    if (current.malloc != (is_on ? pymalloc.malloc : object_malloc))
        return false;
    if (is_on)
        install_wrapper(DOMAIN_OBJECT);
    else
        set_allocator(DOMAIN_OBJECT, &pymalloc);
    return true;
}

/* Wrap the MEM and OBJECT domains if both are plain pymalloc, and return whether they were. This
 * waits for Python's first arena, since its start-up would overwrite an earlier wrapper. */
static bool wrap_pymalloc(void) {
    /* This variable asks for statistics at each new arena, which Python prints only while its
     * allocator is not wrapped. */
    const char *statistics = getenv("PYTHONMALLOCSTATS");
    if (statistics && *statistics)
        return false;
    struct python_allocator raw, mem, object;
    get_allocator(DOMAIN_RAW, &raw);
    get_allocator(DOMAIN_MEM, &mem);
    get_allocator(DOMAIN_OBJECT, &object);
    if (object.context || object.malloc == raw.malloc || memcmp(&mem, &object, sizeof mem))
        return false; /* debug hooks, or another allocator */
    unsampled_malloc = object.malloc;
    pymalloc = object;
    install_wrapper(DOMAIN_MEM);
    install_wrapper(DOMAIN_OBJECT);
    python_keep_malloc_stats(&interpreter);
    return true;
}

/* Python's first mapping of an arena's size is an arena. Later ones must come from the same
 * function. */
bool python_is_arena(uintptr_t caller) {
    if (caller == arena_caller)
        return pymalloc.malloc;
    if (!is_python_code(caller) || !get_allocator || !set_allocator || !get_arena_allocator)
        return false;
    if (!arena_caller) {
        arena_caller = caller;
        return wrap_pymalloc();
    }
    struct arena_allocator arenas;
    get_arena_allocator(&arenas);
    return pymalloc.malloc && caller - (uintptr_t)arenas.alloc < ARENA_FUNCTION_BYTES;
}
