/* Drives the census: offers each resident page to the allocators' finders, which add the blocks
 * that they recognise. The finders are set up in ../allocators/. */
#include "scan.h"

#include <malloc.h>

enum {
    OWN_MAPPING_BYTES = 128 << 10,
    /* A walk reads each block a few times. Far more work means that the heap is corrupt or
     * misread. */
    WORK_PER_BYTE = 16,
};

void add_opaque(struct walk *walk, uint64_t start, uint64_t end) {
    for (uint64_t next; start < end; start = next) {
        next = MIN(end, (start | (LEAST_PAGE_BYTES - 1)) + 1);
        add_block(walk, start, next, OPAQUE);
    }
}

uint64_t live_block_end(struct walk *walk, uint64_t address) {
    const struct slab *slab = slab_at(walk, address);
    if (slab && (slab->block_bytes || region_of(walk, address)))
        return slab_block_end(walk, slab, address);
    uint64_t end = 0;
    for (size_t index = 0; index < walk->finders.count && !end; index++) {
        const struct finder *finder = &walk->finders.items[index];
        end = finder->block_end ? finder->block_end(walk, finder->layout, address) : 0;
    }
    return slab && !end ? slab_block_end(walk, slab, address) : end;
}

/* Starts a census. The regions are in address order, and start at multiples of GRAIN. */
EXPORT int64_t walk_begin_census(struct walk *walk, const struct region *regions, size_t count,
                                 const struct finder *finders, size_t finder_count) {
    GUARD(walk);
    /* With a fixed threshold, our large tables get their own mappings: they grow without a copy,
     * and go back to the kernel when they are freed. */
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

/* Offers each resident page of a range to the finders. With `is_heap`, a page that none of them
 * claims becomes an opaque block. Otherwise it is left out. */
EXPORT int64_t walk_add_pages(struct walk *walk, uint64_t start, uint64_t end, uint64_t is_heap) {
    GUARD(walk);
    for (uint64_t at = start, bytes; (at = next_resident(walk, at, end)) < end; at += bytes) {
        bytes = 0;
        for (size_t index = 0; index < walk->finders.count && !bytes && !(at % LEAST_PAGE_BYTES);
             index++)
            bytes =
                walk->finders.items[index].claim(walk, walk->finders.items[index].layout, at, end);
        if (!bytes) {
            bytes = MIN(LEAST_PAGE_BYTES - at % LEAST_PAGE_BYTES, end - at);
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
