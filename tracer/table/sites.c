/* Sites: the distinct call stacks that have allocated, each with the total of its live samples.
 *
 * A site is identified by a 64-bit hash of its native frames, its Python frames and its kind. The
 * frames are interned, and stored only when the hash is new. Idle sites are recycled, so that a
 * long job does not fill the array. Static functions need the table's lock unless they say
 * otherwise. */
#include "tracer.h"

#include <string.h>

enum {
    /* Up to this many sites, a new stack gets a new slot. Beyond it, up to RECYCLE_STEPS slots are
     * first searched for an idle site. */
    RECYCLE_FROM_SITES = 256,
    RECYCLE_STEPS = 32,
};

uint16_t frame_intern(enum frame_kind kind, uint32_t file, uint32_t name, uint64_t place) {
    struct tracer_state *state = &table->state;
    uint16_t *bucket = &state->frame_buckets[hash_mix(hash_mix(file, place), name) % BUCKETS];
    for (uint16_t index = *bucket; index; index = table->frames[index].next) {
        const struct frame *frame = &table->frames[index];
        if (frame->place == place && frame->file == file && frame->name == name &&
            frame->kind == kind)
            return index;
    }
    if (!file)
        return 0;
    if (!table_reserve(FRAMES, (state->frame_count + 1) * sizeof(struct frame))) {
        state->ran_out_of_space = true;
        return 0;
    }
    table->frames[state->frame_count] = (struct frame){place, file, name, kind, *bucket, 0};
    return *bucket = (uint16_t)state->frame_count++;
}

/* Return the index of the frame for the return address `pc`, or 0 if it is in no known file or
 * there is no room. */
static uint16_t intern_native_frame(uintptr_t pc) {
    uint64_t key = hash_mix(table->state.unloads, pc);
    uint64_t *cached = &table->state.frame_cache[key % FRAME_CACHE_SLOTS];
    if (*cached >> 16 == key >> 16)
        return (uint16_t)*cached;
    /* A return address may belong to the next line or function, so step back into the call. */
    const struct module *module = module_find(--pc);
    uint16_t frame =
        module ? frame_intern(FRAME_NATIVE, module->path, module->build_id, pc - module->bias) : 0;
    if (!table->state.ran_out_of_space)
        *cached = key >> 16 << 16 | frame;
    return frame;
}

/* Return a hash of the native stack from `cursor` outward, without the tracer's own frames. Unless
 * they are NULL, `frames` gets the frames' indices and `*stored` their number.
 *
 * Nearly every stack has been seen before, so the first walk only hashes it. That needs no buffer
 * on the job's stack, and no lock. A second walk, with `frames` and the lock, stores a new
 * stack. */
static uint64_t walk_native(struct unwind_cursor cursor, uint16_t *frames, uint8_t *stored) {
    uint64_t hash = 0;
    unsigned depth = 0;
    do {
        if (is_tracer_code(cursor.pc))
            continue;
        hash = (hash << 7 | hash >> 57) * 0x9E3779B97F4A7C15ULL + cursor.pc;
        if (frames)
            frames[depth] = intern_native_frame(cursor.pc);
        depth++;
    } while (depth < MAX_NATIVE_DEPTH && unwind_step(&cursor));
    if (stored)
        *stored = (uint8_t)depth;
    return hash;
}

/* Advance the clock hand by up to `steps` sites, and unlink the first that has no blocks, explains
 * no peak or refusal, and was not used since the hand last passed. Returns its index, or 0. */
static uint16_t recycle_idle_site(unsigned steps) {
    struct tracer_state *state = &table->state;
    while (steps--) {
        state->clock_hand = state->clock_hand % (uint32_t)(table->header.site_count - 1) + 1;
        struct site *site = &table->sites[state->clock_hand];
        if (site->blocks || site->bytes_at_refusal || peak_needs_site(site))
            continue;
        if (site->recently_used) {
            site->recently_used = 0;
            continue;
        }
        uint16_t *link = &state->site_buckets[site->hash % BUCKETS];
        while (*link != state->clock_hand)
            link = &table->sites[*link].next;
        *link = site->next;
        return (uint16_t)state->clock_hand;
    }
    return 0;
}

/* Return a slot for a new site, or 0. The array grows only if `spare` more slots would still fit,
 * which keeps room for the sites that have no stack. */
static uint16_t take_site_slot(unsigned spare) {
    uint64_t count = table->header.site_count;
    uint16_t index = table->state.unfinished_site;
    table->state.unfinished_site = 0;
    if (!index && count >= RECYCLE_FROM_SITES)
        index = recycle_idle_site(RECYCLE_STEPS);
    if (index || !table_reserve(SITES, (count + 1 + spare) * sizeof(struct site)) ||
        !table_reserve(STACKS, (count + 1 + spare) * sizeof(struct stack)))
        return index;
    table->header.site_count++;
    return (uint16_t)count;
}

/* Return the index of the site with this `hash`, or 0. */
static uint16_t find_site(uint64_t hash) {
    uint16_t index = table->state.site_buckets[hash % BUCKETS];
    while (index && table->sites[index].hash != hash)
        index = table->sites[index].next;
    return index;
}

