/* Finds the Python lines during which a library's own allocator filled its pool.
 *
 * Such an allocator makes no call that a hook could see. But a call into the library ends with an
 * object for its result, made while the line is still running. So in a process that has a pool, an
 * object that comes after a pause is the cue to read the process's size. What malloc does not
 * explain of the change is put down to the line. The recorder uses these totals only if they
 * agree with what it finds in the pools. */
#include "tracer.h"

enum {
    /* Less is left to add up, as sampling blurs malloc's share by about this much. */
    LEAST_CHANGE_BYTES = 2 << 20,
    /* Reading the processor's counter for each object would cost a busy interpreter 10%. So it is
     * done for at most this many in a second, and this many in a row, which covers the imports. */
    OBJECTS_PER_S = 1000 * 1000,
    MOST_OBJECTS = 5 * OBJECTS_PER_S,
    LEAST_OBJECTS = OBJECTS_PER_S / 10,
    /* In turns of about a millisecond: the least pause, and the longest wait for one. */
    PAUSES_PER_TURN = 8,
    MOST_TURNS = 16,
};

/* Guarded by the GIL. */
static uint64_t latest_tick, looked_tick;
static int64_t objects_left;

#ifdef __x86_64__
static uint64_t tick(void) {
    return __builtin_ia32_rdtsc();
}

static uint64_t ticks_per_turn(void) {
    return 1 << 21;
}
#else
static uint64_t tick(void) {
    uint64_t count;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
}

static uint64_t ticks_per_turn(void) {
    uint64_t per_s;
    __asm__("mrs %0, cntfrq_el0" : "=r"(per_s));
    return per_s / 1000;
}
#endif

static int64_t within(int64_t value, int64_t one, int64_t other) {
    int64_t low = one < other ? one : other, high = one < other ? other : one;
    return value < low ? low : value > high ? high : value;
}

static void change_layer(struct layer *layer, int64_t bytes) {
    int64_t blocks = (layer->bytes + bytes > 0) - (layer->bytes > 0);
    layer->bytes += bytes;
    if (layer->site)
        site_adjust(layer->site, bytes, blocks, false);
}

/* Site 0 stands for whatever ran unseen. */
static void rise(uint16_t site, int64_t bytes) {
    struct touches *touches = &table->state.touches;
    unsigned place = 0;
    while (place < touches->count && touches->layers[place].site != site)
        place++;
    if (place == MAX_LAYERS)
        return;
    struct layer layer = place < touches->count ? touches->layers[place] : (struct layer){0, site};
    touches->count += place == touches->count;
    for (; place + 1 < touches->count; place++)
        touches->layers[place] = touches->layers[place + 1];
    change_layer(&layer, bytes);
    touches->layers[place] = layer;
}

/* What a pool gives back is taken to be the latest that it got, as temporaries are. */
static void fall(int64_t bytes) {
    struct touches *touches = &table->state.touches;
    while (bytes > 0 && touches->count) {
        struct layer *top = &touches->layers[touches->count - 1];
        int64_t taken = bytes < top->bytes ? bytes : top->bytes;
        change_layer(top, -taken);
        touches->count -= !top->bytes;
        bytes -= taken;
    }
}

/* `is_seen` is false if other lines, or other threads, may have run since the last look. */
static void look(bool is_seen) {
    struct state *state = &table->state;
    struct touches *last = &state->touches;
    struct resident now = peak_read_resident();
    if (!now.all_bytes)
        return;
    peak_look(0);
    int64_t anonymous_bytes = (int64_t)(now.all_bytes - now.shared_bytes);
    int64_t change = anonymous_bytes - last->anonymous_bytes;
    int64_t by_malloc = state->heap_bytes - last->heap_bytes;
    int64_t to_peak =
        (int64_t)(table->header.peak_bytes - now.shared_bytes) - last->anonymous_bytes;
    to_peak -= within(state->heap_bytes_at_peak - last->heap_bytes, 0, to_peak);
    bool has_peaked = table->header.peak_ns > last->looked_ns && to_peak >= LEAST_CHANGE_BYTES;
    if (is_seen && !has_peaked && change < LEAST_CHANGE_BYTES && change > -LEAST_CHANGE_BYTES)
        return;
    int64_t by_pool = last->looked_ns ? change - within(by_malloc, 0, change) : 0;
    uint16_t site = is_seen && (by_pool > 0 || has_peaked) ? site_lock_current(SITE_TOUCH) : 0;
    if (site && has_peaked) {
        peak_save(&table->sites[site]);
        table->sites[site].bytes_at_peak += (uint64_t)to_peak;
    }
    if (by_pool > 0)
        rise(site, by_pool);
    else
        fall(-by_pool);
    if (site)
        table_unlock();
    /* What malloc seemed to take beyond the change is mostly sampling's chance, and evens out. */
    int64_t most = 2 * LEAST_CHANGE_BYTES;
    last->heap_bytes = state->heap_bytes - within(by_malloc - (change - by_pool), -most, most);
    last->anonymous_bytes = anonymous_bytes;
    last->looked_ns = monotonic_ns();
}

static COLD void look_from_python(void) {
    if (tracer_enter(false)) {
        if (table_lock()) {
            look(!python_threads_remain());
            table_unlock();
        }
        tracer_leave();
    }
    looked_tick = tick();
}

void touches_note_object(void) {
    uint64_t now = tick(), pause = now - latest_tick, waited = now - looked_tick;
    uint64_t turn = ticks_per_turn();
    latest_tick = now;
    if (unlikely(waited >= turn) &&
        (pause >= turn / PAUSES_PER_TURN || waited >= MOST_TURNS * turn))
        look_from_python();
    if (unlikely(--objects_left <= 0))
        python_watch_objects(false);
}

void touches_note_sample(enum site_kind kind, size_t size, uint64_t now_ns) {
    struct touches *touches = &table->state.touches;
    bool is_first = !touches->refilled_ns;
    if (is_first && (kind != SITE_RESERVATION || size < LEAST_CHANGE_BYTES))
        return;
    uint64_t earned = (now_ns - touches->refilled_ns) / (1000 * 1000 * 1000 / OBJECTS_PER_S);
    /* Only an object's sample is sure to hold the GIL, or to come before any is counted. */
    if (!is_first && (kind != SITE_OBJECT || earned < LEAST_OBJECTS))
        return;
    touches->refilled_ns = now_ns;
    objects_left = within(objects_left + (int64_t)earned, 0, MOST_OBJECTS);
    if (python_watch_objects(true))
        look(false);
}
