/* Reports refusals, which are allocations that failed, with what the recorder needs to tell which
 * limit caused them: the size, the rlimit, and the count of mappings for vm.max_map_count. */
#include "hooks/next.h"

enum {
    /* Failures closer together than this form a burst, and only its first is reported: the rest are
     * often the crash handlers' own requests. */
    BURST_GAP_NS = 200 * 1000 * 1000,
    /* A burst that goes on is reported again after this long. */
    MAX_BURST_NS = 10 * BURST_GAP_NS,
    /* After a report, none is made for this many times as long as it took, which bounds the
     * cost. */
    COOLDOWN_FACTOR = 20,
};

/* Return the number of lines in /proc/self/maps, or 0 if it cannot be read. */
static uint64_t count_mappings(void) {
    char buffer[512];
    uint64_t count = 0;
    int fd = open_file("/proc/self/maps", O_RDONLY);
    for (long got; fd >= 0 && (got = SYSCALL(read, fd, buffer, sizeof buffer)) > 0;)
        while (got--)
            count += buffer[got] == '\n';
    if (fd >= 0)
        SYSCALL(close, fd);
    return count;
}

/* Return the lower of `ulimit -v` and `ulimit -d`, or 0 if neither is set. */
static uint64_t address_limit_bytes(void) {
    uint64_t space_bytes = own_limit(RLIMIT_AS), data_bytes = own_limit(RLIMIT_DATA);
    uint64_t lower_bytes = space_bytes < data_bytes ? space_bytes : data_bytes;
    return lower_bytes == RLIM_INFINITY ? 0 : lower_bytes;
}

void refusal_note(size_t size) {
    static uint64_t latest_ns, reported_ns, cooldown_end_ns;
    if (!traced_pid || !syscalls_begin())
        return;
    uint64_t now_ns = monotonic_ns();
    bool is_first =
        now_ns - __atomic_exchange_n(&latest_ns, now_ns, __ATOMIC_RELAXED) > BURST_GAP_NS;
    if ((is_first || now_ns - LOAD(reported_ns) > MAX_BURST_NS) && now_ns > LOAD(cooldown_end_ns)) {
        STORE(reported_ns, now_ns);
        char limit[24];
        append_number(limit, address_limit_bytes());
        uint64_t mappings = count_mappings();
        if (tracer_enter(true)) {
            sites_note_refusal();
            tracer_leave();
        }
        event_send(EVENT_REFUSED, 0, (int64_t)(size & INT64_MAX), mappings, limit);
        STORE(cooldown_end_ns, now_ns + COOLDOWN_FACTOR * (monotonic_ns() - now_ns));
    }
    syscalls_end();
}

/* The real functions, once `next` points to the checking wrappers below. */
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

/* The fast paths tail-call the allocator and never see its result. A small request fails only under
 * `ulimit -v` or `-d`, so only then is each result checked. */
void refusals_hook_if_limited(void) {
    if (unchecked_malloc || !address_limit_bytes())
        return;
    unchecked_malloc = next.malloc;
    unchecked_calloc = next.calloc;
    PUBLISH(next.malloc, checked_malloc);
    PUBLISH(next.calloc, checked_calloc);
}
