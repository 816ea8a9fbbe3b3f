/* Adds the blocks of jemalloc, tcmalloc and mimalloc to the census.
 *
 * These allocators cut memory into slabs of equal blocks, and keep their records elsewhere. The
 * modules in ../allocators/ decode those records into `struct slab`. */
#include "scan.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_BLOCKS = 1 << 16, /* in one slab */
    LINK_FLAGS = 3,
    HEAD_BYTES = 64,
    HEAD_ALIGNMENT = 64 << 10,
    /* A block in a slab that was made after the census has no known size. This much of it is
     * searched, which covers the links of any container's node. */
    LATE_BLOCK_BYTES = 128,
};

static int by_start(const void *a, const void *b) {
    uint64_t first = ((const struct slab *)a)->start, second = ((const struct slab *)b)->start;
    return (first > second) - (first < second);
}

/* Stores slabs. Those with no block size are ranges of free space, and are kept apart. */
static void add_slabs(struct walk *walk, const struct slab *slabs, size_t count) {
    for (const struct slab *slab = slabs; slab < slabs + count; slab++) {
        if (!slab->block_bytes)
            PUSH(walk, walk->slab_space, *slab);
        else if (slab->count <= MAX_BLOCKS)
            PUSH(walk, walk->slabs, *slab);
        walk->are_slabs_sorted = false;
    }
}

/* Sorts both lists by address, and merges overlapping ranges of free space. */
static void sort_slabs(struct walk *walk) {
    qsort(walk->slabs.items, walk->slabs.count, sizeof(struct slab), by_start);
    struct slab *space = walk->slab_space.items;
    qsort(space, walk->slab_space.count, sizeof(struct slab), by_start);
    size_t kept = 0;
    for (size_t index = 0; index < walk->slab_space.count; index++)
        if (kept && space[index].start <= space[kept - 1].end)
            space[kept - 1].end = MAX(space[kept - 1].end, space[index].end);
        else
            space[kept++] = space[index];
    walk->slab_space.count = kept;
    walk->are_slabs_sorted = true;
}

/* Returns how many of these slabs start at or below the address. */
static size_t count_below(const struct slab *slabs, size_t count, uint64_t address) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = (low + high) / 2;
        if (address < slabs[middle].start)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static const struct slab *spanning(const struct slab *slabs, size_t count, uint64_t address) {
    size_t below = count_below(slabs, count, address);
    return below && address < slabs[below - 1].end ? &slabs[below - 1] : NULL;
}

const struct slab *slab_at(struct walk *walk, uint64_t address) {
    if (!walk->slabs.count && !walk->slab_space.count)
        return NULL;
    if (!walk->are_slabs_sorted)
        sort_slabs(walk);
    const struct slab *slab = spanning(walk->slabs.items, walk->slabs.count, address);
    return slab ? slab : spanning(walk->slab_space.items, walk->slab_space.count, address);
}

bool is_in_records(struct walk *walk, uint64_t address) {
    const struct slab *slab = slab_at(walk, address);
    /* Only a slab with free lists may have its record before its blocks. */
    return slab && address < slab->first && (!slab->count || slab->free_lists[0]);
}

/* Sets a bit for each block that is free now. */
static void read_free_blocks(struct walk *walk, const struct slab *slab, uint64_t *bits) {
    size_t bytes = (slab->count + 63) / 64 * 8;
    memset(bits, 0, bytes);
    if (slab->free_bitmap)
        fetch(walk, slab->free_bitmap, bits, bytes);
    for (int list = 0; list < SLAB_LISTS && slab->free_lists[list]; list++) {
        uint64_t link = word_at(walk, slab->free_lists[list]) & ~(uint64_t)LINK_FLAGS;
        for (;; link = word_at(walk, link)) {
            uint64_t index = (link - slab->first) / slab->block_bytes;
            if (index >= slab->count || (link - slab->first) % slab->block_bytes ||
                bits[index / 64] >> index % 64 & 1)
                break;
            bits[index / 64] |= 1ULL << index % 64;
        }
    }
}

/* Adds a slab's blocks to the census. A block that does not end on a grain is joined to the
 * next, and the result is in use if any of its parts is. */
static void add_slab_blocks(struct walk *walk, const struct slab *slab) {
    uint64_t bits[MAX_BLOCKS / 64], start = slab->first & -GRAIN;
    read_free_blocks(walk, slab, bits);
    add_block(walk, slab->start, start, FREE);
    bool is_used = false;
    for (uint64_t index = 0; index < slab->count; index++) {
        uint64_t end = slab->first + (index + 1) * slab->block_bytes;
        is_used |= !(bits[index / 64] >> index % 64 & 1);
        if (end % GRAIN && index + 1 < slab->count)
            continue;
        end += -end % GRAIN;
        add_block(walk, start, end, is_used ? classify(walk, start, end) : FREE);
        start = end, is_used = false;
    }
    add_block(walk, start, slab->end, FREE);
}

