/* Finds the Python lines during which a library's own allocator filled its pool.
 *
 * Such an allocator reserves address space once and then only touches pages, so it makes no call
 * that a hook could see. But a call into the library ends by allocating a Python object for its
 * result, while the line is still running. So in a process that has a pool, an object that comes
 * after a pause is the cue to measure the RSS. The part of the change that malloc does not explain
 * is charged to the current line. The recorder uses these totals only if they agree with what it
 * finds in the pools. */
#include "tracer.h"

enum {
    /* A smaller change is left to accumulate, as sampling blurs malloc's share by about this
     * much. */
    MIN_CHANGE_BYTES = 2 << 20,
    /* Reading the CPU's counter for every object would cost a busy interpreter 10%. So there is a
     * budget of objects, refilled at this rate. Its cap is large enough to cover the imports. */
    OBJECTS_PER_S = 1000 * 1000,
    MAX_OBJECT_BUDGET = 5 * OBJECTS_PER_S,
    MIN_REFILL_OBJECTS = OBJECTS_PER_S / 10,
    /* The RSS is measured at most once a period, which is about a millisecond. The cue is a pause
     * of an eighth of a period between objects, or 16 periods with no such pause. */
    MIN_PAUSE_DIVISOR = 8,
    MAX_WAIT_PERIODS = 16,
};

/* Guarded by the GIL. */
static uint64_t last_object_tick, measured_tick;
static int64_t objects_left;

#ifdef __x86_64__
static uint64_t read_ticks(void) {
    return __builtin_ia32_rdtsc();
}

/* About a millisecond at 2 GHz. The exact rate of the counter does not matter. */
static uint64_t ticks_per_period(void) {
    return 1 << 21;
}
#else
static uint64_t read_ticks(void) {
    uint64_t count;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
}

static uint64_t ticks_per_period(void) {
    uint64_t per_s;
    __asm__("mrs %0, cntfrq_el0" : "=r"(per_s));
    return per_s / 1000;
}
#endif

/* Return `value` clamped to the range between `one` and `other`, which may be in either order. */
static int64_t clamp_between(int64_t value, int64_t one, int64_t other) {
    int64_t low = one < other ? one : other, high = one < other ? other : one;
    return value < low ? low : value > high ? high : value;
}

/* Add `bytes`, which may be negative, to `layer` and its site. A layer that is not empty counts as
 * one block, which keeps the site from being recycled. */
static void change_layer(struct layer *layer, int64_t bytes) {
    int64_t blocks = (layer->bytes + bytes > 0) - (layer->bytes > 0);
    layer->bytes += bytes;
    if (layer->site)
        site_adjust(layer->site, bytes, blocks, false);
}

/* Add `bytes` to the layer of `site`, and move that layer to the top. Site 0 stands for growth that
 * cannot be attributed. A new site's growth is dropped if all layers are in use. */
static void charge_growth(uint16_t site, int64_t bytes) {
    struct touches *touches = &table->state.touches;
    unsigned position = 0;
    while (position < touches->count && touches->layers[position].site != site)
        position++;
    if (position == MAX_LAYERS)
        return;
    struct layer layer =
        position < touches->count ? touches->layers[position] : (struct layer){0, site};
    touches->count += position == touches->count;
    for (; position + 1 < touches->count; position++)
        touches->layers[position] = touches->layers[position + 1];
    change_layer(&layer, bytes);
    touches->layers[position] = layer;
}

/* Take `bytes` off the top layers. A pool is assumed to give back first what it got last, as
 * happens with temporaries. */
static void credit_shrinkage(int64_t bytes) {
    struct touches *touches = &table->state.touches;
    while (bytes > 0 && touches->count) {
        struct layer *top = &touches->layers[touches->count - 1];
        int64_t taken = bytes < top->bytes ? bytes : top->bytes;
        change_layer(top, -taken);
        touches->count -= !top->bytes;
        bytes -= taken;
    }
}

/* Measure the anonymous RSS, and charge the pools' part of its change, and of any peak since the
 * last measurement, to the calling stack. `is_attributable` is false if other lines or other
 * threads may have run in that time, and the growth then goes to no line. Needs the lock. */
