/* The table's file: made when the first sample needs it, and backed with pages as it fills. */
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
    /* A process that has changed its user is let into the folder once the recorder sees that. */
    RETRY_NS = 100 * 1000 * 1000,
};

/* src/memwhy/probes/tracer/table.py relies on these. */
_Static_assert(offsetof(struct table, sites) == 1 << 18, "the arrays start at 256 KiB");
_Static_assert(sizeof(struct site) == 80 && sizeof(struct frame) == 24, "record sizes");
_Static_assert(sizeof(struct sample) == 48 && sizeof(struct event) == 40, "record sizes");
_Static_assert(sizeof(struct device) == 144 && offsetof(struct table, state.devices) == 832,
               "the devices follow the arguments");

#define EXTENT(member) {offsetof(struct table, member), sizeof table->member}

static const struct {
    size_t offset, bytes;
} EXTENTS[ARRAYS] = {
    [SITES] = EXTENT(sites),
    [STACKS] = EXTENT(stacks),
    [FRAMES] = EXTENT(frames),
    [STRINGS] = EXTENT(strings),
    [SMALL] = {offsetof(struct table, samples), sizeof table->samples / 2},
    [SPANS] = {offsetof(struct table, samples[POOL_SLOTS]), sizeof table->samples / 2},
    [MODULES] = EXTENT(modules),
    [MAPPINGS] = EXTENT(mappings),
};

bool table_has_holes;

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) & ~(unit - 1);
}

/* Going past `ulimit -f` would raise SIGXFSZ. */
static bool may_write_file(void) {
    return own_limit(RLIMIT_FSIZE) >= sizeof *table;
}

/* Touching a hole in a file on a full disk raises SIGBUS, so pages are allocated first. They
 * are touched at once, which makes `own_bytes` exactly what the table adds to the job's RSS.
 * Returns 0, or minus the error. */
static long back(struct table *mapped, int fd, size_t offset, size_t bytes) {
    struct statfs disk;
    long error = CALL(fstatfs, fd, &disk);
    if (!error && disk.f_blocks &&
        disk.f_bavail * (uint64_t)disk.f_bsize < SPARE_DISK_BYTES + bytes)
        error = -ENOSPC;
    if (error || (error = CALL(fallocate, fd, 0, offset, bytes)))
        return error;
    if (CALL(madvise, (char *)mapped + offset, bytes, MADV_POPULATE_WRITE)) /* before Linux 5.14 */
        for (size_t done = 0; done < bytes; done += PAGE_BYTES)
            __atomic_fetch_or((char *)mapped + offset + done, 0, __ATOMIC_RELAXED);
    mapped->header.own_bytes += bytes;
    return 0;
}

/* After mlockall, a new mapping is locked and filled whole. One that grows stays as it was. */
static long map_unlocked(int fd) {
    size_t bytes = LOAD(locks_new_mappings) ? PAGE_BYTES : sizeof *table;
    long start = CALL(mmap, NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start < 0 || bytes == sizeof *table)
        return start;
    CALL(munlock, start, bytes);
    long whole = CALL(mremap, start, bytes, sizeof *table, MREMAP_MAYMOVE);
    if (whole < 0)
        CALL(munmap, start, bytes);
    return whole;
}

/* Returns the address, or minus the error. */
static long map_new_file(int fd) {
    long error = may_write_file() ? CALL(ftruncate, fd, sizeof *table) : -EFBIG;
    long start = error ? error : map_unlocked(fd);
    if (start < 0)
        return start;
    /* Reading ahead, or dumping core, would fill the holes. */
    CALL(madvise, start, sizeof *table, MADV_RANDOM);
    CALL(madvise, start, sizeof *table, MADV_DONTDUMP);
    error = back((void *)start, fd, 0, round_up(offsetof(struct table, padding), PAGE_BYTES));
    if (error)
        CALL(munmap, start, sizeof *table);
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
        CALL(close, fd);
    if (start < 0) {
        CALL(unlinkat, AT_FDCWD, path, 0);
        event_send(EVENT_NO_TABLE, 0, -start, 0, "");
        return NULL;
    }
    struct table *mapped = (void *)start;
    struct state *state = &mapped->state;
    strcpy(state->path, path);
    for (enum array array = 0; array < ARRAYS; array++)
        state->room_bytes[array] = EXTENTS[array].bytes;
    state->frame_count = state->pool_count[0] = state->pool_count[1] = 1;
    state->string_bytes = sizeof(struct string);
    state->tuned_ns = now;
    mapped->header.site_count = 1;
    mapped->header.interval_bytes = sampler_first_interval();
    PUBLISH(mapped->header.magic, TABLE_MAGIC);
    return mapped;
}

bool table_reserve(enum array array, size_t bytes) {
    uint64_t *backed = &table->state.backed_bytes[array], room = table->state.room_bytes[array];
    if (bytes <= *backed)
        return true;
    if (bytes > room || !may_write_file())
        return false;
    size_t wanted = round_up(bytes + *backed / 2, PAGE_BYTES);
    if (wanted > room)
        wanted = room;
    int fd = open_file(table->state.path, O_RDWR);
    if (fd < 0)
        return false;
    bool grown = !back(table, fd, EXTENTS[array].offset + *backed, wanted - *backed);
    CALL(close, fd);
    if (grown)
        *backed = wanted;
    return grown;
}

/* How much of an array stays mapped. What follows is never read, even without the lock. */
static size_t kept_bytes(enum array array) {
    size_t bytes = round_up(table->state.backed_bytes[array], (size_t)getpagesize());
    return bytes ? bytes : (size_t)getpagesize();
}

void table_unmap_holes(void) {
    STORE(table_has_holes, true);
    for (enum array array = 0; array < ARRAYS; array++) {
        size_t kept = kept_bytes(array), room = table->state.room_bytes[array];
        if (kept < room)
            CALL(munmap, (char *)table + EXTENTS[array].offset + kept, room - kept);
    }
}

/* An array that finds another thread's new mapping in its way can grow no more. */
void table_map_holes(void) {
    bool is_whole = true;
    CALL(munlock, table, offsetof(struct table, sites));
    for (enum array array = 0; array < ARRAYS; array++) {
        char *start = (char *)table + EXTENTS[array].offset;
        uint64_t kept = kept_bytes(array), *room = &table->state.room_bytes[array];
        CALL(munlock, start, kept < *room ? kept : *room);
        if (kept < *room && CALL(mremap, start, kept, *room, 0) < 0)
            *room = kept;
        is_whole &= *room == EXTENTS[array].bytes;
    }
    STORE(table_has_holes, !is_whole);
}
