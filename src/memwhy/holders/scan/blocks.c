/* The census's index of blocks, from address to id and back, and random samples of them.
 *
 * Ids rise with addresses. A run of small blocks is an extent, with a bit in `starts` for each
 * block's first grain, so a block's id is a count of bits. */
#include "scan.h"

enum { MAX_BLOCKS = 1 << 30 };

void add_block(struct walk *walk, uint64_t start, uint64_t end, uint8_t state) {
    struct extent *last =
        walk->extents.count ? &walk->extents.items[walk->extents.count - 1] : NULL;
    if (start >= end || (last && start < last->end))
        return;
    uint32_t id = walk->states.count;
    uint64_t bytes = end - start;
    if (id >= MAX_BLOCKS)
        fail(walk, TOO_LARGE);
    if (bytes >= LARGE_BYTES) {
        bytes = resident_bytes(walk, start, end);
        uint64_t unsure = unsure_bytes(walk, start, end);
        if (state == FREE)
            bytes -= unsure;
        else
            walk->totals.unsure_bytes += unsure;
        PUSH(walk, walk->extents, (struct extent){start, end, bytes, id, 0});
    } else {
        if (!last || !last->first_word || last->end != start) {
            PUSH(walk, walk->extents, (struct extent){start, end, 0, id, walk->starts.count});
            last = &walk->extents.items[walk->extents.count - 1];
        }
        last->end = end;
        uint64_t grain = (start - last->start) / GRAIN, word = last->first_word + grain / 64;
        while (walk->starts.count <= last->first_word + (end - 1 - last->start) / GRAIN / 64) {
            PUSH(walk, walk->ranks, id + (walk->starts.count > word));
            PUSH(walk, walk->starts, 0);
        }
        walk->starts.items[word] |= 1ULL << grain % 64;
    }
    PUSH(walk, walk->states, state);
    struct totals *totals = &walk->totals;
    totals->blocks += state > OPAQUE;
    *(state == FREE     ? &totals->free_bytes
      : state == OPAQUE ? &totals->opaque_bytes
                        : &totals->live_bytes) += bytes;
}

void mark_free(struct walk *walk, struct block block) {
    if (kind_of(walk, block.id) == FREE)
        return;
    uint64_t bytes = block.end - block.start;
    bytes = bytes < LARGE_BYTES
                ? bytes
                : MIN(resident_bytes(walk, block.start, block.end), walk->totals.live_bytes);
    walk->states.items[block.id] = FREE;
    walk->totals.blocks--;
    walk->totals.live_bytes -= bytes;
    walk->totals.free_bytes += bytes;
}

/* Returns the start of the first small block after this address, or the extent's end. */
static inline uint64_t start_after(const struct walk *walk, const struct extent *extent,
                                   uint64_t address) {
    const uint64_t *words = walk->starts.items + extent->first_word;
    uint64_t grain = (address - extent->start) / GRAIN, word = grain / 64;
    uint64_t last_word = (extent->end - 1 - extent->start) / GRAIN / 64;
    uint64_t bits = words[word] & (~1ULL << grain % 64);
    while (!bits && word < last_word)
        bits = words[++word];
    return bits ? extent->start + (word * 64 + __builtin_ctzll(bits)) * GRAIN : extent->end;
}

/* Baseline x86-64 has no instruction for this, and the builtin would be a call into libgcc. */
static inline uint32_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

static inline const struct extent *extent_at(struct walk *walk, uint64_t address) {
    const struct extent *all = walk->extents.items;
    size_t low = 0, count = walk->extents.count;
    if (!count || address < all[0].start || address >= all[count - 1].end)
        return NULL;
    uint32_t *hint = &walk->extent_hints[address / EXTENT_HINT_BYTES % EXTENT_HINTS];
    const struct extent *hinted = &all[*hint];
    if (address - hinted->start < hinted->end - hinted->start)
        return hinted;
    for (; count > 1; count -= count / 2)
        low += all[low + count / 2].start <= address ? count / 2 : 0;
    if (address >= all[low].end)
        return NULL;
    *hint = low;
    return &all[low];
}

