/* Anonymous and shared mappings. Allocators that a library bundles show only as these. */
#include "hooks/lookup.h"

#include <errno.h>
#include <stdarg.h>

/* Python's arenas: up to 3.9, since then, and in a build `--with-pymalloc-hugepages`. */
enum { OLD_ARENA_BYTES = 256 << 10, ARENA_BYTES = 1 << 20, HUGE_ARENA_BYTES = 2 << 20 };

static size_t whole_pages(size_t size) {
    size_t page = (size_t)getpagesize();
    return (size + page - 1) & ~(page - 1);
}

static enum site_kind classify(int protection, int flags, uintptr_t caller) {
    if ((flags & MAP_TYPE) != MAP_PRIVATE)
        return SITE_SHARED;
    if (malloc_holds(caller))
        return SITE_POOL;
    bool reserves = protection == PROT_NONE || flags & (MAP_NORESERVE | MAP_FIXED);
    return reserves ? SITE_RESERVATION : SITE_MAPPING;
}

static uintptr_t no_arena_caller;

/* Finding the caller's library is also how a libpython that dlopen brought in is noticed. */
static void look_for_python(uintptr_t caller) {
    if (!python_holds(caller) && table_lock()) {
        module_find(caller);
        table_unlock();
    }
}

static bool is_python_heap(uintptr_t caller, size_t size, int flags) {
    if (size < HUGE_ARENA_BYTES || (flags & MAP_TYPE) != MAP_PRIVATE)
        return false;
    look_for_python(caller);
    return python_is_heap(caller, size);
}

static bool is_python_arena(uintptr_t caller) {
    look_for_python(caller);
    bool is_arena = python_is_arena(caller);
    if (!is_arena)
        STORE(no_arena_caller, caller);
    return is_arena;
}

static void note_mapping(void *address, size_t size, int protection, int flags, uintptr_t caller) {
    bool may_be_arena =
        (size == ARENA_BYTES || size == OLD_ARENA_BYTES || size == HUGE_ARENA_BYTES) &&
        (flags & ~MAP_HUGETLB) == (MAP_PRIVATE | MAP_ANONYMOUS) && caller != LOAD(no_arena_caller);
    double chance =
        countdown_ends(&self.countdown, size) ? sampler_restart(&self.countdown, size) : 0;
    if (!(may_be_arena || (chance && sampler_is_wanted(size, chance))) || !tracer_enter(true))
        return;
    if ((may_be_arena && is_python_arena(caller)) || is_python_heap(caller, size, flags))
        samples_add(SITE_PYMALLOC, address, size, 1);
    else if (chance)
        samples_add(classify(protection, flags, caller), address, size, chance);
    tracer_leave();
}

EXPORT void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    /* An allocator may map memory while dlsym is still looking for the real function. */
    if (unlikely(next.resolving))
        return (void *)as_libc_result(BARE(mmap, hint, size, protection, flags, fd, offset));
    /* What it replaces must be measured while it is there. */
    if (flags & MAP_FIXED && (uintptr_t)hint % PAGE_BYTES == 0)
        samples_remove_range(hint, whole_pages(size));
    void *address = NEXT(mmap)(hint, size, protection, flags, fd, offset);
    if (address == MAP_FAILED) {
        /* Programs try for huge pages and for given addresses, and expect a refusal. */
        if (errno == ENOMEM && !(flags & (MAP_HUGETLB | MAP_FIXED_NOREPLACE)))
            refusal_note(size);
        return address;
    }
    size = whole_pages(size);
    if (flags & MAP_ANONYMOUS || ((flags & MAP_TYPE) != MAP_PRIVATE && protection & PROT_WRITE))
        note_mapping(address, size, protection, flags, CALLER);
    return address;
}

LARGE_FILE_ALIAS(mmap);

/* The samples go first: once the range is free, another thread may map it again. */
EXPORT int munmap(void *address, size_t size) {
    if (unlikely(next.resolving))
        return (int)as_libc_result(BARE(munmap, address, size));
    if ((uintptr_t)address % PAGE_BYTES == 0)
        samples_remove_range(address, whole_pages(size));
    return NEXT(munmap)(address, size);
}

/* This is how the allocators that libraries bundle give memory back. */
EXPORT int madvise(void *address, size_t size, int advice) {
    if (unlikely(next.resolving))
        return (int)as_libc_result(BARE(madvise, address, size, advice));
    if (advice == MADV_DONTNEED || advice == MADV_FREE)
        samples_note_drop(address, size);
    return NEXT(madvise)(address, size, advice);
}

EXPORT void *mremap(void *old, size_t old_size, size_t size, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    void *target = flags & ~MREMAP_MAYMOVE ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    enum site_kind kind = samples_remove_range(old, whole_pages(old_size));
    void *address = NEXT(mremap)(old, old_size, size, flags, target);
    int type = kind == SITE_SHARED ? MAP_SHARED : MAP_PRIVATE;
    /* A mapping that had no sample may be of a file. That is harmless: of a private mapping,
     * the recorder counts only the anonymous pages. */
    if (address != MAP_FAILED) {
        note_mapping(address, whole_pages(size), PROT_WRITE, type, CALLER);
    } else {
        if (errno == ENOMEM && flags & MREMAP_MAYMOVE)
            refusal_note(size);
        if (kind != SITE_BLOCK)
            note_mapping(old, whole_pages(old_size), PROT_WRITE, type, CALLER);
    }
    return address;
}

/* dlopen depends on who calls it, so it is left alone. dlclose does not. */
EXPORT int dlclose(void *handle) {
    int result = NEXT(dlclose)(handle);
    lookups_forget();
    if (traced_pid && calls_begin()) {
        python_note_unload();
        calls_end();
    }
    if (tracer_enter(false)) {
        if (table_lock()) {
            modules_note_unload();
            table_unlock();
        }
        tracer_leave();
    }
    return result;
}
