/* Creates the table's file when the first sample needs it, grows it, and guards it. */
#include "hooks/next.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    FIRST_CHUNK_BYTES = 8 << 10,
    /* The job may need this file system too, so the tracer never takes its last space. */
    SPARE_DISK_BYTES = 32 << 20,
    LOCK_SPINS = 200,
    LOCK_NAP_NS = 50 * 1000,
    /* A holder that a signal handler has parked or jumped out of must not hang the job. */
    LOCK_NAPS = 10000,
};

/* src/memwhy/probes/table.py relies on these. */
_Static_assert(offsetof(struct table, sites) == 1 << 18, "the arrays start at 256 KiB");
_Static_assert(sizeof(struct site) == 64 && sizeof(struct frame) == 24, "record sizes");
_Static_assert(sizeof(struct sample) == 32 && sizeof(struct event) == 40, "record sizes");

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

struct table *table;
char table_folder[384];
pid_t traced_pid;
static bool creation_tried;

void table_init(void) {
    static bool is_done;
    if (__atomic_exchange_n(&is_done, true, __ATOMIC_RELAXED))
        return;
    const char *folder = getenv("MEMWHY_TABLES");
    if (!on_exit || !folder || strlen(folder) >= sizeof table_folder ||
        bare_call(SYS_getuid, 0, 0, 0) != bare_call(SYS_geteuid, 0, 0, 0))
        return;
    strcpy(table_folder, folder);
    traced_pid = own_pid();
}

/* In a forked child: the samples are the parent's, and the child starts a table of its own. */
void table_leave_parent(void) {
    struct table *parents = table;
    /* If a signal handler forked in mid-sample, that sample must finish somewhere. */
    if (self.busy) {
        if (parents)
            syscall(SYS_mmap, parents, sizeof *table, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
        traced_pid = 0;
        return;
    }
    STORE(table, NULL);
    if (parents)
        bare_call(SYS_munmap, (long)parents, sizeof *table, 0);
    creation_tried = false;
    traced_pid = own_pid();
}

char *append_number(char *end, uint64_t number) {
    if (number > 9)
        end = append_number(end, number / 10);
    *end++ = (char)('0' + number % 10);
    *end = 0;
    return end;
}

/* Touching a hole in a file on a full disk raises SIGBUS, so pages are allocated first. They
 * are touched at once, which makes `own_bytes` exactly what the table adds to the job's RSS. */
static bool back(struct table *mapped, int fd, size_t offset, size_t bytes) {
    struct statfs disk;
    if (syscall(SYS_fstatfs, fd, &disk))
        return false;
    if (disk.f_blocks && disk.f_bavail * (uint64_t)disk.f_bsize < SPARE_DISK_BYTES + bytes) {
        errno = ENOSPC;
        return false;
    }
    if (syscall(SYS_fallocate, fd, 0, offset, bytes))
        return false;
    for (size_t done = 0; done < bytes; done += PAGE_BYTES)
        __atomic_fetch_or((char *)mapped + offset + done, 0, __ATOMIC_RELAXED);
    mapped->header.own_bytes += bytes;
    return true;
}

static size_t whole_pages(size_t bytes) {
    return (bytes + PAGE_BYTES - 1) & ~(size_t)(PAGE_BYTES - 1);
}

static struct table *map_new_file(int fd) {
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur < sizeof *table) {
        errno = EFBIG; /* going on would raise SIGXFSZ */
        return NULL;
    }
    if (syscall(SYS_ftruncate, fd, sizeof *table))
        return NULL;
    struct table *mapped =
        (void *)syscall(SYS_mmap, NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    /* Reading ahead, or dumping core, would fill the holes. */
    syscall(SYS_madvise, mapped, sizeof *table, MADV_RANDOM);
    syscall(SYS_madvise, mapped, sizeof *table, MADV_DONTDUMP);
    if (back(mapped, fd, 0, whole_pages(offsetof(struct table, padding))))
        return mapped;
    int cause = errno;
    syscall(SYS_munmap, mapped, sizeof *table);
    errno = cause;
    return NULL;
}

static void create(void) {
    char path[sizeof table->state.path];
    uint64_t now = monotonic_ns();
    char *end = append_number(stpcpy(stpcpy(path, table_folder), "/"), (uint64_t)traced_pid);
    append_number(stpcpy(end, "."), now);
    int fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    struct table *mapped = fd < 0 ? NULL : map_new_file(fd);
    int cause = errno;
    if (fd >= 0)
        syscall(SYS_close, fd);
    if (!mapped) {
        syscall(SYS_unlinkat, AT_FDCWD, path, 0);
        event_send(EVENT_NO_TABLE, traced_pid, cause, 0, "");
        return;
    }
    struct state *state = &mapped->state;
    strcpy(state->path, path);
    state->frame_count = state->pool_count[0] = state->pool_count[1] = 1;
    state->string_bytes = sizeof(struct string);
    state->tuned_ns = now;
    mapped->header.site_count = 1;
    mapped->header.interval_bytes = sampler_first_interval();
    PUBLISH(mapped->header.magic, TABLE_MAGIC);
    PUBLISH(table, mapped);
    if (table_lock()) {
        free_heap_init();
        refusals_watch_small();
        table_unlock();
    }
}

bool table_reserve(enum array array, size_t bytes) {
    uint64_t *backed = &table->state.backed_bytes[array];
    if (bytes <= *backed)
        return true;
    if (bytes > EXTENTS[array].bytes)
        return false;
    size_t wanted = whole_pages(bytes + *backed / 4 + FIRST_CHUNK_BYTES);
    if (wanted > EXTENTS[array].bytes)
        wanted = EXTENTS[array].bytes;
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur < sizeof *table)
        return false;
    int fd = (int)syscall(SYS_openat, AT_FDCWD, table->state.path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool grown = back(table, fd, EXTENTS[array].offset + *backed, wanted - *backed);
    syscall(SYS_close, fd);
    if (grown)
        *backed = wanted;
    return grown;
}

bool tracer_enter(bool create_table) {
    if (self.busy || !traced_pid || (!table && (!create_table || LOAD(creation_tried))))
        return false;
    /* A child of vfork or of a raw clone still sees its parent's table. */
    if (own_pid() != traced_pid)
        return false;
    self.busy = true;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    self.saved_errno = errno;
    if (!table && !__atomic_exchange_n(&creation_tried, true, __ATOMIC_ACQ_REL))
        create();
    if (__atomic_load_n(&table, __ATOMIC_ACQUIRE))
        return true;
    tracer_leave();
    return false;
}

void tracer_leave(void) {
    errno = self.saved_errno;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    self.busy = false;
}

static bool try_lock(void) {
    uint32_t *lock = &table->state.lock;
    return !LOAD(*lock) && !__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE);
}

