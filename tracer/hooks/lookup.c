/* Finds the function behind a hook when its library was loaded with RTLD_LOCAL, as Python loads
 * extensions. RTLD_NEXT does not look there. This uses the loader, so no malloc hook may call it.
 */
#include "hooks/lookup.h"

#include <errno.h>
#include <string.h>

enum { CACHE_SLOTS = 256 };

static const uintptr_t IS_FROM_LIBRARY = 1ULL << 63;

/* `check` is the key XOR the value, so that a torn entry never matches. */
static struct entry {
    uintptr_t check, value;
} *cache;

static void *symbol_in(void *handle, const struct target *target) {
    void *function = target->version && dlvsym ? dlvsym(handle, target->name, target->version)
                                               : dlsym(handle, target->name);
    return is_tracer_code((uintptr_t)function) ? NULL : function;
}

static void *symbol_seen_from(const char *library, const struct target *target) {
    void *handle = library && *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *function = handle ? symbol_in(handle, target) : NULL;
    if (handle)
        NEXT(dlclose)(handle);
    return function;
}

static const char *library_at(uintptr_t address) {
    Dl_info info;
    return dladdr((void *)address, &info) && info.dli_fname ? info.dli_fname : "";
}

void *lookup_function(const struct target *target, uintptr_t caller) {
    void *function = symbol_in(RTLD_NEXT, target);
    if (!function)
        function = symbol_seen_from(library_at(caller), target);
    /* After a tail call, the return address is in a library that may not link to the target. */
    struct link_map *map = NULL;
    if (!function)
        dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &map);
    for (; map && !function; map = map->l_next)
        if (strstr(map->l_name, target->library))
            function = symbol_seen_from(map->l_name, target);
    dlerror();
    return function;
}

static struct entry *entry_for(uintptr_t key) {
    struct entry *entries = __atomic_load_n(&cache, __ATOMIC_ACQUIRE);
    return entries ? &entries[hash_mix(key, 0) % CACHE_SLOTS] : NULL;
}

static COLD uintptr_t look_up_and_keep(const struct target *target, uintptr_t caller,
                                       uintptr_t key) {
    int saved_errno = errno;
    uintptr_t value = (uintptr_t)lookup_function(target, caller);
    if (target->caller_library && strstr(library_at(caller), target->caller_library))
        value |= IS_FROM_LIBRARY;
    struct entry *none = NULL, *made = LOAD(cache) ? NULL : NEXT(calloc)(CACHE_SLOTS, sizeof *made);
    if (made && !__atomic_compare_exchange_n(&cache, &none, made, false, __ATOMIC_RELEASE,
                                             __ATOMIC_RELAXED))
        next.free(made);
    struct entry *entry = entry_for(key);
    if (entry) {
        STORE(entry->value, value);
        STORE(entry->check, key ^ value);
    }
    errno = saved_errno;
    return value;
}

struct found lookup_cached(const struct target *target, uintptr_t caller) {
    uintptr_t key = hash_mix((uintptr_t)target->name << 16, caller) | 1;
    struct entry *entry = entry_for(key);
    uintptr_t value = entry ? LOAD(entry->value) : 0;
    if (unlikely(!entry || (LOAD(entry->check) ^ value) != key))
        value = look_up_and_keep(target, caller, key);
    return (struct found){(void *)(value & ~IS_FROM_LIBRARY), value & IS_FROM_LIBRARY};
}

void lookups_forget(void) {
    struct entry *entries = __atomic_load_n(&cache, __ATOMIC_ACQUIRE);
    for (int slot = 0; entries && slot < CACHE_SLOTS; slot++)
        STORE(entries[slot].check, 0);
}
