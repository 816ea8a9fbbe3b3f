/* Creates and grows the file behind the table of samples (see table.h).
 *
 * The file is made when the first sample needs it, and is named PID.TIME in the folder that
 * MEMWHY_TABLES gives. It is mapped whole but starts sparse: each array gets pages as it fills. */
#include "hooks/next.h"

#include <errno.h>
#include <string.h>
#include <sys/statfs.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum {
    /* The job may need this file system too, so the tracer never takes its last space. */
    SPARE_DISK_BYTES = 32 << 20,
    /* The wait after EACCES. A process that has changed its user is let into the folder once the
     * recorder has seen the change. */
    RETRY_NS = 100 * 1000 * 1000,
};

/* src/memwhy/probes/tracer/table.py relies on these. */
_Static_assert(offsetof(struct table, sites) == 1 << 18, "the arrays start at 256 KiB");
_Static_assert(sizeof(struct site) == 80 && sizeof(struct frame) == 24, "record sizes");
_Static_assert(sizeof(struct sample) == 48 && sizeof(struct event) == 40, "record sizes");
_Static_assert(sizeof(struct device) == 144 && offsetof(struct table, state.devices) == 832,
               "the devices follow the arguments");

#define EXTENT(member) {offsetof(struct table, member), sizeof table->member}

/* Where each array lies in the file. */
static const struct {
    size_t offset, bytes;
} EXTENTS[ARRAY_COUNT] = {
    [SITES] = EXTENT(sites),
    [STACKS] = EXTENT(stacks),
    [FRAMES] = EXTENT(frames),
    [STRINGS] = EXTENT(strings),
    [SMALL_SAMPLES] = {offsetof(struct table, samples), sizeof table->samples / 2},
    [SPANS] = {offsetof(struct table, samples[POOL_SLOTS]), sizeof table->samples / 2},
    [MODULES] = EXTENT(modules),
    [MAPPINGS] = EXTENT(mappings),
};

bool table_has_holes;

/* `unit` must be a power of two. */
static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) & ~(unit - 1);
}

/* Return whether `ulimit -f` allows a file of the table's size. Exceeding it raises SIGXFSZ. */
static bool may_write_file(void) {
    return own_limit(RLIMIT_FSIZE) >= sizeof *table;
}

/* Allocate and fault in `bytes` at `offset` in the file `fd`, which is mapped at `mapped`. Returns
 * 0, or -errno.
 *
 * Touching a hole in a file on a full disk raises SIGBUS, so the pages are allocated first. They
 * are touched at once, which makes `own_bytes` exactly what the table adds to the job's RSS. */
static long allocate_pages(struct table *mapped, int fd, size_t offset, size_t bytes) {
    struct statfs disk;
    long error = SYSCALL(fstatfs, fd, &disk);
    if (!error && disk.f_blocks &&
        disk.f_bavail * (uint64_t)disk.f_bsize < SPARE_DISK_BYTES + bytes)
        error = -ENOSPC;
    if (error || (error = SYSCALL(fallocate, fd, 0, offset, bytes)))
        return error;
    if (SYSCALL(madvise, (char *)mapped + offset, bytes,
                MADV_POPULATE_WRITE)) /* before Linux 5.14 */
        for (size_t done = 0; done < bytes; done += PAGE_BYTES)
            __atomic_fetch_or((char *)mapped + offset + done, 0, __ATOMIC_RELAXED);
    mapped->header.own_bytes += bytes;
    return 0;
}

/* Map the whole file `fd` without locking it in memory. Returns the address, or -errno.
 *
 * After mlockall(MCL_FUTURE), a new mapping is locked and populated whole. A mapping that grows
 * keeps its flags, so in that case one page is mapped, unlocked and then extended. */
static long map_unlocked(int fd) {
    size_t bytes = LOAD(locks_new_mappings) ? PAGE_BYTES : sizeof *table;
    long start = SYSCALL(mmap, NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start < 0 || bytes == sizeof *table)
        return start;
    SYSCALL(munlock, start, bytes);
    long whole = SYSCALL(mremap, start, bytes, sizeof *table, MREMAP_MAYMOVE);
    if (whole < 0)
        SYSCALL(munmap, start, bytes);
    return whole;
}

/* Size and map the empty file `fd`, with pages for the header and the state. Returns the address,
 * or -errno. */