bool block_at(struct walk *walk, uint64_t address, struct block *block) {
    const struct extent *extent = extent_at(walk, address);
    if (!extent)
        return false;
    *block = (struct block){extent->start, extent->end, extent->first};
    if (!extent->first_word)
        return true;
    const uint64_t *words = walk->starts.items + extent->first_word;
    uint64_t grain = (address - extent->start) / GRAIN, word = grain / 64;
    uint64_t bits = words[word] & (~0ULL >> (63 - grain % 64));
    block->id = walk->ranks.items[extent->first_word + word] + count_bits(bits) - 1;
    while (!bits)
        bits = words[--word];
    block->start += (word * 64 + 63 - __builtin_clzll(bits)) * GRAIN;
    block->end = start_after(walk, extent, address);
    return true;
}

/* Returns the extent of a block of the census. It is usually the last one that was asked for. */
static const struct extent *extent_of_id(struct walk *walk, uint32_t id) {
    const struct extent *all = walk->extents.items, *extent = all + walk->cursor_extent;
    bool is_last = walk->cursor_extent + 1 == walk->extents.count;
    if (extent->first <= id && (is_last || id < extent[1].first))
        return extent;
    extent = all;
    for (size_t count = walk->extents.count; count > 1; count -= count / 2)
        extent += extent[count / 2].first <= id ? count / 2 : 0;
    walk->cursor_extent = extent - all;
    walk->cursor_word = 0;
    return extent;
}

/* Returns the index, within a small block's extent, of the word of `starts` that has its bit. A
 * traversal takes blocks in address order, so that is usually the last such word or the next. */
static size_t word_of_id(struct walk *walk, const struct extent *extent, uint32_t id) {
    const uint32_t *ranks = walk->ranks.items + extent->first_word;
    size_t count = (extent->end - 1 - extent->start) / GRAIN / 64 + 1, word = walk->cursor_word;
    word += word + 1 < count && ranks[word + 1] <= id;
    if (ranks[word] > id || (word + 1 < count && ranks[word + 1] <= id))
        for (word = 0; count > 1; count -= count / 2)
            word += ranks[word + count / 2] <= id ? count / 2 : 0;
    return walk->cursor_word = word;
}

struct block block_by_id(struct walk *walk, uint32_t id) {
    if (id >= walk->first_late)
        return walk->late.items[id - walk->first_late];
    const struct extent *extent = extent_of_id(walk, id);
    if (!extent->first_word)
        return (struct block){extent->start, extent->end, id};
    size_t word = word_of_id(walk, extent, id);
    uint64_t bits = walk->starts.items[extent->first_word + word];
    for (uint32_t earlier = id - walk->ranks.items[extent->first_word + word]; earlier; earlier--)
        bits &= bits - 1;
    uint64_t start = extent->start + (word * 64 + __builtin_ctzll(bits)) * GRAIN;
    return (struct block){start, start_after(walk, extent, start), id};
}

inline bool next_block(const struct walk *walk, struct block *block, size_t *index) {
    if (++block->id >= walk->first_late)
        return false;
    *index += block->end == walk->extents.items[*index].end;
    const struct extent *extent = &walk->extents.items[*index];
    block->start = MAX(block->end, extent->start);
    block->end = extent->first_word ? start_after(walk, extent, block->start) : extent->end;
    return true;
}

static uint64_t size_in(const struct extent *extent, struct block block) {
    return extent->first_word ? block.end - block.start : extent->resident_bytes;
}

uint64_t block_bytes(struct walk *walk, struct block block) {
    return size_in(extent_at(walk, block.start), block);
}

/* Whether a block that was in use at this census spans the address. */
EXPORT int64_t walk_had_block(struct walk *walk, uint64_t address) {
    struct block block;
    return block_at(walk, address, &block) && kind_of(walk, block.id) != FREE;
}

/* Returns the address of the Python object in the block that spans this address, or 0. */
EXPORT int64_t walk_object_at(struct walk *walk, uint64_t address) {
    struct block block;
    bool is_object = block_at(walk, address, &block) && kind_of(walk, block.id) >= OBJECT;
    return is_object ? object_in(walk, block) : 0;
}

/* Returns the bytes that a block has gained since an earlier census. A block that took the place
 * of another as large has gained nothing, so memory that only turns over is rarely sampled. */
static uint64_t gain_of(struct walk *earlier, struct block block, uint64_t weight) {
    struct block then;
    if (!block_at(earlier, block.start, &then) || then.start != block.start ||
        kind_of(earlier, then.id) == FREE)
        return weight;
    return weight - MIN(weight, size_in(extent_at(earlier, block.start), then));
}