static NOINLINE bool wait_for_lock(void) {
    for (int tries = 0; tries < LOCK_SPINS + LOCK_NAPS && !LOAD(table->state.stuck); tries++) {
        if (tries >= LOCK_SPINS)
            syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = LOCK_NAP_NS}, NULL);
#ifdef __x86_64__
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");
#endif
        if (try_lock())
            return true;
    }
    STORE(table->state.stuck, 1);
    __atomic_fetch_add(&table->header.lost_samples, 1, __ATOMIC_RELAXED);
    return false;
}

bool table_lock(void) {
    if (!self.lock_depth && !try_lock() && !wait_for_lock())
        return false;
    self.lock_depth++;
    return true;
}

void table_unlock(void) {
    if (--self.lock_depth)
        return;
    STORE(table->state.stuck, 0);
    PUBLISH(table->state.lock, 0);
}

uint32_t table_string(const void *text, size_t bytes, unsigned char_bytes) {
    if (bytes > PAGE_BYTES)
        bytes = PAGE_BYTES;
    uint64_t hash = bytes;
    for (size_t done = 0; done < bytes; done += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)text + done, bytes - done < 8 ? bytes - done : 8);
        hash = hash_mix(hash, word);
    }
    uint32_t *memo = table->state.string_memo;
    size_t slot = hash % MEMO_SLOTS;
    for (int probes = 0; probes < 8 && memo[slot]; probes++, slot = (slot + 1) % MEMO_SLOTS) {
        const struct string *known = (void *)&table->strings[memo[slot]];
        if (known->bytes == bytes && known->char_bytes == char_bytes &&
            !memcmp(known->text, text, bytes))
            return memo[slot];
    }
    uint32_t offset = table->state.string_bytes;
    size_t end = (offset + sizeof(struct string) + bytes + 3) & ~(size_t)3;
    if (!table_reserve(STRINGS, end)) {
        table->header.lost_samples++;
        return 0;
    }
    struct string *string = (void *)&table->strings[offset];
    string->bytes = (uint16_t)bytes;
    string->char_bytes = (uint16_t)char_bytes;
    memcpy(string->text, text, bytes);
    table->state.string_bytes = (uint32_t)end;
    return memo[slot] = offset;
}

/* The kernel copies the signal set in before it looks at the invalid `how`, so the error tells
 * whether the address can be read. No seccomp profile forbids this call. */
bool readable(uintptr_t address) {
    address &= ~(uintptr_t)7;
    return address >= PAGE_BYTES && syscall(SYS_rt_sigprocmask, ~0, address, NULL, 8) &&
           errno != EFAULT;
}