/* The finder's `claim`: adds the slab or the free space at `start`. Returns its size, or 0. */
EXPORT uint64_t claim_slab(struct walk *walk, const struct slab_search *search, uint64_t start,
                           uint64_t end) {
    const struct slab *slab = slab_at(walk, start);
    if (!slab && start % HEAD_ALIGNMENT == 0) {
        char head[HEAD_BYTES];
        fetch(walk, start, head, sizeof head);
        const struct slab *found = NULL;
        int64_t count = search->slabs_behind(start, head, &found);
        if (count < 0)
            fail(walk, GONE);
        add_slabs(walk, found, count);
        slab = slab_at(walk, start);
    }
    if (!slab)
        return 0;
    if (!slab->block_bytes) {
        size_t next = count_below(walk->slabs.items, walk->slabs.count, start);
        end = MIN(end, slab->end);
        end = next < walk->slabs.count ? MIN(end, walk->slabs.items[next].start) : end;
        add_block(walk, start, end, FREE);
        return end - start;
    }
    /* A slab that spans two mappings was added whole when it was first met. */
    if (!walk->extents.count || walk->extents.items[walk->extents.count - 1].end <= slab->start)
        add_slab_blocks(walk, slab);
    return slab->end - start;
}

bool is_free_in_slab(struct walk *walk, uint64_t address) {
    const struct slab *slab = slab_at(walk, address);
    if (!slab || slab->block_bytes < GRAIN || address < slab->first)
        return false;
    uint64_t bits[MAX_BLOCKS / 64], index = (address - slab->first) / slab->block_bytes;
    read_free_blocks(walk, slab, bits);
    return index < slab->count && bits[index / 64] >> index % 64 & 1;
}

uint64_t slab_block_end(struct walk *walk, const struct slab *slab, uint64_t address) {
    if (is_in_records(walk, address))
        return 0;
    if (!slab->block_bytes || address < slab->first || (address - slab->first) % slab->block_bytes)
        return address % GRAIN ? 0 : address + LATE_BLOCK_BYTES;
    /* The bitmap may be another slab's by now, so it is not trusted. Free lists can be checked
     * by where they point. */
    if (slab->free_bitmap)
        return MIN(address + MAX(slab->block_bytes, LATE_BLOCK_BYTES), slab->end);
    return is_free_in_slab(walk, address) ? 0 : MIN(address + slab->block_bytes, slab->end);
}

/* Adds slabs, before the census. */
EXPORT int64_t walk_add_slabs(struct walk *walk, const struct slab *slabs, size_t count) {
    GUARD(walk);
    add_slabs(walk, slabs, count);
    return 0;
}

/* Whether a slab starts in this range. */
EXPORT int64_t walk_has_slabs(struct walk *walk, uint64_t start, uint64_t end) {
    slab_at(walk, start);
    const struct slab *slabs = walk->slabs.items;
    return count_below(slabs, walk->slabs.count, end - 1) >
           count_below(slabs, walk->slabs.count, start - 1);
}

/* After the census, frees the blocks listed in the filled part of a thread's cache. The cache
 * becomes a leaf, since it still has the addresses of blocks that it has handed out. */
EXPORT int64_t walk_free_cached(struct walk *walk, uint64_t start, uint64_t end) {
    GUARD(walk);
    struct block block;
    if (block_at(walk, start, &block) && kind_of(walk, block.id) == RAW)
        walk->states.items[block.id] |= LEAF;
    for (uint64_t at = start; at < end; at += 8) {
        uint64_t address = word_at(walk, at);
        const struct slab *slab = slab_at(walk, address);
        if (slab && slab->block_bytes >= GRAIN && block_at(walk, address, &block) &&
            block.start == address)
            mark_free(walk, block);
    }
    return 0;
}

/* After the census, frees a list of cached blocks of one size, linked by their first words. The
 * list must have this `length` or, if that is 0, end with `last`. */
EXPORT int64_t walk_free_chain(struct walk *walk, uint64_t first, uint64_t last, uint64_t length) {
    GUARD(walk);
    const struct slab *first_slab = slab_at(walk, first);
    struct block block;
    uint64_t count = 0, final = 0;
    for (uint64_t link = first; link; final = link, link = word_at(walk, link)) {
        const struct slab *slab = slab_at(walk, link);
        if (!slab || slab->block_bytes != first_slab->block_bytes || slab->block_bytes < GRAIN ||
            !block_at(walk, link, &block) || block.start != link || ++count > MAX_BLOCKS)
            return 0;
    }
    if (length ? count != length : final != last)
        return 0;
    for (uint64_t link = first; count-- && block_at(walk, link, &block); link = word_at(walk, link))
        mark_free(walk, block);
    return 0;
}
