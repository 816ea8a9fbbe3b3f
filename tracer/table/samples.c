/* The live set: sampled blocks, found by address, and sampled mappings, found by range. */
#include "tracer.h"

#include <string.h>

enum {
    /* A smaller block is taken to be resident: malloc's own headers touch much of it. */
    SPAN_BYTES = 64 << 10,
    THIN_AT_SAMPLES = POOL_SLOTS * 7 / 8,
    /* Releasing this much of what was never sampled, such as a file, may end a peak too. */
    LARGE_RANGE_BYTES = 1 << 20,
    /* Sampling that was thinned out may become finer again once this few samples are left. */
    RELAX_AT_SAMPLES = POOL_SLOTS / 8,
};

static bool is_span(uint16_t index) {
    return index >= POOL_SLOTS;
}

static bool is_block(enum site_kind kind) {
    return kind == SITE_BLOCK || kind == SITE_OBJECT || kind >= SITE_FIRST_DEVICE;
}

static enum site_kind kind_of(const struct sample *sample) {
    return table->sites[sample->site].kind;
}

static uint16_t *bucket_of(uintptr_t address) {
    return &table->state.sample_buckets[hash_mix(filter_bit(address), 0) % BUCKETS];
}

static void account(uint16_t index, int sign) {
    const struct sample *sample = &table->samples[index];
    int64_t bytes = sign * (int64_t)sample->weight;
    site_adjust(sample->site, bytes, sign * (int64_t)sample->blocks, is_span(index));
    if (!is_span(index) && kind_of(sample) < SITE_FIRST_DEVICE)
        table->state.small_bytes += (uint64_t)bytes;
    if (kind_of(sample) == SITE_OBJECT)
        table->header.promoted_objects += (uint64_t)sign;
}

static uint16_t slot_take(bool span, struct sample sample) {
    struct state *state = &table->state;
    uint16_t index = state->pool_free[span];
    if (index) {
        state->pool_free[span] = table->samples[index].next;
    } else {
        size_t bytes = (state->pool_count[span] + 1) * sizeof sample;
        if (!table_reserve(span ? SPANS : SMALL, bytes)) {
            table->header.lost_samples++;
            return 0;
        }
        index = (uint16_t)(span * POOL_SLOTS + state->pool_count[span]++);
        table->header.small_count = state->pool_count[0];
        table->header.span_count = state->pool_count[1];
    }
    state->pool_live[span]++;
    table->samples[index] = sample;
    account(index, +1);
    return index;
}

static void slot_release(uint16_t index) {
    struct state *state = &table->state;
    struct sample *sample = &table->samples[index];
    account(index, -1);
    STORE(sample->address, 0);
    STORE(sample->next, state->pool_free[is_span(index)]);
    state->pool_free[is_span(index)] = index;
    state->pool_live[is_span(index)]--;
    if (state->pool_live[0] + state->pool_live[1] < RELAX_AT_SAMPLES)
        state->least_interval_bytes = 0;
}

static void block_link(uint16_t index) {
    struct sample *sample = &table->samples[index];
    uint16_t *bucket = bucket_of(sample->address);
    size_t bit = filter_bit(sample->address);
    STORE(sample->next, *bucket);
    PUBLISH(*bucket, index);
    uint64_t *word = &table->state.filter[bit / 64];
    STORE(*word, *word | 1ULL << bit % 64);
}

/* `is_release` is false where the memory has gone already, or only its sample goes. */
static void block_remove(uintptr_t address, bool is_release) {
    size_t bit = filter_bit(address);
    bool bit_is_shared = false;
    for (uint16_t index = *bucket_of(address); is_release && index;) {
        const struct sample *sample = &table->samples[index];
        if (sample->address == address && kind_of(sample) < SITE_FIRST_DEVICE) {
            peak_look(sample->size);
            if (is_span(index))
                peak_note_release(sample, address, address + sample->size);
        }
        index = sample->next;
    }
    uint32_t *version = &table->state.chain_version;
    STORE(*version, *version + 1);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    for (uint16_t *link = bucket_of(address); *link;) {
        uint16_t index = *link;
        struct sample *sample = &table->samples[index];
        if (sample->address == address) {
            STORE(*link, sample->next);
            slot_release(index);
        } else {
            bit_is_shared |= filter_bit(sample->address) == bit;
            link = &sample->next;
        }
    }
    PUBLISH(*version, *version + 1);
    uint64_t *word = &table->state.filter[bit / 64];
    if (!bit_is_shared)
        STORE(*word, *word & ~(1ULL << bit % 64));
}