static long map_new_file(int fd) {
    long error = may_write_file() ? SYSCALL(ftruncate, fd, sizeof *table) : -EFBIG;
    long start = error ? error : map_unlocked(fd);
    if (start < 0)
        return start;
    /* Reading ahead, or dumping core, would fill the holes. */
    SYSCALL(madvise, start, sizeof *table, MADV_RANDOM);
    SYSCALL(madvise, start, sizeof *table, MADV_DONTDUMP);
    error =
        allocate_pages((void *)start, fd, 0, round_up(offsetof(struct table, padding), PAGE_BYTES));
    if (error)
        SYSCALL(munmap, start, sizeof *table);
    return error ? error : start;
}

struct table *table_create(bool *may_retry) {
    static uint64_t retry_ns;
    char path[sizeof table->state.path];
    uint64_t now = monotonic_ns();
    if ((*may_retry = now < retry_ns))
        return NULL;
    char *end = append_number(stpcpy(stpcpy(path, table_folder), "/"), (uint64_t)traced_pid);
    append_number(stpcpy(end, "."), now);
    int fd = open_file(path, O_RDWR | O_CREAT | O_EXCL);
    if ((*may_retry = fd == -EACCES)) {
        retry_ns = now + RETRY_NS;
        return NULL;
    }
    long start = fd < 0 ? fd : map_new_file(fd);
    if (fd >= 0)
        SYSCALL(close, fd);
    if (start < 0) {
        SYSCALL(unlinkat, AT_FDCWD, path, 0);
        event_send(EVENT_NO_TABLE, 0, -start, 0, "");
        return NULL;
    }
    struct table *mapped = (void *)start;
    struct tracer_state *state = &mapped->state;
    strcpy(state->path, path);
    for (enum array array = 0; array < ARRAY_COUNT; array++)
        state->capacity_bytes[array] = EXTENTS[array].bytes;
    state->frame_count = state->pool_count[0] = state->pool_count[1] = 1;
    state->string_bytes = sizeof(struct string);
    state->tuned_ns = now;
    mapped->header.site_count = 1;
    mapped->header.interval_bytes = sampler_first_interval();
    PUBLISH(mapped->header.magic, TABLE_MAGIC);
    return mapped;
}

bool table_reserve(enum array array, size_t bytes) {
    uint64_t *backed = &table->state.backed_bytes[array],
             capacity = table->state.capacity_bytes[array];
    if (bytes <= *backed)
        return true;
    if (bytes > capacity || !may_write_file())
        return false;
    size_t wanted = round_up(bytes + *backed / 2, PAGE_BYTES);
    if (wanted > capacity)
        wanted = capacity;
    int fd = open_file(table->state.path, O_RDWR);
    if (fd < 0)
        return false;
    bool grown = !allocate_pages(table, fd, EXTENTS[array].offset + *backed, wanted - *backed);
    SYSCALL(close, fd);
    if (grown)
        *backed = wanted;
    return grown;
}

/* Return how much of `array` stays mapped during mlockall: its allocated pages, and at least one,
 * so that mremap can extend it again. Nothing reads beyond that, even without the lock. */
static size_t mapped_prefix_bytes(enum array array) {
    size_t bytes = round_up(table->state.backed_bytes[array], (size_t)getpagesize());
    return bytes ? bytes : (size_t)getpagesize();
}

void table_unmap_holes(void) {
    STORE(table_has_holes, true);
    for (enum array array = 0; array < ARRAY_COUNT; array++) {
        size_t kept = mapped_prefix_bytes(array), capacity = table->state.capacity_bytes[array];
        if (kept < capacity)
            SYSCALL(munmap, (char *)table + EXTENTS[array].offset + kept, capacity - kept);
    }
}

/* If another thread has meanwhile mapped something in an array's way, that array's capacity is cut
 * to what it already has. */
void table_map_holes(void) {
    bool is_whole = true;
    SYSCALL(munlock, table, offsetof(struct table, sites));
    for (enum array array = 0; array < ARRAY_COUNT; array++) {
        char *start = (char *)table + EXTENTS[array].offset;
        uint64_t kept = mapped_prefix_bytes(array), *capacity = &table->state.capacity_bytes[array];
        SYSCALL(munlock, start, kept < *capacity ? kept : *capacity);
        if (kept < *capacity && SYSCALL(mremap, start, kept, *capacity, 0) < 0)
            *capacity = kept;
        is_whole &= *capacity == EXTENTS[array].bytes;
    }
    STORE(table_has_holes, !is_whole);
}
