/* Allocations that failed, with what the recorder needs to tell which limit refused them. */
#include "hooks/next.h"

enum {
    /* A crash's own handlers are refused too. The first of such a burst is the one that matters. */
    BURST_GAP_NS = 200 * 1000 * 1000,
    MAX_BURST_NS = 10 * BURST_GAP_NS,
    REST_FACTOR = 20,
};

static uint64_t count_mappings(void) {
    char buffer[512];
    uint64_t count = 0;
    int fd = open_file("/proc/self/maps", O_RDONLY);
    for (long got; fd >= 0 && (got = CALL(read, fd, buffer, sizeof buffer)) > 0;)
        while (got--)
            count += buffer[got] == '\n';
    if (fd >= 0)
        CALL(close, fd);
    return count;
}

static uint64_t address_limit(void) {
    uint64_t space = own_limit(RLIMIT_AS), data = own_limit(RLIMIT_DATA);
    uint64_t least = space < data ? space : data;
    return least == RLIM_INFINITY ? 0 : least;
}

void refusal_note(size_t size) {
    static uint64_t latest_ns, reported_ns, rested_ns;
    if (!traced_pid || !calls_begin())
        return;
    uint64_t now = monotonic_ns();
    bool is_first = now - __atomic_exchange_n(&latest_ns, now, __ATOMIC_RELAXED) > BURST_GAP_NS;
    if ((is_first || now - LOAD(reported_ns) > MAX_BURST_NS) && now > LOAD(rested_ns)) {
        STORE(reported_ns, now);
        char limit[24];
        append_number(limit, address_limit());
        uint64_t mappings = count_mappings();
        if (tracer_enter(true)) {
            sites_note_refusal();
            tracer_leave();
        }
        event_send(EVENT_REFUSED, 0, (int64_t)(size & INT64_MAX), mappings, limit);
        STORE(rested_ns, now + REST_FACTOR * (monotonic_ns() - now));
    }
    calls_end();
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
