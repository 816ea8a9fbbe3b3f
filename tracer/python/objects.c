/* Samples the small blocks of Python's own allocator.
 *
 * Only allocation is wrapped. A sampled request is made one byte too large for pymalloc, which
 * passes it to malloc; so the hook on free sees it go, and PyObject_Free costs nothing extra. */
#include "python/allocator.h"
#include "python/layout.h"

#include <stdlib.h>
#include <string.h>

enum {
    PYMALLOC_LIMIT_BYTES = 512,
    /* The arena allocator's calls to mmap lie this near its start. With huge pages it has two. */
    ARENA_FUNCTION_BYTES = 192,
};

struct arena_allocator {
    void *context, *alloc, *free;
};

static void (*get_allocator)(int domain, struct allocator *);
static void (*set_allocator)(int domain, struct allocator *);
static void (*get_arena_allocator)(struct arena_allocator *);
static struct module interpreter;
static uintptr_t arena_caller;
static struct allocator pymalloc;
static void *(*plain_malloc)(void *context, size_t size); /* where an unsampled request goes */
static struct countdown countdown;                        /* guarded by the GIL */

void python_objects_init(const struct module *module) {
    get_allocator = module_symbol(module, "PyMem_GetAllocator");
    set_allocator = module_symbol(module, "PyMem_SetAllocator");
    get_arena_allocator = module_symbol(module, "PyObject_GetArenaAllocator");
    interpreter = *module;
}

/* Makes this thread's next malloc a sample that stands for the small request. */
static size_t promote(size_t size, struct countdown *saved) {
    double chance = sampler_restart(&countdown, size);
    *saved = self.countdown;
    if (!chance || !size || size > PYMALLOC_LIMIT_BYTES || !traced_pid)
        return size;
    self.object_chance = chance;
    self.object_bytes = (uint32_t)(size + 15) & ~15U;
    self.countdown.left_bytes = 0;
    return PYMALLOC_LIMIT_BYTES + 1;
}

static void *promoted(void *block, const struct countdown *saved) {
    if (self.object_bytes)
        self.countdown = *saved;
    self.object_bytes = 0;
    return block;
}

static NOINLINE void *sampled_malloc(void *context, size_t size) {
    struct countdown saved;
    return promoted(pymalloc.malloc(context, promote(size, &saved)), &saved);
}

static NOINLINE void *sampled_calloc(void *context, size_t size) {
    struct countdown saved;
    return promoted(pymalloc.calloc(context, 1, promote(size, &saved)), &saved);
}

static NOINLINE void *sampled_realloc(void *context, void *block, size_t size) {
    struct countdown saved;
    return promoted(pymalloc.realloc(context, block, promote(size, &saved)), &saved);
}

static void *object_malloc(void *context, size_t size) {
    if (unlikely(countdown_ends(&countdown, size)))
        return sampled_malloc(context, size);
    return LOAD(plain_malloc)(context, size);
}

static void *watched_malloc(void *context, size_t size) {
    touches_note_object();
    return pymalloc.malloc(context, size);
}

bool python_watch_objects(bool is_wanted) {
    bool was_off = LOAD(plain_malloc) != watched_malloc;
    if (pymalloc.malloc)
        STORE(plain_malloc, is_wanted ? watched_malloc : pymalloc.malloc);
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

static void set_wrapper(int domain) {
    set_allocator(domain, &(struct allocator){NULL, object_malloc, object_calloc, object_realloc,
                                              pymalloc.free});
}

bool python_set_wrapper(bool is_on) {
    struct allocator now;
    get_allocator(DOMAIN_OBJECT, &now);
    if (now.malloc != (is_on ? pymalloc.malloc : object_malloc))
        return false;
    if (is_on)
        set_wrapper(DOMAIN_OBJECT);
    else
        set_allocator(DOMAIN_OBJECT, &pymalloc);
    return true;
}

/* Python's start-up would overwrite a wrapper that was set earlier than its first arena. */
static bool wrap_pymalloc(void) {
    /* This asks for statistics at each new arena, which Python prints only for its own allocator.
     */
    const char *statistics = getenv("PYTHONMALLOCSTATS");
    if (statistics && *statistics)
        return false;
    struct allocator raw, mem, object;
    get_allocator(DOMAIN_RAW, &raw);
    get_allocator(DOMAIN_MEM, &mem);
    get_allocator(DOMAIN_OBJECT, &object);
    if (object.context || object.malloc == raw.malloc || memcmp(&mem, &object, sizeof mem))
        return false; /* debug hooks, or another allocator */
    plain_malloc = object.malloc;
    pymalloc = object;
    set_wrapper(DOMAIN_MEM);
    set_wrapper(DOMAIN_OBJECT);
    python_keep_malloc_stats(&interpreter);
    return true;
}

/* Asked of each mapping that has the size of an arena. The first from Python is one. */
bool python_is_arena(uintptr_t caller) {
    if (caller == arena_caller)
        return pymalloc.malloc;
    if (!python_holds(caller) || !get_allocator || !set_allocator || !get_arena_allocator)
        return false;
    if (!arena_caller) {
        arena_caller = caller;
        return wrap_pymalloc();
    }
    struct arena_allocator arenas;
    get_arena_allocator(&arenas);
    return pymalloc.malloc && caller - (uintptr_t)arenas.alloc < ARENA_FUNCTION_BYTES;
}
