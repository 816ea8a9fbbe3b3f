/* Recognises pymalloc's pools, which hold blocks of one size behind a header. The header's
 * layout comes from ../allocators/pymalloc.py. */
#include "scan.h"

#include <string.h>

enum { MAX_POOL_BYTES = 64 << 10 };

struct pool_layout {
    uint64_t used, first_free, size_class, fresh_offset, last_offset; /* offsets of fields */
    uint64_t header_bytes, class_step_bytes, max_block_bytes;
};

static uint64_t uint32_at(struct walk *walk, uint64_t address) {
    return (uint32_t)(word_at(walk, address) >> address % 8 * 8);
}

/* Adds the blocks of the pool at `start` to the census. Returns the pool's size, or 0 if its
 * header is not consistent. Blocks from `fresh` on have never been handed out. */
EXPORT uint64_t claim_pool(struct walk *walk, const struct pool_layout *layout, uint64_t start,
                           uint64_t end) {
    uint64_t size = (uint32_at(walk, start + layout->size_class) + 1) * layout->class_step_bytes;
    uint64_t bytes = uint32_at(walk, start + layout->last_offset) + size;
    uint64_t fresh = uint32_at(walk, start + layout->fresh_offset), header = layout->header_bytes;
    if (size > layout->max_block_bytes || bytes < LEAST_PAGE_BYTES || bytes > MAX_POOL_BYTES ||
        bytes & (bytes - 1) || start % bytes || bytes > end - start || fresh > bytes ||
        fresh <= header || (fresh - header) % size)
        return 0;
    bool is_used = uint32_at(walk, start + layout->used), is_free[MAX_POOL_BYTES / GRAIN];
    memset(is_free, 0, bytes / GRAIN);
    for (uint64_t link = word_at(walk, start + layout->first_free);
         is_used && link - start < bytes && !is_free[(link - start) / GRAIN];
         link = word_at(walk, link))
        is_free[(link - start) / GRAIN] = true;
    uint64_t top = start + (is_used ? fresh : header);
    add_block(walk, start, start + header, FREE);
    for (uint64_t at = start + header; at < top; at += size)
        add_block(walk, at, at + size,
                  is_free[(at - start) / GRAIN] ? FREE : classify(walk, at, at + size));
    add_block(walk, top, start + bytes, FREE);
    return bytes;
}