static void measure_pools(bool is_attributable) {
    struct tracer_state *state = &table->state;
    struct touches *last = &state->touches;
    struct resident_size now = read_resident_size();
    if (!now.all_bytes)
        return;
    peak_update(0);
    int64_t anonymous_bytes = (int64_t)(now.all_bytes - now.shared_bytes);
    int64_t change_bytes = anonymous_bytes - last->anonymous_bytes;
    int64_t malloc_change_bytes = state->heap_bytes - last->heap_bytes;
    int64_t peak_rise_bytes =
        (int64_t)(table->header.peak_bytes - now.shared_bytes) - last->anonymous_bytes;
    peak_rise_bytes -=
        clamp_between(state->heap_bytes_at_peak - last->heap_bytes, 0, peak_rise_bytes);
    bool has_peaked =
        table->header.peak_ns > last->measured_ns && peak_rise_bytes >= MIN_CHANGE_BYTES;
    if (is_attributable && !has_peaked && change_bytes < MIN_CHANGE_BYTES &&
        change_bytes > -MIN_CHANGE_BYTES)
        return;
    int64_t pool_change_bytes =
        last->measured_ns ? change_bytes - clamp_between(malloc_change_bytes, 0, change_bytes) : 0;
    uint16_t site = is_attributable && (pool_change_bytes > 0 || has_peaked)
                        ? site_lock_current(SITE_TOUCH)
                        : 0;
    if (site && has_peaked) {
        peak_save_site(&table->sites[site]);
        table->sites[site].bytes_at_peak += (uint64_t)peak_rise_bytes;
    }
    if (pool_change_bytes > 0)
        charge_growth(site, pool_change_bytes);
    else
        credit_shrinkage(-pool_change_bytes);
    if (site)
        table_unlock();
    /* When malloc's estimate exceeds the change, that is mostly sampling noise, which evens out. So
     * a bounded part of the excess is carried into the next measurement. */
    int64_t max_carry_bytes = 2 * MIN_CHANGE_BYTES;
    last->heap_bytes =
        state->heap_bytes - clamp_between(malloc_change_bytes - (change_bytes - pool_change_bytes),
                                          -max_carry_bytes, max_carry_bytes);
    last->anonymous_bytes = anonymous_bytes;
    last->measured_ns = monotonic_ns();
}

static COLD void measure_at_object(void) {
    if (tracer_enter(false)) {
        if (table_lock()) {
            measure_pools(!python_threads_remain());
            table_unlock();
        }
        tracer_leave();
    }
    measured_tick = read_ticks();
}

void touches_note_object(void) {
    uint64_t now = read_ticks();
    uint64_t pause_ticks = now - last_object_tick, waited_ticks = now - measured_tick;
    uint64_t period_ticks = ticks_per_period();
    last_object_tick = now;
    if (unlikely(waited_ticks >= period_ticks) &&
        (pause_ticks >= period_ticks / MIN_PAUSE_DIVISOR ||
         waited_ticks >= MAX_WAIT_PERIODS * period_ticks))
        measure_at_object();
    if (unlikely(--objects_left <= 0))
        python_watch_objects(false);
}

void touches_note_sample(enum site_kind kind, size_t size, uint64_t now_ns) {
    struct touches *touches = &table->state.touches;
    bool is_first = !touches->refilled_ns;
    if (is_first && (kind != SITE_RESERVATION || size < MIN_CHANGE_BYTES))
        return;
    uint64_t earned_objects =
        (now_ns - touches->refilled_ns) / (1000 * 1000 * 1000 / OBJECTS_PER_S);
    /* The budget needs the GIL, which only an object's sample is sure to hold. The first refill is
     * safe without it, as no object is being counted yet. */
    if (!is_first && (kind != SITE_OBJECT || earned_objects < MIN_REFILL_OBJECTS))
        return;
    touches->refilled_ns = now_ns;
    objects_left = clamp_between(objects_left + (int64_t)earned_objects, 0, MAX_OBJECT_BUDGET);
    if (python_watch_objects(true))
        measure_pools(false);
}
