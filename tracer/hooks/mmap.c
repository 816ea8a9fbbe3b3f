/* Hooks that sample anonymous and shared mappings, and follow their release. An allocator that a
 * library bundles is visible only through these. Python's arenas are recognised here too, and the
 * hook on dlclose drops what the tracer knew of an unmapped library. */
#include "hooks/lookup.h"

#include <errno.h>
#include <stdarg.h>

/* The size of a pymalloc arena: up to Python 3.9, since then, and `--with-pymalloc-hugepages`. */
enum { OLD_ARENA_BYTES = 256 << 10, ARENA_BYTES = 1 << 20, HUGE_ARENA_BYTES = 2 << 20 };

static size_t round_to_pages(size_t size) {
    size_t page = (size_t)getpagesize();
    return (size + page - 1) & ~(page - 1);
}

/* Return the kind of site for a mapping that the code at `caller` made with these arguments. */
static enum site_kind mapping_kind(int protection, int flags, uintptr_t caller) {
    if ((flags & MAP_TYPE) != MAP_PRIVATE)
        return SITE_SHARED;
    if (is_foreign_malloc_code(caller))
        return SITE_POOL;
    bool reserves = protection == PROT_NONE || flags & (MAP_NORESERVE | MAP_FIXED);
    return reserves ? SITE_RESERVATION : SITE_MAPPING;
}

/* The last caller whose arena-sized mapping was not Python's. Its next ones skip the check. */
static uintptr_t last_non_arena_caller;

/* Look up the library that contains `caller`, which detects a libpython that dlopen brought in.
 * Needs tracer_enter, as do the next two functions. */
static void detect_python(uintptr_t caller) {
    if (!is_python_code(caller) && table_lock()) {
        module_find(caller);
        table_unlock();
    }
}

/* Return whether this mapping is a segment of a free-threaded Python's mimalloc. */
static bool is_python_heap(uintptr_t caller, size_t size, int flags) {
    if (size < HUGE_ARENA_BYTES || (flags & MAP_TYPE) != MAP_PRIVATE)
        return false;
    detect_python(caller);
    return python_is_heap(caller, size);
}

/* Return whether an arena-sized mapping by `caller` is pymalloc's. */
static bool is_python_arena(uintptr_t caller) {
    detect_python(caller);
    bool is_arena = python_is_arena(caller);
    if (!is_arena)
        STORE(last_non_arena_caller, caller);
    return is_arena;
}

/* Charge a new mapping of `size` bytes, in whole pages, to the countdown, and sample it if that
 * ends. `protection` and `flags` are mmap's. Every pymalloc arena is recorded, sampled or not. */
static void note_mapping(void *address, size_t size, int protection, int flags, uintptr_t caller) {
    bool may_be_arena =
        (size == ARENA_BYTES || size == OLD_ARENA_BYTES || size == HUGE_ARENA_BYTES) &&
        (flags & ~MAP_HUGETLB) == (MAP_PRIVATE | MAP_ANONYMOUS) &&
        caller != LOAD(last_non_arena_caller);
    double chance =
        countdown_ends(&self.countdown, size) ? sampler_restart(&self.countdown, size) : 0;
    if (!(may_be_arena || (chance && sampler_should_record(size, chance))) || !tracer_enter(true))
        return;
    if ((may_be_arena && is_python_arena(caller)) || is_python_heap(caller, size, flags))
        samples_add(SITE_PYMALLOC, address, size, 1);
    else if (chance)
        samples_add(mapping_kind(protection, flags, caller), address, size, chance);
    tracer_leave();
}

EXPORT void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    /* An allocator may map memory while dlsym is still looking for the real function. */
    if (unlikely(next.resolving))
        return (void *)as_libc_result(RAW_SYSCALL(mmap, hint, size, protection, flags, fd, offset));
    /* The mappings that MAP_FIXED replaces must be measured while they still exist. */
    if (flags & MAP_FIXED && (uintptr_t)hint % PAGE_BYTES == 0)
        samples_remove_range(hint, round_to_pages(size));
    void *address = NEXT(mmap)(hint, size, protection, flags, fd, offset);
    if (address == MAP_FAILED) {
        /* Programs probe for huge pages and for given addresses, and expect that to fail. */
        if (errno == ENOMEM && !(flags & (MAP_HUGETLB | MAP_FIXED_NOREPLACE)))
            refusal_note(size);
        return address;
    }
    size = round_to_pages(size);
    if (flags & MAP_ANONYMOUS || ((flags & MAP_TYPE) != MAP_PRIVATE && protection & PROT_WRITE))
        note_mapping(address, size, protection, flags, CALLER);
    return address;
}

LARGE_FILE_ALIAS(mmap);

/* The samples are removed first: once the range is free, another thread may map it again. */
EXPORT int munmap(void *address, size_t size) {
    if (unlikely(next.resolving))
        return (int)as_libc_result(RAW_SYSCALL(munmap, address, size));
    if ((uintptr_t)address % PAGE_BYTES == 0)
        samples_remove_range(address, round_to_pages(size));
    return NEXT(munmap)(address, size);
}

/* The allocators that libraries bundle give memory back with madvise. */
EXPORT int madvise(void *address, size_t size, int advice) {
    if (unlikely(next.resolving))
        return (int)as_libc_result(RAW_SYSCALL(madvise, address, size, advice));
    if (advice == MADV_DONTNEED || advice == MADV_FREE)
        samples_note_drop(address, size);
    return NEXT(madvise)(address, size, advice);
}

/* A remap counts as an unmap and a new mapping. If it fails, the old range is counted again. */
EXPORT void *mremap(void *old, size_t old_size, size_t size, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    void *target = flags & ~MREMAP_MAYMOVE ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    enum site_kind kind = samples_remove_range(old, round_to_pages(old_size));
    void *address = NEXT(mremap)(old, old_size, size, flags, target);
    int type = kind == SITE_SHARED ? MAP_SHARED : MAP_PRIVATE;
    /* A mapping that had no sample may be of a file. That is harmless: of a private mapping,
     * the recorder counts only the anonymous pages. */
    if (address != MAP_FAILED) {
        note_mapping(address, round_to_pages(size), PROT_WRITE, type, CALLER);
    } else {
        if (errno == ENOMEM && flags & MREMAP_MAYMOVE)
            refusal_note(size);
        if (kind != SITE_BLOCK)
            note_mapping(old, round_to_pages(old_size), PROT_WRITE, type, CALLER);
    }
    return address;
}

/* Drop what is cached about an unloaded library. dlopen has no hook, because its behaviour depends
 * on which library calls it. That of dlclose does not. */
EXPORT int dlclose(void *handle) {
    int result = NEXT(dlclose)(handle);
    lookup_clear_cache();
    if (traced_pid && syscalls_begin()) {
        python_note_unload();
        syscalls_end();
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