/* Add a site with this `hash` and `kind`. It gets the native frames from `cursor` unless that is
 * NULL, and the Python frames if `has_stack`. Returns its index, or 0 if anything did not fit. */
static uint16_t create_site(uint64_t hash, enum site_kind kind, bool has_stack,
                            const struct unwind_cursor *cursor) {
    uint16_t index = take_site_slot(has_stack ? SITE_KINDS : 0);
    if (!index)
        return 0;
    struct site *site = &table->sites[index];
    uint16_t *bucket = &table->state.site_buckets[hash % BUCKETS];
    uint16_t *frames = table->stacks[index].frames;
    /* The recorder trusts a stack only if the hash is the same before and after reading it. */
    *site = (struct site){.kind = kind, .next = *bucket};
    __atomic_thread_fence(__ATOMIC_RELEASE);
    table->state.ran_out_of_space = false;
    if (cursor)
        walk_native(*cursor, frames, &site->native_depth);
    if (has_stack)
        site->python_depth = (uint8_t)python_stack_store(frames + site->native_depth);
    /* A stack with a frame missing would blame that frame's caller. */
    if (table->state.ran_out_of_space) {
        site->blocks = 1; /* it is in no chain, so it must not be recycled */
        table->state.unfinished_site = index;
        return 0;
    }
    PUBLISH(site->hash, hash);
    return *bucket = index;
}

/* Return a site's hash, which is never 0. It includes the count of `unloads`, since after a dlclose
 * the same addresses may be another library's. */
static uint64_t site_hash(uint64_t stack_hash, uint64_t unloads, enum site_kind kind) {
    return hash_mix(stack_hash, unloads << 8 | kind) | 1ULL << 63;
}

/* Return the catch-all site of this `kind`, or 0, for a stack that did not fit. The bytes must
 * still be counted, or they would be mistaken for another kind of memory. */
static NOINLINE uint16_t site_without_stack(enum site_kind kind) {
    uint64_t hash = site_hash(0, 0, kind);
    uint16_t index = find_site(hash);
    if (!index)
        index = create_site(hash, kind, false, NULL);
    table->header.lost_stacks++;
    table->header.lost_samples += !index;
    return index;
}

/* Take the lock, and find or create the site for `stack_hash`. `cursor` is as for create_site.
 * Returns the site's index with the lock held, or 0 without it. */
static uint16_t site_lock(enum site_kind kind, uint64_t stack_hash,
                          const struct unwind_cursor *cursor) {
    uint64_t hash = site_hash(stack_hash, LOAD(table->state.unloads), kind);
    if (!table_lock())
        return 0;
    uint16_t index = find_site(hash);
    if (!index && !(index = create_site(hash, kind, true, cursor)) &&
        !(index = site_without_stack(kind))) {
        table_unlock();
        return 0;
    }
    table->sites[index].recently_used = 1;
    return index;
}

uint16_t site_lock_current(enum site_kind kind) {
    struct unwind_cursor cursor;
    unwind_begin(&cursor);
    return site_lock(kind, python_stack_hash(walk_native(cursor, NULL, NULL)), &cursor);
}

uint16_t site_lock_python(enum site_kind kind, uint64_t python_hash) {
    return site_lock(kind, python_hash, NULL);
}

bool stack_has_frame_in(uintptr_t start, uintptr_t end) {
    struct unwind_cursor cursor;
    unwind_begin(&cursor);
    for (unsigned depth = 0; depth < MAX_NATIVE_DEPTH && unwind_step(&cursor); depth++)
        if (cursor.pc > start && cursor.pc <= end)
            return true;
    return false;
}

uint16_t site_count_current(enum site_kind kind) {
    uint16_t index = site_lock_current(kind);
    if (index) {
        table->sites[index].blocks++;
        table_unlock();
    }
    return index;
}

void sites_save_at_refusal(const struct device *device) {
    for (struct site *site = table->sites; site < table->sites + table->header.site_count; site++)
        if (site_device(site) == device)
            site->bytes_at_refusal = site->live_bytes;
}

void sites_note_refusal(void) {
    uint16_t index = site_lock_current(SITE_REFUSAL);
    if (!index)
        return;
    sites_save_at_refusal(NULL);
    if (table->header.refused_site)
        table->sites[table->header.refused_site].blocks = 0;
    table->sites[index].blocks = 1;
    table->header.refused_site = index;
    table_unlock();
}

void site_adjust(uint16_t index, int64_t bytes, int64_t blocks, bool span) {
    struct site *site = &table->sites[index];
    peak_save_site(site);
    site->live_bytes += (uint64_t)bytes;
    site->span_bytes += span ? (uint64_t)bytes : 0;
    site->blocks += (uint64_t)blocks;
    if (site->kind == SITE_BLOCK || site->kind == SITE_OBJECT)
        table->state.live_bytes += (uint64_t)bytes;
    if (site->kind == SITE_BLOCK || site->kind == SITE_PYMALLOC)
        table->state.heap_bytes += bytes;
    struct device *device = site_device(site);
    if (device)
        STORE(device->sampled_bytes, device->sampled_bytes + (uint64_t)bytes);
}
