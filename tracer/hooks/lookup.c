/* Finds the real function behind a hook, even if its library was loaded with RTLD_LOCAL, as Python
 * loads extensions. RTLD_NEXT does not search such libraries.
 *
 * This uses the dynamic loader, so no malloc hook may call it. lookup.h has the contracts. */
#include "hooks/lookup.h"

#include <errno.h>
#include <string.h>

enum { CACHE_SLOTS = 256 };

/* A cached value is a function's address, with `is_from_caller_library` in this bit. */
static const uintptr_t FROM_CALLER_LIBRARY_BIT = 1ULL << 63;

/* A direct-mapped cache that takes no lock, allocated on first use. `check` is the key XOR the
 * value, so that a torn entry never matches. */
static struct cache_entry {
    uintptr_t check, value;
} *cache;

/* Return `target` as dlsym finds it in `handle`, or NULL if it finds none or the tracer's hook. */
static void *symbol_in_handle(void *handle, const struct lookup_target *target) {
    void *function = target->version && dlvsym ? dlvsym(handle, target->name, target->version)
                                               : dlsym(handle, target->name);
    return is_tracer_code((uintptr_t)function) ? NULL : function;
}

/* Return `target` from the loaded file `library` or its dependencies, or NULL. Nothing is
 * loaded. */
static void *symbol_in_library(const char *library, const struct lookup_target *target) {
    void *handle = library && *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *function = handle ? symbol_in_handle(handle, target) : NULL;
    if (handle)
        NEXT(dlclose)(handle);
    return function;
}

/* Return the path of the loaded file that contains `address`, or "". */
static const char *library_containing(uintptr_t address) {
    Dl_info info;
    return dladdr((void *)address, &info) && info.dli_fname ? info.dli_fname : "";
}

void *lookup_function(const struct lookup_target *target, uintptr_t caller) {
    void *function = symbol_in_handle(RTLD_NEXT, target);
    if (!function)
        function = symbol_in_library(library_containing(caller), target);
    /* After a tail call, the return address is in a library that may not link to the target. */
    struct link_map *map = NULL;
    if (!function)
        dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &map);
    for (; map && !function; map = map->l_next)
        if (strstr(map->l_name, target->library))
            function = symbol_in_library(map->l_name, target);
    dlerror();
    return function;
}

/* Return the slot for `key`, or NULL if the cache has not been allocated. */
static struct cache_entry *cache_slot(uintptr_t key) {
    struct cache_entry *entries = __atomic_load_n(&cache, __ATOMIC_ACQUIRE);
    return entries ? &entries[hash_mix(key, 0) % CACHE_SLOTS] : NULL;
}

/* Handle a cache miss: look `target` up for `caller`, store the value under `key`, and return
 * it. */
static COLD uintptr_t look_up_and_cache(const struct lookup_target *target, uintptr_t caller,
                                        uintptr_t key) {
    int saved_errno = errno;
    uintptr_t value = (uintptr_t)lookup_function(target, caller);
    if (target->caller_library && strstr(library_containing(caller), target->caller_library))
        value |= FROM_CALLER_LIBRARY_BIT;
    struct cache_entry *expected = NULL;
    struct cache_entry *allocated =
        LOAD(cache) ? NULL : NEXT(calloc)(CACHE_SLOTS, sizeof *allocated);
    if (allocated && !__atomic_compare_exchange_n(&cache, &expected, allocated, false,
                                                  __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        next.free(allocated);
    struct cache_entry *entry = cache_slot(key);
    if (entry) {
        STORE(entry->value, value);
        STORE(entry->check, key ^ value);
    }
    errno = saved_errno;
    return value;
}

struct lookup_result lookup_cached(const struct lookup_target *target, uintptr_t caller) {
    uintptr_t key = hash_mix((uintptr_t)target->name << 16, caller) | 1;
    struct cache_entry *entry = cache_slot(key);
    uintptr_t value = entry ? LOAD(entry->value) : 0;
    if (unlikely(!entry || (LOAD(entry->check) ^ value) != key))
        value = look_up_and_cache(target, caller, key);
    return (struct lookup_result){(void *)(value & ~FROM_CALLER_LIBRARY_BIT),
                                  value & FROM_CALLER_LIBRARY_BIT};
}

void lookup_clear_cache(void) {
    struct cache_entry *entries = __atomic_load_n(&cache, __ATOMIC_ACQUIRE);
    for (int slot = 0; entries && slot < CACHE_SLOTS; slot++)
        STORE(entries[slot].check, 0);
}