/* Most hits in the filter are false. They are told without the lock, which many threads would
 * fight over; the answer counts only if no chain was cut meanwhile. */
static bool surely_absent(uintptr_t address) {
    uint32_t version = __atomic_load_n(&table->state.chain_version, __ATOMIC_ACQUIRE);
    uint16_t index = __atomic_load_n(bucket_of(address), __ATOMIC_ACQUIRE);
    for (int steps = 0; index && steps < 64; steps++) {
        if (LOAD(table->samples[index].address) == address)
            return false;
        index = LOAD(table->samples[index].next);
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return !index && version % 2 == 0 && version == LOAD(table->state.chain_version);
}

void samples_remove_block(const void *block) {
    if (!block || !table || surely_absent((uintptr_t)block) || !tracer_enter_to_release())
        return;
    if (table_lock()) {
        block_remove((uintptr_t)block, true);
        table_unlock();
    }
    tracer_leave();
}

/* The position of the highest mapping that starts below `end`. */
static uint32_t mapping_position(uintptr_t end) {
    uint32_t low = 0, high = table->state.mapping_count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (table->samples[table->mappings[middle]].address < end)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void mapping_insert(struct sample sample) {
    uint32_t *count = &table->state.mapping_count;
    if (!table_reserve(MAPPINGS, (*count + 1) * sizeof(uint16_t)))
        return;
    uint32_t position = mapping_position(sample.address);
    uint16_t index = slot_take(true, sample), *place = &table->mappings[position];
    if (!index)
        return;
    memmove(place + 1, place, (*count - position) * sizeof *place);
    *place = index;
    ++*count;
}

static void mapping_keep_part(struct sample whole, uintptr_t start, uintptr_t end) {
    if (start >= end)
        return;
    whole.weight = (uint64_t)((double)whole.weight * (double)(end - start) / (double)whole.size);
    whole.address = start;
    whole.size = end - start;
    mapping_insert(whole);
}

static const struct sample *mapping_within(uintptr_t start, uintptr_t end) {
    uint32_t position = mapping_position(end);
    if (position == table->state.mapping_count)
        return NULL;
    const struct sample *sample = &table->samples[table->mappings[position]];
    return sample->address + sample->size > start ? sample : NULL;
}

static enum site_kind mappings_remove(uintptr_t start, uintptr_t end, bool is_release) {
    enum site_kind kind = SITE_BLOCK;
    uint32_t *count = &table->state.mapping_count, position;
    while ((position = mapping_position(end)) < *count) {
        uint16_t *place = &table->mappings[position];
        struct sample sample = table->samples[*place];
        if (sample.address + sample.size <= start)
            break;
        kind = kind_of(&sample);
        uintptr_t last = sample.address + sample.size;
        if (is_release)
            peak_note_release(&sample, start > sample.address ? start : sample.address,
                              end < last ? end : last);
        slot_release(*place);
        memmove(place, place + 1, (--*count - position) * sizeof *place);
        mapping_keep_part(sample, end, last);
        mapping_keep_part(sample, sample.address, start);
    }
    return kind;
}

/* Returns with the table locked, unless nothing in the range matters. */
static bool begin_release(uintptr_t start, size_t size) {
    bool is_large = size >= LARGE_RANGE_BYTES;
    if (!table || !(is_large || LOAD(table->state.mapping_count)) || start + size <= start ||
        !tracer_enter_to_release())
        return false;
    if (!table_lock()) {
        tracer_leave();
        return false;
    }
    if (is_large || mapping_within(start, start + size))
        peak_look(size);
    return true;
}

enum site_kind samples_remove_range(const void *address, size_t size) {
    uintptr_t start = (uintptr_t)address;
    if (!begin_release(start, size))
        return SITE_BLOCK;
    enum site_kind kind = mappings_remove(start, start + size, true);
    table_unlock();
    tracer_leave();
    return kind;
}

void samples_remove_mapping(const void *address) {
    uintptr_t start = (uintptr_t)address;
    if (!begin_release(start, 1))
        return;
    const struct sample *mapping = mapping_within(start, start + 1);
    if (mapping && mapping->address == start)
        mappings_remove(start, start + mapping->size, true);
    table_unlock();
    tracer_leave();
}

void samples_note_drop(const void *address, size_t size) {
    uintptr_t start = (uintptr_t)address;
    if (size < SPAN_BYTES || !begin_release(start, size))
        return;
    const struct sample *mapping = mapping_within(start, start + size);
    if (mapping)
        peak_note_drop(mapping, size);
    table_unlock();
    tracer_leave();
}

/* A full pool: sample half as often, and keep each sample only with the chance that it would
 * have had then. The totals stay unbiased. */
static void thin_out(void) {
    uint64_t interval = 2 * table->header.interval_bytes;
    STORE(table->header.interval_bytes, interval);
    STORE(table->state.drawn_interval_bytes, interval);
    STORE(table->state.quiet_interval_bytes, interval);
    table->state.least_interval_bytes = interval;
    table->header.is_thinned = 1;
    for (unsigned pool = 0; pool < 2; pool++) {
        for (unsigned slot = 1; slot < table->state.pool_count[pool]; slot++) {
            uint16_t index = (uint16_t)(pool * POOL_SLOTS + slot);
            struct sample *sample = &table->samples[index];
            if (!sample->address)
                continue;
            double chance = sampler_chance(sample->size, interval);
            double kept = (double)sample->weight * chance / (double)sample->size;
            if (kept >= 1)
                continue;
            if ((double)(sampler_random() >> 11) * 0x1p-53 < kept) {
                account(index, -1);
                sample->weight = (uint64_t)((double)sample->size / chance);
                sample->blocks = (uint32_t)(1 / chance + 0.5);
                account(index, +1);
            } else if (is_block(kind_of(sample))) {
                block_remove(sample->address, false);
            } else {
                mappings_remove(sample->address, sample->address + sample->size, false);
            }
        }
    }
}

static struct sample new_sample(uint16_t site, const void *address, size_t size, double chance) {
    table->sites[site].block_bytes = size < INT32_MAX ? size & INT32_MAX : INT32_MAX;
    return (struct sample){
        .address = (uintptr_t)address,
        .size = size,
        .weight = (uint64_t)((double)size / chance),
        .born_ns = monotonic_ns(),
        .blocks = (uint32_t)(1 / chance + 0.5),
        .site = site,
    };
}

/* An older sample at this address was released by a route that the tracer cannot see. */
static void block_forget(const void *address) {
    if (maybe_sampled(address))
        block_remove((uintptr_t)address, false);
}

static uint16_t block_insert(bool span, struct sample sample) {
    uint16_t index = slot_take(span, sample);
    if (index)
        block_link(index);
    return index;
}

static void thin_out_if_full(void) {
    if (table->state.pool_live[0] > THIN_AT_SAMPLES || table->state.pool_live[1] > THIN_AT_SAMPLES)
        thin_out();
}

void samples_add(enum site_kind kind, const void *address, size_t size, double chance) {
    uint16_t site = site_lock_current(kind);
    if (!site)
        return;
    struct sample sample = new_sample(site, address, size, chance);
    if (is_block(kind)) {
        block_forget(address);
        python_name_type(&table->sites[site]);
        table->sites[site].last_sample = block_insert(size >= SPAN_BYTES, sample);
    } else {
        mappings_remove(sample.address, sample.address + size, false);
        mapping_insert(sample);
    }
    sampler_tune(sample.born_ns);
    touches_note_sample(kind, size, sample.born_ns);
    thin_out_if_full();
    table_unlock();
}

/* Device memory has no pages to ask the kernel about, so none of its samples is a span. */
void samples_add_on_device(uint16_t site, const void *address, size_t size, double chance) {
    block_forget(address);
    block_insert(false, new_sample(site, address, size, chance));
    thin_out_if_full();
}
