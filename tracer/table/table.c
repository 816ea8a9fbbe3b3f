/* Controls access to the table, the shared file that holds this process's samples.
 *
 * A hook enters the tracer (which stops recursion, saves errno and creates the table on first use)
 * and then takes the table's spin lock. This file also interns strings, and has the small helpers
 * that stand in for libc inside malloc. tracer.h has the contracts. */
#include "hooks/next.h"

#include <errno.h>
#include <string.h>
#include <time.h>

enum {
    /* A waiter spins this many times before it starts to sleep. */
    LOCK_SPINS = 200,
    LOCK_SLEEP_NS = 50 * 1000,
    /* The wait is bounded, since a signal handler may have parked the lock's holder or jumped out
     * of it, and that must not hang the job. */
    LOCK_SLEEPS = 10000,
    /* These take about as long as a sleep, and replace it where system calls are not allowed. */
    SPINS_PER_SLEEP = 2000,
};

struct table *table;
char table_folder[MAX_FOLDER_BYTES];
pid_t traced_pid;
static bool creation_tried;
static char arguments[sizeof table->state.arguments];
/* True in the process that made the table, on a page that the kernel clears in any fork. */
static bool *is_owner;

void table_reset_after_fork(void) {
    struct table *parent_table = table;
    bool may_syscall = syscalls_begin(), may_unmap = parent_table && !table_has_holes;
    traced_pid = may_syscall && !self.busy ? own_pid() : 0;
    /* If a signal handler forked in the middle of a sample, the interrupted code will still write
     * to the table. Anonymous memory takes those writes, and the child goes untraced. */
    if (self.busy) {
        if (may_unmap)
            SYSCALL(mmap, parent_table, sizeof *table, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
    } else {
        STORE(table, NULL);
        if (may_unmap)
            SYSCALL(munmap, parent_table, sizeof *table);
        creation_tried = table_has_holes = false;
    }
    if (may_syscall)
        syscalls_end();
}

char *append_number(char *end, uint64_t number) {
    if (number > 9)
        end = append_number(end, number / 10);
    *end++ = (char)('0' + number % 10);
    *end = 0;
    return end;
}

uint64_t parse_number(char **text, unsigned base) {
    uint64_t number = 0;
    for (char c; (c = **text); ++*text) {
        unsigned digit = c >= 'a' ? (unsigned)(c - 'a' + 10) : (unsigned)(c - '0');
        if (digit >= base || c == ':')
            break;
        number = number * base + digit;
    }
    if (**text)
        ++*text;
    return number;
}

/* Set `*is_owner`, mapping its page first if need be. Without MADV_WIPEONFORK it stays NULL. */
static void mark_owner(void) {
    if (!is_owner) {
        long page = SYSCALL(mmap, NULL, PAGE_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page < 0)
            return;
        if (SYSCALL(madvise, page, PAGE_BYTES, MADV_WIPEONFORK)) { /* before Linux 4.14 */
            SYSCALL(munmap, page, PAGE_BYTES);
            return;
        }
        PUBLISH(is_owner, (bool *)page);
    }
    STORE(*is_owner, true);
}

/* Return whether this process may write to `table`. A child of a raw clone runs no fork handlers,
 * so it still sees its parent's table although it has memory of its own. A vfork child shares the
 * memory too, so its allocations do belong in that table. */
static bool is_own_table(void) {
    const bool *mark = __atomic_load_n(&is_owner, __ATOMIC_ACQUIRE);
    return mark && table ? LOAD(*mark) : own_pid() == traced_pid;
}

static void copy_arguments(struct table *destination) {
    if (destination)
        memcpy(destination->state.arguments, arguments, sizeof arguments);
}

/* A server such as Redis overwrites its arguments with a title before its table is made, and its
 * settings would be lost. A truncated command could mislead, so one that is too long is left
 * out. */
void table_note_arguments(int argc, char **argv) {
    size_t bytes = 0;
    for (int index = 0; index < argc && argv[index] && bytes <= sizeof arguments; index++)
        bytes += strlen(argv[index]) + 1;
    for (char *end = arguments; bytes <= sizeof arguments && end < arguments + bytes; argv++)
        end = stpcpy(end, *argv) + 1;
    copy_arguments(table);
}

/* Create the table, make it visible to other threads, and do the set-up that needs one. On failure
 * `table` stays NULL. */
static NOINLINE void create_and_publish_table(void) {
    bool may_retry;
    mark_owner();
    struct table *created = table_create(&may_retry);
    copy_arguments(created);
    PUBLISH(table, created);
    PUBLISH(creation_tried, !may_retry);
    if (table && table_lock()) {
        libc_examine();
        refusals_hook_if_limited();
        table_unlock();
    }
}

/* Mark this thread as inside the tracer, so that a nested hook or a signal handler stays out.
 * `may_syscall` says whether the caller has called syscalls_begin. */
static void mark_busy(bool may_syscall) {
    self.busy = true;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    self.saved_errno = errno;
    self.entered_with_syscalls = may_syscall;
}

bool tracer_enter(bool create_table) {
    if (self.busy || !traced_pid || (!table && (!create_table || LOAD(creation_tried))) ||
        !syscalls_begin())
        return false;
    mark_busy(true);
    if (is_own_table()) {
        if (!table && !__atomic_exchange_n(&creation_tried, true, __ATOMIC_ACQ_REL))
            create_and_publish_table();
        if (__atomic_load_n(&table, __ATOMIC_ACQUIRE))
            return true;
    }
    tracer_leave();
    return false;
}

bool tracer_enter_to_release(void) {
    if (tracer_enter(false))
        return true;
    if (self.busy || !traced_pid || !table || !seccomp_has_filter() || (is_owner && !*is_owner))
        return false;
    mark_busy(false);
    return true;
}

void tracer_leave(void) {
    errno = self.saved_errno;
    if (self.entered_with_syscalls)
        syscalls_end();
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    self.busy = false;
}

static bool try_lock(void) {
    uint32_t *lock = &table->state.lock;
    return !LOAD(*lock) && !__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE);
}

