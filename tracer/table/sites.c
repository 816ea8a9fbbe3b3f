/* A site is one distinct stack, with the total of its live samples. */
#include "tracer.h"

#include <string.h>

enum {
    /* Up to here a new stack gets a new slot. Beyond, it first looks for an idle one. */
    RECYCLE_FROM_SITES = 256,
    RECYCLE_STEPS = 32,
};

uint16_t frame_intern(enum frame_kind kind, uint32_t file, uint32_t name, uint64_t place) {
    struct state *state = &table->state;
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
        state->lacked_room = true;
        return 0;
    }
    table->frames[state->frame_count] = (struct frame){place, file, name, kind, *bucket, 0};
    return *bucket = (uint16_t)state->frame_count++;
}

static uint16_t native_frame(uintptr_t pc) {
    uint64_t key = hash_mix(table->state.unloads, pc);
    uint64_t *memo = &table->state.frame_memo[key % MEMO_SLOTS];
    if (*memo >> 16 == key >> 16)
        return (uint16_t)*memo;
    /* A return address may belong to the next line, or the next function: step back. */
    const struct module *module = module_find(--pc);
    uint16_t frame =
        module ? frame_intern(FRAME_NATIVE, module->path, module->build_id, pc - module->bias) : 0;
    if (!table->state.lacked_room)
        *memo = key >> 16 << 16 | frame;
    return frame;
}

/* Nearly every stack has been seen before, so the first walk only hashes it. That needs no
 * buffer on the job's stack, and no lock. A second walk, given `frames`, stores a new one. */
static uint64_t walk_native(struct cursor cursor, uint16_t *frames, uint8_t *stored) {
    uint64_t hash = 0;
    unsigned depth = 0;
    do {
        if (is_tracer_code(cursor.pc))
            continue;
        hash = (hash << 7 | hash >> 57) * 0x9E3779B97F4A7C15ULL + cursor.pc;
        if (frames)
            frames[depth] = native_frame(cursor.pc);
        depth++;
    } while (depth < MAX_NATIVE_DEPTH && unwind_step(&cursor));
    if (stored)
        *stored = (uint8_t)depth;
    return hash;
}

static uint16_t recycle(unsigned steps) {
    struct state *state = &table->state;
    while (steps--) {
        state->clock_hand = state->clock_hand % (uint32_t)(table->header.site_count - 1) + 1;
        struct site *site = &table->sites[state->clock_hand];
        if (site->blocks || site->bytes_at_refusal || peak_needs(site))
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

/* `spare` slots are left for others. */
static uint16_t slot_take(unsigned spare) {
    uint64_t count = table->header.site_count;
    uint16_t index = table->state.unfinished_site;
    table->state.unfinished_site = 0;
    if (!index && count >= RECYCLE_FROM_SITES)
        index = recycle(RECYCLE_STEPS);
    if (index || !table_reserve(SITES, (count + 1 + spare) * sizeof(struct site)) ||
        !table_reserve(STACKS, (count + 1 + spare) * sizeof(struct stack)))
        return index;
    table->header.site_count++;
    return (uint16_t)count;
}

static uint16_t find(uint64_t hash) {
    uint16_t index = table->state.site_buckets[hash % BUCKETS];
    while (index && table->sites[index].hash != hash)
        index = table->sites[index].next;
    return index;
}

/* With no cursor, the site has no native frames. */
static uint16_t create(uint64_t hash, enum site_kind kind, bool has_stack,
                       const struct cursor *cursor) {
    uint16_t index = slot_take(has_stack ? SITE_KINDS : 0);
    if (!index)
        return 0;
    struct site *site = &table->sites[index];
    uint16_t *bucket = &table->state.site_buckets[hash % BUCKETS];
    uint16_t *frames = table->stacks[index].frames;
    /* The recorder trusts a stack only if the hash is the same before and after reading it. */
    *site = (struct site){.kind = kind, .next = *bucket};
    __atomic_thread_fence(__ATOMIC_RELEASE);
    table->state.lacked_room = false;
    if (cursor)
        walk_native(*cursor, frames, &site->native_depth);
    if (has_stack)
        site->python_depth = (uint8_t)python_stack_store(frames + site->native_depth);
    /* A stack with a frame missing would blame that frame's caller. */
    if (table->state.lacked_room) {
        site->blocks = 1; /* it is in no chain, so it must not be recycled */
        table->state.unfinished_site = index;
        return 0;
    }
    PUBLISH(site->hash, hash);
    return *bucket = index;
}

static uint64_t site_hash(uint64_t stack_hash, uint64_t unloads, enum site_kind kind) {
    return hash_mix(stack_hash, unloads << 8 | kind) | 1ULL << 63;
}

/* There is no room for the stack. The bytes are still counted, or they would pass for another kind.
 */
static NOINLINE uint16_t site_without_stack(enum site_kind kind) {
    uint64_t hash = site_hash(0, 0, kind);
    uint16_t index = find(hash);
    if (!index)
        index = create(hash, kind, false, NULL);
    table->header.lost_stacks++;
    table->header.lost_samples += !index;
    return index;
}

static uint16_t site_lock(enum site_kind kind, uint64_t stack_hash, const struct cursor *cursor) {
    uint64_t hash = site_hash(stack_hash, LOAD(table->state.unloads), kind);
    if (!table_lock())
        return 0;
    uint16_t index = find(hash);
    if (!index && !(index = create(hash, kind, true, cursor)) &&
        !(index = site_without_stack(kind))) {
        table_unlock();
        return 0;
    }
    table->sites[index].recently_used = 1;
    return index;
}

uint16_t site_lock_current(enum site_kind kind) {
    struct cursor cursor;
    unwind_begin(&cursor);
    return site_lock(kind, python_stack_hash(walk_native(cursor, NULL, NULL)), &cursor);
}

uint16_t site_lock_python(enum site_kind kind, uint64_t python_hash) {
    return site_lock(kind, python_hash, NULL);
}

bool stack_passes(uintptr_t start, uintptr_t end) {
    struct cursor cursor;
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
        if (device_of(site) == device)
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
    peak_save(site);
    site->live_bytes += (uint64_t)bytes;
    site->span_bytes += span ? (uint64_t)bytes : 0;
    site->blocks += (uint64_t)blocks;
    if (site->kind == SITE_BLOCK || site->kind == SITE_OBJECT)
        table->state.live_bytes += (uint64_t)bytes;
    if (site->kind == SITE_BLOCK || site->kind == SITE_PYMALLOC)
        table->state.heap_bytes += bytes;
    struct device *device = device_of(site);
    if (device)
        STORE(device->sampled_bytes, device->sampled_bytes + (uint64_t)bytes);
}
