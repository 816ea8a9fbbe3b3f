/* Reads the chunk headers of glibc's malloc, with the layout from ../allocators/glibc.py. No
 * other code reads them.
 *
 * `chunk` is the address of a header, and `contents` the address that malloc returned. */
#include "scan.h"

enum {
    CONVINCING_CHUNKS = 8, /* so many headers in a row are no accident */
    MAX_ALIGNMENT = 2 << 20,
};

/* `_ChunkHeader` in ../allocators/glibc_usage.py. */
struct chunk {
    uint64_t size_bytes, is_free, free_bytes_before;
};

static uint64_t size_field(struct walk *walk, const struct chunk_layout *layout, uint64_t chunk) {
    return word_at(walk, chunk + layout->size_offset);
}

uint64_t chunk_size(struct walk *walk, const struct chunk_layout *layout, uint64_t chunk) {
    uint64_t head = chunk % GRAIN ? 0 : size_field(walk, layout, chunk);
    uint64_t size = head & ~layout->flag_bits;
    return head & layout->is_mapped || size % GRAIN || size < layout->least_bytes || size >> 40
               ? 0
               : size;
}

/* Returns FREE, RAW, or -1 if this is no chunk. The next header says whether a chunk is free,
 * and if so repeats its size. */
static int chunk_kind(struct walk *walk, const struct chunk_layout *layout, uint64_t chunk,
                      uint64_t size, uint64_t top) {
    if (!size || chunk + size > top)
        return -1;
    if (chunk + size == top)
        return FREE;
    if (size_field(walk, layout, chunk + size) & layout->previous_in_use)
        return RAW;
    return word_at(walk, chunk + size) == size ? FREE : -1;
}

/* Returns the end of a heap chunk that is in use now, or 0. */
static uint64_t heap_chunk_end(struct walk *walk, const struct chunk_layout *layout,
                               uint64_t contents) {
    uint64_t chunk = contents - layout->header_bytes, size = chunk_size(walk, layout, chunk);
    bool is_used = chunk_kind(walk, layout, chunk, size, ~0ULL) == RAW;
    return is_used && chunk_size(walk, layout, chunk + size) ? contents + size : 0;
}

/* Returns the length of the mapping that starts here, if it is a single mmapped chunk, or 0. */
static uint64_t mapping_bytes(struct walk *walk, const struct chunk_layout *layout,
                              uint64_t start) {
    uint64_t size = size_field(walk, layout, start) ^ layout->is_mapped;
    /* In some releases, the size leaves out a header's length at the mapping's end. */
    size += size % walk->page_bytes ? layout->header_bytes : 0;
    bool is_sized = size % walk->page_bytes == 0 && !(size >> 46);
    return is_sized && word_at(walk, start) <= layout->has_huge_pages ? size : 0;
}

/* The finder's `block_end`: the end of the chunk in use with these contents, or 0. */
EXPORT uint64_t chunk_end(struct walk *walk, const struct chunk_layout *layout, uint64_t contents) {
    uint64_t start = contents - layout->header_bytes;
    uint64_t bytes = start % walk->page_bytes ? 0 : mapping_bytes(walk, layout, start);
    return bytes ? start + bytes : heap_chunk_end(walk, layout, contents);
}

/* The finder's `claim`: adds the mmapped chunk at `start`, and returns its length or 0. */
EXPORT uint64_t claim_mapped_chunk(struct walk *walk, const struct chunk_layout *layout,
                                   uint64_t start, uint64_t end) {
    uint64_t bytes = mapping_bytes(walk, layout, start), head = size_field(walk, layout, start);
    if (!bytes || bytes > end - start)
        return 0;
    /* memalign puts a second header before the aligned address. */
    uint64_t header = layout->header_bytes, lead = 0;
    for (uint64_t before = header; before < MIN(bytes, MAX_ALIGNMENT) && !lead;
         before = 2 * before + header)
        if ((word_at(walk, start + before) & ~layout->has_huge_pages) == before &&
            size_field(walk, layout, start + before) == head - before)
            lead = before;
    uint64_t contents = start + lead + header;
    add_block(walk, contents, start + bytes, classify(walk, contents, start + bytes));
    return bytes;
}

/* Whether enough valid headers follow each other from here to be trusted. */
static bool starts_chain(struct walk *walk, const struct chunk_layout *layout, uint64_t chunk,
                         uint64_t top) {
    for (int count = 0; count < CONVINCING_CHUNKS && chunk < top; count++) {
        uint64_t size = chunk_size(walk, layout, chunk);
        if (chunk_kind(walk, layout, chunk, size, top) < 0)
            return false;
        chunk += size;
    }
    return true;
}

/* Adds the chunks of one heap to the census. A block runs from its contents to those of the next
 * chunk, so that blocks leave no gaps. */
EXPORT int64_t walk_add_chunks(struct walk *walk, const struct chunk_layout *layout,
                               volatile uint64_t first, uint64_t top) {
    GUARD(walk);
    for (uint64_t chunk = first; chunk + layout->least_bytes <= top;) {
        uint64_t size = chunk_size(walk, layout, chunk), start = chunk + layout->header_bytes;
        int kind = chunk_kind(walk, layout, chunk, size, top);
        /* The heap has grown since its top was read. */
        if (kind < 0 && size && chunk + size > top) {
            bool is_used = heap_chunk_end(walk, layout, start);
            kind = is_used ? RAW : (chunk + size) % LEAST_PAGE_BYTES ? -1 : FREE;
        }
        if (kind >= 0) {
            uint64_t stop = MIN(start + size, top);
            add_block(walk, start, stop, kind == RAW ? classify(walk, start, stop - 8) : FREE);
            chunk += size;
            continue;
        }
        /* The job has just changed this header, or took this part of the heap with sbrk. Skip
         * ahead to the next valid chunk. */
        do
            chunk += GRAIN;
        while (chunk < top && !starts_chain(walk, layout, chunk, top));
        add_opaque(walk, start, MIN(chunk + layout->header_bytes, top));
    }
    return 0;
}

/* As chunk_size, but 0 unless the chunk ends within its heap, or at a page boundary to which the
 * heap may have grown. */
static uint64_t fitting_size(struct walk *walk, const struct chunk_layout *layout, uint64_t chunk,
                             uint64_t top) {
    uint64_t size = chunk_size(walk, layout, chunk);
    return chunk + size <= top || (chunk + size) % LEAST_PAGE_BYTES == 0 ? size : 0;
}

/* Reads one header, with no census. It may be a stale header inside a free chunk. */
EXPORT int64_t walk_read_chunk(struct walk *walk, const struct chunk_layout *layout,
                               uint64_t address, uint64_t top, struct chunk *chunk) {
    GUARD(walk);
    uint64_t size = chunk->size_bytes = fitting_size(walk, layout, address, top);
    chunk->is_free = address + size >= top || chunk_kind(walk, layout, address, size, top) == FREE;
    bool follows_used = size_field(walk, layout, address) & layout->previous_in_use;
    chunk->free_bytes_before = follows_used ? 0 : word_at(walk, address);
    return 0;
}

/* Returns the first address in a range from which `wanted` headers follow each other, or 0. */
EXPORT int64_t walk_find_chunks(struct walk *walk, const struct chunk_layout *layout,
                                volatile uint64_t start, uint64_t end, uint64_t top,
                                uint64_t wanted) {
    GUARD(walk);
    for (uint64_t first = start; first < end; first += GRAIN)
        for (uint64_t at = first, count = 1, size; (size = fitting_size(walk, layout, at, top));)
            if ((at += size) >= top || count++ == wanted)
                return first;
    return 0;
}