static void spin(int times) {
    while (times--)
#ifdef __x86_64__
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");
#endif
}

/* Spin, then sleep, until the lock is taken. Returns false on a timeout, or at once if an earlier
 * waiter has timed out and the lock has not been released since. */
static NOINLINE bool wait_for_lock(void) {
    for (int tries = 0; tries < LOCK_SPINS + LOCK_SLEEPS && !LOAD(table->state.is_lock_stuck);
         tries++) {
        if (tries < LOCK_SPINS)
            spin(1);
        else if (SYSCALL(nanosleep, &(struct timespec){.tv_nsec = LOCK_SLEEP_NS}) == -ENOSYS)
            spin(SPINS_PER_SLEEP);
        if (try_lock())
            return true;
    }
    STORE(table->state.is_lock_stuck, 1);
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
    STORE(table->state.is_lock_stuck, 0);
    PUBLISH(table->state.lock, 0);
}

uint32_t table_intern_string(const void *text, size_t bytes, unsigned char_bytes) {
    if (bytes > PAGE_BYTES)
        bytes = PAGE_BYTES;
    uint64_t hash = bytes;
    for (size_t done = 0; done < bytes; done += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)text + done, bytes - done < 8 ? bytes - done : 8);
        hash = hash_mix(hash, word);
    }
    uint32_t *bucket = &table->state.string_buckets[hash % STRING_BUCKETS];
    for (uint32_t offset = *bucket; offset;) {
        const struct string *known = (void *)&table->strings[offset];
        if (known->bytes == bytes && known->char_bytes == char_bytes &&
            !memcmp(known->text, text, bytes))
            return offset;
        offset = known->next;
    }
    uint32_t offset = table->state.string_bytes;
    size_t end = (offset + sizeof(struct string) + bytes + 3) & ~(size_t)3;
    if (!table_reserve(STRINGS, end)) {
        table->state.ran_out_of_space = true;
        return 0;
    }
    struct string *string = (void *)&table->strings[offset];
    *string = (struct string){(uint16_t)bytes, (uint16_t)char_bytes, *bucket};
    memcpy(string->text, text, bytes);
    table->state.string_bytes = (uint32_t)end;
    return *bucket = offset;
}

/* rt_sigprocmask copies the signal set in before it checks `how`. With an invalid `how` it changes
 * nothing, and fails with EFAULT if the address is unreadable and with EINVAL otherwise. */
bool is_readable_address(uintptr_t address) {
    address &= ~(uintptr_t)7;
    return address >= PAGE_BYTES && SYSCALL(rt_sigprocmask, ~0, address, NULL, 8) == -EINVAL;
}
