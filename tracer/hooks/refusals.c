/* Allocations that failed, with what the recorder needs to tell which limit refused them. */
#include "hooks/next.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>

enum { REFUSAL_PAUSE_NS = 200 * 1000 * 1000 };

static uint64_t count_mappings(void) {
    char buffer[512];
    uint64_t count = 0;
    int fd = (int)syscall(SYS_openat, AT_FDCWD, "/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (long got; fd >= 0 && (got = syscall(SYS_read, fd, buffer, sizeof buffer)) > 0;)
        while (got--)
            count += buffer[got] == '\n';
    if (fd >= 0)
        syscall(SYS_close, fd);
    return count;
}

static uint64_t address_limit(void) {
    struct rlimit space, data;
    if (getrlimit(RLIMIT_AS, &space) || getrlimit(RLIMIT_DATA, &data))
        return 0;
    rlim_t least = space.rlim_cur < data.rlim_cur ? space.rlim_cur : data.rlim_cur;
    return least == RLIM_INFINITY ? 0 : least;
}

void refusal_note(size_t size) {
    static uint64_t due_ns;
    int saved_errno = errno;
    uint64_t start = traced_pid ? monotonic_ns() : 0;
    if (start > LOAD(due_ns)) {
        char limit[24];
        append_number(limit, address_limit());
        event_send(EVENT_REFUSED, own_pid(), (int64_t)(size & INT64_MAX), count_mappings(), limit);
        STORE(due_ns, start + REFUSAL_PAUSE_NS + 20 * (monotonic_ns() - start));
    }
    errno = saved_errno;
}

static void *(*unchecked_malloc)(size_t);
static void *(*unchecked_calloc)(size_t, size_t);

static void *checked_malloc(size_t size) {
    void *block = unchecked_malloc(size);
    if (unlikely(!block))
        refusal_note(size);
    return block;
}

static void *checked_calloc(size_t count, size_t size) {
    void *block = unchecked_calloc(count, size);
    if (unlikely(!block))
        refusal_note(count * size);
    return block;
}

/* The fast paths jump to the allocator and never see its answer. Only under `ulimit -v` or `-d`
 * does a small request fail, so only then is each answer checked. The table must be locked. */
void refusals_watch_small(void) {
    if (unchecked_malloc || !address_limit())
        return;
    unchecked_malloc = next.malloc;
    unchecked_calloc = next.calloc;
    PUBLISH(next.malloc, checked_malloc);
    PUBLISH(next.calloc, checked_calloc);
}
