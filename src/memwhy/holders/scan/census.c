/* Lists the blocks. Each allocator's own loop recognises them: see ../allocators/. */
#include "scan.h"

#include <malloc.h>

enum {
    OWN_MAPPING_BYTES = 128 << 10,
    /* A walk reads each block a few times. Far more means that the heap is not what it seems. */
    WORK_PER_BYTE = 16,
};

void add_opaque(struct walk *walk, uint64_t start, uint64_t end) {
    for (uint64_t next; start < end; start = next) {
        next = MIN(end, (start | (STEP_BYTES - 1)) + 1);
        add_block(walk, start, next, OPAQUE);
    }
}

uint64_t live_block_end(struct walk *walk, uint64_t address) {
    const struct slab *slab = slab_at(walk, address);
    if (slab)
        return slab_block_end(walk, slab, address);
    uint64_t end = 0;
    for (size_t index = 0; index < walk->finders.count && !end; index++) {
        const struct finder *finder = &walk->finders.at[index];
        end = finder->block_end ? finder->block_end(walk, finder->layout, address) : 0;
    }
    return end;
}

/* The regions are in order, and start at multiples of the grain. */
EXPORT int64_t walk_begin_census(struct walk *walk, const struct region *regions, size_t count,
                                 const struct finder *finders, size_t finder_count) {
    GUARD(walk);
    /* Large tables then grow in place, and go back to the kernel when they are freed. */
    mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
    PUSH(walk, walk->states, FREE);
    PUSH(walk, walk->starts, 0);
    PUSH(walk, walk->ranks, 0);
    for (size_t index = 0; index < count; index++) {
        PUSH(walk, walk->regions, regions[index]);
        walk->work_budget_bytes += WORK_PER_BYTE * (regions[index].end - regions[index].start);
    }
    for (size_t index = 0; index < finder_count; index++)
        PUSH(walk, walk->finders, finders[index]);
    return 0;
}

/* Offers each resident page to the finders. The rest are opaque blocks, or are left out. */
EXPORT int64_t walk_add_pages(struct walk *walk, uint64_t start, uint64_t end, uint64_t is_heap) {
    GUARD(walk);
    for (uint64_t at = start, bytes; (at = next_resident(walk, at, end)) < end; at += bytes) {
        bytes = 0;
        for (size_t index = 0; index < walk->finders.count && !bytes && !(at % STEP_BYTES); index++)
            bytes = walk->finders.at[index].claim(walk, walk->finders.at[index].layout, at, end);
        if (!bytes) {
            bytes = MIN(STEP_BYTES - at % STEP_BYTES, end - at);
            if (is_heap && !unsure_bytes(walk, at, at + bytes))
                add_block(walk, at, at + bytes, OPAQUE);
        }
    }
    return 0;
}

EXPORT int64_t walk_end_census(struct walk *walk) {
    walk->first_late = walk->states.count;
    forget_pages(walk);
    return 0;
}
