/* The set of live samples: blocks, found by address, and mappings, found by range.
 *
 * Blocks are in a hash table behind a Bloom filter, so that free rejects most addresses without the
 * lock. Mappings are in an array sorted by address, since munmap may cut any part out of one. Slots
 * come from two pools: one for small blocks, and one for spans, which are the mappings and the
 * large blocks. Static functions need the table's lock unless they say otherwise. */
#include "tracer.h"

#include <string.h>

enum {
    /* A smaller block is assumed to be resident, as malloc's own headers touch much of it. */
    MIN_SPAN_BYTES = 64 << 10,
    /* A pool with more live samples than this is thinned out, before it can overflow. */
    THIN_AT_SAMPLES = POOL_SLOTS * 7 / 8,
    /* Releasing this much of what was never sampled, such as a file, may end a peak too. */
    LARGE_RANGE_BYTES = 1 << 20,
    /* Sampling that was thinned out may become finer again once this few samples are left. */
    RELAX_AT_SAMPLES = POOL_SLOTS / 8,
    /* A search without the lock gives up here, as a chain that is changing may never end. */
    MAX_UNLOCKED_STEPS = 64,
};

static bool is_span(uint16_t index) {
    return index >= POOL_SLOTS;
}

/* Return whether samples of this `kind` are found by address, and not by range. */
static bool is_block(enum site_kind kind) {
    return kind == SITE_BLOCK || kind == SITE_OBJECT || kind >= SITE_FIRST_DEVICE;
}

static enum site_kind sample_kind(const struct sample *sample) {
    return table->sites[sample->site].kind;
}

/* Return the head of the hash chain for `address`. Addresses with the same filter bit share a
 * chain, so one walk tells whether that bit can be cleared. */
static uint16_t *address_bucket(uintptr_t address) {
    return &table->state.sample_buckets[hash_mix(filter_bit(address), 0) % BUCKETS];
}

/* Add sample `index` to its site's and the process's totals if `sign` is +1, or subtract it if
 * -1. */
static void adjust_totals(uint16_t index, int sign) {
    const struct sample *sample = &table->samples[index];
    int64_t bytes = sign * (int64_t)sample->weight;
    site_adjust(sample->site, bytes, sign * (int64_t)sample->blocks, is_span(index));
    if (!is_span(index) && sample_kind(sample) < SITE_FIRST_DEVICE)
        table->state.small_bytes += (uint64_t)bytes;
    if (sample_kind(sample) == SITE_OBJECT)
        table->header.promoted_objects += (uint64_t)sign;
}

/* Store `sample` in the pool of spans or of small samples, and add it to the totals. Returns its
 * index, or 0 if there is no room. */
static uint16_t slot_take(bool span, struct sample sample) {
    struct tracer_state *state = &table->state;
    uint16_t index = state->pool_free[span];
    if (index) {
        state->pool_free[span] = table->samples[index].next;
    } else {
        size_t bytes = (state->pool_count[span] + 1) * sizeof sample;
        if (!table_reserve(span ? SPANS : SMALL_SAMPLES, bytes)) {
            table->header.lost_samples++;
            return 0;
        }
        index = (uint16_t)(span * POOL_SLOTS + state->pool_count[span]++);
        table->header.small_count = state->pool_count[0];
        table->header.span_count = state->pool_count[1];
    }
    state->pool_live[span]++;
    table->samples[index] = sample;
    adjust_totals(index, +1);
    return index;
}

/* Subtract sample `index` from the totals, and free its slot. No chain may still lead to it. */
static void slot_release(uint16_t index) {
    struct tracer_state *state = &table->state;
    struct sample *sample = &table->samples[index];
    adjust_totals(index, -1);
    STORE(sample->address, 0);
    STORE(sample->next, state->pool_free[is_span(index)]);
    state->pool_free[is_span(index)] = index;
    state->pool_live[is_span(index)]--;
    if (state->pool_live[0] + state->pool_live[1] < RELAX_AT_SAMPLES)
        state->min_interval_bytes = 0;
}