/* Restores the min-heap of priorities after its root was replaced. */
static void sift_down(struct sample *samples, double *priorities, size_t count) {
    for (size_t at = 0, child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && priorities[child + 1] < priorities[child];
        if (priorities[at] <= priorities[child])
            return;
        struct sample sample = samples[at];
        double priority = priorities[at];
        samples[at] = samples[child], priorities[at] = priorities[child];
        samples[child] = sample, priorities[child] = priority;
    }
}

/* The state of walk_sample. `samples` and `priorities` form a min-heap of `count` entries. */
struct sampling {
    struct walk *earlier;
    struct sample *samples;
    double *priorities;
    size_t count;
    int least_kind;
    uint64_t random;
};

/* Gives a block of `size_bytes` its chance to replace the sample with the lowest priority. */
static inline void offer(const struct walk *walk, struct sampling *sampling, struct block block,
                         uint64_t size_bytes) {
    int kind = kind_of(walk, block.id);
    /* An object that waits on one of Python's free lists has no pointer, and is not lost. */
    bool is_spare = kind == RAW && walk->states.items[block.id] & LEAF;
    if (kind < sampling->least_kind || is_spare)
        return;
    uint64_t gain = sampling->earlier ? gain_of(sampling->earlier, block, size_bytes) : size_bytes;
    /* The high bits of this linear congruential generator, which is Knuth's, are the good ones. */
    sampling->random = sampling->random * 6364136223846793005ULL + 1442695040888963407ULL;
    double uniform = (int64_t)((sampling->random >> 11) + 1) * 0x1p-53;
    if ((int64_t)gain > sampling->priorities[0] * uniform) {
        sampling->priorities[0] = gain / uniform;
        sampling->samples[0] = (struct sample){block.start, block.end - block.start, gain};
        sift_down(sampling->samples, sampling->priorities, sampling->count);
    }
}

/* Offers each block of an extent. Going through its bitmap is three times as fast as next_block. */
static inline void offer_extent(const struct walk *walk, struct sampling *sampling,
                                const struct extent *extent) {
    struct block block = {extent->start, extent->end, extent->first};
    const uint64_t *words = walk->starts.items + extent->first_word;
    size_t count = extent->first_word ? (extent->end - 1 - extent->start) / GRAIN / 64 + 1 : 0;
    /* Each bit ends the block before it, so the bit of the extent's first block is left out. */
    for (size_t word = 0; word < count; word++)
        for (uint64_t bits = word ? words[word] : words[0] & ~1ULL; bits; bits &= bits - 1) {
            block.end = extent->start + (word * 64 + __builtin_ctzll(bits)) * GRAIN;
            offer(walk, sampling, block, block.end - block.start);
            block = (struct block){block.end, extent->end, block.id + 1};
        }
    offer(walk, sampling, block, size_in(extent, block));
}

/* Samples the bytes that are new since an earlier census or, without one, all bytes. Entries
 * that are left with no weight are unused.
 *
 * This is priority sampling: the weights are unbiased, and one huge block takes only one entry. */
EXPORT int64_t walk_sample(struct walk *walk, struct walk *earlier, struct sample *samples,
                           double *priorities, size_t count, uint64_t with_opaque) {
    struct sampling sampling = {earlier, samples, priorities, count, with_opaque ? OPAQUE : RAW, 0};
    for (size_t index = 0; index < walk->extents.count; index++)
        offer_extent(walk, &sampling, &walk->extents.items[index]);
    samples[0].weight_bytes = 0; /* the lowest priority only sets the threshold */
    for (size_t index = 1; index < count; index++)
        if (samples[index].weight_bytes)
            samples[index].weight_bytes = MAX(samples[index].weight_bytes, priorities[0]);
    return 0;
}

/* Finds objects that are new since an earlier census: up to `each` of every one of these types.
 * Those of the first type come first in `objects`, and unused entries stay 0. */
EXPORT int64_t walk_new_objects(struct walk *walk, struct walk *earlier, const uint64_t *types,
                                size_t type_count, uint64_t *objects, size_t each) {
    GUARD(walk);
    struct block block = {0};
    size_t left = type_count * each;
    for (size_t index = 0; left && next_block(walk, &block, &index);) {
        if (kind_of(walk, block.id) < OBJECT || walk_had_block(earlier, block.start))
            continue;
        uint64_t object = object_in(walk, block);
        uint64_t type = word_at(walk, object + walk->python.object_type);
        for (size_t place = 0; place < type_count * each; place++)
            if (types[place / each] == type && !objects[place]) {
                objects[place] = object;
                left--;
                break;
            }
    }
    return 0;
}
