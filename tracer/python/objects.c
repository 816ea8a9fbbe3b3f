/* Samples the small blocks of Python's own allocator, and names the type of leaked objects.
 *
 * Only allocation is wrapped. A sampled request is made one byte too large for pymalloc, which
 * passes it to malloc; so the hook on free sees it go, and PyObject_Free costs nothing extra. */
#include "python/layout.h"

#include <string.h>

enum { DOMAIN_RAW, DOMAIN_MEM, DOMAIN_OBJECT };

enum {
    PYMALLOC_LIMIT_BYTES = 512,
    ARENA_FUNCTION_BYTES = 128,
    FLAG_IS_METATYPE = 31,
    FLAG_HAS_GC = 14,
    MAX_PREFIX_BYTES = 32, /* the collector's links and a managed dict stand before an object */
    MAX_NAME_BYTES = 128,
    TYPE_TRIES = 8,
};

struct allocator {
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *block, size_t size);
    void (*free)(void *context, void *block);
};

struct arena_allocator {
    void *context, *alloc, *free;
};

static void (*get_allocator)(int domain, struct allocator *);
static void (*set_allocator)(int domain, struct allocator *);
static void (*get_arena_allocator)(struct arena_allocator *);
static uintptr_t type_type, arena_caller;
static struct allocator pymalloc;
static void *(*plain_malloc)(void *context, size_t size); /* where an unsampled request goes */
static struct countdown countdown;                        /* guarded by the GIL */

void python_objects_init(const struct module *module) {
    get_allocator = module_symbol(module, "PyMem_GetAllocator");
    set_allocator = module_symbol(module, "PyMem_SetAllocator");
    get_arena_allocator = module_symbol(module, "PyObject_GetArenaAllocator");
    type_type = (uintptr_t)module_symbol(module, "PyType_Type");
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

/* Python's start-up would overwrite a wrapper that was set earlier than its first arena. */
static bool wrap_pymalloc(void) {
    struct allocator raw, mem, object;
    get_allocator(DOMAIN_RAW, &raw);
    get_allocator(DOMAIN_MEM, &mem);
    get_allocator(DOMAIN_OBJECT, &object);
    if (object.context || object.malloc == raw.malloc || memcmp(&mem, &object, sizeof mem))
        return false; /* debug hooks, or another allocator */
    plain_malloc = object.malloc;
    pymalloc = object;
    struct allocator wrapper = {NULL, object_malloc, object_calloc, object_realloc, object.free};
    set_allocator(DOMAIN_MEM, &wrapper);
    set_allocator(DOMAIN_OBJECT, &wrapper);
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

static uintptr_t word_at(uintptr_t address) {
    return address % 8 == 0 && readable(address) ? *(const uintptr_t *)address : 0;
}

static bool is_type(uintptr_t candidate) {
    uintptr_t metatype = word_at(candidate + OBJECT_TYPE);
    if (metatype == type_type)
        return true;
    return metatype && word_at(metatype + TYPE_FLAGS) >> FLAG_IS_METATYPE & 1 &&
           word_at(metatype + OBJECT_TYPE) == type_type;
}

static uint32_t store_type_name(const struct sample *sample) {
    for (size_t prefix = 0; prefix <= MAX_PREFIX_BYTES && prefix + 16 <= sample->size;
         prefix += 8) {
        const uintptr_t *object = (void *)(sample->address + prefix);
        uintptr_t type = object[1];
        if (!(uint32_t)object[0] || type < PAGE_BYTES || !is_type(type))
            continue;
        bool has_gc = word_at(type + TYPE_FLAGS) >> FLAG_HAS_GC & 1;
        uintptr_t name = word_at(type + TYPE_NAME);
        /* A compact str is smaller than its type's basic size. */
        bool fits = prefix + word_at(type + TYPE_BASIC_SIZE) <= sample->size + 48;
        if (has_gc != (prefix > 0) || !fits || !readable(name))
            continue;
        size_t room =
            readable(name + MAX_NAME_BYTES) ? MAX_NAME_BYTES : PAGE_BYTES - name % PAGE_BYTES;
        return table_string((void *)name, strnlen((void *)name, room), 0);
    }
    return 0;
}

/* A new block holds no object yet, so look at the site's previous one if that is still alive.
 * The table is locked, which holds up its free. Two looks must agree: the bytes of a plain
 * buffer can be those of an object that was there before. */
void python_name_type(struct site *site) {
    if (!site->python_depth || !site->last_sample || site->type_tries >= TYPE_TRIES)
        return;
    const struct sample *sample = &table->samples[site->last_sample];
    if (!sample->address || &table->sites[sample->site] != site || !readable(sample->address))
        return;
    uint32_t name = store_type_name(sample);
    site->type_tries++;
    if (name && name == site->type_seen) {
        site->type_name = name;
        site->type_tries = TYPE_TRIES;
    }
    site->type_seen = name;
}