/* Add sample `index` to the hash table and the filter. */
static void block_link(uint16_t index) {
    struct sample *sample = &table->samples[index];
    uint16_t *bucket = address_bucket(sample->address);
    size_t bit = filter_bit(sample->address);
    STORE(sample->next, *bucket);
    PUBLISH(*bucket, index);
    uint64_t *word = &table->state.filter[bit / 64];
    STORE(*word, *word | 1ULL << bit % 64);
}

/* Remove the sample of the block at `address`, if there is one. `is_release` is true if the block
 * is about to be freed, so that the peak must be checked first. It is false if the memory has gone
 * already, or if only the sample is being dropped. */
static void block_remove(uintptr_t address, bool is_release) {
    size_t bit = filter_bit(address);
    bool bit_is_shared = false;
    for (uint16_t index = *address_bucket(address); is_release && index;) {
        const struct sample *sample = &table->samples[index];
        if (sample->address == address && sample_kind(sample) < SITE_FIRST_DEVICE) {
            peak_update(sample->size);
            if (is_span(index))
                peak_note_release(sample, address, address + sample->size);
        }
        index = sample->next;
    }
    uint32_t *version = &table->state.chain_version;
    STORE(*version, *version + 1);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    for (uint16_t *link = address_bucket(address); *link;) {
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

/* Return true if `address` certainly has no sample. This takes no lock: most hits in the filter are
 * false positives, and many threads would contend for it. The answer counts only if `chain_version`
 * shows that no sample was unlinked meanwhile. */
static bool is_certainly_absent(uintptr_t address) {
    uint32_t version = __atomic_load_n(&table->state.chain_version, __ATOMIC_ACQUIRE);
    uint16_t index = __atomic_load_n(address_bucket(address), __ATOMIC_ACQUIRE);
    for (int steps = 0; index && steps < MAX_UNLOCKED_STEPS; steps++) {
        if (LOAD(table->samples[index].address) == address)
            return false;
        index = LOAD(table->samples[index].next);
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return !index && version % 2 == 0 && version == LOAD(table->state.chain_version);
}

void samples_remove_block(const void *block) {
    if (!block || !table || is_certainly_absent((uintptr_t)block) || !tracer_enter_to_release())
        return;
    if (table_lock()) {
        block_remove((uintptr_t)block, true);
        table_unlock();
    }
    tracer_leave();
}

/* Return the position in `mappings` of the highest one that starts below `end`, or their count if
 * there is none. */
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

/* Add a mapping's `sample`, which must overlap no other. It is dropped if there is no room. */
static void mapping_insert(struct sample sample) {
    uint32_t *count = &table->state.mapping_count;
    if (!table_reserve(MAPPINGS, (*count + 1) * sizeof(uint16_t)))
        return;
    uint32_t position = mapping_position(sample.address);
    uint16_t index = slot_take(true, sample), *entry = &table->mappings[position];
    if (!index)
        return;
    memmove(entry + 1, entry, (*count - position) * sizeof *entry);
    *entry = index;
    ++*count;
}

/* Add the part [start, end) of the removed mapping `whole`, with its share of the weight. */
static void mapping_keep_part(struct sample whole, uintptr_t start, uintptr_t end) {
    if (start >= end)
        return;
    whole.weight = (uint64_t)((double)whole.weight * (double)(end - start) / (double)whole.size);
    whole.address = start;
    whole.size = end - start;
    mapping_insert(whole);
}

/* Return the highest sampled mapping that overlaps [start, end), or NULL. */
static const struct sample *find_overlapping_mapping(uintptr_t start, uintptr_t end) {
    uint32_t position = mapping_position(end);
    if (position == table->state.mapping_count)
        return NULL;
    const struct sample *sample = &table->samples[table->mappings[position]];
    return sample->address + sample->size > start ? sample : NULL;
}

/* Cut [start, end) out of the sampled mappings, and keep what lies outside it. `is_release` is as
 * for block_remove. Returns the kind of the lowest mapping cut, or SITE_BLOCK if none was. */
static enum site_kind mappings_remove(uintptr_t start, uintptr_t end, bool is_release) {
    enum site_kind kind = SITE_BLOCK;
    uint32_t *count = &table->state.mapping_count, position;
    while ((position = mapping_position(end)) < *count) {
        uint16_t *entry = &table->mappings[position];
        struct sample sample = table->samples[*entry];
        if (sample.address + sample.size <= start)
            break;
        kind = sample_kind(&sample);
        uintptr_t sample_end = sample.address + sample.size;
        if (is_release)
            peak_note_release(&sample, start > sample.address ? start : sample.address,
                              end < sample_end ? end : sample_end);
        slot_release(*entry);
        memmove(entry, entry + 1, (--*count - position) * sizeof *entry);
        mapping_keep_part(sample, end, sample_end);
        mapping_keep_part(sample, sample.address, start);
    }
    return kind;
}

/* Prepare for the release of `size` bytes at `start`: enter the tracer, take the lock and check the
 * peak. If it returns true, the caller must unlock and leave. It returns false if the release
 * cannot matter, or if the table is not available. */
static bool begin_release(uintptr_t start, size_t size) {
    bool is_large = size >= LARGE_RANGE_BYTES;
    if (!table || !(is_large || LOAD(table->state.mapping_count)) || start + size <= start ||
        !tracer_enter_to_release())
        return false;
    if (!table_lock()) {
        tracer_leave();
        return false;
    }
    if (is_large || find_overlapping_mapping(start, start + size))
        peak_update(size);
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
    const struct sample *mapping = find_overlapping_mapping(start, start + 1);
    if (mapping && mapping->address == start)
        mappings_remove(start, start + mapping->size, true);
    table_unlock();
    tracer_leave();
}

void samples_note_drop(const void *address, size_t size) {
    uintptr_t start = (uintptr_t)address;
    if (size < MIN_SPAN_BYTES || !begin_release(start, size))
        return;
    const struct sample *mapping = find_overlapping_mapping(start, start + size);
    if (mapping)
        peak_note_drop(mapping, size);
    table_unlock();
    tracer_leave();
}

/* Make room in a full pool: double the interval, and keep each sample only with the probability
 * that it would have had at that interval. Survivors gain weight, so the totals stay unbiased. */
static void thin_out(void) {
    uint64_t interval = 2 * table->header.interval_bytes;
    STORE(table->header.interval_bytes, interval);
    STORE(table->state.drawn_interval_bytes, interval);
    STORE(table->state.quiet_interval_bytes, interval);
    table->state.min_interval_bytes = interval;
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
                adjust_totals(index, -1);
                sample->weight = (uint64_t)((double)sample->size / chance);
                sample->blocks = (uint32_t)(1 / chance + 0.5);
                adjust_totals(index, +1);
            } else if (is_block(sample_kind(sample))) {
                block_remove(sample->address, false);
            } else {
                mappings_remove(sample->address, sample->address + sample->size, false);
            }
        }
    }
}

/* Return a sample weighted by 1 / `chance`, and note its size in `site`. */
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

/* Remove an older sample at a new block's `address`. Its block was freed by a route that the tracer
 * cannot see. */
static void remove_stale_block(const void *address) {
    if (maybe_sampled(address))
        block_remove((uintptr_t)address, false);
}

/* Store a block's `sample` and make it findable. Returns its index, or 0 if there is no room. */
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
        remove_stale_block(address);
        python_name_type(&table->sites[site]);
        table->sites[site].last_sample = block_insert(size >= MIN_SPAN_BYTES, sample);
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
    remove_stale_block(address);
    block_insert(false, new_sample(site, address, size, chance));
    thin_out_if_full();
}
